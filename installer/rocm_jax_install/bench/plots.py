"""Draws a run's loss curve, with its speed beside it."""

import io
import logging
import math
import warnings
from collections.abc import Iterable
from typing import TYPE_CHECKING

from rocm_jax_install.bench import metrics as names
from rocm_jax_install.bench.metrics import Metrics, format_number
from rocm_jax_install.bench.series import WARM_UP, Curve

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_BLUE, _ORANGE, _GREY, _RED = "#1f5fbf", "#c2570c", "#57606a", "#cf222e"
_MARKED_POINTS, _NUMBERED_RESTARTS = 60, 12


def draw(title: str, curve: Curve, metrics: Metrics) -> bytes:
    """A PNG."""
    # It talks about its font cache, and about characters that its font lacks.
    logging.getLogger("matplotlib").setLevel(logging.ERROR)
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    figure = Figure(figsize=(10, 3.1), dpi=130, layout="constrained")
    figure.suptitle(title[:100], parse_math=False, fontsize=10, color=_GREY)
    loss, speed = figure.add_subplot(1, 2, 1), figure.add_subplot(1, 2, 2)
    _draw_loss(loss, curve)
    _draw_speed(speed, curve, metrics)
    _mark_restarts(loss, curve, labelled=True)
    _mark_restarts(speed, curve, labelled=False)
    for axes in (loss, speed):
        axes.set_xlabel("step", color=_GREY)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, nbins=8, steps=[1, 2, 5, 10]))
        axes.tick_params(colors=_GREY, labelsize=9, length=0)
        axes.grid(color="#e6e9ed")
        axes.set_frame_on(False)
        if axes.get_legend_handles_labels()[0]:
            axes.legend(fontsize=8, edgecolor="none", loc="best")
    picture = io.BytesIO()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        figure.savefig(picture, format="png")
    return picture.getvalue()


def _finite(points: Iterable[tuple[int | None, float | None]]) -> tuple[list[int], list[float]]:
    kept = [(x, y) for x, y in points if x is not None and y is not None and math.isfinite(y)]
    return [x for x, _ in kept], [y for _, y in kept]


def _mark_restarts(axes: "Axes", curve: Curve, *, labelled: bool) -> None:
    numbers: dict[int, list[str]] = {}
    for number, step in curve.restarts:
        numbers.setdefault(step, []).append(str(number))
    for index, (step, attempts) in enumerate(numbers.items()):
        label = "restart, by attempt" if labelled and not index else None
        axes.axvline(step, color=_GREY, linestyle=":", linewidth=1.2, label=label)
        if labelled and len(numbers) <= _NUMBERED_RESTARTS:
            place = axes.get_xaxis_transform()
            axes.text(step, 1.01, ",".join(attempts), transform=place, ha="center", fontsize=8, color=_GREY)


def _draw_loss(axes: "Axes", curve: Curve) -> None:
    axes.set_title("Loss", loc="left", fontsize=11)
    steps, losses = _finite((step.step, step.loss) for step in curve.steps)
    axes.plot(steps, losses, ".-" if len(steps) <= _MARKED_POINTS else "-", color=_BLUE, linewidth=1.2)
    for index, stretch in enumerate(curve.lost):
        points = _finite((step.step, step.loss) for step in stretch)
        style, label = ".-" if len(stretch) == 1 else "-", None if index else "lost, and trained again"
        axes.plot(*points, style, color=_RED, linewidth=5, alpha=0.35, zorder=1, label=label)
    evaluated, eval_losses = _finite((each.step, each.loss) for each in curve.evaluations)
    if evaluated:
        axes.plot(evaluated, eval_losses, "o", color=_ORANGE, markersize=5, label="evaluation")
    trend = curve.trend
    if trend.slope is not None and steps:
        ends = [steps[0], steps[-1]]
        line = [trend.mean_y + trend.slope * (step - trend.mean_x) for step in ends]
        axes.set_ylim(axes.get_ylim())
        axes.plot(ends, line, "--", color=_GREY, linewidth=1, label=f"trend {trend.slope:+.3g} per step")
    broken = next((step for step in curve.steps if step.loss and not math.isfinite(step.loss)), None)
    if broken:
        axes.axvline(broken.step, color=_RED, label=f"{broken.loss} at step {broken.step}")


def _draw_speed(axes: "Axes", curve: Curve, metrics: Metrics) -> None:
    steps, speeds = _finite((step.step, step.tokens_per_device) for step in curve.steps)
    title, median = "Tokens/s per device", metrics[names.STEADY_TOKENS]
    if not steps:
        steps, speeds = _finite((step.step, step.seconds) for step in curve.steps)
        title, median = "Seconds per step", metrics[names.STEADY_SECONDS]
    axes.set_title(title, loc="left", fontsize=11)
    axes.plot(steps, speeds, ".-" if len(steps) <= _MARKED_POINTS else "-", color=_BLUE, linewidth=1.2)
    if curve.tail:
        first, last = curve.tail[0].step, curve.tail[-1].step
        axes.axvspan(first, last, color=_BLUE, alpha=0.08, linewidth=0, label="steps in CVS's mean")
    if median:
        axes.axhline(
            median, color=_ORANGE, linestyle="--", linewidth=1, label=f"steady {format_number(median)}"
        )
        # A step during warm-up or after a save can be off by a factor of twenty, and would flatten the rest.
        axes.set_ylim(0, 1.15 * min(max([median, *speeds[WARM_UP:]]), 3 * median))
