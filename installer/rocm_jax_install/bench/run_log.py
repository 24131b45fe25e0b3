"""Reads what one training log or metrics file says, in a single pass."""

import functools
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import hyperscan

from rocm_jax_install.bench import sweeps
from rocm_jax_install.bench.excerpt import Excerpt
from rocm_jax_install.bench.rules import ErrorPatterns, Rules
from rocm_jax_install.bench.series import Series
from rocm_jax_install.bench.step_picker import StepPicker
from rocm_jax_install.bench.step_rows import rows_and_lines
from rocm_jax_install.logs.reading import split_prefix, strip_colours
from rocm_jax_install.logs.steps import Evaluation, Step, parse_evaluation, parse_metrics_record, parse_step
from rocm_jax_install.logs.verdict import Log, Verdict, judge

# NumPy's cost for each call matters in smaller batches, and memory in larger ones.
_BATCH = 1 << 20
# Where a batch starts with this many step lines in a sample, all its lines are read in bulk.
_SAMPLE, _MANY_STEPS = 1 << 14, 16
_SETTING = re.compile(
    r"Config param (model_name|per_device_batch_size|max_target_length|quantization|dtype|steps|hardware)"
    r": ?(\S{0,100})"
)
_SYSTEM = re.compile(r"System Information: (Jax Version|Jaxlib Version|Jax Backend): (\S{1,100})")
_DEVICES = re.compile(r"(Num_devices): (\d{1,9})")
_SAVED = re.compile(r"inished save in *(\d+(?:\.\d+)?) *second")
_LOADED = re.compile(r"/jax/orbax/read\b.{0,400}?time elapsed: *(\d+(?:\.\d+)?) *s")
_FACT_MARKS = (
    _SETTING.pattern.partition(":")[0] + ":",
    *("System Information: Jax", "Num_devices: ", "inished save in", "/jax/orbax/read"),
)
_FIGURE_MARKS = ("completed (step|profiler)", "Completed eval", "average loss after step", '"step"')
_FIRST_TASK = re.compile(rb"\n( *0: ).{0,300}completed step")
# MaxText prints three decimals.
_ENDS_IN_SHORT_LOSS = re.compile(r"(?:\b|eval_)loss[:=] ?\d*(?:\.\d{0,2})?$")
_HAS_FULL_LOSS = re.compile(r"loss[:=] ?\d+\.\d{3}")


