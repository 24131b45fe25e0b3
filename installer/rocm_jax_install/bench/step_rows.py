"""Reads thousands of step lines at a time, as rows of numbers.

The step lines of a log differ in little but their digits. The ordinary parser reads one line of each layout,
which shows the columns of each figure. NumPy then reads those columns from all the lines of that layout.
"""

import functools
import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from rocm_jax_install.logs.reading import split_prefix
from rocm_jax_install.logs.steps import Step, parse_step

# A row for each step, with finite figures. Only TOKENS may be missing, and is then NaN.
Rows: TypeAlias = NDArray[np.float64]
STEP, SECONDS, LOSS, TFLOPS, TOKENS, RANK = range(6)

_NUMBER = re.compile(rb"\d+(?:\.\d+)?")
# Fewer lines than this are quicker one by one.
FEWEST_ROWS = 12
# Up to here a double holds the digits exactly, so the result is that of float().
_MOST_DIGITS = 15
_LONGEST_LINE, _MOST_MISSES = 1000, 8


def as_step(row: list[float]) -> Step:
    tokens = None if row[TOKENS] != row[TOKENS] else row[TOKENS]
    return Step(int(row[STEP]), row[SECONDS], row[LOSS], row[TFLOPS], tokens)


def rows_and_lines(text: bytes) -> Iterator[Rows | str]:
    """In order: ordinary step lines as rows, and as text the other lines that hold the word `step`."""
    data = np.frombuffer(text, np.uint8)
    ends = np.flatnonzero(data == ord("\n"))
    starts = np.concatenate(([0], ends + 1))[:-1]
    rows, lengths = np.full((len(starts), RANK + 1), np.nan), ends - starts
    counts = np.bincount(np.minimum(lengths, _LONGEST_LINE))[:_LONGEST_LINE]
    for length in np.flatnonzero(counts >= FEWEST_ROWS):
        numbers = np.flatnonzero(lengths == length)
        _read_alike(sliding_window_view(data, length)[starts[numbers]], numbers, rows)

    is_read = ~np.isnan(rows[:, STEP])
    if is_read.all():
        yield rows
        return
    rows, rows_before, done = rows[is_read], is_read.cumsum(), 0
    for before, start, end in np.column_stack((rows_before, starts, ends))[~is_read].tolist():
        if text.find(b"step", start, end) >= 0:
            if before > done:
                yield rows[done:before]
            yield text[start:end].decode()
            done = before
    yield rows[done:]


@dataclass(frozen=True)
class _Figures:
    """The columns that hold the digits of one layout's figures, and what each digit adds to each figure."""

    columns: list[int]
    weights: Rows
    # Dividing last keeps the sums whole, and so exact. NaN for a figure that the layout lacks.
    divisors: Rows

    def read(self, digits: NDArray[np.uint8]) -> Rows:
        return digits.take(self.columns, axis=1).astype(float) @ self.weights / self.divisors


def _read_alike(lines: NDArray[np.uint8], numbers: NDArray[np.intp], rows: Rows) -> None:
    """Fill in the `rows` at `numbers` from `lines`, which have one length, a layout at a time."""
    digits = lines - np.uint8(ord("0"))
    digits *= (digits < 10).view(np.uint8)
    lines -= digits
    left, misses = np.arange(len(lines)), 0
    while len(left) >= FEWEST_ROWS and misses < _MOST_MISSES:
        fits = (lines == lines[0]).all(axis=1)
        alike = left[fits]
        if len(alike) < FEWEST_ROWS:
            misses += 1
        elif figures := _figures_of(lines[0].tobytes()):
            rows[numbers[alike]] = figures.read(digits if len(alike) == len(digits) else digits[alike])
        lines, left = lines[~fits], left[~fits]


@functools.lru_cache(maxsize=2048)
def _figures_of(layout: bytes) -> _Figures | None:
    """`layout` is a line with every digit made 0. None if it is not that of an ordinary step line."""
    zeros = _parsed(layout)
    if not zeros or any(zeros) or None in (zeros[SECONDS], zeros[LOSS], zeros[TFLOPS]):
        return None
    weights, divisors = np.zeros((len(layout), RANK + 1)), np.ones(RANK + 1)
    divisors[TOKENS] = np.nan
    for number in _NUMBER.finditer(layout):
        # The figure that changes with this number is the one that it stands for.
        ones = number[0].replace(b"0", b"1")
        probed = _parsed(layout[: number.start()] + ones + layout[number.end() :])
        if not probed:
            return None
        own = [column for column in range(*number.span()) if layout[column] != ord(".")]
        for place in itertools.compress(range(len(probed)), probed):
            # A sign makes a figure differ from its digits.
            if probed[place] != float(ones) or len(own) > _MOST_DIGITS:
                return None
            weights[own, place] = [10**power for power in reversed(range(len(own)))]
            divisors[place] = 10 ** len(ones.partition(b".")[2])
    columns = np.flatnonzero(weights.any(axis=1))
    return _Figures(columns.tolist(), weights[columns], divisors)


def _parsed(layout: bytes) -> list[float | None] | None:
    # An exponent is a number of its own, which changes nothing while the digits before it are zeros.
    if b"completed step" not in layout or re.search(rb"0[eE][-+]?0", layout.partition(b"completed step")[2]):
        return None
    rank, message = split_prefix(layout.decode())
    if not (step := parse_step(message)):
        return None
    return [step.step, step.seconds, step.loss, step.tflops_per_device, step.tokens_per_device, rank or 0]
