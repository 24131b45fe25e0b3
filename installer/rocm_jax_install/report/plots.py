"""Draws a run's loss curve, with its speed beside it."""

import io
import logging
import warnings
from typing import TYPE_CHECKING

import numpy as np

from rocm_jax_install.report import metrics as names
from rocm_jax_install.report.metrics import TAIL, WARM_UP, Metrics, Trend, format_number, with_speed
from rocm_jax_install.report.result import RunResult
from rocm_jax_install.runs.steps import History, Steps

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_BLUE, _ORANGE, _GREY, _RED = "#1f5fbf", "#c2570c", "#57606a", "#cf222e"
_MARKED_POINTS, _MOST_POINTS, _NUMBERED_RESTARTS = 60, 1000, 12


def draw(run: RunResult, history: History) -> bytes:
    """A PNG."""
    # It talks about its font cache, and about characters that its font lacks.
    logging.getLogger("matplotlib").setLevel(logging.ERROR)
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    figure = Figure(figsize=(10, 3.1), dpi=130, layout="constrained")
    figure.suptitle(run.name[:100], parse_math=False, fontsize=10, color=_GREY)
    loss, speed = figure.add_subplot(1, 2, 1), figure.add_subplot(1, 2, 2)
    _draw_loss(loss, history, run.trend)
    _draw_speed(speed, history.steps, run.metrics)
    _mark_restarts(loss, history, labelled=True)
    _mark_restarts(speed, history, labelled=False)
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


def _points(steps: Steps, column: str) -> tuple[list[float], list[float]]:
    """Evenly spaced steps that have this figure, from the first to the last, and their figures."""
    rows = np.flatnonzero(np.isfinite(steps[column]))
    spaced = steps[rows[np.linspace(0, len(rows) - 1, min(len(rows), _MOST_POINTS)).round().astype(int)]]
    return spaced["step"].tolist(), spaced[column].tolist()


def _draw_line(axes: "Axes", numbers: list[float], figures: list[float]) -> None:
    axes.plot(numbers, figures, ".-" if len(numbers) <= _MARKED_POINTS else "-", color=_BLUE, linewidth=1.2)


def _mark_restarts(axes: "Axes", history: History, *, labelled: bool) -> None:
    numbers: dict[int, list[str]] = {}
    for number, attempt in enumerate(history.attempts[1:], 2):
        if attempt.first_step is not None:
            numbers.setdefault(attempt.first_step, []).append(str(number))
    for index, (step, attempts) in enumerate(numbers.items()):
        label = "restart, by attempt" if labelled and not index else None
        axes.axvline(step, color=_GREY, linestyle=":", linewidth=1.2, label=label)
        if labelled and len(numbers) <= _NUMBERED_RESTARTS:
            place = axes.get_xaxis_transform()
            axes.text(step, 1.01, ",".join(attempts), transform=place, ha="center", fontsize=8, color=_GREY)


def _draw_loss(axes: "Axes", history: History, trend: Trend | None) -> None:
    axes.set_title("Loss", loc="left", fontsize=11)
    numbers, losses = _points(history.steps, "loss")
    _draw_line(axes, numbers, losses)
    for index, lost in enumerate(each.lost for each in history.attempts if len(each.lost)):
        style, label = ".-" if len(lost) == 1 else "-", None if index else "lost, and trained again"
        axes.plot(*_points(lost, "loss"), style, color=_RED, linewidth=5, alpha=0.35, zorder=1, label=label)
    if evaluations := [(each.step, each.loss) for each in history.evaluations if each.step is not None]:
        axes.plot(*zip(*evaluations, strict=True), "o", color=_ORANGE, markersize=5, label="evaluation")
    if trend:
        ends = [numbers[0], numbers[-1]]
        line = [trend.intercept + trend.slope * step for step in ends]
        axes.set_ylim(axes.get_ylim())
        axes.plot(ends, line, "--", color=_GREY, linewidth=1, label=f"trend {trend.slope:+.3g} per step")
    if (broken := history.not_finite) and broken.step is not None:
        axes.axvline(broken.step, color=_RED, label=f"{broken.loss} at step {broken.step}")


def _draw_speed(axes: "Axes", steps: Steps, metrics: Metrics) -> None:
    numbers, speeds = _points(steps, "tokens")
    title, steady = "Tokens/s per device", metrics[names.STEADY_TOKENS]
    if not numbers:
        numbers, speeds = _points(steps, "seconds")
        title, steady = "Seconds per step", metrics[names.STEADY_SECONDS]
    axes.set_title(title, loc="left", fontsize=11)
    _draw_line(axes, numbers, speeds)
    if tail := with_speed(steps)["step"][-TAIL:].tolist():
        axes.axvspan(tail[0], tail[-1], color=_BLUE, alpha=0.08, linewidth=0, label="steps in CVS's mean")
    if steady:
        label = f"steady {format_number(steady)}"
        axes.axhline(steady, color=_ORANGE, linestyle="--", linewidth=1, label=label)
        # A step during warm-up or after a save can be off by a factor of twenty, and would flatten the rest.
        axes.set_ylim(0, 1.15 * min(max([steady, *speeds[WARM_UP:]]), 3 * steady))
