"""Why an attempt ended, from what the ranks, the scheduler and the logs say."""

import signal
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from rocm_jax_install.base.errors import Failure
from rocm_jax_install.cluster.launchers.base import Launcher
from rocm_jax_install.cluster.session import Ending, Node, Results
from rocm_jax_install.logs.findings import describe as describe_finding
from rocm_jax_install.runs.records import Ending as EndingKind
from rocm_jax_install.runs.verdict import Verdict
from rocm_jax_install.training.watch import Stopper, Watch

_FINDINGS_SHOWN = 2
_TAIL_LINES = 12
_KILLED = 128 + signal.SIGKILL
_INTERRUPTIONS = {
    "time-limit": "The job reached its time limit",
    "preempted": "The job was preempted",
    "node-lost": "The scheduler ended the job, as one of its nodes failed",
    "stopped": "The job was cancelled",
}


@dataclass(frozen=True)
class End:
    kind: EndingKind
    failure: Failure | None = None
    # The one that failed first.
    node: Node | None = None
    retry_helps: bool = False
    # The title of the likeliest cause in the logs.
    cause: str | None = None

    @property
    def reason(self) -> str | None:
        return ": ".join(filter(None, [self.failure.summary, self.cause])) if self.failure else None


def _failed(kind: EndingKind, ending: Ending, verdict: Verdict, log: Path, retry_helps: bool) -> End:
    # We know better than the log why it breaks off.
    findings = [
        each
        for each in verdict.findings
        if each.id not in ("no-step", "empty-log", "unfinished") or not ending.code
    ]
    details = [line for finding in findings[:_FINDINGS_SHOWN] for line in describe_finding(finding)]
    if not findings and ending.fault != "lost":
        with log.open("rb") as file:
            file.seek(max(0, log.stat().st_size - (1 << 14)))
            tail = file.read().decode(errors="replace").splitlines()[-_TAIL_LINES:]
        details = [f"| {line[:300]}" for line in tail]
    failure = Failure(ending.summary, details=details, hint=f"Its whole log is {log}")
    # What the other ranks say of one that was lost or killed is only its effect.
    is_outside = ending.fault == "lost" or ending.code == _KILLED
    causes = (each.title for each in findings if each.known and not is_outside)
    return End(kind, failure, ending.node, retry_helps, next(causes, None))


def conclude(
    results: Results,
    verdict: Verdict,
    watch: Watch,
    stopper: Stopper,
    launcher: Launcher,
    nodes: Sequence[Node],
    logs: Sequence[Path],
) -> End:
    failed = results.first_failure
    if results.endings and not failed and verdict.status == "passed":
        # After a last step that came just in time, a request to stop still holds for whoever called us.
        return End("stopped" if stopper.signal else "finished")
    interruption = launcher.interruption()
    if stopper.signal and (stopper.signal != signal.SIGTERM or interruption in (None, "stopped")):
        return End("stopped", Failure(f"Stopped by {signal.Signals(stopper.signal).name}"))
    # A rank that waits for a lost one may fail before that one's silence is noticed.
    silent = [Ending(node, 1, "was lost: it does not answer", fault="lost") for node in results.silent]
    lost = failed if failed and failed.fault == "lost" else next(iter(silent), None)
    if lost and interruption in (None, "node-lost"):
        return _failed("node-lost", lost, verdict, logs[lost.node.rank], True)
    diverged = bool(watch.last and not watch.last.finite)
    if (kind := interruption or ("time-limit" if stopper.out_of_time else None)) and not diverged:
        return End(kind, Failure(_INTERRUPTIONS[kind]), retry_helps=kind != "stopped")
    if watch.stops:
        rank, (why, _) = next(iter(watch.stops.items()))
        if "run out of training data" in why:
            return _out_of_data(nodes[rank], verdict)
        # A rank that was killed is the cause of the others' stop, and not its effect.
        if not failed or (failed.fault is None and failed.code != _KILLED):
            failed = Ending(nodes[rank], 1, f"stopped training early: {why[:300]}")
    if not failed:
        how = (
            "but its log shows a fault or an early end"
            if watch.last
            else "but without a single training step"
        )
        failed = Ending(nodes[0], 0, f"exited with status 0, {how}")
    # A log that only breaks off does not show that we ended the run for what it said.
    retry_helps = (
        (verdict.retry_helps or verdict.status == "passed") and bool(failed.code) and not watch.objected
    )
    return _failed(
        "hang" if failed.fault == "hang" else "killed" if failed.code == _KILLED else "failed",
        failed,
        verdict,
        logs[failed.node.rank],
        retry_helps,
    )


def _out_of_data(node: Node, verdict: Verdict) -> End:
    done = 0 if verdict.last_step is None else verdict.last_step + 1
    of = f" of {verdict.planned_steps}" if verdict.planned_steps else ""
    failure = Failure(
        f"The data ran out after {done}{of} steps",
        hint="Raise num_epoch, the number of times that the data is read, or lower steps.",
    )
    return End("failed", failure, node)
