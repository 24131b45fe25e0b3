"""What the terminal shows of an attempt as it trains: its steps, evaluations and saves."""

import collections
import math
import re
import time
from pathlib import Path
from typing import NamedTuple

from rocm_jax_install.base import console
from rocm_jax_install.base.text import format_duration
from rocm_jax_install.logs.steps import Evaluation, Step
from rocm_jax_install.runs.checkpoints import saved_steps

_STEPS_AVERAGED = 50
# The tokens that count towards a step's loss, on all devices together.
_TARGETS = re.compile(r", total_weights: (\d+)")
_DEVICES = re.compile(r"Num_devices: (\d+)")
_RATE = re.compile(r"Learning rate: (\d\.\d+e[-+]\d+)")


class _Arrival(NamedTuple):
    step: int
    time: float
    targets: int


class Progress:
    """Times steps by our own clock. MaxText times their dispatch, which runs ahead of the work."""

    def __init__(self, planned_steps: int | None, checkpoints: Path | None) -> None:
        self._planned, self._checkpoints = planned_steps, checkpoints
        self._saved = set(saved_steps(checkpoints))
        self._arrivals = collections.deque[_Arrival](maxlen=_STEPS_AVERAGED + 1)
        # MaxText logs a step only after the evaluation that follows it.
        self._waiting: list[Evaluation] = []
        self._devices: int | None = None
        # By rank: that of the step which it is about to log.
        self._rates: dict[int, str] = {}
        self._loss_before: float | None = None
        self._last_evaluation: Evaluation | None = None

    def note(self, rank: int, line: str) -> None:
        if devices := _DEVICES.search(line):
            self._devices = int(devices[1])
        elif rate := _RATE.search(line):
            self._rates[rank] = rate[1]

    def step(self, rank: int, step: Step, line: str) -> None:
        targets = _TARGETS.search(line)
        self._arrivals.append(_Arrival(step.step, time.monotonic(), int(targets[1]) if targets else 0))
        parts = [self._heading(step.step)]
        if step.loss is not None:
            parts.append(f"loss {step.loss:7.3f}")
        if rank in self._rates:
            parts.append(f"rate {self._rates[rank]}")
        console.say("  ".join([*parts, *self._speed()]))
        self.show_the_rest(step.step)

    def evaluation_before(self, loss: float) -> None:
        if self._loss_before is None:
            self._loss_before = loss
            console.say(f"Before the first step, the evaluation loss is {loss:.3f}.")

    def evaluation(self, evaluation: Evaluation) -> None:
        """Every rank reports it, and a running average has no step."""
        latest = self._last_evaluation.step if self._last_evaluation else None
        if evaluation.step is None or (latest is not None and evaluation.step <= latest):
            return
        self._last_evaluation = evaluation
        self._waiting.append(evaluation)
        if self._arrivals:
            self.show_the_rest(self._arrivals[-1].step)

    def show_the_rest(self, up_to: float = math.inf) -> None:
        """The evaluations and the whole checkpoints, up to that step, that have not been shown."""
        while self._waiting and (step := self._waiting[0].step or 0) <= up_to:
            console.say(f"{self._heading(step)}  evaluation loss {self._waiting.pop(0).loss:7.3f}")
        for step in saved_steps(self._checkpoints):
            if step <= up_to and step not in self._saved:
                self._saved.add(step)
                console.say(f"Saved the checkpoint of step {step}.")

    def evaluation_losses(self) -> dict[str, float]:
        """For the attempt's record, whose JSON has no NaN."""
        losses = {"evaluation_loss_before": self._loss_before}
        if self._last_evaluation and self._arrivals and self._last_evaluation.step == self._arrivals[-1].step:
            losses["evaluation_loss_after"] = self._last_evaluation.loss
        return {name: loss for name, loss in losses.items() if loss is not None and math.isfinite(loss)}

    def _heading(self, step: int) -> str:
        return f"step {step:>4} of {self._planned}" if self._planned else f"step {step:>4}"

    def _speed(self) -> list[str]:
        first, *later = self._arrivals
        if not later or later[-1].time <= first.time:
            return []
        seconds, parts = (later[-1].time - first.time) / (later[-1].step - first.step), []
        if self._devices and (targets := sum(each.targets for each in later) / len(later)):
            parts.append(f"{targets / seconds / self._devices:9,.0f} tokens/s/device")
        parts.append(f"{seconds:7.3f} s/step")
        if self._planned and (left := self._planned - 1 - later[-1].step) > 0:
            parts.append(f"{format_duration(left * seconds)} left")
        return parts
