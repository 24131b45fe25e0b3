"""`explain`: why did this job fail?"""

import sys
from dataclasses import asdict

import click

from rocm_jax_install.base import console
from rocm_jax_install.base.errors import BadInput

_LABELS = {"cause": "Cause", "effect": "Fault", "symptom": "Symptom", "unknown": "Failure"}


@click.command()
@click.argument("logs", nargs=-1, metavar="LOG...", type=click.Path(allow_dash=True, readable=False))
@click.option("--json", "as_json", is_flag=True, help="Print the findings as JSON.")
def command(logs: tuple[str, ...], as_json: bool) -> int:
    """Say why a job or a build failed, from its logs.

    A LOG is a file (gzip too), - for standard input, or a folder: `train`'s, or Primus's `output`.
    Exits with 1 if anything is found, a warning included.
    """
    from rocm_jax_install.logs.explain import describe, diagnose

    if not logs and (sys.stdin is None or sys.stdin.isatty()):
        raise BadInput("Name a log to explain", hint="For example: rocm-jax-install explain slurm-1234.out")
    diagnosis = diagnose(logs or ["-"])
    if as_json:
        console.emit_json({"format": 1, **asdict(diagnosis)})
    elif diagnosis.findings:
        labels = ("Warning" if each.is_warning else _LABELS[each.role] for each in diagnosis.findings)
        texts = ("\n".join(describe(each)) for each in diagnosis.findings)
        console.emit("\n\n".join(map("{}: {}".format, labels, texts)))
    else:
        step = diagnosis.last_step
        progress = "It has no training steps." if step is None else f"Training reached step {step}."
        if step is not None and not diagnosis.planned_steps:
            progress += " The log does not say how many were planned."
        lines = "1 line" if diagnosis.lines == 1 else f"{diagnosis.lines:,} lines"
        console.emit(f"No sign of a failure in {lines}. {progress}")
    return 1 if diagnosis.findings else 0
