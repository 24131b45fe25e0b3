"""Follows one attempt: reads the ranks' lines as they come, and has them save when they must stop."""

import contextlib
import json
import re
import signal
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TextIO

from rocm_jax_install.base import console, process
from rocm_jax_install.base.errors import Interrupted
from rocm_jax_install.base.redact import secret_values
from rocm_jax_install.cluster.launchers.base import Launcher
from rocm_jax_install.cluster.session import Node, Session
from rocm_jax_install.logs.steps import Step, parse_evaluation, parse_step
from rocm_jax_install.training.ranks import VARIABLE_MARK
from rocm_jax_install.training.recipe import Recipe

_CPU_BACKEND = re.compile(r"Jax Backend: cpu\b")
_RESTORING = re.compile(r"restoring from this run's directory step (\d+)")
_STOPPED = re.compile(r"Training stopped: (.*)")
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
        logs: Sequence[TextIO],
        on_line: OnLine | None,
        on_variables: Callable[[Node, Mapping[str, str]], None],
        on_first_step: Callable[[], None],
        quiet: bool,
    ) -> None:
        self._on_variables, self._on_first_step = on_variables, on_first_step
        self._variables: dict[int, dict[str, str]] = {}
        self._recipe, self._logs, self._on_line, self._quiet = recipe, logs, on_line, quiet
        self._secrets = secret_values({key: str(value) for key, value in recipe.effective.items()})
        self._evaluated = -1
        self.first: Step | None = None
        self.last: Step | None = None
        self.restored: int | None = None
        self.objected = False
        # For each rank that left the training loop early: MaxText's reason, and the time.
        self.stops: dict[int, tuple[str, float]] = {}

    def is_progress(self, line: str) -> bool:
        """Once steps have begun, a stuck job's warnings must not count."""
        return not self.last or bool(parse_step(line) or parse_evaluation(line))

    def take(self, node: Node, _stream: str, line: str) -> str | None:
        objection = self._read(node, line)
        self.objected |= bool(objection)
        return objection

    def _read(self, node: Node, line: str) -> str | None:
        before, mark, entry = line.partition(VARIABLE_MARK)
        if mark:
            self._take_variable(node, entry)
            if not (line := before):
                return None
        line = console.plain(line, self._secrets) if self._secrets else line
        self._logs[node.rank].write(line + "\n")
        objection = self._on_line(node, line) if self._on_line else None
        if restoring := _RESTORING.search(line):
            self.restored = int(restoring[1])
        if stopped := _STOPPED.search(line):
            self.stops.setdefault(node.rank, (stopped[1], time.monotonic()))
        if self._recipe.on_gpus and _CPU_BACKEND.search(line):
            return "is running on the CPU, not on its GPUs"
        if (evaluation := parse_evaluation(line)) and (evaluation.step or -1) > self._evaluated:
            self._evaluated = evaluation.step or 0
            self._say(f"step {evaluation.step:>4}  evaluation loss {evaluation.loss:7.3f}")
        if step := parse_step(line):
            if not self.last or step.step > self.last.step:
                self.first, self.last = self.first or step, step
                self._show(step)
                if step is self.first:
                    self._on_first_step()
            if not step.finite:
                return f"reported a loss or a speed that is not a number, at step {step.step}"
        return objection

    def _take_variable(self, node: Node, entry: str) -> None:
        if entry == "null":
            self._on_variables(node, self._variables.pop(node.rank, {}))
        else:
            with contextlib.suppress(ValueError):
                self._variables.setdefault(node.rank, {}).update([json.loads(entry)])

    def _say(self, text: str) -> None:
        if not self._quiet:
            console.say(text)

    def _show(self, step: Step) -> None:
        parts = [f"step {step.step:>4}"]
        parts += [f"loss {step.loss:7.3f}"] if step.loss is not None else []
        parts += [f"{step.tokens_per_device:9,.0f} tokens/s/device"] if step.tokens_per_device else []
        parts += [f"{step.seconds:8.3f} s"] if step.seconds is not None else []
        self._say("  ".join(parts))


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
        # Slurm's --signal=B:USR1@SECONDS is the usual way to choose the margin.
        numbers += [signal.SIGUSR1] * bool(self._launcher.scheduler)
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
            again = " Ctrl-C again stops at once." * (self.signal == signal.SIGINT)
            console.say(f"{cause}: saving a checkpoint.{again}")
            self._session.signal(signal.SIGTERM)
            self._asked = (now, watch.last.step)
        if self._asked and watch.last and not watch.stops:
            seconds, steps = now - self._asked[0], watch.last.step - self._asked[1]
            if seconds > _AGREEMENT_SECONDS and steps > _AGREEMENT_STEPS:
                return "was stopped, as it did not save when asked"
        if (
            watch.stops
            and not self._asked
            and now - min(at for _, at in watch.stops.values()) > _EXIT_SECONDS
        ):
            return "did not exit after training had stopped"
        return None
