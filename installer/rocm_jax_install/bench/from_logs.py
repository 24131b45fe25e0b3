"""Makes a result from logs that exist already."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from rocm_jax_install.base import console
from rocm_jax_install.base.errors import BadInput
from rocm_jax_install.bench import assess, history, outputs, sweeps
from rocm_jax_install.bench import result as results
from rocm_jax_install.bench.cvs_config import Suite
from rocm_jax_install.bench.metrics import Hardware
from rocm_jax_install.bench.result import Result, Run
from rocm_jax_install.bench.rules import Rules
from rocm_jax_install.bench.run_log import RunLog
from rocm_jax_install.bench.thresholds import Thresholds
from rocm_jax_install.host import gpu_models
from rocm_jax_install.logs.reading import STDIN
from rocm_jax_install.manifests.record import Installed, read_stored

# Where the first node's log lies, under the folder of a CVS run or of a Primus experiment.
_FIRST_NODE_LOGS = ("out-node0/training.log", "logs/*/rank-0/debug.log")


@dataclass(frozen=True)
class Setting:
    """What the user says about the runs. It beats what the logs say."""

    suite: Suite | None = None
    thresholds: Thresholds | None = None
    gpu: str | None = None
    nodes: int | None = None
    gpus_per_node: int | None = None


@dataclass(frozen=True)
class _Source:
    path: Path
    sweep: str | None = None
    nodes: int | None = None
    failure: str | None = None
    devices: int | None = None
    # The other ranks' logs; or, for the folder of a `train` run, the logs of all its attempts.
    others: Sequence[Path] = ()
    attempts: Sequence[history.AttemptLogs] = ()


def report(paths: Sequence[Path], names: Sequence[str], setting: Setting) -> Result:
    """Each log is one sweep. `names`, if given, has a sweep's name for each."""
    title = " and ".join(map(_label, paths)) if len(paths) <= 2 else f"{len(paths)} logs"
    result = Result(title=_printable(title), created=outputs.now())
    sources = [source for path in paths for source in _sources(path, result)]
    if names and len(names) != len(sources):
        raise BadInput(f"There are {len(sources)} logs and {len(names)} --sweep names; give one for each log")
    suite, limits = setting.suite, setting.thresholds
    rules = suite.rules if suite else Rules()
    gpu = gpu_models.by_name(setting.gpu or result.gpu or (suite and suite.gpu) or "")
    if setting.gpu and not gpu:
        known = ", ".join(model.name for model in gpu_models.MODELS)
        raise BadInput(f"--gpu {setting.gpu} is not a known GPU", hint=f"Choose from: {known}.")
    if gpu:
        result.gpu, result.architecture = gpu.name, gpu.arch

    for index, source in enumerate(sources):
        past = history.read(source.attempts, rules) if source.attempts else None
        log = past.log if past else RunLog(source.path, rules, source.others)
        if not (log.series.count or source.failure or past):
            cause = log.verdict.reason if log.verdict.status == "failed" else log.error
            raise BadInput(
                f"{_label(source.path, whole=True)} has no training steps",
                details=[console.plain(cause)] if cause else [],
                hint="Expected MaxText's `completed step: N, ...` lines, or its metrics_file. "
                "`rocm-jax-install explain LOG` says why a job failed.",
            )
        name = names[index] if names else source.sweep or _name(source.path, log, limits, len(sources))
        name = _printable((limits and limits.name_of(name)) or name)
        precision = log.shape.precision or sweeps.label(name).precision
        hardware = _hardware(source, log, setting, assess.peak_tflops(gpu, precision))
        gated = bool(suite or limits or source.sweep)
        run = assess.assess(name, log, rules, hardware, limits, failure=source.failure, gate_trend=gated)
        run.precision = precision
        if past:
            run.attempts, run.time, run.curve = past.attempts, past.time, run.curve and past.curve
        run.log = None if str(source.path) == STDIN else _printable(os.path.abspath(source.path))
        run.warnings += _gaps(log, hardware, gpu is not None and precision is None)
        result.sweeps.append(run)
        result.versions = log.versions | result.versions
    if limits:
        declared = [sweep.name for sweep in suite.sweeps] if suite else None
        limits.require([run.name for run in result.sweeps], declared)
        result.thresholds = limits.label
    _tell_apart(result.sweeps)
    return result


def _printable(text: str) -> str:
    """A file's name need not be UTF-8."""
    return text.encode(errors="replace").decode()


def _label(path: Path, whole: bool = False) -> str:
    if str(path) == STDIN:
        return "standard input"
    return str(path) if whole else os.path.basename(os.path.abspath(path))


def _sources(path: Path, result: Result) -> list[_Source]:
    """The logs that a path stands for. What a folder knows about its runs goes into `result`."""
    if str(path) == STDIN:
        return [_Source(path)]
    if not path.is_dir():
        _add_installed(path.parent, result)
        return [_Source(path)]
    attempts = history.find_attempts(path)
    if not attempts and (path / results.FILE_NAME).exists():
        return _sources_of_result(path, result)
    _add_installed(path, result)
    if attempts:
        logs = next((each.logs for each in reversed(attempts) if each.logs), [])
        return [_Source(logs[0] if logs else path / "rank-0.log", nodes=len(logs) or None, attempts=attempts)]
    for pattern in _FIRST_NODE_LOGS:
        if found := sorted(path.glob(pattern)):
            ranks = sorted(path.glob(pattern.replace("0", "*")))
            return [_Source(found[0], nodes=len(ranks), others=[each for each in ranks if each != found[0]])]
    raise BadInput(
        f"{path} is a folder, and not that of a bench, a `train` run or a Primus experiment",
        hint="Name the log files themselves.",
    )


