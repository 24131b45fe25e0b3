"""The metrics. Those under `training.` keep CVS's definitions; those under `steady.` are ours."""

import math
import statistics
from collections.abc import Iterable
from dataclasses import dataclass

from rocm_jax_install.bench.rules import Rules
from rocm_jax_install.bench.series import TAIL, WARM_UP, Series

Metrics = dict[str, int | float | None]

TFLOPS = "training.tflops_per_sec_per_gpu"
TOKENS = "training.tokens_per_sec_per_gpu"
TOTAL_TOKENS = "training.tokens_per_sec_total"
FINAL_LOSS = "training.final_loss"
LOSS_DECREASED = "training.loss_decreased"
STEADY_TOKENS = "steady.tokens_per_sec_per_gpu"
STEADY_SECONDS = "steady.step_time_seconds"
UTILISATION = "steady.peak_utilisation_pct"
SAVE_SECONDS = "training.checkpoint_save_seconds"
LOAD_SECONDS = "training.checkpoint_load_seconds"

# Each sweep's metrics, with their units, in the order of the tables.
UNITS = {
    TFLOPS: "TFLOP/s/GPU",
    TOKENS: "tokens/s/GPU",
    TOTAL_TOKENS: "tokens/s",
    "training.scaling_efficiency_pct": "%",
    "training.step_time_seconds": "s",
    "training.step_time_mean_ms": "ms",
    "training.step_time_p50_ms": "ms",
    "training.step_time_p95_ms": "ms",
    FINAL_LOSS: "",
    LOSS_DECREASED: "",
    "training.eval_loss": "",
    "training.steps_to_target": "steps",
    "training.time_to_target_seconds": "s",
    "steady.tflops_per_sec_per_gpu": "TFLOP/s/GPU",
    STEADY_TOKENS: "tokens/s/GPU",
    STEADY_SECONDS: "s",
    UTILISATION: "%",
}
# A mean is called distorted when the warm-up steps move it by more than this share.
_DISTORTION = 0.05


@dataclass(frozen=True)
class Hardware:
    """What a run trained on. None: not known."""

    nodes: int | None = None
    devices: int | None = None
    peak_tflops: float | None = None


def _mean(values: Iterable[float | None]) -> float | None:
    numbers = [value for value in values if value is not None and math.isfinite(value)]
    return statistics.mean(numbers) if numbers else None


def _scaled(value: float | None, factor: float | None) -> float | None:
    return None if value is None or factor is None else value * factor


def compute(series: Series, rules: Rules, hardware: Hardware) -> Metrics:
    tokens = _mean(step.tokens_per_device for step in series.tail)
    total = _scaled(tokens, hardware.devices)
    baseline = rules.scaling_baseline
    ideal = baseline.tokens_per_sec_total * (hardware.nodes or 0) / baseline.num_nodes
    first = series.first_loss.loss if series.first_loss else None
    last = series.last_loss.loss if series.last_loss else None
    evaluation = series.evaluations.last
    basis = rules.convergence.target_metric
    by_evaluation = basis == "eval_loss" or (basis == "auto" and evaluation is not None)
    steps_to_target, time_to_target = (series.eval_target if by_evaluation else series.train_target) or (
        None,
        None,
    )
    seconds, steady_tflops = series.seconds, series.steady.tflops.percentile(50)
    metrics: Metrics = {
        TFLOPS: _mean(step.tflops_per_device for step in series.tail),
        TOKENS: tokens,
        TOTAL_TOKENS: total,
        "training.scaling_efficiency_pct": _scaled(total, 100 / ideal if ideal else None),
        "training.step_time_seconds": _mean(step.seconds for step in series.tail),
        "training.step_time_mean_ms": 1000 * seconds.total / seconds.count if seconds.count else None,
        "training.step_time_p50_ms": _scaled(seconds.percentile(50), 1000),
        "training.step_time_p95_ms": _scaled(seconds.percentile(95), 1000),
        FINAL_LOSS: last,
        LOSS_DECREASED: None if first is None or last is None else int(last < first),
        "training.eval_loss": evaluation.loss if evaluation else None,
        "training.steps_to_target": steps_to_target,
        "training.time_to_target_seconds": time_to_target,
        "steady.tflops_per_sec_per_gpu": steady_tflops,
        STEADY_TOKENS: series.steady.tokens.percentile(50),
        STEADY_SECONDS: series.steady.seconds.percentile(50),
        UTILISATION: _scaled(steady_tflops, 100 / hardware.peak_tflops if hardware.peak_tflops else None),
    }
    return {
        name: value if value is not None and math.isfinite(value) else None for name, value in metrics.items()
    }


def warm_up_warnings(series: Series) -> list[str]:
    """Which of CVS's means the first steps, or a few odd ones at the end, have moved, and how far."""
    if series.timed <= WARM_UP:
        return ["the run has only warm-up steps, so its timings say little"] if series.timed else []
    warnings = []
    if series.timed < TAIL + WARM_UP:
        field = "tokens_per_device" if series.tail[-1].tokens_per_device is not None else "tflops_per_device"
        mean = _mean(getattr(step, field) for step in series.tail)
        clean = _mean(getattr(step, field) for step in series.head[WARM_UP:])
        if mean and clean and abs(mean / clean - 1) > _DISTORTION:
            warnings.append(
                f"warm-up steps distort the mean throughput by {mean / clean - 1:+.0%}: "
                f"train for {TAIL + WARM_UP} steps or more, or go by the steady.* medians"
            )
    else:
        mean = _mean(step.tokens_per_device for step in series.tail)
        median = series.steady.tokens.percentile(50)
        if mean and median and abs(mean / median - 1) > _DISTORTION:
            warnings.append(
                f"the last {TAIL} steps' mean throughput is {mean / median - 1:+.0%} off the steady median"
            )
    seconds = series.seconds
    first = [step.seconds for step in series.head[:WARM_UP] if step.seconds is not None]
    if seconds.count > len(first):
        clean = (seconds.total - sum(first)) / (seconds.count - len(first))
        mean = seconds.total / seconds.count
        if clean > 0 and abs(mean / clean - 1) > _DISTORTION:
            warnings.append(
                f"warm-up steps distort training.step_time_mean_ms: it is {format_number(1000 * mean)} "
                f"with them and {format_number(1000 * clean)} without"
            )
    return warnings


def format_number(value: float | None) -> str:
    """Four significant digits, or all of the whole part."""
    if value is None:
        return "-"
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e15 else f"{value:.4g}"
