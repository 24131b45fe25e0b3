"""Keeps a training going across time limits, preemption and faults, for as long as another try can help."""

import shlex
import time
from dataclasses import dataclass
from typing import Literal

from rocm_jax_install.base import console
from rocm_jax_install.base.errors import Failure, Interrupted, from_os_error
from rocm_jax_install.cluster.launchers import launcher_for
from rocm_jax_install.cluster.launchers.base import Launcher, node_timeout
from rocm_jax_install.runs.records import Attempt
from rocm_jax_install.state import marks
from rocm_jax_install.training import launch
from rocm_jax_install.training.launch import Outcome
from rocm_jax_install.training.preparation import Preparation
from rocm_jax_install.training.watch import OnLine

# A node that does not answer is waited for as long as a reboot may take: this many of its timeouts.
_RECONNECTIONS = 20
# After these the nodes are gone, and none is the run's own doing.
_NODES_TAKEN = ("time-limit", "preempted", "node-lost")


@dataclass(frozen=True)
class Result:
    # The last attempt's. None if the run had finished already.
    outcome: Outcome | None = None
    failure: Failure | None = None
    is_requeued: bool = False


@dataclass(frozen=True)
class _Decision:
    """ "go back" is to an earlier checkpoint, and does not count as a restart."""

    action: Literal["stop", "go back", "restart", "requeue"]
    why: str | None = None
    # The node that was lost or that hung, and whether another can take its place.
    suspect: str | None = None
    has_spare: bool = False


def train(run: Preparation, on_line: OnLine | None = None) -> Result:
    good, planned = run.survey().good, run.recipe.planned_steps
    if good is not None and ((planned and good + 1 >= planned) or _is_on_target(run, good)):
        result = Result()
    else:
        try:
            result = _attempts(run, on_line)
        except Interrupted:
            console.say(_way_on(run))
            raise
        except OSError as error:
            # Such as a disk that is too full for the logs.
            raise Failure(from_os_error(error).summary, details=[_way_on(run)]) from None
    if not result.failure and not result.is_requeued:
        marks.release_run(run.generation, run.folder.record_file)
    return result


def _is_on_target(run: Preparation, checkpoint: int) -> bool:
    for latest in run.folder.attempts()[-1:]:
        if latest.last_step == checkpoint and (loss := latest.evaluation_loss_after) is not None:
            return loss <= (run.recipe.target_loss or 0)
    return False


def _attempts(run: Preparation, on_line: OnLine | None) -> Result:
    launcher, restart = launcher_for(run.request, run.environ), 0
    if launcher.requeued and (earlier := run.folder.attempts()):
        restart = earlier[-1].restart + 1
    while True:
        with launcher.allocate() as allocation:
            while True:
                outcome = _attempt_when_reachable(run, allocation, on_line, restart)
                if outcome.verdict.status == "passed":
                    return Result(outcome)
                decision = _decide(run, outcome, allocation)
                if decision.action == "stop":
                    return _give_up(run, outcome, decision.why)
                if decision.action != "go back":
                    restart += 1
                    _announce(run, outcome, decision, restart)
                if decision.action == "requeue":
                    break
        try:
            following = launcher.resubmit(decision.suspect, exclude=decision.has_spare)
        except Failure as refusal:
            return _give_up(run, outcome, f"{refusal.summary}. {refusal.hint or ''}".strip())
        if not following:
            return Result(outcome, is_requeued=True)
        launcher = following


def _decide(run: Preparation, outcome: Outcome, allocation: Launcher) -> _Decision:
    """What follows an attempt that did not pass."""
    attempt, ending, allowed = outcome.attempt, outcome.verdict.ending, run.training.restarts
    if attempt.bad_checkpoint is not None and attempt.checkpoint not in (None, attempt.bad_checkpoint):
        return _Decision("go back")
    if not allowed or ending == "stopped":
        return _Decision("stop")
    # A log that only breaks off does not show that we ended the run for what it said.
    may_pass = ending in ("hang", "killed", "failed", "save-failed") and not outcome.was_objected_to
    if ending not in _NODES_TAKEN and not (
        may_pass and attempt.ending != "finished" and outcome.verdict.retry_helps
    ):
        return _Decision("stop", "It is not restarted, as it would fail again.")
    if attempt.restart >= allowed:
        return _Decision("stop", f"It is not restarted again: --restarts {allowed} is used up.")
    if ending not in ("preempted", "node-lost") and not _got_further(attempt, run.folder.attempts()[:-1]):
        return _Decision("stop", "It is not restarted, as this try got no further than the one before.")
    suspect = None
    if ending in ("node-lost", "hang") and attempt.failed_rank is not None:
        suspect = attempt.nodes[attempt.failed_rank]
    has_spare = suspect is not None and allocation.has_spare_for(suspect)
    return _Decision(
        "requeue" if has_spare or ending in _NODES_TAKEN else "restart", None, suspect, has_spare
    )


def _got_further(attempt: Attempt, earlier: list[Attempt]) -> bool:
    if attempt.checkpoint not in (None, attempt.resumed_from):
        return True
    if not attempt.restart:
        # A first try gets a second, unless its whole time was too short for one step.
        return attempt.ending != "time-limit" or attempt.last_step is not None
    before = earlier[-1].last_step if earlier else None
    return attempt.last_step is not None and (before is None or attempt.last_step > before)


def _attempt_when_reachable(
    run: Preparation, allocation: Launcher, on_line: OnLine | None, restart: int
) -> Outcome:
    timeout = node_timeout(allocation.env)
    deadline = time.monotonic() + _RECONNECTIONS * timeout
    while True:
        try:
            return launch.attempt(run, allocation, on_line, restart)
        except Failure as failure:
            if not restart or time.monotonic() > deadline or allocation.interruption():
                raise
            console.warn("; ".join([failure.summary, *failure.details, "trying again"]))
            time.sleep(timeout / 3)


def _announce(run: Preparation, outcome: Outcome, decision: _Decision, restart: int) -> None:
    checkpoint = outcome.attempt.checkpoint
    start = "the start" if checkpoint is None else f"the checkpoint of step {checkpoint}"
    without = f", without {decision.suspect}" if decision.has_spare else ""
    console.warn(str(outcome.verdict.reason))
    console.say(f"Restart {restart} of {run.training.restarts}, from {start}{without}.")


def _give_up(run: Preparation, outcome: Outcome, why: str | None) -> Result:
    failure = launch.failure_of(outcome, run.folder.path)
    if why:
        failure.details.append(why)
    if outcome.attempt.saved is not None or outcome.verdict.status == "unfinished":
        failure.details.append(_way_on(run))
    return Result(outcome, failure)


def _way_on(run: Preparation) -> str:
    """What is left of a run that did not finish, and how to go on with it."""
    if not run.recipe.keeps_checkpoints:
        return "Nothing was saved: checkpoints are off. enable_checkpointing=true turns them on."
    if not run.folder.is_run:
        return "The run has not begun."
    again = f"rocm-jax-install train --output {shlex.quote(str(run.folder.path))}"
    if (checkpoint := run.survey().good) is None:
        return f"There is no good checkpoint here. To try again: {again}"
    lost = ""
    for latest in run.folder.attempts()[-1:]:
        if latest.saved is False and latest.diverged_at is None:
            lost = f" The steps after it, up to {latest.last_step}, are not saved."
    return f"The last good checkpoint is of step {checkpoint}.{lost} To go on from it: {again}"
