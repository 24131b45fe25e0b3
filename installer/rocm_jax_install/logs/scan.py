"""One pass over one log, in bounded memory: what it shows, before anything is concluded.

Python reads only the lines in which the catalogue's search finds a text, the step line before each, and
the last few.
"""

import collections
import functools
import heapq
import re
from dataclasses import dataclass, field
from typing import Literal

from rocm_jax_install.logs.reading import level_of, split_prefix, strip_colours
from rocm_jax_install.logs.signatures import LONGEST_MESSAGE, STEP_TEXTS, Match, Signature, catalogue
from rocm_jax_install.logs.steps import Moment, Phase, Step, parse_metrics_record, parse_step
from rocm_jax_install.logs.tracebacks import Traceback, Tracebacks

# A text that one rank has shown this often is common. It is then read only in the log's tail, and once in
# each block that no step follows.
MOST_REPEATS = 50
# So many of a log's last lines are read whatever they hold, and so many are kept to quote from.
LAST_LINES, _KEPT_LINES = 3, 80
_TAIL_BYTES = 1 << 14
# Ranks wait for each other at every step, so their step lines lie no further apart.
_RANK_SKEW = 2
_MOST_VARIANTS, _KEPT_ERRORS, _MOST_COUNTERS = 8, 100, 100_000
# In place of a text: read just the line at this offset, or every line from there on.
_NEXT_LINE, _EVERY_LINE = b"", b"\n"
# From compilers, and in a log that was copied from a web page.
_TYPESET = {
    "\N{NO-BREAK SPACE}": " ",
    "\N{LEFT SINGLE QUOTATION MARK}": "'",
    "\N{RIGHT SINGLE QUOTATION MARK}": "'",
}


@dataclass
class Sighting:
    """The first line that showed a signature, and its repeats. `moment` is that of the last."""

    signature: Signature
    values: dict[str, str]
    line: int
    rank: int | None
    message: str
    last_line: int = 0
    count: int = 0
    ranks: set[int] = field(default_factory=set)
    moment: Moment = field(default_factory=Moment)
    only_warned: bool = True


@dataclass(frozen=True)
class ErrorLine:
    """A line that reads like an error, but has no signature."""

    kind: Literal["exception", "plain", "weak"]
    moment: Moment
    rank: int | None
    message: str
    whole: str


