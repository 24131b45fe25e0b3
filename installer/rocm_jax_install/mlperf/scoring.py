"""Scores a folder of MLPerf Training result logs by MLCommons' rules."""

import math
import re
import statistics
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import PositiveFloat, ValidationError

from rocm_jax_install.base import console
from rocm_jax_install.base.errors import BadInput
from rocm_jax_install.base.json_files import Block, read_object, validate
from rocm_jax_install.logs.reading import read_blocks, strip_colours
from rocm_jax_install.mlperf import rcps

_MARK = ":::MLLOG"
# From mlperf_logging/rcp_checker/rcp_checker.py, for Training 5.0.
_RUNS_NEEDED = {
    **dict.fromkeys(("bert", "dlrm_dcnv2", "gnn", "llama2_70b_lora", "rgat", "rnnt", "stable_diffusion"), 10),
    **dict.fromkeys(("maskrcnn", "resnet", "retinanet", "ssd"), 5),
    "gpt3": 3,
    "unet3d": 40,
}
_FEWEST_RUNS = 3
_DROPPED_AT_EACH_END = {"unet3d": 4}
_LOSS_TARGETS = {"llama2_70b_lora": 0.925}


class _Event(Block):
    time_ms: float
    key: str
    value: Any = None
    metadata: dict[str, Any] | None = None


class _Scaling(Block):
    scaling_factor: PositiveFloat


@dataclass
class Run:
    file: str
    benchmark: str | None = None
    batch_size: int | None = None
    started_ms: float | None = None
    minutes: float | None = None
    samples: float | None = None
    converged: bool = False
    note: str = "did not converge: the log has no run_stop"
    counted: bool = False


@dataclass
class Score:
    benchmark: str
    runs: list[Run]
    minutes: float | None = None
    mean_minutes: float | None = None
    scaling_factor: float | None = None
    scaling_source: str | None = None
    rcp: rcps.RcpCheck | None = None
    problem: str | None = None


def score(folder: Path, rcp_file: Path | None) -> Score:
    """The score, or the `problem` that leaves these runs without one."""
    runs = [_read_run(path) for path in _result_files(folder)]
    benchmark = _agreed(folder, "benchmark", {run.file: run.benchmark for run in runs})
    if benchmark is None:
        raise BadInput(f"No log in {folder} has a submission_benchmark event")
    batch_size = _agreed(folder, "global batch size", {run.file: run.batch_size for run in runs})
    needed = _check_count(folder, benchmark, runs)
    dropped = _DROPPED_AT_EACH_END.get(benchmark, 1)
    result = Score(benchmark, runs)

    lost = [run.file for run in runs if not run.converged]
    if len(lost) > dropped:
        result.problem = f"{len(lost)} runs did not converge ({', '.join(lost)}); the rules allow {dropped}"
        return result
    by_time = sorted(runs, key=lambda run: run.minutes or 0.0 if run.converged else math.inf)
    for place, run in enumerate(by_time):
        run.counted = dropped <= place < len(runs) - dropped
        if not run.counted and run.converged:
            run.note = "dropped: fastest" if place < dropped else "dropped: slowest"
    result.mean_minutes = statistics.fmean(run.minutes or 0.0 for run in runs if run.counted)

    stored = folder / "scaling.json"
    factor = validate(_Scaling, read_object(stored), stored).scaling_factor if stored.exists() else None
    if rcp_file is None:
        result.scaling_factor, result.scaling_source = factor or 1.0, str(stored) if factor else None
    else:
        if batch_size is None:
            raise BadInput(f"No log in {folder} has a global_batch_size event, which the RCP check needs")
        references = rcps.read_references(rcp_file, benchmark, dropped)
        result.rcp = rcps.check(references, batch_size, _mean_samples(folder, runs, dropped), needed)
        if result.rcp.factor is None:
            result.problem = f"the RCP check failed: {result.rcp.reason}"
            return result
        result.scaling_factor, result.scaling_source = result.rcp.factor, str(rcp_file)
        if factor and not math.isclose(factor, result.rcp.factor, rel_tol=1e-4):
            console.warn(f"{stored} gives the factor {factor:.6f}; the one from {rcp_file} is used")
    result.minutes = result.mean_minutes * result.scaling_factor
    return result


def _result_files(folder: Path) -> list[Path]:
    if not folder.is_dir():
        raise BadInput(f"{folder} is not a folder", hint="Name the folder that holds result_0.txt and so on.")
    files = [path for path in folder.iterdir() if path.is_file()]
    found = [path for path in files if re.fullmatch(r"result_.*\.txt(\.gz)?", path.name, re.IGNORECASE)]
    # Before they are packaged, the logs still have the names that the run script gave them.
    found = found or [
        path
        for path in files
        if path.name.endswith((".log", ".log.gz")) and any(_MARK in block for block in read_blocks(path))
    ]
    if not found:
        deeper = sorted({str(path.parent) for path in folder.glob("*/result_*.txt")})
        raise BadInput(
            f"{folder} has no MLPerf result logs (result_N.txt)",
            hint=f"There are some in {', '.join(deeper)}." if deeper else None,
        )
    return sorted(found, key=lambda path: re.sub(r"\d+", lambda digits: digits[0].zfill(20), path.name))


