"""Makes a result from runs, logs and results that exist already."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from rocm_jax_install.base import console
from rocm_jax_install.base.errors import BadInput
from rocm_jax_install.host.gpu_models import GpuModel
from rocm_jax_install.logs.reading import STDIN, read_blocks
from rocm_jax_install.manifests.record import Installed, read_stored
from rocm_jax_install.report import assess, sweeps
from rocm_jax_install.report import result as results
from rocm_jax_install.report.assess import Criteria, Evidence
from rocm_jax_install.report.log_text import LogText
from rocm_jax_install.report.metrics import Hardware
from rocm_jax_install.report.result import Result, RunResult
from rocm_jax_install.report.thresholds import Thresholds
from rocm_jax_install.runs.find import Run, is_train_folder, open_run
from rocm_jax_install.runs.folder import RunFolder

_USUAL_GPUS_PER_NODE = 8


@dataclass(frozen=True)
class Cluster:
    """What the command line, or a CVS config, says that the runs trained on."""

    gpu: GpuModel | None = None
    nodes: int | None = None
    gpus_per_node: int | None = None


def report(
    paths: Sequence[Path], names: Sequence[str], criteria: Criteria, given: Cluster, configured: Cluster
) -> Result:
    """Each run is one sweep, which `names` may name. What is `given` beats the logs, and they the config."""
    title = " and ".join(map(_label, paths)) if len(paths) <= 2 else f"{len(paths)} logs"
    result = Result(command="report", title=_printable(title))
    sweep_sources: list[Run | RunResult] = []
    for path in paths:
        if (path / results.FILE_NAME).exists() and not is_train_folder(path):
            sweep_sources += _take_over(path, result)
            if given != Cluster():
                console.warn(
                    f"The figures in {path} stand. To use --gpu or --nodes, name the runs' own logs."
                )
        else:
            sweep_sources.append(open_run(path))
    if names and len(names) != len(sweep_sources):
        raise BadInput(
            f"There are {len(sweep_sources)} logs and {len(names)} --sweep names; give one for each log"
        )

    limits = criteria.thresholds
    for index, source in enumerate(sweep_sources):
        name = names[index] if names else None
        if isinstance(source, RunResult):
            source.name = _as_in_thresholds(name or source.name, limits)
            if limits and source.metrics:
                assess.apply_thresholds(source, limits)
            result.sweeps.append(source)
            continue
        evidence = assess.gather(source, criteria.rules)
        _require_steps(evidence)
        gpu = given.gpu or evidence.gpu or configured.gpu
        if gpu:
            result.gpu, result.architecture = gpu.name, gpu.arch
        result.sweeps.append(_sweep(evidence, name, criteria, replace(given, gpu=gpu), configured))
        result.versions = evidence.text.versions | result.versions | _installed_versions(source)
    if limits:
        limits.require([sweep.name for sweep in result.sweeps])
        result.thresholds = limits.label
    _tell_apart(result.sweeps)
    return result


def _take_over(folder: Path, result: Result) -> list[RunResult]:
    """Copy an earlier result into this one, and return its sweeps. They stand as they were judged."""
    earlier = results.load(folder)
    result.versions |= earlier.versions
    result.machine, result.gpu, result.architecture = earlier.machine, earlier.gpu, earlier.architecture
    result.thresholds = earlier.thresholds
    result.complete &= earlier.complete
    result.notes += earlier.notes
    result.stages += earlier.stages
    for run in earlier.runs:
        if run.plot and (picture := folder / Path(run.plot).name).is_file():
            run.picture = picture.read_bytes()
        run.plot = None
        if run.log:
            run.log = _printable(os.path.abspath(folder / run.log))
            text = LogText()
            for block in read_blocks(run.log) if os.path.isfile(run.log) else ():
                text.add(block.encode(errors="replace"))
            run.excerpt = text.excerpt()
    return earlier.sweeps


def _require_steps(evidence: Evidence) -> None:
    """With neither steps nor a sign of how it ended, a file is probably not the log of a run."""
    verdict, run = evidence.verdict, evidence.run
    if not len(evidence.history.steps) and verdict.ending == "unfinished" and not run.path.is_dir():
        raise BadInput(
            f"{run.latest.logs[0].name} has no training steps",
            hint="Expected MaxText's `completed step: N, ...` lines, or its metrics_file.",
        )


def _sweep(
    evidence: Evidence, name: str | None, criteria: Criteria, given: Cluster, configured: Cluster
) -> RunResult:
    shape, logs = evidence.text.shape, evidence.run.latest.logs
    name = name or _guess_name(evidence.run.path, shape, criteria.thresholds)
    name = _as_in_thresholds(name, criteria.thresholds)
    precision = evidence.precision(name)
    hardware = _completed(evidence.hardware(given.gpu, precision), given, configured)
    sweep = assess.health(name, evidence, gated=criteria.gated)
    assess.add_metrics(sweep, evidence, hardware, criteria)
    sweep.precision = precision
    if logs and str(logs[0].path) != STDIN:
        sweep.log = _printable(os.path.abspath(logs[0].path))
    logged = evidence.text.devices
    if logged and hardware.devices != logged:
        sweep.warnings.append(
            f"the log shows {logged} devices, but totals use the {hardware.devices} that were given"
        )
    if given.gpu and not precision:
        sweep.warnings.append(
            "the share of the GPU's peak needs the precision: add --sweep PRECISION=BF16 or FP8"
        )
    return sweep


def _completed(known: Hardware, given: Cluster, configured: Cluster) -> Hardware:
    nodes, per_node = given.nodes or known.nodes, given.gpus_per_node or configured.gpus_per_node
    if known.devices and not (nodes and given.gpus_per_node):
        if per_node and not nodes:
            nodes = max(known.devices // per_node, 1)
        return replace(known, nodes=nodes)
    if not (nodes or given.gpus_per_node or configured.nodes):
        return known
    nodes = nodes or 1
    return replace(known, nodes=nodes, devices=nodes * (per_node or _USUAL_GPUS_PER_NODE))


def _installed_versions(run: Run) -> dict[str, str]:
    record = RunFolder(run.path if run.path.is_dir() else run.path.parent).installed
    return results.versions_of(read_stored(Installed, record)) if record.is_file() else {}


def _as_in_thresholds(name: str, limits: Thresholds | None) -> str:
    return _printable((limits and limits.name_of(name)) or name)


def _guess_name(path: Path, shape: sweeps.Shape, limits: Thresholds | None) -> str:
    """The log's own settings or its file name; with thresholds, the sweep that those point to."""
    own = shape.name if shape != sweeps.Shape() else _label(path)
    if limits is None:
        return own
    for guess in (path.name, path.stem, f"{own},LOG={path.name}", own):
        if found := limits.name_of(guess):
            return found
    fitting = [name for name in limits.cells if not sweeps.label(name).contradicts(shape)]
    if len(fitting) == 1:
        return fitting[0]
    if len(limits.cells) == 1:
        (only,) = limits.cells
        console.warn(f"{path} is a run of {own}, but the only thresholds in {limits.path} are for {only}")
        return only
    known = f" (a run of {own})" if shape != sweeps.Shape() else ""
    raise BadInput(
        f"Cannot tell which sweep of {limits.path} applies to {path}{known}",
        details=list(limits.cells),
        hint="Choose with --sweep NAME, once for each log.",
    )


def _tell_apart(runs: list[RunResult]) -> None:
    """Logs of the same settings get the same name, which must not stand for two sweeps."""
    groups: dict[str, list[RunResult]] = {}
    for run in runs:
        groups.setdefault(sweeps.canonical(run.name), []).append(run)
    for group in (group for group in groups.values() if len(group) > 1):
        files = [os.path.basename(run.log or STDIN) for run in group]
        for number, (run, file) in enumerate(zip(group, files, strict=True), 1):
            run.name += f",LOG={file}" if len(set(files)) == len(files) else f",RUN={number}"


def _printable(text: str) -> str:
    """A file's name need not be UTF-8."""
    return text.encode(errors="replace").decode()


def _label(path: Path) -> str:
    return "standard input" if str(path) == STDIN else os.path.basename(os.path.abspath(path))
