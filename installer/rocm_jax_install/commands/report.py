"""`report`: the metrics, verdict and report of logs that exist already."""

from pathlib import Path

import click

from rocm_jax_install.base import files
from rocm_jax_install.base.errors import BadInput
from rocm_jax_install.commands._results import PATH, conclude, result_options
from rocm_jax_install.host import gpu_models
from rocm_jax_install.host.gpu_models import GpuModel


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
    with all its ranks and attempts, or that of an earlier result. Needs no prefix.
    Exits with 1 on any FAIL, and if a run has not finished.
    """
    from rocm_jax_install.bench import cvs_config, folder
    from rocm_jax_install.report import from_logs, outputs
    from rocm_jax_install.report.assess import Criteria
    from rocm_jax_install.report.from_logs import Cluster

    if out and folder.holds_bench(out):
        raise BadInput(f"{out} holds a bench, whose result this would replace", hint="Name another --out.")
    wanted = outputs.Outputs(perf_csv or (out and out / "perf.csv"), against, record, margin)
    suite = cvs_config.load(config, to_run=False) if config else None
    limits = cvs_config.choose_thresholds(thresholds, suite, recording=record is not None)
    criteria, configured = Criteria(thresholds=limits, gated=limits is not None), Cluster()
    if suite:
        criteria = Criteria(suite.rules, limits, gated=True)
        configured = Cluster(
            gpu_models.by_name(suite.gpu or ""), None if suite.distributed else 1, suite.gpus_per_node
        )
    result = from_logs.report(logs, names, criteria, Cluster(_gpu(gpu), nodes, gpus_per_node), configured)
    wanted.add_comparison(result)
    if not out and not as_json:
        out = files.new_folder(Path(), "report")
    if out:
        outputs.write(out, result)
    wanted.add_rows(out, result, result.sweeps)
    return conclude(result, out, wanted, as_json)


def _gpu(name: str | None) -> GpuModel | None:
    model = gpu_models.by_name(name or "")
    if name and not model:
        known = ", ".join(each.name for each in gpu_models.MODELS)
        raise BadInput(f"--gpu {name} is not a known GPU", hint=f"Choose from: {known}.")
    return model
