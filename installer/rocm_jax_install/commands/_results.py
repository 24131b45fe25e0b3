"""The options and the ending that `bench` and `report` share."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from rocm_jax_install.base import console
from rocm_jax_install.commands._options import Command, json_option

if TYPE_CHECKING:
    from rocm_jax_install.report.outputs import Outputs
    from rocm_jax_install.report.result import Result

PATH = click.Path(path_type=Path)


def result_options(command: Command) -> Command:
    options = [
        click.option("--thresholds", metavar="FILE", type=PATH, help="Gate by this CVS thresholds file."),
        click.option(
            "--against",
            metavar="EARLIER",
            type=PATH,
            help="Show what got slower, and which versions changed, since the result in this folder.",
        ),
        click.option(
            "--record", metavar="FILE", type=PATH, help="Write a thresholds file, if the run passes."
        ),
        click.option(
            "--margin",
            metavar="PERCENT",
            type=click.FloatRange(0, 100, max_open=True),
            default=5,
            show_default=True,
            help="The slack that --record leaves.",
        ),
        click.option(
            "--perf-csv", metavar="FILE", type=PATH, help="Append MAD's rows here, not to perf.csv in --out."
        ),
        json_option,
    ]
    for option in reversed(options):
        command = option(command)
    return command


def conclude(result: "Result", folder: Path | None, wanted: "Outputs", as_json: bool) -> int:
    """Print the result, and give the exit code."""
    from rocm_jax_install.report import outputs, summary

    console.emit(outputs.as_json(result) if as_json else summary.render(result))
    wanted.record_thresholds(result)
    if folder:
        console.say(f"Report: {folder / outputs.PAGE}")
    return 0 if result.verdict == "PASS" else 1
