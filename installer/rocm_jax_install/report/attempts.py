"""The account of a `train` run: why each attempt ended, and where the time went."""

import itertools

from rocm_jax_install.report.result import AttemptSummary, TimeSpent
from rocm_jax_install.runs.find import AttemptLogs, Run
from rocm_jax_install.runs.steps import AttemptSteps, History
from rocm_jax_install.runs.verdict import judge_attempt


def summarise(run: Run, history: History) -> list[AttemptSummary]:
    """Empty for a run that is only logs."""
    if len(run.attempts) == 1 and not run.latest.record:
        return []
    summaries = [
        _summary(number, attempt, steps)
        for number, (attempt, steps) in enumerate(zip(run.attempts, history.attempts, strict=True), 1)
    ]
    for summary in summaries[:-1]:
        if summary.ending == "running":
            summary.ending, summary.reason = "unfinished", "its launcher was killed"
    _note_unlogged_steps(summaries)
    return summaries


def _summary(number: int, attempt: AttemptLogs, steps: AttemptSteps) -> AttemptSummary:
    verdict = judge_attempt(attempt)
    summary = AttemptSummary(
        number=number,
        ending=verdict.ending,
        reason=verdict.reason,
        first_step=steps.first_step,
        last_step=steps.last_step,
        steps_kept=len(steps.kept),
        steps_lost=len(steps.lost),
        log=str(attempt.logs[0].path.absolute()) if attempt.logs else None,
    )
    if record := attempt.record:
        written = (log.path.stat().st_mtime for log in attempt.logs)
        summary.started, summary.ended = record.started, record.ended or max([record.started, *written])
        summary.startup_seconds = record.first_step_at and record.first_step_at - record.started
        summary.nodes = record.nodes
    return summary


def _note_unlogged_steps(attempts: list[AttemptSummary]) -> None:
    """MaxText logs a step during the next, so an attempt that saves and stops never logs its last."""
    trained = [each for each in attempts if each.last_step is not None]
    for attempt, following in itertools.pairwise(trained):
        first, last = (attempt.last_step or 0) + 1, (following.first_step or 0) - 1
        if first <= last:
            which = f"step {first:,} is" if first == last else f"steps {first:,} to {last:,} are"
            note = f"{which} in the checkpoint, but in no log"
            attempt.reason = f"{attempt.reason}; {note}" if attempt.reason else note


def time_spent(attempts: list[AttemptSummary], step_seconds: float | None) -> TimeSpent | None:
    """A step counts at its steady time, so that compiling, saving and stalls are not called training."""
    spans = [(each.started, each.ended) for each in attempts if each.started and each.ended]
    if step_seconds is None or not spans or len(spans) < len(attempts):
        return None
    total = max(end for _, end in spans) - min(start for start, _ in spans)
    if total <= 0:
        return None
    running = min(sum(end - start for start, end in spans), total)
    training = min(step_seconds * sum(each.steps_kept for each in attempts), running)
    lost = min(step_seconds * sum(each.steps_lost for each in attempts), running - training)
    return TimeSpent(
        total_seconds=total,
        training_seconds=training,
        lost_seconds=lost,
        overhead_seconds=running - training - lost,
        waiting_seconds=total - running,
    )