class Scan:
    """Give it the log's blocks with `feed`, then call `finish`."""

    def __init__(self) -> None:
        self.lines = 0
        self.last_message, self.last_message_line = "", 0
        self.ending: dict[int, str] = {}
        self.first_step: Step | None = None
        self.last_step: Step | None = None
        self.last_step_line = 0
        self.last_step_rank: int | None = None
        self.planned_steps: int | None = None
        self.phase: Phase | None = None
        self.sightings: dict[tuple[str, str], Sighting] = {}
        self.errors: collections.deque[ErrorLine] = collections.deque(maxlen=_KEPT_ERRORS)
        self.tracebacks = Tracebacks()
        self._catalogue = catalogue()
        self._tail = b""
        self._repeats: collections.Counter[tuple[bytes, int | None]] = collections.Counter()
        self._common: set[bytes] = set()
        self._variants: collections.Counter[str] = collections.Counter()

    def feed(self, block: str) -> bytes:
        """Take whole lines, each ending with \\n. Returns them in UTF-8, which is costly to make twice."""
        encoded = block.encode(errors="replace")
        data = self._tail + encoded
        for typeset, plain in _TYPESET.items():
            if typeset in block:
                data = data.replace(typeset.encode(), plain.encode())
        offsets = self._catalogue.search.first_offsets(data)
        # What follows the last step waits, as the next block may show that training outlived it.
        last_step = max((data.rfind(text) for text in STEP_TEXTS if text in offsets), default=0)
        outlived = last_step >= len(self._tail) and last_step > 0
        cut = _start_of_tail(data, last_step if outlived else len(data))
        self._tail = data[cut:]
        wanted = {text: at for text, at in offsets.items() if not (outlived and text in self._common)}
        self._scan(data, cut, wanted)
        return encoded

    def finish(self) -> None:
        """Read what is left, and free the working memory, as a job may have hundreds of logs."""
        data, self._tail = self._tail, b""
        text = data.rstrip()
        if text:
            self.last_message_line = self.lines + text.count(b"\n") + 1
            kept = enumerate(reversed(text.rsplit(b"\n", _KEPT_LINES)[-_KEPT_LINES:]))
            self.ending = {self.last_message_line - back: _shortened(line) for back, line in kept}
            self.last_message = split_prefix(self.ending[self.last_message_line])[1]
        cut = _start_of_tail(data, len(data))
        before, tail = data[:cut], data[cut:]
        self._scan(before, cut, self._catalogue.search.first_offsets(before))
        last_lines = len(text) - len(b"\n".join(text.rsplit(b"\n", LAST_LINES)[-LAST_LINES:])) - cut
        offsets = self._catalogue.search.first_offsets(tail) | {_EVERY_LINE: max(0, last_lines)}
        self._scan(tail, len(tail), offsets, every_repeat=True)
        self._repeats.clear()

    @property
    def ends_in_progress(self) -> bool:
        """Whether a program that logs no steps of ours was still getting on when the log ended."""
        return not self.last_step and bool(re.search(self._catalogue.errors["progress"], self.last_message))

    def last_line_of(self, id: str) -> int:
        """Where a signature last showed, or 0."""
        return max((seen.last_line for seen in self.sightings.values() if seen.signature.id == id), default=0)

    def trained_after(self, moment: Moment, ranks: set[int]) -> bool:
        """A step or two from another rank proves nothing: its output may simply have arrived later."""
        if not self.last_step or self.last_step_line <= moment.line:
            return False
        before = moment.step or self.first_step or self.last_step
        progress = abs(self.last_step.step - before.step)
        if ranks and self.last_step_rank not in ranks:
            return progress > _RANK_SKEW
        return bool(progress or ranks or not moment.step)

    def _scan(self, data: bytes, size: int, offsets: dict[bytes, int], *, every_repeat: bool = False) -> None:
        """Read, in order, the lines of data[:size] that hold the texts whose first offsets are given."""
        steps = {text: offsets.pop(text) for text in STEP_TEXTS if text in offsets}
        if steps and not self.first_step:
            self.first_step = _step_in(_line_at(data, min(steps.values()))[2])[1]
        queue = sorted((offset, text) for text, offset in offsets.items())
        if self.tracebacks.unfinished:
            queue.insert(0, (0, _NEXT_LINE))
        done, rank = 0, None
        while queue and queue[0][0] < size:
            offset, text = heapq.heappop(queue)
            if offset >= done:
                start, end, line = _line_at(data, offset)
                self._pass_over(data, done, start, steps)
                self.lines += 1
                rank = self._read(line)
                self._note_last_step(data, start, end, steps)
                done = end
                if self.tracebacks.unfinished:
                    heapq.heappush(queue, (done, _NEXT_LINE))
            if text == _NEXT_LINE or not (self._is_rare(text, rank) or every_repeat):
                continue
            if (following := data.find(text, done, size)) >= 0:
                heapq.heappush(queue, (following, text))
        self._pass_over(data, done, size, steps)

    def _is_rare(self, text: bytes, rank: int | None) -> bool:
        """Count one more line with this text."""
        if text not in self._common:
            self._repeats[text, rank] += 1
            if self._repeats[text, rank] >= MOST_REPEATS or len(self._repeats) > _MOST_COUNTERS:
                self._common.add(text)
        return text not in self._common

    def _pass_over(self, data: bytes, start: int, end: int, steps: dict[bytes, int]) -> None:
        # Quicker than bytes.count, which compares byte by byte.
        lines = data[start:end]
        self.lines += len(lines) - len(lines.replace(b"\n", b""))
        self._note_last_step(data, start, end, steps)

    def _note_last_step(self, data: bytes, start: int, end: int, steps: dict[bytes, int]) -> None:
        """`end` is where line number `self.lines` ends."""
        before = end
        for _ in range(MOST_REPEATS if steps else 0):
            offset = max(data.rfind(text, max(start, first), before) for text, first in steps.items())
            if offset < 0:
                return
            before, after, line = _line_at(data, offset)
            rank, step = _step_in(line)
            if step:
                self.last_step, self.last_step_rank, self.phase = step, rank, "training"
                self.last_step_line = self.lines - data.count(b"\n", after, end)
                return

    def _read(self, line: str) -> int | None:
        """Record what one line shows. Returns its rank."""
        rank, message = split_prefix(line)
        moment = Moment(self.lines, self.last_step, self.phase)
        traceback = self.tracebacks.take(message, rank, moment)
        if traceback and (traceback.ignored or not self.tracebacks.has_ended(traceback)):
            return rank
        level = level_of(line)
        warned = not traceback and level == "warning"
        known = False
        for match in _matches(message):
            if match.signature.role == "context":
                self._note_context(match)
            elif known or not _fits(match.signature, traceback):
                continue
            else:
                known = True
            self._record(match, rank, moment, warned)
        if known or warned:
            return rank
        if traceback:
            self.tracebacks.keep_as_unknown(traceback)
        elif kind := _kind_of_error(message[:LONGEST_MESSAGE], level == "error"):
            short = (message[:LONGEST_MESSAGE], strip_colours(line[:LONGEST_MESSAGE]))
            self.errors.append(ErrorLine(kind, moment, rank, *short))
        return rank

    def _note_context(self, match: Match) -> None:
        if planned := match.values.get("planned_steps"):
            self.planned_steps = int(planned)
        phase = match.signature.phase
        # Other ranks' start-up lines arrive late, and step 0 is saved while it still compiles.
        if phase and (phase == "saving") == bool(self.last_step):
            self.phase = phase
        if phase in ("start-up", "compiling") and not self.last_step:
            self.errors.clear()

    def _record(self, match: Match, rank: int | None, moment: Moment, warned: bool) -> None:
        signature = match.signature
        if signature.id == "zero-loss" and not _fell_suddenly(moment.step, self.first_step):
            signature = self._catalogue["memorised"]
        key = (signature.id, signature.title.format_map(match.values))
        if key not in self.sightings:
            if self._variants[signature.id] >= _MOST_VARIANTS:
                return
            self._variants[signature.id] += 1
            self.sightings[key] = Sighting(signature, match.values, moment.line, rank, match.message)
        sighting = self.sightings[key]
        sighting.count += 1
        sighting.last_line, sighting.moment = moment.line, moment
        sighting.only_warned &= warned
        if rank is not None:
            sighting.ranks.add(rank)


