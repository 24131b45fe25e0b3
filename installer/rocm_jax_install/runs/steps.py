"""The steps of a run over all its attempts: each step once, from the attempt whose work was kept."""

import array
import collections
import math
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from rocm_jax_install.logs.reading import split_prefix, strip_colours
from rocm_jax_install.logs.steps import Evaluation, Step, parse_evaluation, parse_metrics_record, parse_step
from rocm_jax_install.runs.find import AttemptLogs, Run

# A NumPy table with a row for each step, in order. A figure that a step lacks is NaN.
Steps: TypeAlias = Any
_COLUMNS = np.dtype([(name, float) for name in ("step", "loss", "seconds", "tflops", "tokens")])

# A restart compiles again, and MaxText times the two steps after that wrongly.
_RESTART_WARM_UP = 3
# Ranks that share a file wait for each other at every step, so their lines lie no further apart.
_RANK_SKEW = 2
# From `srun --label`.
_LATER_TASK = re.compile(r" *[1-9]\d{0,5}: ")
# MaxText prints three decimals.
_ENDS_IN_SHORT_LOSS = re.compile(r"(?:\b|eval_)loss[:=] ?\d*(?:\.\d{0,2})?$")
_HAS_FULL_LOSS = re.compile(r"loss[:=] ?\d+\.\d{3}")


@dataclass(frozen=True)
class AttemptSteps:
    kept: Steps
    # Those after its last checkpoint, which a later attempt trains again.
    lost: Steps
    first_step: int | None
    last_step: int | None


@dataclass(frozen=True)
class History:
    steps: Steps
    evaluations: list[Evaluation]
    attempts: list[AttemptSteps]
    # The first of those with a figure that is NaN or infinite.
    not_finite: Step | Evaluation | None
    # What was left out of the latest attempt's log, and why.
    remarks: list[str]


def read_history(run: Run, on_block: Callable[[AttemptLogs, bytes], None]) -> History:
    """Reads the first rank's log of each attempt. `on_block` sees its text on the way."""

    def blocks_of(attempt: AttemptLogs) -> Iterator[bytes]:
        for block in attempt.logs[0].blocks() if attempt.logs else ():
            on_block(attempt, block)
            yield block

    logged = [_LoggedSteps(blocks_of(attempt)) for attempt in run.attempts]
    starts = [_start_of(attempt, log) for attempt, log in zip(run.attempts, logged, strict=True)]
    attempts: list[AttemptSteps] = []
    evaluations: list[Evaluation] = []
    not_finite: Step | Evaluation | None = None
    for index, log in enumerate(logged):
        next_start = min((start for start in starts[index + 1 :] if start is not None), default=math.inf)
        steps = log.table()
        if any(len(earlier.kept) for earlier in attempts):
            for speed in ("seconds", "tflops", "tokens"):
                steps[speed][:_RESTART_WARM_UP] = math.nan
        kept, lost = np.split(steps, [np.searchsorted(steps["step"], next_start)])
        attempts.append(AttemptSteps(kept, lost, starts[index], log.last_step))
        evaluations += [each for each in log.evaluations if (each.step or 0) < next_start]
        if log.not_finite and (log.not_finite.step or 0) < next_start:
            not_finite = not_finite or log.not_finite
    steps = np.concatenate([each.kept for each in attempts]) if attempts[1:] else attempts[0].kept
    return History(steps, evaluations, attempts, not_finite, logged[-1].remarks())


