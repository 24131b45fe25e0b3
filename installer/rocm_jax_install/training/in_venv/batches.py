"""The format of a tokenised copy, and the rows of each step: a function of the seed, the step and the batch.

A copy has four files of little-endian numbers:

- `ids.bin`, 32 bits: the ids of all documents, with `NOT_A_TARGET` set in those that are not predicted;
- `documents.bin`, 64 bits: where each document ends in `ids.bin`;
- `segments.bin`, pairs of 64 bits: where the inputs of a segment start, and their number. Its targets are
  the same ids, one further on. It lies within one document;
- `rows.bin`, 64 bits: 0, and then where each row ends in `segments.bin`. A row is one sequence of a batch.
"""

import hashlib
import json
import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

FORMAT = 2
IDS, DOCUMENTS, SEGMENTS, ROWS = "ids.bin", "documents.bin", "segments.bin", "rows.bin"
NOT_A_TARGET = 1 << 31
COLUMNS = [f"{side}{part}" for side in ("inputs", "targets") for part in ("", "_position", "_segmentation")]
_ROUNDS = 8
# A shared file system is slow to answer, and answers many at once.
_READERS = 16


def shuffled(places: Iterable[int], size: int, key: str) -> Any:
    """What stands at these places in a permutation of range(size), with no table of the whole.

    It is a Feistel network, walked until it lands in the range. A library's might change under a stored run.
    """
    half = np.uint64(max(2, (size.bit_length() + 1) // 2))
    mask = np.uint64((1 << int(half)) - 1)
    keys = np.frombuffer(hashlib.shake_128(key.encode()).digest(8 * _ROUNDS), "<u8")
    values = np.fromiter(places, np.uint64)
    walking: Any = np.ones(len(values), bool)
    while walking.any():
        left, right = values[walking] >> half, values[walking] & mask
        for each in keys:
            mixed = (right + each) * np.uint64(0x9E3779B97F4A7C15)
            mixed = (mixed ^ (mixed >> np.uint64(32))) * np.uint64(0xBF58476D1CE4E5B9)
            left, right = right, left ^ ((mixed >> np.uint64(32)) & mask)
        values[walking] = (left << half) | right
        walking = values >= np.uint64(size)
    return values.astype(np.int64)


class Batches:
    """`size` rows a step, or one fewer than the next step's where they do not come out even.

    MaxText divides a step's loss by its number of targets. So the rows are spread over all steps of an epoch:
    in a last step that held only the remainder, a few tokens would weigh as much as a whole batch.
    """

    def __init__(self, folder: Path, size: int, length: int, seed: int | None) -> None:
        """Without a `seed`, the rows keep their order."""
        stored = json.loads((folder / "copy.json").read_text())
        if stored["format"] != FORMAT or stored["answer"]["length"] != length:
            raise ValueError(f"{folder} is not a copy of format {FORMAT} for sequences of {length} tokens")
        self._files = {name: (folder / name).open("rb", buffering=0) for name in (IDS, SEGMENTS, ROWS)}
        self._length, self._seed, self._rows = length, seed, int(stored["answer"]["rows"])
        self._readers = ThreadPoolExecutor(_READERS)
        self.steps_per_epoch = -(-self._rows // size)

    def rows(self, step: int) -> list[int]:
        epoch, within = divmod(step, self.steps_per_epoch)
        places = range(*(each * self._rows // self.steps_per_epoch for each in (within, within + 1)))
        if self._seed is None:
            return list(places)
        return list(map(int, shuffled(places, self._rows, f"seed {self._seed}, epoch {epoch}")))

    def read(self, step: int, slots: range) -> dict[str, Any]:
        """These rows of the step's batch.

        A slot that is left over repeats a row without its targets. It adds nothing to the loss, and attention
        kernels and experts' routers get text like any other, not a sequence with nothing in it.
        """
        rows = self.rows(step)
        filled = self._readers.map(self._row, [rows[slot % len(rows)] for slot in slots])
        batch = dict(zip(COLUMNS, np.stack(list(filled), axis=1), strict=True))
        batch["targets_segmentation"][np.array(slots) >= len(rows)] = 0
        return batch

    def _row(self, row: int) -> Any:
        first, last = map(int, self._numbers(ROWS, "<i8", row, 2))
        segments = self._numbers(SEGMENTS, "<i8", 2 * first, 2 * (last - first)).reshape(-1, 2).tolist()
        columns: Any = np.zeros((len(COLUMNS), self._length), np.int32)
        at = 0
        for number, (start, count) in enumerate(segments, 1):
            marked = self._numbers(IDS, "<u4", start, count + 1)
            ids, is_target = marked % NOT_A_TARGET, marked[1:] < NOT_A_TARGET
            places, segment = np.arange(count), np.full(count, number)
            columns[:, at : at + count] = ids[:-1], places, segment, ids[1:], places, segment * is_target
            at += count
        return columns

    def _numbers(self, name: str, kind: str, start: int, count: int) -> Any:
        width = np.dtype(kind).itemsize
        return np.frombuffer(os.pread(self._files[name].fileno(), count * width, start * width), kind, count)
