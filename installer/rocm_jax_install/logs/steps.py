"""The one parser of MaxText's step and evaluation lines, from 2023 on, and of its metrics file.

A line may carry any prefix or colours. `nan` and `inf` are kept: callers must see them.
"""

import json
import math
import re
from dataclasses import dataclass
from typing import Literal, NamedTuple


@dataclass(frozen=True, slots=True)
class Step:
    """One training step. A figure that the line does not hold is None."""

    step: int
    seconds: float | None = None
    loss: float | None = None
    tflops_per_device: float | None = None
    tokens_per_device: float | None = None

    @property
    def finite(self) -> bool:
        return math.isfinite((self.loss or 0) + (self.tflops_per_device or 0) + (self.tokens_per_device or 0))


@dataclass(frozen=True, slots=True)
class Evaluation:
    """An evaluation loss. `step` is the training step before it, which a running average does not name."""

    step: int | None
    loss: float

    @property
    def finite(self) -> bool:
        return math.isfinite(self.loss)


Phase = Literal["start-up", "compiling", "training", "saving"]


class Moment(NamedTuple):
    """A line of a log, with how far the run had come there. `phase` is None until the log shows a run."""

    line: int = 0
    step: Step | None = None
    phase: Phase | None = None


_NUMBER = r"[-+]?(?:\d+(?:\.\d+)?(?:[eE][-+]?\d+)?|(?i:nan|inf(?:inity)?))"
_STEP = re.compile(r"completed (?:profiler activation/deactivation )?step: ?(\d{1,18}),")
# The comma keeps `loss` apart from `lm_loss`. The 2023 name `TFLOP/s` was per device already.
_FIELD = re.compile(rf", ?(seconds|loss|TFLOP/s|Tokens/s)(?:/device)?: ?({_NUMBER})")
_EVALUATION = re.compile(
    r"(?:Completed eval after train step (\d{1,18}), loss="
    r"|average loss after step=(\d{1,18}):.{0,200}?\beval_loss="
    rf"|Completed eval step: \d+,.{{0,200}}?\bloss[=:] ?)({_NUMBER})"
)


def parse_step(line: str) -> Step | None:
    """The training step that a log line reports, if any."""
    opening = _STEP.search(line)
    if not opening:
        return None
    # Ranks that share a file can run two lines together; the first one's figures win.
    fields = {name: float(value) for name, value in reversed(_FIELD.findall(line, opening.end() - 1))}
    if not fields:
        return None
    return Step(
        int(opening[1]),
        fields.get("seconds"),
        fields.get("loss"),
        fields.get("TFLOP/s"),
        fields.get("Tokens/s"),
    )


def parse_evaluation(line: str) -> Evaluation | None:
    """The evaluation loss that a log line reports, if any."""
    found = _EVALUATION.search(line)
    if not found:
        return None
    step = found[1] or found[2]
    return Evaluation(None if step is None else int(step), float(found[3]))


def parse_metrics_record(line: str) -> Step | Evaluation | None:
    """One line of the file that MaxText's `metrics_file` option names."""
    try:
        record = json.loads(line, parse_int=float)
    except (ValueError, RecursionError):
        return None
    if not isinstance(record, dict):
        return None
    figures = {name: value for name, value in record.items() if isinstance(value, float)}
    if not math.isfinite(figures.get("step", math.nan)):
        return None
    step = int(figures["step"])
    if "eval/avg_loss" in figures:
        return Evaluation(step, figures["eval/avg_loss"])
    if "learning/loss" not in figures:
        return None
    return Step(
        step,
        figures.get("perf/step_time_seconds"),
        figures["learning/loss"],
        figures.get("perf/per_device_tflops_per_sec"),
        figures.get("perf/per_device_tokens_per_sec"),
    )
