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
from rocm_jax_install.mlperf.benchmarks import BENCHMARKS, UNKNOWN, Benchmark

_MARK = ":::MLLOG"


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
    rules = BENCHMARKS.get(benchmark, UNKNOWN)
    dropped = rules.dropped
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
        rcp_file = rcp_file / f"rcps_{benchmark}.json" if rcp_file.is_dir() else rcp_file
        references = rcps.read_references(rcp_file, benchmark, dropped)
        samples = _mean_samples(folder, runs, dropped)
        result.rcp = rcps.check(references, batch_size, samples, needed, rules.allowance)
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
    run, empty, closed = Run(path.name), True, True
    evaluations: list[_Event] = []
    for event in _events(path):
        empty = False
        if event.key == "submission_benchmark":
            run.benchmark = str(event.value)
        elif event.key == "submission_division":
            closed = event.value != "open"
        elif event.key == "global_batch_size" and re.fullmatch(r"[0-9]{1,18}(\.0)?", str(event.value)):
            run.batch_size = int(float(event.value))
        elif event.key == "run_start":
            if run.minutes is not None:
                raise BadInput(f"{path} holds more than one run", hint="Keep each run in a file of its own.")
            run.started_ms = event.time_ms if run.started_ms is None else run.started_ms
        elif event.key in ("eval_accuracy", "eval_error"):
            evaluations.append(event)
        elif event.key == "run_stop" and run.minutes is None:
            if run.started_ms is None or event.time_ms <= run.started_ms:
                raise BadInput(f"{path} has a run_stop with no run_start before it")
            run.minutes = (event.time_ms - run.started_ms) / 60_000
            status, before_stop = (event.metadata or {}).get("status"), len(evaluations)
            run.converged = status == "success"
            run.note = "" if run.converged else f"did not converge: status {status}"
    if empty:
        raise BadInput(f"{path} has no {_MARK} lines, so it is not an MLPerf result log")
    rules = BENCHMARKS.get(run.benchmark or "", UNKNOWN)
    run.samples = _samples_to_converge(evaluations[:before_stop] if run.minutes else evaluations, rules)
    if run.converged and closed and (missed := _missed_target(evaluations, rules)):
        run.converged, run.note = False, f"did not converge: {missed}"
    return run


def _progress(evaluation: _Event, rules: Benchmark) -> float | None:
    metadata = evaluation.metadata or {}
    # Stable Diffusion counted steps in Training 3.1.
    counts = (metadata.get(name) for name in (rules.progress, "samples_count", "step_num", "epoch_num"))
    # The checker rounds too, which moves the factor of benchmarks that need under one epoch.
    return next((round(count, 3) for count in counts if isinstance(count, int | float)), None)


def _qualities(evaluations: list[_Event], rules: Benchmark) -> list[tuple[float | None, dict[str, float]]]:
    """How far training had come at each evaluation, and its metrics. Some log each metric on its own."""
    found: dict[object, tuple[float | None, dict[str, float]]] = {}
    for index, event in enumerate(evaluations):
        progress, name = _progress(event, rules), str((event.metadata or {}).get("metric"))
        if len(rules.targets) == 1:
            key, values = float(index), dict.fromkeys(rules.targets, event.value)
        else:
            key, values = (
                progress or 0.0,
                event.value if isinstance(event.value, dict) else {name: event.value},
            )
        numbers = {name: value for name, value in values.items() if isinstance(value, int | float)}
        found.setdefault(key, (progress, {}))[1].update(numbers)
    return list(found.values())


def _on_target(metrics: dict[str, float], rules: Benchmark) -> bool:
    return all(target.met_by(metrics.get(name, math.nan)) for name, target in rules.targets.items())


def _samples_to_converge(evaluations: list[_Event], rules: Benchmark) -> float | None:
    """At the last evaluation; but where checkpoints are evaluated after training, at the first on target."""
    if any("metric" in (event.metadata or {}) for event in evaluations) and len(rules.targets) > 1:
        qualities = _qualities(evaluations, rules)
        return min((at for at, metrics in qualities if at and _on_target(metrics, rules)), default=None)
    return _progress(evaluations[-1], rules) if evaluations else None


def _missed_target(evaluations: list[_Event], rules: Benchmark) -> str | None:
    """A log may say `success` without reaching the benchmark's quality."""
    qualities = [metrics for _, metrics in _qualities(evaluations, rules)]
    if not rules.targets or any(_on_target(metrics, rules) for metrics in qualities):
        return None
    if not qualities:
        return "the log has no eval_accuracy"
    last = qualities[-1]
    return "; ".join(
        f"{name} {last.get(name, math.nan):.4f}, target {target}" for name, target in rules.targets.items()
    )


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
    needed = BENCHMARKS[benchmark].runs if benchmark in BENCHMARKS else None
    if len(runs) < (needed or UNKNOWN.runs):
        raise BadInput(
            f"{folder} has too few runs: {len(runs)}, where {benchmark} needs {needed or UNKNOWN.runs}",
            details=[f"{run.file}: {run.note or f'{run.minutes:.2f} minutes'}" for run in runs],
        )
    if needed is None:
        console.warn(f"the number of runs that {benchmark} needs is not known; scoring these {len(runs)}")
    elif len(runs) > needed:
        console.warn(f"{folder} has {len(runs)} runs and all are scored; a submission has exactly {needed}")
    return needed or len(runs)


def _mean_samples(folder: Path, runs: list[Run], dropped: int) -> float:
    for run in runs:
        if run.converged and not run.samples:
            raise BadInput(f"{folder / run.file} has no eval_accuracy event with a sample count")
    samples = [run.samples or 0.0 if run.converged else math.inf for run in runs]
    return statistics.fmean(rcps.trimmed(samples, dropped))
