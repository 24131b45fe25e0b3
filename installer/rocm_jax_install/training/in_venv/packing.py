"""Lays documents out in rows of one sequence each. Only a document that is longer than a row is cut."""

import bisect
from array import array
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from .batches import DOCUMENTS, ROWS, SEGMENTS, shuffled

Segment = tuple[int, int]
# The rows that wait for a document that fits them. More would gain under 1%.
_OPEN_ROWS = 512
_BLOCK = 1 << 16


def _documents(folder: Path, shuffles: bool) -> Iterator[tuple[int, int]]:
    """Neighbours in a file are alike, and must not stay together in a row."""
    ends: Any = np.memmap(folder / DOCUMENTS, "<i8", "r")
    for first in range(0, len(ends), _BLOCK):
        places = range(first, min(first + _BLOCK, len(ends)))
        numbers = shuffled(places, len(ends), "documents") if shuffles else np.array(places)
        starts = np.where(numbers > 0, ends[numbers - 1], 0)
        yield from zip(starts.tolist(), ends[numbers].tolist(), strict=True)


def _segments(documents: Iterable[tuple[int, int]], length: int) -> Iterator[Segment]:
    """A document's last id is only a target. The last target before a cut is the first input after it."""
    for start, end in documents:
        for first in range(start, end - 1, length):
            yield first, min(length, end - 1 - first)


def _best_fit(segments: Iterable[Segment], length: int, most: int, waiting: int) -> Iterator[list[Segment]]:
    """Each segment goes to the fullest row that has room for it."""
    rooms: list[int] = []
    rows: list[list[Segment]] = []
    for segment in segments:
        at = bisect.bisect_left(rooms, segment[1])
        if at == len(rows) == waiting:
            del rooms[0]
            yield rows.pop(0)
        room, row = (rooms.pop(at), rows.pop(at)) if at < len(rows) else (length, [])
        row.append(segment)
        room -= segment[1]
        if room == 0 or len(row) == most:
            yield row
        else:
            at = bisect.bisect_left(rooms, room)
            rooms.insert(at, room)
            rows.insert(at, row)
    yield from rows


def pack(folder: Path, length: int, most_segments: int, shuffles: bool) -> dict[str, float]:
    """Writes the rows for the documents in `folder`, and returns what it counted."""
    segments = _segments(_documents(folder, shuffles), length)
    rows = written = most = inputs = 0
    with (folder / SEGMENTS).open("wb") as segments_file, (folder / ROWS).open("wb") as rows_file:
        rows_file.write(array("q", [0]))
        for row in _best_fit(segments, length, most_segments, _OPEN_ROWS if shuffles else 1):
            rows, written, most = rows + 1, written + len(row), max(most, len(row))
            inputs += sum(count for _, count in row)
            segments_file.write(array("q", [number for segment in row for number in segment]))
            rows_file.write(array("q", [written]))
    return {"length": length, "rows": rows, "segments": most, "filled": round(inputs / (rows * length), 4)}
