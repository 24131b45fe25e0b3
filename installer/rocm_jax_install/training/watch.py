"""Follows one attempt: reads the ranks' lines as they come, and has them save when they must stop."""

import collections
import contextlib
import json
import math
import re
import signal
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from rocm_jax_install.base import console, process
from rocm_jax_install.base.errors import Interrupted
from rocm_jax_install.cluster.launchers.base import Launcher
from rocm_jax_install.cluster.session import Node, Session
from rocm_jax_install.logs.steps import Step, parse_evaluation, parse_step
from rocm_jax_install.training.hangs import HangWatch
from rocm_jax_install.training.mllog import ResultLog
from rocm_jax_install.training.progress import Progress
from rocm_jax_install.training.ranks import EVENT_MARK
from rocm_jax_install.training.recipe import Recipe
from rocm_jax_install.training.recorder import Recorder

_CPU_BACKEND = re.compile(r"Jax Backend: cpu\b")
_RESTORING = re.compile(r"restoring from this run's directory step (\d+)")
# From 0.2.5, MaxText crashes where a save fails.
_STOPPED = re.compile(r"(?:Training stopped: |RuntimeError: (?=Checkpointing failed))(.*)")
_LONGEST_SAVE_SECONDS = 600
# MaxText's ranks agree within a few seconds on the step at which they save.
_AGREEMENT_SECONDS, _AGREEMENT_STEPS = 60, 10
# For the other ranks to follow one that has left the training loop, and for a save to end.
_EXIT_SECONDS = 60

# Gets each line of each node, without colours and secrets. Text that it returns ends the run as a failure.
OnLine = Callable[[Node, str], str | None]


class Watch:
    def __init__(
        self,
        recipe: Recipe,
        logs: Sequence[Path],
        recorder: Recorder,
        on_line: OnLine | None,
        mllog: ResultLog | None,
        hangs: HangWatch,
    ) -> None:
        self.hangs = hangs
        self._recorder, self._on_line, self._mllog = recorder, on_line, mllog
        self._target_loss = recipe.target_loss
        self._logs = [log.open("w", encoding="utf-8", buffering=1) for log in logs]
        self._secrets, self._on_gpus = recipe.secrets, recipe.on_gpus
        self.progress = Progress(recipe.planned_steps, recipe.checkpoints)
        self._variables: dict[int, dict[str, str]] = collections.defaultdict(dict)
        self._restored: int | None = None
        self.first: Step | None = None
        self.last: Step | None = None
        # The rank whose line made us end the run.
        self.objected_to: int | None = None
        self.diverged_at: int | None = None
        self.nan_reason: str | None = None
        self.found_bad_checkpoint = False
        self.reached_target_at: int | None = None
        # MaxText's reason, for each rank that left the training loop early, and when the first one did.
        self.stops: dict[int, str] = {}
        self.stopped_at: float | None = None

    def close(self) -> None:
        self.progress.show_the_rest()
        for log in self._logs:
            log.close()

    def take(self, node: Node, stream: str, line: str) -> str | None:
        if stream == "stack":
            self.hangs.note_stack(node, line)
            return None
        self.hangs.note_line(line)
        text, mark, event = line.partition(EVENT_MARK)
        objection = self._take_line(node, text) if text or not mark else None
        if mark:
            with contextlib.suppress(ValueError):
                objection = self._take_event(node, *json.loads(event)) or objection
        if objection and self.objected_to is None:
            self.objected_to = node.rank
        return objection

    def _take_event(self, node: Node, kind: str, value: Any) -> str | None:
        """What `in_venv/start.py` and its patches report."""
        if kind == "variable":
            self._variables[node.rank].update([value])
        elif kind == "variables-end":
            self._recorder.variables(node, self._variables.pop(node.rank, {}))
        elif kind == "progress":
            self.hangs.note_progress()
        elif kind == "evaluation-before":
            self.progress.evaluation_before(value)
        elif kind == "first-batch" and self._mllog:
            self._mllog.start()
        elif kind == "evaluation" and node.rank == 0:
            self._take_evaluation(*value)
        elif kind == "warning" and node.rank == 0:
            console.warn(value)
        elif kind == "nan-weights" and self.diverged_at is None:
            self.diverged_at, self.nan_reason = value + 1, f"The weights became NaN at step {value}"
        elif kind == "bad-checkpoint" and self._restored is not None:
            self.found_bad_checkpoint = True
            return f"found that the checkpoint of step {self._restored} {value}"
        return None

    def _take_evaluation(self, step: int, loss: float) -> None:
        if self._mllog and math.isfinite(loss):
            self._mllog.evaluation(step, loss)
        if self._target_loss and loss <= self._target_loss:
            self.reached_target_at = step

    def _take_line(self, node: Node, line: str) -> str | None:
        if self._secrets:
            line = console.plain(line, self._secrets)
        self._logs[node.rank].write(line + "\n")
        objection = self._on_line(node, line) if self._on_line else None
        if restoring := _RESTORING.search(line):
            self._restored = int(restoring[1])
        if stopped := _STOPPED.search(line):
            self.stops.setdefault(node.rank, stopped[1])
            self.stopped_at = self.stopped_at or time.monotonic()
        if self._on_gpus and _CPU_BACKEND.search(line):
            return "is running on the CPU, not on its GPUs"
        self.progress.note(node.rank, line)
        if evaluation := parse_evaluation(line):
            self.progress.evaluation(evaluation)
        if step := parse_step(line):
            return self._take_step(node, step, line) or objection
        return objection

    def _take_step(self, node: Node, step: Step, line: str) -> str | None:
        if not self.first:
            self.first = step
            self._recorder.first_step(step.step, self._restored)
        if not self.last or step.step > self.last.step:
            self.last = step
            self.progress.step(node.rank, step, line)
        if not step.finite and (self.diverged_at is None or step.step <= self.diverged_at):
            self.diverged_at = step.step
            what = f"a loss or a speed that is not a number, at step {step.step}"
            self.nan_reason = f"Rank {node.rank} ({node.name}) reported {what}"
        return "diverged" if self.diverged_at is not None and step.step >= self.diverged_at else None


