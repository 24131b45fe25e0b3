"""The metrics. Those under `training.` keep CVS's definitions; those under `steady.` are ours."""

import math
import statistics
from dataclasses import dataclass

import numpy as np

from rocm_jax_install.report.rules import Convergence, LossCurve, Rules
from rocm_jax_install.runs.steps import History, Steps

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
# CVS's means are of the last ten steps.
TAIL = 10
# The first step compiles. MaxText runs ahead of the device, so the second is timed wrongly too.
WARM_UP = 2
# MAD leaves out the first ten steps, and needs three more.
_SETTLING, _FEWEST_SETTLED = 10, 3
_STRETCH = 6
# A mean is called distorted when the warm-up steps move it by more than this share.
_DISTORTION = 0.05


@dataclass(frozen=True)
class Hardware:
    """What a run trained on. None: not known."""

    nodes: int | None = None
    devices: int | None = None
    peak_tflops: float | None = None


@dataclass(frozen=True)
class Trend:
    """A least-squares line through the losses."""

    slope: float
    intercept: float
    points: int


def compute(history: History, rules: Rules, hardware: Hardware) -> Metrics:
    timed, losses = with_speed(history.steps), with_loss(history.steps)["loss"]
    tail, seconds = timed[-TAIL:], _finite(timed["seconds"])
    tokens, steady_tflops = _mean(tail["tokens"]), _steady_rate(timed["tflops"])
    total_tokens = tokens * (hardware.devices or math.nan)
    baseline = rules.scaling_baseline
    ideal_tokens = baseline.tokens_per_sec_total * (hardware.nodes or 0) / baseline.num_nodes
    median, p95 = np.percentile(seconds, [50, 95]).tolist() if len(seconds) else (math.nan, math.nan)
    steps_to_target, time_to_target = _target(history, rules.convergence)
    metrics: Metrics = {
        TFLOPS: _mean(tail["tflops"]),
        TOKENS: tokens,
        TOTAL_TOKENS: total_tokens,
        "training.scaling_efficiency_pct": 100 * total_tokens / (ideal_tokens or math.nan),
        "training.step_time_seconds": _mean(tail["seconds"]),
        "training.step_time_mean_ms": 1000 * _mean(seconds),
        "training.step_time_p50_ms": 1000 * median,
        "training.step_time_p95_ms": 1000 * p95,
        FINAL_LOSS: float(losses[-1]) if len(losses) else None,
        LOSS_DECREASED: int(losses[-1] < losses[0]) if len(losses) else None,
        "training.eval_loss": history.evaluations[-1].loss if history.evaluations else None,
        "training.steps_to_target": steps_to_target,
        "training.time_to_target_seconds": time_to_target,
        "steady.tflops_per_sec_per_gpu": steady_tflops,
        STEADY_TOKENS: _steady_rate(timed["tokens"]),
        STEADY_SECONDS: _steady_time(timed["seconds"]),
        UTILISATION: 100 * steady_tflops / (hardware.peak_tflops or math.nan),
    }
    # Up to here, NaN stood for a figure that is not known.
    return {
        name: None if value is None or not math.isfinite(value) else value for name, value in metrics.items()
    }


def with_speed(steps: Steps) -> Steps:
    """The steps that report a throughput, which CVS calls timed."""
    return _where(steps, ~(np.isnan(steps["tflops"]) & np.isnan(steps["tokens"])))


def with_loss(steps: Steps) -> Steps:
    return _where(steps, np.isfinite(steps["loss"]))


def _finite(values: Steps) -> Steps:
    return _where(values, np.isfinite(values))


def _where(rows: Steps, wanted: Steps) -> Steps:
    """Usually all are wanted, and a copy of a long run's steps is large."""
    return rows if wanted.all() else rows[wanted]


def _mean(values: Steps) -> float:
    values = _finite(values)
    return math.fsum(values) / len(values) if len(values) else math.nan


def _steady_time(times: Steps) -> float:
    """The median, over the stretches that follow the warm-up, of a stretch's average.

    MaxText times the dispatch of a step, not its work, so one step may be given most of the next one's time.
    Only a sum of several is true to the clock. The median then passes over a stall.
    """
    times = times[_SETTLING:] if len(times) >= _SETTLING + _FEWEST_SETTLED else times[WARM_UP:]
    times = times[~np.isnan(times)]
    if not len(times):
        return math.nan
    length = min(_STRETCH, len(times))
    stretches = times[len(times) % length :].reshape(-1, length)
    return float(np.median(stretches.mean(axis=1)))


def _steady_rate(rates: Steps) -> float:
    """Rates are averaged by the time that a unit of work takes."""
    with np.errstate(divide="ignore"):
        rate = 1 / (_steady_time(1 / rates) or math.nan)
    # Without this, a constant rate would not come back as it was.
    return float(f"{rate:.12g}")


def _target(history: History, rule: Convergence) -> tuple[int | None, float | None]:
    """The step at which the loss met the target, and the seconds until then."""
    steps, target = history.steps, rule.target_value
    if rule.target_metric == "eval_loss" or (rule.target_metric == "auto" and history.evaluations):
        met = [each.step for each in history.evaluations if each.loss <= target and each.step is not None]
    else:
        met = steps["step"][steps["loss"] <= target]
    if target <= 0 or not len(met):
        return None, None
    seconds = _finite(steps["seconds"][steps["step"] <= met[0]])
    return int(met[0]), math.fsum(seconds) if len(seconds) else None


def loss_trend(steps: Steps, rule: LossCurve) -> Trend | None:
    """Through the first and the last step, every `sample_every`, and the milestones."""
    steps = with_loss(steps)
    if len(steps) < 2:
        return None
    sampled = (steps["step"] % max(rule.sample_every, 1) == 0) | np.isin(
        steps["step"], [*rule.milestone_steps]
    )
    sampled[[0, -1]] = True
    points = steps[sampled]
    slope, intercept = statistics.linear_regression(points["step"].tolist(), points["loss"].tolist())
    return Trend(slope, intercept, len(points))


def warm_up_warnings(steps: Steps) -> list[str]:
    """Which of CVS's means the first steps, or a few odd ones at the end, have moved, and how far."""
    timed = with_speed(steps)
    if len(timed) <= WARM_UP:
        return ["the run has only warm-up steps, so its timings say little"] if len(timed) else []
    warnings = []
    rates = timed["tflops" if math.isnan(timed["tokens"][-1]) else "tokens"]
    is_short = len(timed) < TAIL + WARM_UP
    reference = _mean(rates[WARM_UP:]) if is_short else _steady_rate(rates)
    shift = _mean(rates[-TAIL:]) / (reference or math.nan) - 1
    if abs(shift) > _DISTORTION and is_short:
        warnings.append(
            f"warm-up steps distort the mean throughput by {shift:+.0%}: "
            f"train for {TAIL + WARM_UP} steps or more, or go by the steady.* figures"
        )
    elif abs(shift) > _DISTORTION:
        warnings.append(f"the last {TAIL} steps' mean throughput is {shift:+.0%} off the steady figure")
    mean, clean = _mean(timed["seconds"]), _mean(timed["seconds"][WARM_UP:])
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
