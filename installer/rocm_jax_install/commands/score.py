"""`score`: the MLPerf Training score of a set of runs."""

import dataclasses
from pathlib import Path
from typing import TYPE_CHECKING

import click

from rocm_jax_install.base import console
from rocm_jax_install.base.errors import Failure
from rocm_jax_install.base.text import format_table, plural
from rocm_jax_install.commands._options import json_option

if TYPE_CHECKING:
    from rocm_jax_install.mlperf.scoring import Score


@click.command("score")
@click.argument("folder", metavar="DIR", type=click.Path(path_type=Path))
@click.option(
    "--rcps",
    metavar="FILE|DIR",
    type=click.Path(path_type=Path),
    help="Check convergence against MLCommons' reference convergence points (RCPs), and take the factor from "
    "them: an rcps_*.json, or the round's folder of them. "
    "Without it, the factor is that of DIR/scaling.json, else 1.",
)
@json_option
def command(folder: Path, rcps: Path | None, as_json: bool) -> None:
    """Score MLPerf Training result logs.

    DIR holds one result_N.txt for each run. The fastest and the slowest are dropped, and the mean of the
    rest is multiplied by the scaling factor. Exits with 1 if the runs earn no score.
    """
    from rocm_jax_install.mlperf import scoring

    score = scoring.score(folder, rcps)
    if as_json:
        console.emit_json({"format": 1, **dataclasses.asdict(score)})
    else:
        console.emit(console.plain(_describe(score)))
    if score.problem:
        raise Failure(f"The runs in {folder} have no score: {score.problem}")


def _describe(score: "Score") -> str:
    runs = [["Run", "Minutes", "Samples", ""]]
    for run in score.runs:
        minutes = "-" if run.minutes is None else f"{run.minutes:.3f}"
        runs.append([run.file, minutes, "-" if run.samples is None else f"{run.samples:.10g}", run.note])
    summary = [["Benchmark", score.benchmark]]
    if score.mean_minutes is not None:
        counted = sum(run.counted for run in score.runs)
        summary.append([f"Mean of {plural(counted, 'run')}", f"{score.mean_minutes:.4f} minutes"])
    if rcp := score.rcp:
        summary.append(["RCP check", f"{'PASS' if rcp.passed else 'FAIL'}, {rcp.reason}"])
        if rcp.reference_mean is not None:
            # DLRM and others count fractions of an epoch.
            digits = 1 if rcp.reference_mean >= 100 else 4
            limits = f"reference {rcp.reference_mean:.{digits}f}, minimum {rcp.minimum:.{digits}f}"
            summary.append(["Samples to converge", f"{rcp.submission_mean:.{digits}f} ({limits})"])
    if score.minutes is not None:
        source = f"from {score.scaling_source}" if score.scaling_source else "no scaling.json, no --rcps"
        summary.append(["Scaling factor", f"{score.scaling_factor:.6f} ({source})"])
        summary.append(["Score", f"{score.minutes:.2f} minutes"])
    return f"{format_table(runs)}\n\n{format_table(summary)}"
