"""Reads what one training log or metrics file says, in a single pass."""

import collections
import math
import re
from collections.abc import Iterator
from pathlib import Path

from rocm_jax_install.base import console
from rocm_jax_install.bench import sweeps
from rocm_jax_install.bench.rules import ErrorPatterns, Rules
from rocm_jax_install.bench.series import Series
from rocm_jax_install.logs.reading import read_blocks, split_prefix, strip_colours
from rocm_jax_install.logs.steps import Evaluation, Step, parse_evaluation, parse_metrics_record, parse_step

_HEAD_LINES, _TAIL_LINES, _LINE_LENGTH = 300, 1200, 500
_PIECE = 1 << 16
# Ranks that share a file wait for each other at every step, so their lines lie no further apart.
_RANK_SKEW = 2
_SETTING = re.compile(
    r"Config param (model_name|per_device_batch_size|max_target_length|quantization|dtype|steps|hardware)"
    r": ?(\S{0,100})"
)
_SYSTEM = re.compile(r"System Information: (Jax Version|Jaxlib Version|Jax Backend): (\S{1,100})")
_DEVICES = re.compile(r"(Num_devices): (\d{1,9})")
_SAVED = re.compile(r"inished save in *(\d+(?:\.\d+)?) *second")
_LOADED = re.compile(r"/jax/orbax/read\b.{0,400}?time elapsed: *(\d+(?:\.\d+)?) *s")
# MaxText prints three decimals.
_ENDS_IN_SHORT_LOSS = re.compile(r"(?:\b|eval_)loss[:=] ?\d*(?:\.\d{0,2})?$")
_HAS_FULL_LOSS = re.compile(r"loss[:=] ?\d+\.\d{3}")