class _LoggedSteps:
    """What one log reports of its lowest rank's last run, as CVS reads only node 0's log of one run."""

    def __init__(self, blocks: Iterable[bytes]) -> None:
        self.not_finite: Step | Evaluation | None = None
        self._rank: int | None = None
        self._is_shared = False
        self._repeats = self._restarts = self._damaged = 0
        self._previous_line = ""
        self._start_again()
        # Each line waits for the next, as the last one may be cut off.
        last_line = ""
        for line in _lines_about_steps(blocks):
            self._read(last_line)
            last_line = line
        self._is_cut_off = _is_cut_off(strip_colours(last_line), self._previous_line)
        if not self._is_cut_off:
            self._read(last_line)

    def table(self) -> Steps:
        return np.frombuffer(self._figures, _COLUMNS)

    @property
    def last_step(self) -> int | None:
        return self._recent[-1].step if self._recent else None

    def remarks(self) -> list[str]:
        remarks = []
        if self._is_shared:
            remarks.append(f"several ranks share this log; the steps of rank {self._rank} are used")
        if self._repeats:
            remarks.append(f"step lines that repeat a step, and count once: {self._repeats}")
        if self._restarts:
            remarks.append(f"the log holds {self._restarts + 1} runs or restarts; the last is used")
        if self._damaged:
            remarks.append(f"step lines that are damaged, and are left out: {self._damaged}")
        if self._is_cut_off:
            remarks.append("the last line is cut off, and is left out")
        return remarks

    def _start_again(self) -> None:
        self.evaluations: list[Evaluation] = []
        self._figures = array.array("d")
        self._recent: collections.deque[Step] = collections.deque(maxlen=_RANK_SKEW + 1)
        self._words_of_last_step = "\n"

    def _read(self, line: str) -> None:
        # Most step lines of a large job are the other ranks', and are known without being parsed.
        if self._rank == 0 and _LATER_TASK.match(line):
            self._is_shared = True
        elif self._rank == 0 and self._words_of_last_step in line:
            self._repeats += 1
        elif found := _figures_in(line):
            self._previous_line = line
            self._take(found, split_prefix(line)[0] or 0)
        elif "completed step:" in line or '"learning/loss"' in line:
            self._damaged += 1

    def _take(self, found: Step | Evaluation, rank: int) -> None:
        if not (self.not_finite or found.finite):
            self.not_finite = found
        if rank != self._rank:
            self._is_shared = self._rank is not None
            if self._rank is not None and rank > self._rank:
                return
            self._rank = rank
            self._start_again()
        if isinstance(found, Evaluation):
            self.evaluations.append(found)
        else:
            self._take_step(found)

    def _take_step(self, step: Step) -> None:
        if self._recent and step.step <= self._recent[-1].step:
            is_late = any((step.step, step.loss) == (each.step, each.loss) for each in self._recent)
            if is_late or step.step == self.last_step:
                self._repeats += 1
                return
            self._restarts += 1
            self._start_again()
        self._recent.append(step)
        self._words_of_last_step = f"completed step: {step.step},"
        figures = (step.step, step.loss, step.seconds, step.tflops_per_device, step.tokens_per_device)
        self._figures.extend([math.nan if figure is None else figure for figure in figures])


def _lines_about_steps(blocks: Iterable[bytes]) -> Iterator[str]:
    for block in blocks:
        end = 0
        while (found := block.find(b"step", end)) >= 0:
            start, end = block.rfind(b"\n", 0, found) + 1, block.find(b"\n", found)
            yield block[start:end].decode()


def _figures_in(line: str) -> Step | Evaluation | None:
    """As in CVS, the steps at which the profiler starts and stops are left out."""
    if "completed step" in line:
        return parse_step(strip_colours(line))
    if '"step"' in line:
        return parse_metrics_record(strip_colours(line[line.find("{") :]))
    return parse_evaluation(strip_colours(line)) if "loss" in line else None


def _is_cut_off(line: str, previous_line: str) -> bool:
    """The loss is the last figure that we use, so a line with a whole loss is whole enough."""
    if not _HAS_FULL_LOSS.search(previous_line):
        return False
    if "completed step:" not in line:
        return bool(parse_evaluation(line) and _ENDS_IN_SHORT_LOSS.search(line))
    step = parse_step(line)
    if step is None or step.loss is None:
        return True
    return line.count("loss") == 1 and bool(_ENDS_IN_SHORT_LOSS.search(line))


def _start_of(attempt: AttemptLogs, log: _LoggedSteps) -> int | None:
    """Where the attempt took up the run, or is about to."""
    steps, record = log.table(), attempt.record
    if len(steps):
        return int(steps["step"][0])
    if record and record.resumed_from is not None and not record.ending:
        return record.resumed_from + 1
    return record.first_step if record else None
