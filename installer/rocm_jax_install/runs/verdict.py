"""Did this run pass? The one judgement that `train`, `explain`, `report` and `bench` share."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from rocm_jax_install.base.console import plain
from rocm_jax_install.logs.conclusions import conclude
from rocm_jax_install.logs.findings import LogFinding, name_ranks
from rocm_jax_install.runs.find import AttemptLogs, Run
from rocm_jax_install.runs.records import Attempt, Ending

Status = Literal["passed", "failed", "unfinished"]
# For an attempt whose end no launcher recorded, and whose logs do not show it.
NoEnding = Literal["running", "unfinished"]

_STOPS = ("stopped", "time-limit", "preempted")
_NAME_THEIR_CAUSE = ("nan", "out-of-data")
# After these, the logs of the other ranks show only effects.
_FROM_OUTSIDE = ("node-lost", "killed")
# Findings that say only that a log breaks off. A launcher that saw the end knows why.
_BREAKS_OFF = ("unfinished", "no-step", "empty-log")
_LONGEST_QUOTE = 200


@dataclass(frozen=True)
class Verdict:
    """`findings` say why the run failed or stopped, the likeliest root first. `warnings` never fail it.

    `retry_helps` is whether the same job may get further when it is started again unchanged.
    """

    ending: Ending | NoEnding
    reason: str | None
    findings: list[LogFinding]
    warnings: list[LogFinding]
    last_step: int | None
    planned_steps: int | None
    retry_helps: bool

    @property
    def status(self) -> Status:
        if self.ending == "finished":
            return "passed"
        return "unfinished" if self.ending in (*_STOPS, "running", "unfinished") else "failed"


def judge(run: Run) -> Verdict:
    """A run stands or falls with its latest attempt."""
    return judge_attempt(run.latest)


def judge_attempt(attempt: AttemptLogs) -> Verdict:
    """Goes by the launcher's record first, then by the logs, then by the planned steps."""
    logs, record = [log.read() for log in attempt.logs], attempt.record
    planned_steps = max((log.scan.planned_steps or 0 for log in logs), default=0) or None
    if record and record.planned_steps:
        planned_steps = record.planned_steps
    last_step = max((log.scan.last_step.step for log in logs if log.scan.last_step), default=None)
    found = conclude(logs, planned_steps)
    findings = [each for each in found if not each.is_warning]
    warnings = [each for each in found if each.is_warning]
    if record:
        findings = _relevant(findings, record)
        ending, reason = _by_record(record, findings, last_step, planned_steps)
    else:
        ending, reason = _by_logs(findings, last_step)
    reason = reason and plain(reason)
    retry_helps = ending != "finished" and _retry_helps(findings)
    return Verdict(ending, reason, findings, warnings, last_step, planned_steps, retry_helps)


def _relevant(findings: list[LogFinding], record: Attempt) -> list[LogFinding]:
    if record.ending == "finished":
        return _faults(findings) if _has_saved_all(record) else findings
    if record.ending in _STOPS:
        # Ranks that are stopped complain of it, and of each other. Only a fault that came before counts.
        return [each for each in findings if each.signature.lasting]
    if record.stacks:
        # The signal was ours, for the hang.
        findings = [each for each in findings if not each.signature.stop]
    return [each for each in findings if each.id not in _BREAKS_OFF]


def _by_record(
    record: Attempt, findings: Sequence[LogFinding], last_step: int | None, planned_steps: int | None
) -> tuple[Ending | NoEnding, str | None]:
    progress = _progress(last_step, planned_steps)
    if record.ending and record.ending not in ("finished", *_STOPS):
        return record.ending, _reason_for_fault(record, findings, progress)
    ending, reason = _by_logs(findings, last_step)
    if ending == "failed":
        return ending, reason
    if record.ending is None and ending != "stopped":
        return "running", f"The run is {progress}: it is still going, or its launcher was killed"
    if record.ending and record.ending != "finished":
        return record.ending, f"{record.reason or 'Stopped'}, {progress}"
    if _has_saved_all(record):
        return "finished", None
    # Ranks that exit as if they had finished, before their last step, have failed.
    return "failed" if ending == "unfinished" else ending, reason


def _has_saved_all(record: Attempt) -> bool:
    """MaxText does not log the step at which it is told to stop, which may be the last."""
    return record.checkpoint is not None and record.checkpoint + 1 == record.planned_steps


def _by_logs(findings: Sequence[LogFinding], last_step: int | None) -> tuple[Ending | NoEnding, str | None]:
    if faults := _faults(findings):
        return "failed", _describe(faults[0])
    if stops := [each for each in findings if each.signature.stop]:
        return "stopped", _describe(stops[0])
    if findings:
        return "unfinished", _describe(findings[0])
    if last_step is None:
        return "unfinished", "The log has no training step"
    return "finished", None


def _faults(findings: Sequence[LogFinding]) -> list[LogFinding]:
    return [each for each in findings if not (each.signature.lead or each.signature.stop)]


def _progress(last_step: int | None, planned_steps: int | None) -> str:
    if last_step is None:
        return "before its first step"
    return f"at step {last_step:,} of {planned_steps:,}" if planned_steps else f"at step {last_step:,}"


def _reason_for_fault(record: Attempt, findings: Sequence[LogFinding], progress: str) -> str:
    reason = record.reason or f"The attempt ended as `{record.ending}`"
    if record.ending in _NAME_THEIR_CAUSE:
        return reason
    cause = next((each.title for each in _faults(findings) if each.known), None)
    if cause is None or record.ending in _FROM_OUTSIDE:
        return f"{reason}, {progress}"
    return reason if cause in reason else f"{reason.rstrip(':')}: {cause}"


def _describe(finding: LogFinding) -> str:
    parts = [name_ranks(finding.ranks)] if finding.ranks else []
    parts.append(finding.title)
    if finding.role == "unknown" or finding.signature.vague:
        parts.append(finding.evidence[:_LONGEST_QUOTE])
    return ": ".join(parts)


def _retry_helps(findings: Sequence[LogFinding]) -> bool:
    """Symptoms decide only if there is nothing else. What has no name gets a retry if training had begun."""
    findings = _faults(findings) or findings
    deciding = [each for each in findings if each.role != "symptom"] or findings
    return all(each.signature.retry or (not each.known and each.step is not None) for each in deciding)
