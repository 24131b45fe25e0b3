"""Sums up a run's steps as they come, in memory that does not grow with the run."""

import collections
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np

from rocm_jax_install.bench.rules import Rules
from rocm_jax_install.bench.step_rows import LOSS, SECONDS, STEP, TFLOPS, TOKENS, Rows, as_step
from rocm_jax_install.logs.steps import Evaluation, Step

T = TypeVar("T")

TAIL = 10
# The first step compiles. MaxText runs ahead of the device, so the second is timed wrongly too.
WARM_UP = 2
# MAD's median leaves out the first ten steps, and needs three more.
_SETTLING, _FEWEST_SETTLED = 10, 3
_DISTINCT_VALUES, _MERGE_PERIOD = 20_000, 150_000
# Of a double's 52. That leaves six decimal digits.
_FIRST_DROPPED_BITS = 31
_PLOTTED_POINTS = 1000


class Distribution:
    """Percentiles: exact up to 20,000 distinct values; beyond that, values lose their last digits."""

    def __init__(self) -> None:
        self.count = 0
        self.total = 0.0
        self._values, self._counts = np.empty(0), np.empty(0)
        # What came since the last merge into those.
        self._singles: list[float] = []
        self._batches: list[Rows] = []
        self._merged = 0
        self._dropped_bits = 0

    def add(self, value: float | None) -> None:
        if value is None or not math.isfinite(value):
            return
        self.count += 1
        self.total += value
        self._singles.append(value)
        if self.count - self._merged > _MERGE_PERIOD:
            self._merge()

    def extend(self, values: Rows) -> None:
        values = values[np.isfinite(values)]
        self.count += len(values)
        self.total += float(values.sum())
        self._batches.append(values)
        if self.count - self._merged > _MERGE_PERIOD:
            self._merge()

    def percentile(self, percent: float) -> float | None:
        """Interpolated linearly between neighbours, as CVS and NumPy do."""
        if not self.count:
            return None
        self._merge()
        rank = percent / 100 * (self.count - 1)
        low, high = self._values[
            np.searchsorted(self._counts.cumsum(), (int(rank), math.ceil(rank)), "right")
        ]
        return float(low + (high - low) * (rank - int(rank)))

    def _merge(self) -> None:
        added = np.concatenate([self._singles, *self._batches])
        new, counts = np.unique(self._rounded(added), return_counts=True)
        self._singles, self._batches, self._merged = [], [], self.count
        self._values, self._counts = (
            np.concatenate((self._values, new)),
            np.concatenate((self._counts, counts)),
        )
        while True:
            self._values, places = np.unique(self._rounded(self._values), return_inverse=True)
            self._counts = np.bincount(places, self._counts).astype(float)
            if len(self._values) <= _DISTINCT_VALUES:
                return
            self._dropped_bits = max(self._dropped_bits + 1, _FIRST_DROPPED_BITS)

    def _rounded(self, values: Rows) -> Rows:
        if not self._dropped_bits:
            return values
        unit = 1 << self._dropped_bits
        return ((values.view(np.int64) + unit // 2) & -unit).view(np.float64)


class Thinned(Generic[T]):
    """Evenly spaced items of a sequence of any length, and its last."""

    def __init__(self) -> None:
        self._kept: list[T] = []
        self.count, self._stride = 0, 1
        self.last: T | None = None

    def add(self, item: T) -> None:
        if self.count % self._stride == 0:
            self._kept.append(item)
            if len(self._kept) > _PLOTTED_POINTS:
                self._kept, self._stride = self._kept[::2], self._stride * 2
        self.count += 1
        self.last = item

    def extend(self, count: int, item_at: Callable[[int], T]) -> None:
        """Add `count` items, of which only those that are kept are made."""
        start, end = self.count, self.count + count
        while self.count < end:
            self.count = min(self.count + -self.count % self._stride, end - 1)
            self.add(item_at(self.count - start))

    def __iter__(self) -> Iterator[T]:
        yield from self._kept
        if self.last is not None and self.last is not self._kept[-1]:
            yield self.last


class Trend:
    """A least-squares line, by Welford's updates."""

    def __init__(self) -> None:
        self.count = 0
        self.mean_x = self.mean_y = self._xx = self._xy = 0.0

    def add(self, x: float, y: float) -> None:
        self.count += 1
        distance = x - self.mean_x
        self.mean_x += distance / self.count
        self.mean_y += (y - self.mean_y) / self.count
        self._xx += distance * (x - self.mean_x)
        self._xy += distance * (y - self.mean_y)

    def extend(self, xs: Rows, ys: Rows) -> None:
        """Chan's merge of two sets of points."""
        if not len(xs):
            return
        mean_x, mean_y, share = float(xs.mean()), float(ys.mean()), len(xs) / (self.count + len(xs))
        shift_x, shift_y = mean_x - self.mean_x, mean_y - self.mean_y
        self._xx += float(((xs - mean_x) ** 2).sum()) + shift_x * shift_x * self.count * share
        self._xy += float(((xs - mean_x) * (ys - mean_y)).sum()) + shift_x * shift_y * self.count * share
        self.count += len(xs)
        self.mean_x += shift_x * share
        self.mean_y += shift_y * share

    @property
    def slope(self) -> float | None:
        return self._xy / self._xx if self._xx else None


class Steady:
    """The figures of the steps that follow the warm-up."""

    def __init__(self) -> None:
        self.seconds, self.tflops, self.tokens = Distribution(), Distribution(), Distribution()

    def add(self, step: Step) -> None:
        self.seconds.add(step.seconds)
        self.tflops.add(step.tflops_per_device)
        self.tokens.add(step.tokens_per_device)


@dataclass(frozen=True)
class Curve:
    """What the picture of a series shows."""

    steps: list[Step]
    evaluations: list[Evaluation]
    tail: list[Step]
    trend: Trend
    # The number and the first step of each later attempt, and the stretches that were trained again.
    restarts: Sequence[tuple[int, int]] = ()
    lost: Sequence[list[Step]] = ()


class Series:
    """Give it each step once, in order, and then call `finish`."""

    def __init__(self, rules: Rules) -> None:
        self.rules = rules
        self._target = rules.convergence.target_value
        self._sample_every = max(rules.loss_curve.sample_every, 1)
        self._milestones = rules.loss_curve.milestone_steps
        self.count = 0
        self.steps: Thinned[Step] = Thinned()
        self.evaluations: Thinned[Evaluation] = Thinned()
        self.first_loss: Step | None = None
        self.last_loss: Step | None = None
        self.trend = Trend()
        self._last_sampled: Step | None = None
        # "Timed" is CVS's word for the steps that report a throughput.
        self.timed = 0
        self.head: list[Step] = []
        self.tail: collections.deque[Step] = collections.deque(maxlen=TAIL)
        self.seconds = Distribution()
        self.steady = Steady()
        self._elapsed = 0.0
        self._elapsed_by_step: collections.deque[tuple[int, float]] = collections.deque(maxlen=TAIL)
        # The step at which the loss met the target, and the seconds until then.
        self.train_target: tuple[int, float | None] | None = None
        self.eval_target: tuple[int, float | None] | None = None

    def add(self, step: Step) -> None:
        self.count += 1
        self.steps.add(step)
        if step.tflops_per_device is not None or step.tokens_per_device is not None:
            self.timed += 1
            self.tail.append(step)
            self.seconds.add(step.seconds)
            if self.timed > _SETTLING:
                self.steady.add(step)
            if self.timed < _SETTLING + _FEWEST_SETTLED:
                self.head.append(step)
        if step.loss is not None and math.isfinite(step.loss):
            sampled = step.step % self._sample_every == 0 or step.step in self._milestones
            if sampled or self.first_loss is None:
                self.trend.add(step.step, step.loss)
                self._last_sampled = step
            self.first_loss, self.last_loss = self.first_loss or step, step
        if self._target > 0:
            self._follow_target(step)

    def extend(self, rows: Rows) -> None:
        """The same as `add` for each row. The rows between the run's start and its tail go in at once."""
        start, end = 0, len(rows) - TAIL
        while start < end and self._needs_singly(rows[start, STEP]):
            self.add(as_step(rows[start].tolist()))
            start += 1
        if start < end:
            self._add_middle(rows[start:end])
        for row in rows[max(start, end) :].tolist():
            self.add(as_step(row))

    def _needs_singly(self, step: float) -> bool:
        before_target = self.eval_target is not None and step <= self.eval_target[0]
        return self.timed < _SETTLING + _FEWEST_SETTLED or self.first_loss is None or before_target

    def _add_middle(self, rows: Rows) -> None:
        self.count += len(rows)
        self.timed += len(rows)
        self.steps.extend(len(rows), lambda index: as_step(rows[index].tolist()))
        self.seconds.extend(rows[:, SECONDS])
        self.steady.seconds.extend(rows[:, SECONDS])
        self.steady.tflops.extend(rows[:, TFLOPS])
        self.steady.tokens.extend(rows[:, TOKENS])
        steps = rows[:, STEP].astype(int)
        sampled = rows[(steps % min(self._sample_every, 1 << 62) == 0) | np.isin(steps, [*self._milestones])]
        self.trend.extend(sampled[:, STEP], sampled[:, LOSS])
        if self._target > 0:
            elapsed = self._elapsed + rows[:, SECONDS].cumsum()
            self._elapsed = float(elapsed[-1])
            reached = np.flatnonzero(rows[:, LOSS] <= self._target)
            if self.train_target is None and len(reached):
                self.train_target = (int(steps[reached[0]]), float(elapsed[reached[0]]))

    def _follow_target(self, step: Step) -> None:
        self._elapsed += step.seconds or 0.0
        self._elapsed_by_step.append((step.step, self._elapsed))
        if self.train_target is None and step.loss is not None and step.loss <= self._target:
            self.train_target = (step.step, self._elapsed)
        # An evaluation can be logged ahead of the step that it follows.
        if self.eval_target and step.step <= self.eval_target[0]:
            self.eval_target = (self.eval_target[0], self._elapsed)

    def add_evaluation(self, evaluation: Evaluation) -> None:
        self.evaluations.add(evaluation)
        if self.eval_target is None and evaluation.step is not None and 0 < self._target >= evaluation.loss:
            earlier = (seconds for step, seconds in self._elapsed_by_step if step <= evaluation.step)
            self.eval_target = (evaluation.step, max(earlier, default=None))

    def finish(self) -> None:
        last = self.last_loss
        if last and last.loss is not None and last is not self._last_sampled:
            self.trend.add(last.step, last.loss)
            self._last_sampled = last
        if self.timed < _SETTLING + _FEWEST_SETTLED:
            self.steady = Steady()
            for step in self.head[WARM_UP:]:
                self.steady.add(step)

    def curve(self) -> Curve:
        return Curve(list(self.steps), list(self.evaluations), list(self.tail), self.trend)
