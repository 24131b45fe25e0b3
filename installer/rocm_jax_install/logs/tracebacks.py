"""Reassembles Python tracebacks from a log in which several ranks write at once."""

import collections
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from rocm_jax_install.logs.reading import split_prefix
from rocm_jax_install.logs.signatures import is_known

HEADER = "Traceback (most recent call last)"
_KEPT_LINES = 40
_KEPT_TRACEBACKS = 50
_LONGEST_LINE = 2000
# How far apart the lines of one traceback may lie, with other ranks' lines between them.
_LONGEST_GAP = 5000
# Past this many lines, only the last traceback of each block is followed.
_BUDGET = 100_000


@dataclass
class Traceback:
    rank: int | None
    line: int
    lines: collections.deque[str] = field(default_factory=lambda: collections.deque(maxlen=_KEPT_LINES))
    ranks: set[int] = field(default_factory=set)
    count: int = 1

    @property
    def exception(self) -> str:
        return self.lines[-1].strip()


class Tracebacks:
    """Keeps the last few whose exception has no signature, one for each exception."""

    def __init__(self) -> None:
        self._open: dict[int | None, Traceback] = {}
        self._last_ended: dict[int | None, Traceback] = {}
        self._followed = 0
        self._unknown: dict[str, Traceback] = {}

    @property
    def unfinished(self) -> bool:
        return bool(self._open)

    def feed(self, lines: Sequence[str], first_number: int, headers: Iterator[int]) -> None:
        """Take a block of lines, and the indexes of those that hold the header, the last first."""
        starts = list(itertools.islice(headers, 1 if self._followed > _BUDGET else None))
        done = 0
        for start in [*([0] if self._open else []), *reversed(starts)]:
            if start < done:
                continue
            for index in range(start, len(lines)):
                self._take(lines[index][:_LONGEST_LINE], first_number + index)
                self._followed += 1
                done = index + 1
                if not self._open:
                    break

    def last_unknown(self) -> Traceback | None:
        """Call this at the end of the log. A traceback that was cut short counts too."""
        for traceback in list(self._open.values()):
            self._close(traceback)
        return next(reversed(self._unknown.values()), None)

    def _take(self, line: str, number: int) -> None:
        rank, message = split_prefix(line)
        if HEADER in message:
            self._open[rank] = traceback = Traceback(rank, number)
            earlier = self._last_ended.get(rank)
            if earlier and number - earlier.line == 4:  # "The above exception ...", between blank lines.
                traceback.lines.extend([*earlier.lines, "(which led to)"])
            traceback.lines.append(message)
        elif (current := self._open.get(rank)) and message.strip():
            current.lines.append(message)
            current.line = number
            if not message[0].isspace():
                self._close(current)
        if number % 100 == 0:
            for stale in [each for each in self._open.values() if number - each.line > _LONGEST_GAP]:
                self._close(stale)

    def _close(self, traceback: Traceback) -> None:
        del self._open[traceback.rank]
        self._last_ended = {traceback.rank: traceback}
        if is_known(traceback.exception):
            return
        if same := self._unknown.pop(traceback.exception, None):
            traceback.ranks, traceback.count = same.ranks, same.count + 1
        if traceback.rank is not None:
            traceback.ranks.add(traceback.rank)
        self._unknown[traceback.exception] = traceback
        if len(self._unknown) > _KEPT_TRACEBACKS:
            del self._unknown[next(iter(self._unknown))]
