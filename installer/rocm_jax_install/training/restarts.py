"""Keeps a training going across time limits, preemption and faults, for as long as another try can help."""

import shlex
import time
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from rocm_jax_install.base import console
from rocm_jax_install.base.errors import Failure, Interrupted
from rocm_jax_install.cluster.hosts import Nodes
from rocm_jax_install.cluster.launchers import launcher_for
from rocm_jax_install.cluster.launchers.base import Launcher, node_timeout
from rocm_jax_install.runs.folder import RunFolder
from rocm_jax_install.state.prefix import Generation
from rocm_jax_install.training import launch, preparation, run_folder
from rocm_jax_install.training.launch import TrainingResult
from rocm_jax_install.training.preparation import Preparation
from rocm_jax_install.training.recipe import Recipe, Training
from rocm_jax_install.training.watch import OnLine

# A node that does not answer is waited for as long as a reboot may take: this many of its timeouts.
_RECONNECTIONS = 20


def train(
    generation: Generation,
    training: Training,
    choice: Nodes,
    user: Mapping[str, str],
    on_line: OnLine | None = None,
) -> TrainingResult:
    """The last attempt's result: without nodes if the run was finished, without a failure if requeued."""
    with preparation.prepared(generation, training, choice, user) as run:
        folder, checkpoints = run.training.folder, run.recipe.checkpoints
        saved, steps = run_folder.latest_step(checkpoints), run.recipe.effective.get("steps")
        if saved is not None and isinstance(steps, int) and 0 < steps <= saved + 1:
            result = TrainingResult(run.recipe, None, [], [], 0, None, None, 0, checkpoint=saved)
        else:
            run_folder.keep_generation(folder, generation, checkpoints)
            try:
                result = _Restarter(run, on_line).finish(launcher_for(choice, user))
            except Interrupted:
                console.say(_way_on(run.recipe, folder))
                raise
        if result.ending == "finished" and not result.failure:
            run_folder.release_generation(folder, generation)
        return result


def _way_on(recipe: Recipe, folder: Path) -> str:
    """What is left of a run that did not finish, and how to go on with it."""
    if not recipe.keeps_checkpoints:
        return "Nothing was saved: checkpoints are off. enable_checkpointing=true turns them on."
    again = f"run the same command with --output {shlex.quote(str(folder))}"
    if (checkpoint := run_folder.latest_step(recipe.checkpoints)) is None:
        return f"There is no checkpoint here yet. To try again, {again}"
    return f"The last checkpoint is of step {checkpoint}. To go on from it, {again}"


class _Restarter:
    def __init__(self, run: Preparation, on_line: OnLine | None) -> None:
        self._run, self._on_line = run, on_line
        self._restart = 0

    def finish(self, launcher: Launcher) -> TrainingResult:
        if launcher.requeued and (earlier := RunFolder(self._run.training.folder).attempts()):
            self._restart = earlier[-1].restart + 1
        while True:
            with launcher.allocate() as held:
                while True:
                    result = self._attempt(held)
                    if not result.failure:
                        return result
                    if (obstacle := self._obstacle(result)) is not None:
                        return self._give_up(result, obstacle)
                    avoid = result.blamed if result.blamed and held.has_spare_for(result.blamed) else None
                    self._restart += 1
                    self._announce(result, avoid)
                    if avoid or result.ending not in ("failed", "killed", "hang"):
                        break
            try:
                following = launcher.resubmit(result.blamed, exclude=bool(avoid))
            except Failure as refusal:
                return self._give_up(result, " ".join(filter(None, [f"{refusal.summary}.", refusal.hint])))
            if not following:
                return replace(result, failure=None)
            launcher = following

    def _attempt(self, held: Launcher) -> TrainingResult:
        timeout = node_timeout(held.env)
        deadline = time.monotonic() + _RECONNECTIONS * timeout
        while True:
            try:
                return launch.attempt(self._run, held, self._on_line, restart=self._restart)
            except Failure as failure:
                if not self._restart or time.monotonic() > deadline or held.interruption():
                    raise
                console.warn("; ".join([failure.summary, *failure.details, "trying again"]))
                time.sleep(timeout / 3)

    def _obstacle(self, result: TrainingResult) -> str | None:
        """Why there will be no other try: empty if none was wanted, and None if there will be one."""
        allowed = self._run.training.restarts
        if not allowed or result.ending == "stopped":
            return ""
        if not result.retry_helps:
            return "It is not restarted, as it would fail again."
        if self._restart >= allowed:
            return f"It is not restarted again: --restarts {allowed} is used up."
        if not self._made_progress(result):
            return "It is not restarted, as this try got no further than the one before."
        return None

    def _made_progress(self, result: TrainingResult) -> bool:
        # Neither is the run's own doing, so the next try may well go better.
        if result.ending in ("preempted", "node-lost") or result.checkpoint not in (
            None,
            result.resumed_from,
        ):
            return True
        if not self._restart:
            return result.ending != "time-limit" or bool(result.last_step)
        before = RunFolder(self._run.training.folder).attempts()[-2:-1]
        reached = max((each.last_step for each in before if each.last_step is not None), default=-1)
        return bool(result.last_step and result.last_step.step > reached)

    def _announce(self, result: TrainingResult, avoid: str | None) -> None:
        assert result.failure
        start = "the start" if result.checkpoint is None else f"the checkpoint of step {result.checkpoint}"
        console.warn(RunFolder(self._run.training.folder).attempts()[-1].reason or result.failure.summary)
        without = f", without {avoid}" if avoid else ""
        console.say(f"Restart {self._restart} of {self._run.training.restarts}, from {start}{without}.")

    def _give_up(self, result: TrainingResult, obstacle: str) -> TrainingResult:
        assert result.failure
        result.failure.details += [obstacle] * bool(obstacle)
        if result.checkpoint is not None or result.ending not in ("failed", "killed", "hang"):
            result.failure.details.append(_way_on(result.recipe, self._run.training.folder))
        return result
