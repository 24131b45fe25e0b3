"""Reassembles Python tracebacks from a log in which several ranks write at once."""

import collections
import itertools
import re
from dataclasses import dataclass, field

from rocm_jax_install.logs.signatures import TRACEBACK_HEADER
from rocm_jax_install.logs.steps import Moment

_KEPT_LINES, _KEPT_TRACEBACKS, _LONGEST_LINE = 40, 50, 2000
# How many other lines may lie between two of one traceback.
_LONGEST_GAP = 2000
_LONGEST_WITHOUT_HEADER = 200
# pip, uv and pytest indent a whole traceback, so there the exception's name has to tell.
_EXCEPTION = re.compile(
    r"(?:[\w.<>]+\.)?_?[A-Z]\w*[a-z]\w*(?::|$)|(?:\w+\.)+\w*error: "
    r"|(?:E?\s+|\S.{0,60}?[|\]] )[\w.]*(?:Error|Exception|Interrupt)(?:: |:?$)"
)
# IPython before version 8 starts a frame with the bare path, and Rich draws a box around it.
_FRAME = re.compile(r"\s*File |[/~]\S+\.py in |│ /\S+\.py:\d+ in ")
_CALL = re.compile(r'\s*File "[^"]+", line \d+, in ')
_NAMED_ERROR = re.compile(r"\s*[\w.]*(?:Error|Exception)(?:: |:?$)")
_NO_DIGITS = str.maketrans("123456789", "0" * 9)
_LED_TO = "(which led to)"
_CHAINED = ("The above exception was the direct cause", "During handling of the above exception")


@dataclass
class Traceback:
    rank: int | None
    line: int
    lines: collections.deque[str] = field(default_factory=lambda: collections.deque(maxlen=_KEPT_LINES))
    ranks: set[int] = field(default_factory=set)
    count: int = 1
    moment: Moment = field(default_factory=Moment)
    ignored: bool = False
    # With no header, as in the tail of a log, frames are a traceback only if an exception ends them.
    has_header: bool = True
    first_line: int = 0
    # What stood before the header: an unknown logger's prefix, or an indent, which its other lines repeat.
    margin: str = ""

    @property
    def exception(self) -> str:
        return self.lines[-1].strip()

    @property
    def cut_short(self) -> bool:
        return not _EXCEPTION.match(self.lines[-1])

    @property
    def earlier_exceptions(self) -> list[str]:
        """Those that led to this one, the first first."""
        return [line for line, following in itertools.pairwise(self.lines) if following == _LED_TO]

    @property
    def frames(self) -> list[str]:
        """The lines that name a file, the innermost first."""
        return [line for line in reversed(self.lines) if _FRAME.match(line)]


class Tracebacks:
    """Keeps the last few whose exception is not a known one, one for each exception."""

    def __init__(self) -> None:
        self._open: dict[int | None, Traceback] = {}
        self._last_ended: dict[int | None, Traceback] = {}
        self._announced: dict[int | None, Traceback | None] = {}
        self._unknown: dict[str, Traceback] = {}

    @property
    def unfinished(self) -> bool:
        return bool(self._open)

    def take(self, message: str, rank: int | None, moment: Moment) -> Traceback | None:
        """Add a line to its rank's traceback, if it belongs to one. Returns that traceback."""
        if moment.line % 100 == 0:
            self._close_older_than(moment.line - _LONGEST_GAP)
        message = message[:_LONGEST_LINE]
        if message.startswith("Exception ignored"):
            self._announced[rank] = None
        elif message.lstrip().startswith(_CHAINED) and rank in self._last_ended:
            self._announced[rank] = self._last_ended[rank]
        elif TRACEBACK_HEADER in message:
            self._start(rank, moment, message.partition(TRACEBACK_HEADER)[0])
        elif rank not in self._open and _CALL.match(message):
            self._open[rank] = Traceback(rank, moment.line, has_header=False, first_line=moment.line)
        traceback = self._open.get(rank)
        if traceback and traceback.margin:
            message = _without_margin(message, traceback.margin)
        if not traceback or not message.strip():
            return None
        ends = TRACEBACK_HEADER not in message and _EXCEPTION.match(message)
        if not traceback.has_header and not _continues(traceback, message):
            del self._open[rank]
            return None
        if not (ends or message[0].isspace() or _FRAME.match(message) or TRACEBACK_HEADER in message):
            return None
        traceback.lines.append(message)
        traceback.line, traceback.moment = moment.line, moment
        if ends:
            self._last_ended[rank] = self._open.pop(rank)
        return traceback

    def has_ended(self, traceback: Traceback) -> bool:
        return self._open.get(traceback.rank) is not traceback

    def keep_as_unknown(self, traceback: Traceback) -> None:
        if traceback.ignored:
            return
        if same := self._unknown.pop(traceback.exception, None):
            traceback.ranks, traceback.count = same.ranks, same.count + 1
        if traceback.rank is not None:
            traceback.ranks.add(traceback.rank)
        self._unknown[traceback.exception] = traceback
        if len(self._unknown) > _KEPT_TRACEBACKS:
            del self._unknown[next(iter(self._unknown))]

    def last_unknown(self) -> Traceback | None:
        """Call this at the end of the log. The earliest of the ranks' last: the rest may be echoes."""
        if not self._unknown:
            self._close_older_than(float("inf"))  # One that was cut short is better than none.
        last = {traceback.rank: traceback for traceback in self._unknown.values()}
        latest = max(last.values(), key=lambda each: each.line, default=None)
        together = (each for each in last.values() if latest and each.moment.step == latest.moment.step)
        return min(together, key=lambda each: each.line, default=None)

    def _start(self, rank: int | None, moment: Moment, margin: str) -> None:
        self._open[rank] = traceback = Traceback(rank, moment.line, margin=margin)
        if rank in self._announced:
            earlier = self._announced.pop(rank)
            # Python goes on after an exception in a finalizer, as often happens at exit.
            traceback.ignored = earlier is None or earlier.ignored
            if earlier:
                self._unknown.pop(earlier.exception, None)
                traceback.lines.extend([*earlier.lines, _LED_TO])

    def _close_older_than(self, line: float) -> None:
        for stale in [each for each in self._open.values() if each.line < line]:
            del self._open[stale.rank]
            if stale.has_header or stale.exception.startswith("raise "):
                self.keep_as_unknown(stale)


def _without_margin(message: str, margin: str) -> str:
    """Times and line numbers in a margin differ from line to line."""
    same = message[: len(margin)].translate(_NO_DIGITS) == margin.translate(_NO_DIGITS)
    return message[len(margin) :] if same else message


def _continues(traceback: Traceback, message: str) -> bool:
    """Whether a line belongs to frames that have no header. A printed stack ends in no error."""
    if traceback.line - traceback.first_line > _LONGEST_WITHOUT_HEADER:
        return False  # A log of nothing but stacks would be read line by line.
    if _CALL.match(message) or _NAMED_ERROR.match(message):
        return True
    return message[0].isspace() and any(map(_CALL.match, list(traceback.lines)[-2:]))