def _events(path: Path) -> Iterator[_Event]:
    lines_before = 0
    for block in read_blocks(path):
        if _MARK in block:
            for number, line in enumerate(strip_colours(block).split("\n"), lines_before + 1):
                if _MARK not in line:
                    continue
                text = line.rpartition(_MARK)[2]
                try:
                    yield _Event.model_validate_json(text[: text.rfind("}") + 1])
                except ValidationError:
                    console.warn(f"{path}, line {number}: skipped an event that is cut off or damaged")
        lines_before += block.count("\n")


def _read_run(path: Path) -> Run:
    run, last_loss, empty = Run(path.name), None, True
    for event in _events(path):
        empty, details = False, event.metadata or {}
        if event.key == "submission_benchmark":
            run.benchmark = str(event.value)
        elif event.key == "global_batch_size" and str(event.value).isdecimal():
            run.batch_size = int(event.value)
        elif event.key == "run_start":
            if run.minutes is not None:
                raise BadInput(f"{path} holds more than one run", hint="Keep each run in a file of its own.")
            run.started_ms = event.time_ms if run.started_ms is None else run.started_ms
        elif event.key in ("eval_accuracy", "eval_error") and run.minutes is None:
            names = ["samples_count", "epoch_num"][:: 1 if run.benchmark == "llama2_70b_lora" else -1]
            counts = (details.get(name) for name in names)
            run.samples = next((count for count in counts if isinstance(count, int | float)), None)
            last_loss = event.value if isinstance(event.value, int | float) else None
        elif event.key == "run_stop" and run.minutes is None:
            if run.started_ms is None or event.time_ms <= run.started_ms:
                raise BadInput(f"{path} has a run_stop with no run_start before it")
            run.minutes = (event.time_ms - run.started_ms) / 60_000
            run.converged = details.get("status") == "success"
            run.note = "" if run.converged else f"did not converge: status {details.get('status')}"
    if empty:
        raise BadInput(f"{path} has no {_MARK} lines, so it is not an MLPerf result log")
    target = _LOSS_TARGETS.get(run.benchmark or "")
    if run.converged and target and last_loss is not None and not last_loss <= target:
        run.converged, run.note = False, f"did not converge: loss {last_loss:.4f}, target {target}"
    return run


def _agreed(folder: Path, what: str, values: dict[str, Any]) -> Any:
    groups: dict[Any, list[str]] = {}
    for file, value in values.items():
        if value is not None:
            groups.setdefault(value, []).append(file)
    if len(groups) > 1:
        details = [f"{value}: {', '.join(files)}" for value, files in groups.items()]
        raise BadInput(f"The logs in {folder} differ in their {what}", details=details)
    return next(iter(groups), None)


def _check_count(folder: Path, benchmark: str, runs: list[Run]) -> int:
    """The number of runs that the benchmark asks for."""
    seen: dict[tuple[float | None, float | None], str] = {}
    for run in runs:
        twin = seen.setdefault((run.started_ms, run.minutes), run.file)
        if run.minutes and twin != run.file:
            raise BadInput(f"In {folder}, {run.file} and {twin} are the same run")
    needed = _RUNS_NEEDED.get(benchmark)
    if len(runs) < (needed or _FEWEST_RUNS):
        raise BadInput(
            f"{folder} has too few runs: {len(runs)}, where {benchmark} needs {needed or _FEWEST_RUNS}",
            details=[f"{run.file}: {run.note or f'{run.minutes:.2f} minutes'}" for run in runs],
        )
    if needed is None:
        console.warn(f"the number of runs that {benchmark} needs is not known; scoring these {len(runs)}")
    elif len(runs) > needed:
        console.warn(f"{folder} has {len(runs)} runs and all are scored; a submission has exactly {needed}")
    return needed or len(runs)


def _mean_samples(folder: Path, runs: list[Run], dropped: int) -> float:
    if runs[0].benchmark == "stable_diffusion":
        raise BadInput(
            "The RCP check does not cover stable_diffusion, which converges on two metrics",
            hint="Let MLCommons' checker write scaling.json, and leave out --rcps.",
        )
    for run in runs:
        if run.converged and not run.samples:
            raise BadInput(f"{folder / run.file} has no eval_accuracy event with a sample count")
    samples = [run.samples or 0.0 if run.converged else math.inf for run in runs]
    return statistics.fmean(rcps.trimmed(samples, dropped))
