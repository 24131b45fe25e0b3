"""One pass over one log, in bounded memory: what it shows, before anything is concluded."""

import collections
import math
import re
from dataclasses import dataclass, field

from rocm_jax_install.logs.reading import split_prefix
from rocm_jax_install.logs.signatures import Sieve, Signature, catalogue, shape_of
from rocm_jax_install.logs.steps import Step, parse_metrics_record, parse_step
from rocm_jax_install.logs.tracebacks import HEADER, Tracebacks

_STEP_TEXTS = frozenset({"completed step", "completed profiler", '"learning/loss"'})
# In a shape, a number has no letters left.
_NOT_FINITE = re.compile(rb'loss"?: ?[-+]?[ni]', re.IGNORECASE)
_NAN_SIGNATURE = "nan-loss"
# Repeats past these limits tell nothing new, so they are not counted.
_MOST_OF_A_SHAPE, _MOST_OF_A_SIGNATURE, _MOST_VARIANTS = 20_000, 50_000, 8
_REMEMBERED_BYTES, _BYTES_PER_SHAPE = 8 << 20, 150
_LONGEST_MESSAGE = 1500


@dataclass
class Sighting:
    """The first line that showed a signature, and its repeats."""

    signature: Signature
    values: dict[str, str]
    line: int
    rank: int | None
    message: str
    last_line: int = 0
    count: int = 0
    ranks: set[int] = field(default_factory=set)


class Scan:
    def __init__(self) -> None:
        self.lines = 0
        self.last_message = ""
        self.last_step: Step | None = None
        self.last_step_line = 0
        self.planned_steps: int | None = None
        self.last_step_rank: int | None = None
        self.sightings: dict[tuple[str, str], Sighting] = {}
        self.tracebacks = Tracebacks()
        self._catalogue = catalogue()
        self._counts: collections.Counter[str] = collections.Counter()
        self._variants: collections.Counter[str] = collections.Counter()
        self._forget_shapes()

    def feed(self, block: str) -> None:
        """Take whole lines, each ending with \\n."""
        block = block.replace("\N{NO-BREAK SPACE}", " ")  # As in a log that was copied from a web page.
        shapes = shape_of(block).split(b"\n")
        shapes.pop()
        distinct = set(shapes)
        self._learn(list(distinct - self._seen))
        wanted = distinct.intersection(self._suspects)
        has_steps = not distinct.isdisjoint(self._steps)
        has_traceback = self.tracebacks.unfinished or not distinct.isdisjoint(self._headers)
        lines = block.split("\n") if wanted or has_steps or has_traceback else []
        first = self.lines + 1
        self.lines += len(shapes)
        if wanted:
            for index in [index for index, shape in enumerate(shapes) if shape in wanted]:
                self._examine(shapes[index], lines[index], first + index)
        if has_steps:
            self._note_last_step(shapes, lines, first)
        if has_traceback:
            lines.pop()
            backwards = (index for index in reversed(range(len(shapes))) if shapes[index] in self._headers)
            self.tracebacks.feed(lines, first, backwards)
        if last := block[-2 * _LONGEST_MESSAGE :].rstrip().rpartition("\n")[2]:
            self.last_message = split_prefix(last[:_LONGEST_MESSAGE])[1]
        if self._remembered > _REMEMBERED_BYTES:
            self._forget_shapes()

    def finish(self) -> None:
        """Free the working memory, as a job may have hundreds of logs."""
        self._forget_shapes()

    def _forget_shapes(self) -> None:
        self._remembered = 0
        self._seen: set[bytes] = set()
        self._steps: set[bytes] = set()
        self._headers: set[bytes] = set()
        self._suspects: dict[bytes, list[Signature]] = {}
        self._examined: collections.Counter[bytes] = collections.Counter()
        self._by_text: dict[str, list[tuple[int, Signature]]] = {}
        for place, signature in enumerate(self._catalogue.signatures):
            if self._counts[signature.id] < _MOST_OF_A_SIGNATURE:
                for text in signature.text:
                    self._by_text.setdefault(text, []).append((place, signature))
        self._sieve = Sieve({*self._by_text, *_STEP_TEXTS, HEADER})

    def _learn(self, shapes: list[bytes]) -> None:
        self._seen.update(shapes)
        self._remembered += sum(map(len, shapes)) + _BYTES_PER_SHAPE * len(shapes)
        for shape, texts in self._sieve.sift(shapes).items():
            candidates = dict(pair for text in texts for pair in self._by_text.get(text, ()))
            if candidates:
                self._suspects[shape] = [candidates[place] for place in sorted(candidates)]
            if HEADER in texts:
                self._headers.add(shape)
            if not texts.isdisjoint(_STEP_TEXTS):
                self._steps.add(shape)
                if _NOT_FINITE.search(shape) and self._counts[_NAN_SIGNATURE] < _MOST_OF_A_SIGNATURE:
                    self._suspects.setdefault(shape, [])

    def _examine(self, shape: bytes, line: str, number: int) -> None:
        self._examined[shape] += 1
        if self._examined[shape] > _MOST_OF_A_SHAPE:
            self._suspects.pop(shape, None)
            return
        rank, whole = split_prefix(line)
        if planned := re.search(r"Config param steps: (\d{1,18})", whole):
            self.planned_steps = int(planned[1])
        step = _step_in(whole) if shape in self._steps else None
        if step and step.loss is not None and not math.isfinite(step.loss):
            self._record(self._catalogue[_NAN_SIGNATURE], {}, number, rank, whole[:_LONGEST_MESSAGE])
        settled = False
        for signature in self._suspects[shape]:
            is_context = signature.role == "context"
            if settled and not is_context:
                continue
            message = _excerpt(whole, signature)
            values = signature.match(message)
            if values is not None and (is_context or not self._catalogue.harmless.search(message)):
                self._record(signature, values, number, rank, message)
                settled = settled or not is_context

    def _record(
        self, signature: Signature, values: dict[str, str], number: int, rank: int | None, message: str
    ) -> None:
        self._counts[signature.id] += 1
        key = (signature.id, signature.title.format_map(values))
        if key not in self.sightings:
            if self._variants[signature.id] >= _MOST_VARIANTS:
                return
            self._variants[signature.id] += 1
            self.sightings[key] = Sighting(signature, values, number, rank, message)
        sighting = self.sightings[key]
        sighting.count += 1
        sighting.last_line = number
        if rank is not None:
            sighting.ranks.add(rank)

    def _note_last_step(self, shapes: list[bytes], lines: list[str], first: int) -> None:
        for index in reversed(range(len(shapes))):
            if shapes[index] in self._steps:
                rank, message = split_prefix(lines[index])
                if step := _step_in(message):
                    self.last_step, self.last_step_line, self.last_step_rank = step, first + index, rank
                    return


def _step_in(message: str) -> Step | None:
    record = parse_metrics_record(message) if message.startswith("{") else parse_step(message)
    return record if isinstance(record, Step) else None


def _excerpt(message: str, signature: Signature) -> str:
    """The start of a long message and the part around the signature's text, so that patterns stay quick."""
    if len(message) <= _LONGEST_MESSAGE:
        return message
    place = max(map(message.find, signature.text))
    if place < _LONGEST_MESSAGE // 2:
        return message[:_LONGEST_MESSAGE]
    return f"{message[:80]} ... {message[place - 200 : place + 400]}"
