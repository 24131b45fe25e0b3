"""Says why a job or a build failed, from its logs: the root cause first."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from rocm_jax_install.base.errors import Problem
from rocm_jax_install.base.process import CommandFailed
from rocm_jax_install.logs.conclusions import conclude
from rocm_jax_install.logs.findings import LogFinding, describe, merged
from rocm_jax_install.logs.sources import Log, by_run
from rocm_jax_install.logs.verdict import Status, Verdict, judge

__all__ = ["Diagnosis", "LogFinding", "add_causes", "describe", "diagnose", "explain", "explain_lines"]

_WORST_FIRST = ("failed", "unfinished", "passed")
_MOST_ADVICE = 2


@dataclass(frozen=True)
class Diagnosis:
    """`findings` include the warnings. The last four fields are the verdict on the run that did worst."""

    findings: list[LogFinding]
    files: list[str] = field(default_factory=list)
    lines: int = 0
    last_step: int | None = None
    status: Status = "unfinished"
    reason: str | None = None
    planned_steps: int | None = None
    retry_helps: bool = False


def diagnose(paths: Iterable[Path | str]) -> Diagnosis:
    """Judge each run among log files, folders of logs, or stdin for "-"."""
    verdicts, files, lines = [], [], 0
    for run in by_run(paths):
        logs = [Log(file) for file in run]
        verdicts.append(judge(logs))
        files += [log.name for log in logs]
        lines += sum(log.scan.lines for log in logs)
    # A job's empty stderr file is no fault.
    found = (each for verdict in verdicts for each in (*verdict.findings, *verdict.warnings))
    findings = merged(each for each in found if each.id != "empty-log" or not lines)
    steps = [verdict.last_step for verdict in verdicts if verdict.last_step is not None]
    runs = list(filter(_tells, verdicts))
    if not (worst := min(runs or verdicts, key=lambda each: _WORST_FIRST.index(each.status), default=None)):
        return Diagnosis([])
    last_step = max(steps, default=None)
    return Diagnosis(
        findings, files, lines, last_step, worst.status, worst.reason, worst.planned_steps, worst.retry_helps
    )


def _tells(verdict: Verdict) -> bool:
    """Whether the logs say anything about a run. A folder holds other logs too."""
    return verdict.last_step is not None or any(each.id != "empty-log" for each in verdict.findings)


def explain(paths: Iterable[Path | str]) -> list[LogFinding]:
    """The findings in log files, folders of logs, or stdin for "-". A healthy log has none."""
    return diagnose(paths).findings


def explain_lines(lines: Iterable[str], name: str = "output") -> list[LogFinding]:
    """The findings in lines that are already in memory, such as the tail of a failed command."""
    log = Log(name)
    log.scan.feed("".join(line.rstrip("\r\n") + "\n" for line in lines))
    log.scan.finish()
    return conclude([log], log.scan.planned_steps) if log.scan.lines else []


def add_causes(problem: Problem) -> None:
    """Add what is known about a failed command, or a failed check, to the details of its error."""
    lines = problem.finished.tail if isinstance(problem, CommandFailed) else problem.details
    for finding in [finding for finding in explain_lines(lines) if finding.known][:_MOST_ADVICE]:
        problem.details += [f"likely cause: {finding.title}", f"  {finding.fix}"]
