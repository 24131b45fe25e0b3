"""Reads the weights in one of Orbax's checkpoints without JAX, and without holding a stack of layers."""

import ast
import importlib
import itertools
import json
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from .families import Rule, Shape

_WEIGHTS = ("params", "params")


class Checkpoint:
    def __init__(self, folder: Path, scan_axis: int) -> None:
        self._folder, self._scan_axis = folder, scan_axis
        self._metadata = json.loads((folder / "_METADATA").read_bytes())
        paths = map(ast.literal_eval, self._metadata["tree_metadata"])
        self.names = {"/".join(path[2:]) for path in paths if path[:2] == _WEIGHTS}

    def _open(self, name: str, has_layers: bool) -> Any:
        """With the layers first."""
        store: dict[str, Any] = {"driver": "file", "path": f"{self._folder}/"}
        if (self._folder / "manifest.ocdbt").exists():
            store = {"driver": "ocdbt", "base": store}
        spec = {
            "driver": "zarr3" if self._metadata["use_zarr3"] else "zarr",
            "kvstore": store,
            "path": ".".join([*_WEIGHTS, *name.split("/")]),
            # Or a chunk that is lost would read as zeros.
            "fill_missing_data_reads": not self._metadata.get("store_array_data_equal_to_fill_value"),
        }
        tensorstore = importlib.import_module("tensorstore")
        array = tensorstore.open(spec, read=True).result()
        return array[tensorstore.d[self._scan_axis].transpose[0]] if has_layers else array

    def small(self, name: str) -> Any:
        """A whole stack of layers."""
        return self._open(name, has_layers=True).read().result()

    def arrays(self, rule: Rule, scratch: Path) -> Iterator[Any]:
        """That of each of the rule's tensors, in their order.

        A chunk on disk has a strip of every layer. So each is read once, and its strips wait in `scratch`.
        """
        stored, depth = self._open(rule.ours, rule.layers is not None), len(rule.stack)
        if stored.shape != rule.stack + rule.inputs + rule.outputs:
            raise ValueError(f"{rule.ours} is {stored.shape}, which the run's options do not explain")
        strips: dict[Shape, list[tuple[tuple[slice, ...], int]]] = defaultdict(list)
        with tempfile.TemporaryFile(dir=scratch) as file:
            for index in _chunks(stored.shape, stored.chunk_layout.read_chunk.shape):
                chunk = stored[index].read().result()
                for inner in np.ndindex(*chunk.shape[:depth]):
                    place = tuple(index[axis].start + each for axis, each in enumerate(inner))
                    strips[place].append((index[depth:], file.tell()))
                    file.write(chunk[inner].tobytes())
                del chunk
            for place, _ in rule.tensors():
                array = np.empty(stored.shape[depth:], stored.dtype.numpy_dtype)
                for index, offset in strips[place]:
                    file.seek(offset)
                    strip = array[index]
                    strip[...] = np.frombuffer(file.read(strip.nbytes), array.dtype).reshape(strip.shape)
                yield array


def _chunks(shape: Shape, chunk: Shape) -> Iterator[tuple[slice, ...]]:
    spans = (
        [slice(start, min(start + step, size)) for start in range(0, size, step)]
        for size, step in zip(shape, chunk, strict=True)
    )
    return itertools.product(*spans)
