"""Scores a folder of MLPerf Training result logs by MLCommons' rules."""

import math
import re
import statistics
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import PositiveFloat

from rocm_jax_install.base import console
from rocm_jax_install.base.errors import BadInput
from rocm_jax_install.base.json_files import Block, read_object, validate
from rocm_jax_install.logs.reading import read_blocks
from rocm_jax_install.mlperf import rcps
from rocm_jax_install.mlperf.benchmarks import BENCHMARKS, UNKNOWN
from rocm_jax_install.mlperf.result_log import MARK, ResultLog, read_result_log


class _Scaling(Block):
    scaling_factor: PositiveFloat


@dataclass
class Score:
    benchmark: str
    runs: list[ResultLog]
    minutes: float | None = None
    mean_minutes: float | None = None
    scaling_factor: float | None = None
    scaling_source: str | None = None
    rcp: rcps.RcpCheck | None = None
    problem: str | None = None


def score(folder: Path, rcp_file: Path | None) -> Score:
    """The score, or the `problem` that leaves these runs without one."""
    runs = [read_result_log(path) for path in _result_files(folder)]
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
        which = f"{len(lost)} runs did not converge or are not valid ({', '.join(lost)})"
        result.problem = f"{which}; the rules allow {dropped}"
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
        if path.name.endswith((".log", ".log.gz")) and any(MARK in block for block in read_blocks(path))
    ]
    if not found:
        deeper = sorted({str(path.parent) for path in folder.glob("*/result_*.txt")})
        raise BadInput(
            f"{folder} has no MLPerf result logs (result_N.txt)",
            hint=f"There are some in {', '.join(deeper)}." if deeper else None,
        )
    return sorted(found, key=lambda path: re.sub(r"\d+", lambda digits: digits[0].zfill(20), path.name))


def _agreed(folder: Path, what: str, values: dict[str, Any]) -> Any:
    groups: dict[Any, list[str]] = {}
    for file, value in values.items():
        if value is not None:
            groups.setdefault(value, []).append(file)
    if len(groups) > 1:
        details = [f"{value}: {', '.join(files)}" for value, files in groups.items()]
        raise BadInput(f"The logs in {folder} differ in their {what}", details=details)
    return next(iter(groups), None)


def _check_count(folder: Path, benchmark: str, runs: list[ResultLog]) -> int:
    """The number of runs that the benchmark asks for."""
    seen: dict[tuple[float | None, float | None], ResultLog] = {}
    for run in runs:
        twin = seen.setdefault((run.started_ms, run.minutes), run)
        if run.minutes and twin is not run:
            if twin.seed == run.seed:
                raise BadInput(f"In {folder}, {run.file} and {twin.file} are the same run")
            console.warn(f"in {folder}, {run.file} and {twin.file} start and stop at the same instants")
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


def _mean_samples(folder: Path, runs: list[ResultLog], dropped: int) -> float:
    for run in runs:
        if run.converged and not run.samples:
            raise BadInput(f"{folder / run.file} has no eval_accuracy event with a sample count")
    samples = [run.samples or 0.0 if run.converged else math.inf for run in runs]
    return statistics.fmean(rcps.trimmed(samples, dropped))
