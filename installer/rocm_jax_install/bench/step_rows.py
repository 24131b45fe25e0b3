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

_ZEROED = bytes.maketrans(b"123456789", b"000000000")
_NUMBER = re.compile(rb"\d+(?:\.\d+)?")
# Fewer lines than this are quicker one by one.
FEWEST_ROWS = 12
# Up to here a double holds the digits exactly, so the result is that of float().
_MOST_DIGITS = 15
_LONGEST_LINE, _MOST_MISSES = 1000, 8


def as_step(row: list[float]) -> Step:
    tokens = None if row[TOKENS] != row[TOKENS] else row[TOKENS]
    return Step(int(row[STEP]), row[SECONDS], row[LOSS], row[TFLOPS], tokens)


def lines_about_steps(text: bytes) -> Iterator[Rows | str]:
    """The lines that hold the word `step`, in order: ordinary step lines as rows, and the others as text."""
    data = np.frombuffer(text, np.uint8)
    marks = np.flatnonzero((data[:-3] == ord("s")) & (data[3:] == ord("p")))
    marks = marks[(data[marks + 1] == ord("t")) & (data[marks + 2] == ord("e"))]
    if not len(marks):
        return
    breaks = np.concatenate(([-1], np.flatnonzero(data == ord("\n"))))
    numbers: NDArray[np.intp] = np.asarray(np.searchsorted(breaks, marks))
    numbers = numbers[np.diff(numbers, prepend=-1) > 0]
    starts, ends = breaks[numbers - 1] + 1, breaks[numbers]

    rows, lengths = np.full((len(starts), RANK + 1), np.nan), ends - starts
    counts = np.bincount(np.minimum(lengths, _LONGEST_LINE))[:_LONGEST_LINE]
    for length in np.flatnonzero(counts >= FEWEST_ROWS):
        places = np.flatnonzero(lengths == length)
        _read_alike(sliding_window_view(data, length)[starts[places]], places, rows)

    done = 0
    others = np.flatnonzero(np.isnan(rows[:, STEP]))
    for place, start, end in zip(
        others.tolist(), starts[others].tolist(), ends[others].tolist(), strict=True
    ):
        if place > done:
            yield rows[done:place]
        yield text[start:end].decode()
        done = place + 1
    if done < len(rows):
        yield rows[done:]


@dataclass(frozen=True)
class _Figure:
    place: int
    columns: list[int]
    decimals: int


def _read_alike(lines: NDArray[np.uint8], places: NDArray[np.intp], rows: Rows) -> None:
    """Fill in the `rows` at `places` from `lines`, which have one length, a layout at a time."""
    misses = 0
    while len(lines) >= FEWEST_ROWS and misses < _MOST_MISSES:
        layout = lines[0].tobytes().translate(_ZEROED)
        lowest = np.frombuffer(layout, np.uint8)
        digits = lines - lowest
        fits = (digits <= (lowest == ord("0")) * np.uint8(9)).all(axis=1)
        if np.count_nonzero(fits) < FEWEST_ROWS:
            misses += 1
        elif figures := _figures_of(layout):
            digits, read = digits if fits.all() else digits[fits], places[fits]
            rows[read, RANK] = 0
            for figure in figures:
                weights: NDArray[np.int64] = 10 ** np.arange(len(figure.columns) - 1, -1, -1)
                rows[read, figure.place] = digits[:, figure.columns] @ weights / 10**figure.decimals
        lines, places = lines[~fits], places[~fits]


@functools.lru_cache(maxsize=2048)
def _figures_of(layout: bytes) -> list[_Figure]:
    """Where lines of this layout have their figures. Empty if they are not ordinary step lines."""
    zeros = _parsed(layout)
    if not zeros or any(zeros) or None in (zeros[SECONDS], zeros[LOSS], zeros[TFLOPS]):
        return []
    figures = []
    for number in _NUMBER.finditer(layout):
        ones = number[0].replace(b"0", b"1")
        probed = _parsed(layout[: number.start()] + ones + layout[number.end() :])
        if not probed:
            return []
        columns = [column for column in range(*number.span()) if layout[column] != ord(".")]
        for place in itertools.compress(range(len(probed)), probed):
            # A sign makes a figure differ from its digits.
            if probed[place] != float(ones) or len(columns) > _MOST_DIGITS:
                return []
            figures.append(_Figure(place, columns, len(ones.partition(b".")[2])))
    return figures


def _parsed(layout: bytes) -> list[float | None] | None:
    # An exponent is a number of its own, which changes nothing while the digits before it are zeros.
    if b"completed step" not in layout or re.search(rb"0[eE][-+]?0", layout.partition(b"completed step")[2]):
        return None
    rank, message = split_prefix(layout.decode())
    if not (step := parse_step(message)):
        return None
    return [step.step, step.seconds, step.loss, step.tflops_per_device, step.tokens_per_device, rank or 0]