class RunLog:
    """CVS reads node 0's log of one run. This picks the same steps out of a log that holds more."""

    def __init__(self, source: Path | str, rules: Rules) -> None:
        self._rules = rules
        self.series = Series(rules)
        self.settings: dict[str, str] = {}
        self.error: str | None = None
        self.not_finite: str | None = None
        self.save_seconds: float | None = None
        self.load_seconds: float | None = None
        self.last_step: int | None = None
        self._head: list[str] = []
        self._tail: collections.deque[str] = collections.deque(maxlen=_TAIL_LINES)
        self._lines = self._repeats = self._restarts = self._damaged = 0
        self._rank: int | None = None
        self._shared = self._cut_off = False
        # A step waits here, as it may be logged again; then the later line counts.
        self._pending: Step | None = None
        self._recent: collections.deque[Step] = collections.deque(maxlen=_RANK_SKEW)
        self._figures_line = ""

        patterns = ErrorPatterns(rules)
        for block, final in _blocks_and_final_line(source):
            self.error = self.error or patterns.search(block)
            lines = block.split("\n")[:-1]
            self._keep_excerpt(lines)
            if final and self._is_cut_off(lines[0]):
                self._cut_off = True
            else:
                self._read_figures(lines)
            self._read_facts(block)
        if self._pending:
            self.series.add(self._pending)
        self.series.finish()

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
        remarks = {
            f"several ranks share this log; the steps of rank {self._rank} are used": self._shared,
            f"step lines that repeat a step, and count once: {self._repeats}": self._repeats,
            f"the log holds {self._restarts + 1} runs or restarts; the last is used": self._restarts,
            f"step lines that are damaged, and are left out: {self._damaged}": self._damaged,
            "the last line is cut off, and is left out": self._cut_off,
        }
        return [text for text, applies in remarks.items() if applies]

    @property
    def excerpt(self) -> str:
        """The whole of a short log, or the two ends of a long one, without secrets."""
        missing = self._lines - len(self._head) - len(self._tail)
        gap = [f"[... {missing:,} lines left out ...]"] if missing else []
        return "\n".join(map(_shortened, [*self._head, *gap, *self._tail]))

    def _keep_excerpt(self, lines: list[str]) -> None:
        self._lines += len(lines)
        room = _HEAD_LINES - len(self._head)
        kept = [line[: 2 * _LINE_LENGTH] for line in lines]
        self._head += kept[:room]
        self._tail += kept[room:]

    def _is_cut_off(self, line: str) -> bool:
        """The loss is the last figure that we use, so a line with a whole loss is whole enough."""
        if "completed step:" not in line and not parse_evaluation(line):
            return False
        step = parse_step(line)
        damaged = _ENDS_IN_SHORT_LOSS.search(line) if not step or step.loss is not None else True
        lone_loss = not step or step.loss is None or line.count("loss") == 1
        return bool(damaged and lone_loss and _HAS_FULL_LOSS.search(self._figures_line))

    def _read_figures(self, lines: list[str]) -> None:
        for line in lines:
            found: Step | Evaluation | None
            if "completed " in line:
                found = parse_step(line)
            elif "eval" in line and "loss" in line and '"step"' not in line:
                found = parse_evaluation(line)
            elif '"step"' in line:
                found = parse_metrics_record(line[line.find("{") :])
            else:
                continue
            if found:
                self._figures_line = line
                self._take(found, split_prefix(line)[0] or 0, line)
            elif "completed step:" in line or '"learning/loss"' in line:
                self._damaged += 1

    def _take(self, found: Step | Evaluation, rank: int, line: str) -> None:
        finite = found.finite if isinstance(found, Step) else math.isfinite(found.loss)
        if not finite and not self.not_finite:
            bad_loss = found.loss is not None and not math.isfinite(found.loss)
            kind = "the loss" if isinstance(found, Step) else "the evaluation loss"
            what = f"{kind} is {found.loss}" if bad_loss else "the throughput is not a finite number"
            self.not_finite = what if found.step is None else f"{what} at step {found.step}"
        if rank != self._rank:
            self._shared = self._rank is not None
            if self._rank is not None and rank > self._rank:
                return
            self._rank = rank
            self._start_again()
        if isinstance(found, Evaluation):
            self.series.add_evaluation(found)
            return
        # CVS leaves out the steps at which the profiler starts and stops.
        if "completed profiler" in line:
            self.last_step = found.step
            return
        pending = self._pending
        if pending and found.step > pending.step:
            self.series.add(pending)
            self._recent.append(pending)
        elif pending and found.step == pending.step:
            self._repeats += 1
        elif pending and any((found.step, found.loss) == (old.step, old.loss) for old in self._recent):
            self._repeats += 1
            return
        elif pending:
            self._restarts += 1
            self._start_again()
        self._pending, self.last_step = found, found.step

    def _start_again(self) -> None:
        self.series, self._pending = Series(self._rules), None
        self._recent.clear()

    def _read_facts(self, block: str) -> None:
        for mark, pattern in (
            ("Config param ", _SETTING),
            ("System Inf", _SYSTEM),
            ("Num_devices", _DEVICES),
        ):
            if mark in block:
                self.settings.update(pattern.findall(block))
        if "inished save in" in block and (saves := _SAVED.findall(block)):
            self.save_seconds = float(saves[-1])
        if "/jax/orbax/read" in block and (loads := _LOADED.findall(block)):
            self.load_seconds = max(self.load_seconds or 0.0, *map(float, loads))


def _shortened(line: str) -> str:
    # Secrets go first: half of one would no longer be recognised.
    plain = console.plain(line)
    return plain if len(line) <= _LINE_LENGTH else f"{plain[:_LINE_LENGTH]} [...]"


def _pieces(source: Path | str) -> Iterator[str]:
    """Smaller blocks: several copies are made of each, and the plots need most of the memory."""
    for block in read_blocks(source):
        start = 0
        while start < len(block):
            end = block.find("\n", start + _PIECE) + 1 or len(block)
            yield block[start:end]
            start = end


def _blocks_and_final_line(source: Path | str) -> Iterator[tuple[str, bool]]:
    """Blocks without colours. The log's last line comes by itself, marked True."""
    held = ""
    for block in _pieces(source):
        block = held + strip_colours(block)
        start = block.rfind("\n", 0, -1) + 1
        held = block[start:]
        yield block[:start], False
    if held:
        yield held, True
