"""Sums up a run's steps as they come, in memory that does not grow with the run."""

import bisect
import collections
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Generic, TypeVar

from rocm_jax_install.bench.rules import Rules
from rocm_jax_install.logs.steps import Evaluation, Step

T = TypeVar("T")

TAIL = 10
# The first step compiles. MaxText runs ahead of the device, so the second is timed wrongly too.
WARM_UP = 2
# MAD's median leaves out the first ten steps, and needs three more.
_SETTLING, _FEWEST_SETTLED = 10, 3
_DISTINCT_VALUES = 20_000
_PLOTTED_POINTS = 1000


class Distribution:
    """Percentiles: exact up to 20,000 distinct values; beyond that, values lose their last digits."""

    def __init__(self) -> None:
        self.count = 0
        self.total = 0.0
        self._counts: dict[float, int] = collections.defaultdict(int)
        self._resolution = 0

    def add(self, value: float | None) -> None:
        if value is None or not math.isfinite(value):
            return
        self.count += 1
        self.total += value
        self._counts[self._rounded(value) if self._resolution else value] += 1
        while len(self._counts) > _DISTINCT_VALUES:
            self._resolution = max(self._resolution // 2, 1) if self._resolution else 1 << 22
            finer, self._counts = self._counts, collections.defaultdict(int)
            for each, count in finer.items():
                self._counts[self._rounded(each)] += count

    def _rounded(self, value: float) -> float:
        fraction, exponent = math.frexp(value)
        return math.ldexp(round(fraction * self._resolution) / self._resolution, exponent)

    def percentile(self, percent: float) -> float | None:
        """Interpolated linearly between neighbours, as CVS and NumPy do."""
        if not self.count:
            return None
        values = sorted(self._counts)
        ends = list(itertools.accumulate(self._counts[value] for value in values))
        rank = percent / 100 * (self.count - 1)
        low, high = (values[bisect.bisect_right(ends, index)] for index in (int(rank), math.ceil(rank)))
        return low + (high - low) * (rank - int(rank))


class Thinned(Generic[T]):
    """Evenly spaced items of a sequence of any length, and its last."""

    def __init__(self) -> None:
        self._kept: list[T] = []
        self._count, self._stride = 0, 1
        self.last: T | None = None

    def add(self, item: T) -> None:
        if self._count % self._stride == 0:
            self._kept.append(item)
            if len(self._kept) > _PLOTTED_POINTS:
                self._kept, self._stride = self._kept[::2], self._stride * 2
        self._count += 1
        self.last = item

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
    """The little of a series that its picture needs."""

    steps: list[Step]
    evaluations: list[Evaluation]
    tail: list[Step]
    trend: Trend


class Series:
    """Give it each step once, in order, and then call `finish`."""

    def __init__(self, rules: Rules) -> None:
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
        if self.timed < _SETTLING + _FEWEST_SETTLED:
            self.steady = Steady()
            for step in self.head[WARM_UP:]:
                self.steady.add(step)

    def curve(self) -> Curve:
        return Curve(list(self.steps), list(self.evaluations), list(self.tail), self.trend)