def _sources_of_result(folder: Path, result: Result) -> list[_Source]:
    """Its sweeps are judged again. Its other stages, and sweeps with no log, stand as they are."""
    earlier = results.load(folder)
    result.versions |= earlier.versions
    result.machine, result.gpu, result.architecture = earlier.machine, earlier.gpu, earlier.architecture
    result.complete &= earlier.complete
    result.notes += earlier.notes
    for run in earlier.stages:
        if run.log and (folder / run.log).exists():
            run.excerpt = RunLog(folder / run.log, Rules()).excerpt
        run.log = run.log and _printable(os.path.abspath(folder / run.log))
        result.stages.append(run)
    result.sweeps += [run for run in earlier.sweeps if not run.log]
    sources = []
    for run in earlier.sweeps:
        broke = (
            each.detail
            for each in run.checks
            if each.name in ("training", "devices") and each.status == "FAIL"
        )
        if not run.log:
            continue
        log = folder / run.log
        if run.attempts:
            # The run may have gone on since.
            source = _Source(log, run.name, run.nodes, attempts=history.find_attempts(log.parent))
        else:
            others = history.other_ranks(log, run.nodes)
            source = _Source(log, run.name, run.nodes, next(broke, None), run.devices, others)
        sources.append(source)
    return sources


def _add_installed(folder: Path, result: Result) -> None:
    if (folder / "installed.json").is_file():
        result.versions |= assess.installed_versions(read_stored(Installed, folder / "installed.json"))


def _name(path: Path, log: RunLog, limits: Thresholds | None, log_count: int) -> str:
    """The log's own settings or its file name; with thresholds, the cell that those point to."""
    shape = log.shape
    own = shape.name if shape != sweeps.Shape() else _label(path)
    if limits is None:
        return own
    for guess in (path.name, path.stem, f"{own},LOG={path.name}", own):
        if found := limits.name_of(guess):
            return found
    if len(limits.cells) == 1:
        (only,) = limits.cells
        if _contradicts(sweeps.label(only), shape):
            console.warn(f"{path} is a run of {own}, but the only thresholds in {limits.path} are for {only}")
        return only
    fitting = [name for name in limits.cells if not _contradicts(sweeps.label(name), shape)]
    if len(fitting) == 1:
        return fitting[0]
    known = f" (a run of {own})" if shape != sweeps.Shape() else ""
    raise BadInput(
        f"Cannot tell which sweep of {limits.path} applies to {_label(path, whole=True)}{known}",
        details=list(limits.cells),
        hint="Choose with --sweep NAME" + (", once for each log." if log_count > 1 else "."),
    )


def _contradicts(one: sweeps.Shape, other: sweeps.Shape) -> bool:
    pairs = zip(vars(one).values(), vars(other).values(), strict=True)
    return any(None not in pair and pair[0] != pair[1] for pair in pairs)


def _hardware(source: _Source, log: RunLog, setting: Setting, peak: float | None) -> Hardware:
    nodes, logged = setting.nodes or source.nodes, log.whole_setting("Num_devices") or source.devices
    if logged and not (nodes and setting.gpus_per_node):
        per_node = setting.gpus_per_node or (setting.suite.gpus_per_node if setting.suite else None)
        return Hardware(nodes or (max(logged // per_node, 1) if per_node else None), logged, peak)
    suite = setting.suite
    if not (nodes or setting.gpus_per_node or (suite and not suite.distributed)):
        return Hardware(peak_tflops=peak)
    per_node = setting.gpus_per_node or (suite and suite.gpus_per_node) or 8
    return Hardware(nodes or 1, (nodes or 1) * per_node, peak)


def _gaps(log: RunLog, hardware: Hardware, precision_missing: bool) -> list[str]:
    gaps = []
    logged = log.whole_setting("Num_devices")
    if logged and hardware.devices != logged:
        gaps.append(f"the log shows {logged} devices, but totals use the {hardware.devices} that were given")
    if precision_missing:
        gaps.append("the share of the GPU's peak needs the precision: add --sweep PRECISION=BF16 or FP8")
    return gaps


def _tell_apart(runs: list[Run]) -> None:
    """Logs of the same settings get the same name, which must not stand for two sweeps."""
    groups: dict[str, list[Run]] = {}
    for run in runs:
        groups.setdefault(sweeps.canonical(run.name), []).append(run)
    for group in (group for group in groups.values() if len(group) > 1):
        files = [os.path.basename(run.log or STDIN) for run in group]
        for number, (run, file) in enumerate(zip(group, files, strict=True), 1):
            run.name += f",LOG={file}" if len(set(files)) == len(files) else f",RUN={number}"
