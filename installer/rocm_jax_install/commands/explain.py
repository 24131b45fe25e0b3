"""`explain`: why did this job fail?"""

import sys
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

import click

from rocm_jax_install.base import console
from rocm_jax_install.base.errors import BadInput

if TYPE_CHECKING:
    from rocm_jax_install.runs.verdict import Verdict

_LABELS = {"cause": "Cause", "effect": "Fault", "symptom": "Symptom", "unknown": "Failure"}
_WORST_FIRST = ("failed", "unfinished", "passed")


@click.command()
@click.argument("paths", nargs=-1, metavar="LOG...", type=click.Path(allow_dash=True, readable=False))
@click.option("--json", "as_json", is_flag=True, help="Print the findings as JSON.")
def command(paths: tuple[str, ...], as_json: bool) -> int:
    """Say why a job or a build failed, from its logs.

    A LOG is a file (gzip too), - for standard input, or a folder: `train`'s, `bench`'s or Primus's `output`.
    Exits with 1 if anything is found, a warning included.
    """
    from rocm_jax_install.logs.findings import describe, merged
    from rocm_jax_install.runs import stacks
    from rocm_jax_install.runs.find import open_runs
    from rocm_jax_install.runs.verdict import judge

    if not paths and (sys.stdin is None or sys.stdin.isatty()):
        raise BadInput("Name a log to explain", hint="For example: rocm-jax-install explain slurm-1234.out")
    runs = open_runs(map(Path, paths or ["-"]))
    verdicts = [judge(run) for run in runs]
    logs = [log for run in runs for log in run.latest.logs]
    lines = sum(log.scan.lines for log in logs)
    found = [each for verdict in verdicts for each in (*verdict.findings, *verdict.warnings)]
    # A job's empty stderr file is no fault.
    findings = merged(each for each in found if each.id != "empty-log" or not lines)
    # What a launcher saw, such as a hang, need not show in any log.
    endings = [
        [
            f"{run.path}: {verdict.status}: {verdict.reason}",
            *stacks.describe(run.latest.record.stacks, run.latest.record.nodes, in_full=True),
        ]
        for run, verdict in zip(runs, verdicts, strict=True)
        if run.latest.record and verdict.status != "passed"
    ]
    worst = min(list(filter(_is_of_a_run, verdicts)) or verdicts, key=lambda v: _WORST_FIRST.index(v.status))
    last_step = max((each.last_step for each in verdicts if each.last_step is not None), default=None)
    if as_json:
        console.emit_json(
            {
                "format": 1,
                "findings": [asdict(each) for each in findings],
                "files": [name for log in logs for name in (*map(str, log.earlier_pieces), log.name)],
                "lines": lines,
                "last_step": last_step,
                "status": worst.status,
                "ending": worst.ending,
                "reason": worst.reason,
                "planned_steps": worst.planned_steps,
                "retry_helps": worst.retry_helps,
                "stacks": [
                    group.model_dump()
                    for run in runs
                    if run.latest.record
                    for group in run.latest.record.stacks
                ],
            }
        )
    elif findings or endings:
        labels = ["Warning" if each.is_warning else _LABELS[each.role] for each in findings]
        texts = ["\n".join(describe(each)) for each in findings]
        said = ["\n".join(map(console.plain, each)) for each in endings]
        console.emit("\n\n".join([*map("{}: {}".format, labels, texts), *said]))
    else:
        console.emit(_all_clear(lines, last_step, worst.planned_steps))
    return 1 if findings or endings else 0


def _is_of_a_run(verdict: "Verdict") -> bool:
    """A folder holds other logs too, which say nothing about a run."""
    if verdict.ending != "unfinished" or verdict.last_step is not None:
        return True
    return any(each.id != "empty-log" for each in verdict.findings)


def _all_clear(lines: int, last_step: int | None, planned_steps: int | None) -> str:
    read = "No sign of a failure in 1 line." if lines == 1 else f"No sign of a failure in {lines:,} lines."
    if last_step is None:
        return f"{read} It has no training steps."
    if planned_steps:
        return f"{read} Training reached step {last_step}."
    return f"{read} Training reached step {last_step}. The log does not say how many were planned."
