"""Reads the safetensors files of a model's folder, one tensor at a time."""

import importlib
import json
from pathlib import Path
from typing import Any

WHOLE, INDEX = "model.safetensors", "model.safetensors.index.json"


def files_in(folder: Path) -> list[str]:
    """Other safetensors files there are not transformers': Mistral publishes its weights twice."""
    if (folder / WHOLE).exists() or not (folder / INDEX).exists():
        return [WHOLE]
    index = json.loads((folder / INDEX).read_bytes())
    return sorted({Path(name).name for name in index["weight_map"].values()})


def _open(path: Path) -> Any:
    # It teaches NumPy the name bfloat16.
    importlib.import_module("ml_dtypes")
    return importlib.import_module("safetensors").safe_open(path, "numpy")


class Tensors:
    def __init__(self, folder: Path) -> None:
        self._paths: dict[str, Path] = {}
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.types: dict[str, str] = {}
        for path in (folder / name for name in files_in(folder)):
            try:
                file = _open(path)
            except Exception as error:
                raise ValueError(f"{path}: {error}") from None
            for name in file.keys():  # noqa: SIM118
                header = file.get_slice(name)
                self._paths[name] = path
                self.shapes[name], self.types[name] = tuple(header.get_shape()), header.get_dtype()

    def read(self, name: str) -> Any:
        """The file is mapped only meanwhile, so that what was read does not pile up in memory."""
        with _open(self._paths[name]) as file:
            return file.get_tensor(name)