class Stopper:
    """On a signal, a scheduler's warning or a near time limit, has the ranks save a checkpoint and exit."""

    def __init__(self, session: Session, launcher: Launcher, watch: Watch, recipe: Recipe) -> None:
        self._session, self._launcher, self._watch, self._recipe = session, launcher, watch, recipe
        self._asked: tuple[float, int] | None = None
        # The time that is kept for the last save, and when to ask next how much is left.
        self._margin, self._next_look = 0.0, float("inf")
        if recipe.keeps_checkpoints and (left := launcher.seconds_left()) is not None:
            self._margin = min(_LONGEST_SAVE_SECONDS, left / 4)
            self._next_look = time.monotonic() + self._margin / 10
        self.signal: int | None = None
        self.out_of_time = False

    @contextlib.contextmanager
    def taking_signals(self) -> Iterator[None]:
        """A first signal asks for a save. A second Ctrl-C does not wait for it."""

        def note(number: int, _frame: object) -> None:
            if number == signal.SIGUSR1:
                self.out_of_time = True
            elif self.signal is None:
                self.signal = number
            elif number == signal.SIGINT:
                raise Interrupted(number)

        numbers = [each for each in process.STOP_SIGNALS if signal.getsignal(each) != signal.SIG_IGN]
        if self._launcher.scheduler:
            # Slurm's --signal=B:USR1@SECONDS is the usual way to choose the margin.
            numbers.append(signal.SIGUSR1)
        earlier = {each: signal.signal(each, note) for each in numbers if self._recipe.saves_on_sigterm}
        try:
            yield
        finally:
            for number, handler in earlier.items():
                signal.signal(number, handler)

    def _cause(self) -> str | None:
        # A time limit can change while the job runs.
        if not self.out_of_time and time.monotonic() > self._next_look:
            left = self._launcher.seconds_left()
            self.out_of_time = left is not None and left <= self._margin
            self._next_look = time.monotonic() + self._margin / 10
        if self.signal:
            return f"Got {signal.Signals(self.signal).name}"
        if self._session.warned:
            return "The nodes got SIGTERM"
        return "The time limit is near" if self.out_of_time else None

    def should_end(self) -> str | None:
        now, watch = time.monotonic(), self._watch
        if (cause := self._cause()) and not self._asked:
            if not (self._recipe.saves_on_sigterm and watch.last):
                return "was stopped"
            again = " Ctrl-C again stops at once." if self.signal == signal.SIGINT else ""
            console.say(f"{cause}: saving a checkpoint.{again}")
            self._session.signal(signal.SIGTERM)
            self._asked = (now, watch.last.step)
        if self._asked and watch.last and not watch.stops:
            seconds, steps = now - self._asked[0], watch.last.step - self._asked[1]
            if seconds > _AGREEMENT_SECONDS and steps > _AGREEMENT_STEPS:
                return "was stopped, as it did not save when asked"
        if watch.stopped_at and not self._asked and now - watch.stopped_at > _EXIT_SECONDS:
            return "did not exit after training had stopped"
        return watch.hangs.should_end()