def _shortened(line: bytes) -> str:
    return line[:LONGEST_MESSAGE].decode(errors="replace")


def _start_of_tail(data: bytes, latest: int) -> int:
    return data.rfind(b"\n", 0, max(0, min(latest, len(data) - _TAIL_BYTES))) + 1


def _line_at(data: bytes, offset: int) -> tuple[int, int, str]:
    """Where the line around an offset starts and ends, and its text."""
    start, end = data.rfind(b"\n", 0, offset) + 1, data.index(b"\n", offset)
    return start, end + 1, data[start:end].decode()


def _step_in(line: str) -> tuple[int | None, Step | None]:
    rank, message = split_prefix(line)
    record = parse_metrics_record(message) if message.startswith("{") else parse_step(message)
    return rank, record if isinstance(record, Step) else None


def _fell_suddenly(before: Step | None, first: Step | None) -> bool:
    """A model that learns one batch by heart reaches a loss of 0.000 too, but by small steps."""
    return (before.loss or 0) > 0.5 if before else bool(first and first.step <= 1)


def _fits(signature: Signature, traceback: Traceback | None) -> bool:
    frames = traceback.frames if traceback and signature.frame else []
    return not frames or bool(re.search(signature.frame, frames[0]))


def _matches(message: str) -> list[Match]:
    return _remembered(message) if len(message) <= LONGEST_MESSAGE else list(catalogue().matches(message))


@functools.lru_cache(maxsize=4096)
def _remembered(message: str) -> list[Match]:
    """Every rank says the same things."""
    return list(catalogue().matches(message))


@functools.lru_cache(maxsize=4096)
def _kind_of_error(message: str, logged_as_error: bool) -> Literal["exception", "plain", "weak", None]:
    errors = catalogue().errors
    if not re.search(r"\w", message) or catalogue().is_harmless(message):
        return None
    if re.search(errors["exception"], message):
        return "exception"
    if logged_as_error or re.search(errors["plain"], message):
        return "plain"
    return "weak" if re.search(errors["weak"], message) else None
