"""Why an attempt ended, from what the ranks and the scheduler say. `judge` adds what the logs show."""

import signal
from dataclasses import dataclass

from rocm_jax_install.cluster.launchers.base import Interruption
from rocm_jax_install.cluster.session import Results
from rocm_jax_install.runs.records import Attempt, Ending
from rocm_jax_install.training.recipe import Recipe
from rocm_jax_install.training.watch import Stopper, Watch

_KILLED = 128 + signal.SIGKILL
_INTERRUPTIONS = {
    "time-limit": "The job reached its time limit",
    "preempted": "The job was preempted",
    "node-lost": "The scheduler ended the job, as one of its nodes failed",
    "stopped": "The job was cancelled",
}


@dataclass(frozen=True)
class End:
    ending: Ending
    reason: str | None = None
    failed_rank: int | None = None


def conclude(
    recipe: Recipe,
    attempt: Attempt,
    results: Results,
    watch: Watch,
    stopper: Stopper,
    interruption: Interruption | None,
) -> End:
    """The first of these that applies. `attempt` has the steps and the checkpoint already."""
    failed = results.first_failure
    if watch.diverged_at is not None:
        return End("nan", watch.nan_reason, watch.objected_to)
    is_complete = attempt.planned_steps is not None and _steps_done(attempt) >= attempt.planned_steps
    is_unsaved = attempt.saved is False and recipe.options.get("save_checkpoint_on_completion", True)
    for rank, why in watch.stops.items():
        if why.startswith("Checkpointing failed"):
            return End("save-failed", "A checkpoint could not be saved", rank)
    if results.endings and not failed and is_complete and not is_unsaved:
        return End("finished")
    return (
        _from_outside(results, stopper, interruption)
        or _from_within(attempt, results, watch, is_complete and is_unsaved)
        # The logs tell whether ranks that all exited with 0 really got to the end.
        or End("finished")
    )


def _steps_done(attempt: Attempt) -> int:
    """MaxText saves the step at which it is told to stop, and does not log it."""
    return max((step + 1 for step in (attempt.last_step, attempt.checkpoint) if step is not None), default=0)


def _from_outside(results: Results, stopper: Stopper, interruption: Interruption | None) -> End | None:
    if stopper.signal and (stopper.signal != signal.SIGTERM or interruption in (None, "stopped")):
        return End("stopped", f"Stopped by {signal.Signals(stopper.signal).name}")
    if interruption in (None, "node-lost"):
        if (failed := results.first_failure) and failed.is_lost:
            return End("node-lost", failed.summary, failed.node.rank)
        # A rank that waits for a lost one may fail before that one's silence is noticed.
        for node in results.silent:
            return End("node-lost", f"Rank {node.rank} ({node.name}) was lost: it does not answer", node.rank)
    if interruption:
        return End(interruption, _INTERRUPTIONS[interruption])
    return End("time-limit", _INTERRUPTIONS["time-limit"]) if stopper.out_of_time else None


def _from_within(attempt: Attempt, results: Results, watch: Watch, lacks_last_save: bool) -> End | None:
    failed = results.first_failure
    for rank, why in watch.stops.items():
        if "run out of training data" in why:
            planned = f" of {attempt.planned_steps}" if attempt.planned_steps else ""
            return End("out-of-data", f"The data ran out after {_steps_done(attempt)}{planned} steps", rank)
    # A rank that hung or was killed is the cause of the others' stop, and not its effect.
    if watch.hangs.reason:
        return End("hang", watch.hangs.reason, watch.hangs.suspect)
    if failed and failed.code == _KILLED:
        return End("killed", failed.summary, failed.node.rank)
    for rank, why in watch.stops.items():
        return End("failed", f"Rank {rank} ({attempt.nodes[rank]}) stopped training early: {why[:300]}", rank)
    if lacks_last_save:
        return End("save-failed", f"The checkpoint of the last step, {attempt.last_step}, was not saved", 0)
    return End("failed", failed.summary, failed.node.rank) if failed else None
