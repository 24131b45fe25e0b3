"""Did this run pass? The one judgement that `explain`, `train`, `bench` and `report` share."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from rocm_jax_install.logs.conclusions import conclude
from rocm_jax_install.logs.findings import LogFinding, name_ranks
from rocm_jax_install.logs.signatures import catalogue
from rocm_jax_install.logs.sources import Log, log_files

__all__ = ["Log", "Status", "Verdict", "judge"]

Status = Literal["passed", "failed", "unfinished"]
_LONGEST_QUOTE = 200


@dataclass(frozen=True)
class Verdict:
    """`findings` say why the run failed or stopped, the likeliest root first. `warnings` never fail it.

    `retry_helps` is whether the same job may get further when it is started again unchanged.
    """

    status: Status
    reason: str | None
    findings: list[LogFinding]
    warnings: list[LogFinding]
    last_step: int | None
    planned_steps: int | None
    retry_helps: bool


def judge(paths: Iterable[Path | str | Log], *, planned_steps: int | None = None) -> Verdict:
    """Judge one attempt of one run, from its logs: files, folders, "-" for stdin, or `Log`s."""
    logs: list[Log] = []
    for path in paths:
        logs += [path.read()] if isinstance(path, Log) else [Log(file).read() for file in log_files(path)]
    planned_steps = planned_steps or max((log.scan.planned_steps or 0 for log in logs), default=0) or None
    last_step = max((log.scan.last_step.step for log in logs if log.scan.last_step), default=None)
    found = conclude(logs, planned_steps)
    findings = [each for each in found if not each.is_warning]
    warnings = [each for each in found if each.is_warning]
    status: Status = "passed"
    reason = None
    if failures := [each for each in findings if not catalogue()[each.id].lead]:
        status, reason = "failed", _reason(failures[0])
    elif findings:
        status, reason = "unfinished", _reason(findings[0])
    elif last_step is None:
        status, reason = "unfinished", "The log has no training step"
    retry_helps = status != "passed" and _retry_helps(failures or findings)
    return Verdict(status, reason, findings, warnings, last_step, planned_steps, retry_helps)


def _reason(finding: LogFinding) -> str:
    ranks = f"{name_ranks(finding.ranks)}: " if finding.ranks else ""
    quote = (
        f": {finding.evidence[:_LONGEST_QUOTE]}" if finding.role == "unknown" or _is_vague(finding) else ""
    )
    return f"{ranks}{finding.title}{quote}"


def _is_vague(finding: LogFinding) -> bool:
    return catalogue()[finding.id].vague


def _retry_helps(findings: Sequence[LogFinding]) -> bool:
    """Symptoms decide only if there is nothing else. What has no name gets a retry if training had begun."""
    deciding = [each for each in findings if each.role != "symptom"] or findings
    return all(catalogue()[each.id].retry or (not each.known and each.step is not None) for each in deciding)
