"""Did this run pass? The one judgement that `explain`, `train`, `bench` and `report` share."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from rocm_jax_install.logs.explain import Log, LogFinding, _conclude, _logs_under, _merged
from rocm_jax_install.logs.reading import STDIN

__all__ = ["Log", "Verdict", "judge"]

Status = Literal["passed", "failed", "unfinished"]
_WARNINGS = ("tcp-fallback", "attention-fallback", "one-gpu-per-node")
_TRANSIENT = ("time-limit", "peer-lost", "gpu-fault", "rdma-link", "port-taken", "exit-status", "no-step")


@dataclass(frozen=True)
class Verdict:
    """`findings` say why the run failed or stopped, the likeliest root first. `warnings` never fail it."""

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
        if isinstance(path, Log):
            logs.append(path)
        elif str(path) != STDIN and os.path.isdir(path):
            logs += [Log(f) for f in _logs_under(Path(path)) if not re.search(r"\.log\.\d+", f.name)]
        else:
            logs.append(Log(path))
    found = _merged(_conclude([log.read() for log in logs]))
    warnings = [each for each in found if each.survived or each.id in _WARNINGS]
    findings = [each for each in found if each not in warnings]
    last_step = max((log.scan.last_step.step for log in logs if log.scan.last_step), default=None)
    planned = planned_steps or max((log.scan.planned_steps or 0 for log in logs), default=0) or None
    status: Status = "passed"
    reason = None
    if findings:
        first = findings[0]
        status = "unfinished" if first.id in ("no-step", "empty-log") else "failed"
        reason = first.title if first.rank is None else f"rank {first.rank}: {first.title}"
    elif last_step is None:
        status, reason = "unfinished", "The log has no training step"
    elif planned and last_step < planned - 1:
        status, reason = "unfinished", f"The log ends at step {last_step} of {planned}"
    retry_helps = status != "passed" and all(each.id in _TRANSIENT for each in findings)
    return Verdict(status, reason, findings, warnings, last_step, planned, retry_helps)
