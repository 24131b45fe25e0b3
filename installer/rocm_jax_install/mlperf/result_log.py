"""Reads one MLPerf result log: how long the run took, how far it trained, and whether it counts."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from rocm_jax_install.base import console
from rocm_jax_install.base.errors import BadInput
from rocm_jax_install.base.json_files import Block
from rocm_jax_install.logs.reading import read_blocks, strip_colours
from rocm_jax_install.mlperf.benchmarks import BENCHMARKS, MOST_INIT_MINUTES, UNKNOWN, Benchmark

MARK = ":::MLLOG"


class _Event(Block):
    time_ms: float
    key: str
    value: Any = None
    metadata: dict[str, Any] | None = None


@dataclass
class ResultLog:
    file: str
    benchmark: str | None = None
    batch_size: int | None = None
    started_ms: float | None = None
    minutes: float | None = None
    samples: float | None = None
    converged: bool = False
    note: str = "did not converge: the log has no run_stop"
    counted: bool = False
    seed: str | None = None


def _events(path: Path) -> Iterator[_Event | int]:
    """Each event, or the number of a line whose event is damaged."""
    lines_before = 0
    for block in read_blocks(path):
        if MARK in block:
            for number, line in enumerate(strip_colours(block).split("\n"), lines_before + 1):
                if MARK not in line:
                    continue
                text = line.rpartition(MARK)[2]
                try:
                    yield _Event.model_validate_json(text[: text.rfind("}") + 1])
                except ValidationError:
                    yield number
        lines_before += block.count("\n")


def read_result_log(path: Path) -> ResultLog:
    run = ResultLog(path.name)
    firsts: dict[str, _Event] = {}
    evaluations: list[_Event] = []
    damaged = before_stop = 0
    for event in _events(path):
        stopped = "run_stop" in firsts
        if isinstance(event, int):
            console.warn(f"{path}, line {event}: an event is cut off or damaged")
            damaged = damaged or (0 if stopped else event)
        elif event.key in ("eval_accuracy", "eval_error"):
            evaluations.append(event)
            before_stop += not stopped
        elif event.key == "run_start" and stopped:
            raise BadInput(f"{path} holds more than one run", hint="Keep each run in a file of its own.")
        elif event.key == "global_batch_size" and re.fullmatch(r"[0-9]{1,15}(\.0)?", str(event.value)):
            run.batch_size = int(float(event.value))
        else:
            firsts.setdefault(event.key, event)
    if not firsts:
        raise BadInput(f"{path} has no {MARK} lines, so it is not an MLPerf result log")
    values = {key: str(event.value) for key, event in firsts.items()}
    times = {key: event.time_ms for key, event in firsts.items()}
    run.benchmark, run.seed = values.get("submission_benchmark"), values.get("seed")
    rules = BENCHMARKS.get(run.benchmark or "", UNKNOWN)
    run.samples, run.started_ms = (
        _samples_to_converge(evaluations[:before_stop], rules),
        times.get("run_start"),
    )
    if "run_stop" not in times:
        return run
    if run.started_ms is None or times["run_stop"] <= run.started_ms:
        raise BadInput(f"{path} has a run_stop with no run_start before it")
    run.minutes = (times["run_stop"] - run.started_ms) / 60_000

    status = (firsts["run_stop"].metadata or {}).get("status")
    division = "open" if values.get("submission_division") == "open" else "closed"
    init_minutes = (times.get("init_stop", -math.inf) - times.get("init_start", math.inf)) / 60_000
    if status != "success":
        run.note = f"did not converge: status {status}"
    elif division == "closed" and (missed := _missed_target(evaluations, rules)):
        run.note = f"did not converge: {missed}"
    elif damaged:
        run.note = f"not valid: the event on line {damaged} is damaged"
    elif init_minutes >= MOST_INIT_MINUTES[division]:
        run.note = (
            f"not valid: initialised for {init_minutes:.1f} minutes, of {MOST_INIT_MINUTES[division]} allowed"
        )
    else:
        run.converged, run.note = True, ""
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
