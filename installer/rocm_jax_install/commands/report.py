"""`report`: the metrics, verdict and report of logs that exist already."""

from pathlib import Path

import click

from rocm_jax_install.base.errors import BadInput
from rocm_jax_install.commands._results import PATH, conclude, result_options


@click.command("report")
@click.argument("logs", metavar="LOG...", nargs=-1, required=True, type=PATH)
@click.option(
    "--sweep",
    "names",
    metavar="NAME",
    multiple=True,
    help="The sweep that a log belongs to; once for each log. [default: by its settings]",
)
@click.option("--config", metavar="FILE", type=PATH, help="Take thresholds and checks from this CVS config.")
@click.option(
    "--gpu", metavar="MODEL", help="The GPU that trained, such as mi300x, for the share of its peak."
)
@click.option("--nodes", metavar="N", type=click.IntRange(1), help="For totals, if the log does not say.")
@click.option("--gpus-per-node", metavar="N", type=click.IntRange(1), help="With --nodes. [default: 8]")
@click.option(
    "--out",
    metavar="DIR",
    type=PATH,
    help="The folder for the files. [default: ./report-TIME; with --json, no files]",
)
@result_options
def command(
    logs: tuple[Path, ...],
    names: tuple[str, ...],
    config: Path | None,
    gpu: str | None,
    nodes: int | None,
    gpus_per_node: int | None,
    out: Path | None,
    thresholds: Path | None,
    against: Path | None,
    record: Path | None,
    margin: float,
    perf_csv: Path | None,
    as_json: bool,
) -> int:
    """Judge existing MaxText or Primus logs, and write a report.

    Each LOG is one run: a log or a metrics file (plain or gzip, - for stdin), the folder of a `train` run
    with all its ranks and attempts, or that of a bench. Needs no prefix.
    Exits with 1 on any FAIL, and if a run has not finished.
    """
    from rocm_jax_install.bench import cvs_config, from_logs, outputs
    from rocm_jax_install.bench.result import FILE_NAME
    from rocm_jax_install.bench.thresholds import choose

    if out and (out / FILE_NAME).exists() and (out / "runs").is_dir():
        raise BadInput(f"{out} holds a bench, whose result this would replace", hint="Name another --out.")
    wanted = outputs.Outputs(perf_csv or (out and out / "perf.csv"), against, record, margin)
    suite = cvs_config.load(config, to_run=False) if config else None
    limits = choose(thresholds, suite, recording=record is not None)
    setting = from_logs.Setting(suite, limits, gpu, nodes, gpus_per_node)
    result = from_logs.report(logs, names, setting)
    wanted.add_comparison(result)
    folder = out or (None if as_json else outputs.new_folder(Path(), "report"))
    if folder:
        folder.mkdir(parents=True, exist_ok=True)
        outputs.write(folder, result)
    wanted.add_rows(folder, result, result.sweeps)
    return conclude(result, folder, wanted, as_json)