class RunLog:
    """The figures in the first node's log of one attempt, and the verdict on it with the `others`.

    `series` goes on from `earlier`, and ends before the step `until`, where the next attempt began.
    """

    def __init__(
        self,
        source: Path | str,
        rules: Rules,
        others: Sequence[Path] = (),
        planned_steps: int | None = None,
        earlier: Series | None = None,
        until: float = math.inf,
    ) -> None:
        self.settings: dict[str, str] = {}
        self.error: str | None = None
        self.save_seconds: float | None = None
        self.load_seconds: float | None = None
        self.ends = Excerpt()
        self._damaged, self._cut_off, self._prints_full_loss = 0, False, False
        self._patterns = ErrorPatterns(rules)
        self._picker = picker = StepPicker(earlier or Series(rules), until)
        self._log, self._others, self._planned_steps = Log(source), others, planned_steps

        for data, is_last_line in _batches(self._log.utf8_blocks()):
            self.ends.add(data)
            candidates = self._search(data)
            if is_last_line and self._is_cut_off(strip_colours(data[:-1].decode())):
                self._cut_off = True
                continue
            for found in rows_and_lines(candidates) if candidates else ():
                if isinstance(found, str):
                    self._read_figures(found)
                elif len(found):
                    self._prints_full_loss = True
                    picker.take_rows(found)
        self._log.read()
        picker.finish()
        self.series, self.lost = picker.series, picker.lost
        self.not_finite, self.last_step = picker.not_finite, picker.last_step
        if until == math.inf:
            self.series.finish()

    @functools.cached_property
    def verdict(self) -> Verdict:
        """Only this reads the other ranks' logs."""
        return judge([self._log, *self._others], planned_steps=self._planned_steps)

    @property
    def shape(self) -> sweeps.Shape:
        quantization = self.settings.get("quantization")
        precision = None
        if quantization and "fp8" in quantization.lower():
            precision = "fp8"
        elif quantization is not None and quantization.lower().rpartition(".")[2] in ("", "none"):
            precision = "bf16" if "bfloat16" in self.settings.get("dtype", "bfloat16").lower() else None
        length = self.whole_setting("max_target_length")
        batch_size = sweeps.positive_number(self.settings.get("per_device_batch_size"))
        return sweeps.Shape(batch_size, precision, length)

    def whole_setting(self, name: str) -> int | None:
        value = sweeps.positive_number(self.settings.get(name))
        return value if isinstance(value, int) else None

    @property
    def versions(self) -> dict[str, str]:
        names = {"jax": "Jax Version", "jaxlib": "Jaxlib Version"}
        return {name: self.settings[key] for name, key in names.items() if key in self.settings}

    @property
    def remarks(self) -> list[str]:
        """What was left out, and why."""
        picker = self._picker
        remarks = {
            f"several ranks share this log; the steps of rank {picker.rank} are used": picker.shared,
            f"step lines that repeat a step, and count once: {picker.repeats}": picker.repeats,
            f"the log holds {picker.restarts + 1} runs or restarts; the last is used": picker.restarts,
            f"step lines that are damaged, and are left out: {self._damaged}": self._damaged,
            "the last line is cut off, and is left out": self._cut_off,
        }
        return [text for text, applies in remarks.items() if applies]

    @property
    def excerpt(self) -> str:
        return self.ends.text(self._log.scan.lines)

    def _is_cut_off(self, line: str) -> bool:
        """The loss is the last figure that we use, so a line with a whole loss is whole enough."""
        if "completed step:" not in line and not parse_evaluation(line):
            return False
        step = parse_step(line)
        damaged = _ENDS_IN_SHORT_LOSS.search(line) if not step or step.loss is not None else True
        lone_loss = not step or step.loss is None or line.count("loss") == 1
        return bool(damaged and lone_loss and self._prints_full_loss)

    def _read_figures(self, line: str) -> None:
        if found := figures_in(line):
            self._prints_full_loss = bool(_HAS_FULL_LOSS.search(line))
            self._picker.take(found, split_prefix(line)[0] or 0, profiled="completed profiler" in line)
        elif "completed step:" in line or '"learning/loss"' in line:
            self._damaged += 1

    def _search(self, data: bytes) -> bytes:
        """One pass for facts and error patterns. Returns the lines that may hold figures."""
        all_lines = data.count(b"completed step", 0, _SAMPLE) >= _MANY_STEPS
        marks = _FACT_MARKS if all_lines else _FACT_MARKS + _FIGURE_MARKS
        matches: list[tuple[int, int]] = []
        database = _database(marks, self._patterns.simple or ())
        database.scan(data, lambda number, _start, end, *_: matches.append((number, end)))
        may_match = self._patterns.simple is None or any(number >= len(marks) for number, _ in matches)
        if may_match and not self.error:
            self.error = self._patterns.search(strip_colours(data.decode()))
        facts = _lines_at(data, (end for number, end in matches if number < len(_FACT_MARKS)))
        self._read_facts(strip_colours(facts.decode()))
        if all_lines:
            return self._without_other_ranks(data)
        return _lines_at(data, (end for number, end in matches if len(_FACT_MARKS) <= number < len(marks)))

    def _without_other_ranks(self, data: bytes) -> bytes:
        """Once rank 0 is found under `srun --label`, only the verdict needs the other ranks' lines."""
        if self._picker.shared and self._picker.rank == 0 and (label := _FIRST_TASK.search(data)):
            own = (b"\n" + data).split(b"\n" + label[1])[1:]
            return b"".join(label[1] + rest.partition(b"\n")[0] + b"\n" for rest in own)
        return data

    def _read_facts(self, lines: str) -> None:
        for pattern in (_SETTING, _SYSTEM, _DEVICES):
            self.settings.update(pattern.findall(lines))
        if saves := _SAVED.findall(lines):
            self.save_seconds = float(saves[-1])
        if loads := _LOADED.findall(lines):
            self.load_seconds = max(self.load_seconds or 0.0, *map(float, loads))


def figures_in(line: str) -> Step | Evaluation | None:
    """What a line of a log or of a metrics file reports."""
    if "completed " in line:
        return parse_step(strip_colours(line))
    if '"step"' in line:
        return parse_metrics_record(strip_colours(line[line.find("{") :]))
    return parse_evaluation(strip_colours(line)) if "eval" in line and "loss" in line else None


@functools.cache
def _database(marks: tuple[str, ...], error_patterns: tuple[str, ...]) -> hyperscan.Database:
    once = hyperscan.HS_FLAG_CASELESS | hyperscan.HS_FLAG_SINGLEMATCH
    database, expressions = hyperscan.Database(), [each.encode() for each in (*marks, *error_patterns)]
    flags = [0] * len(marks) + [once] * len(error_patterns)
    database.compile(expressions, ids=list(range(len(expressions))), flags=flags)
    return database


def _lines_at(data: bytes, offsets: Iterable[int]) -> bytes:
    """The lines that hold these offsets, each once."""
    lines, end = [], 0
    for offset in sorted(offsets):
        if offset >= end:
            start, end = data.rfind(b"\n", 0, offset) + 1, data.find(b"\n", offset) + 1
            lines.append(data[start:end])
    return b"".join(lines)


def _batches(blocks: Iterable[bytes]) -> Iterator[tuple[bytes, bool]]:
    """The text in larger blocks of whole lines. Its last line comes by itself, marked True."""
    held: list[bytes] = []
    for block in blocks:
        if sum(map(len, held)) >= _BATCH:
            yield b"".join(held), False
            held.clear()
        held.append(block)
    if rest := b"".join(held):
        start = rest.rfind(b"\n", 0, -1) + 1
        yield from ((rest[:start], False), (rest[start:], True))
