"""Picks one run's steps, each once, out of a log that may hold several ranks, repeats and restarts."""

import collections
import copy
import math

import numpy as np

from rocm_jax_install.bench.series import WARM_UP, Series, Thinned
from rocm_jax_install.bench.step_rows import FEWEST_ROWS, LOSS, RANK, STEP, Rows, as_step
from rocm_jax_install.logs.steps import Evaluation, Step

# Ranks that share a file wait for each other at every step, so their lines lie no further apart.
_RANK_SKEW = 2
# After a restore, MaxText times the third step far too short as well.
_RESTART_WARM_UP = WARM_UP + 1


class StepPicker:
    """Keeps the lowest rank's last run, as CVS reads only node 0's log of one run.

    `series` goes on from `earlier`. Steps from `until` on were trained again later, and go to `lost`.
    """

    def __init__(self, earlier: Series, until: float = math.inf) -> None:
        self._earlier, self._until = earlier, until
        self.rank: int | None = None
        self.shared = False
        self.repeats = self.restarts = 0
        self.not_finite: str | None = None
        self.last_step: int | None = None
        self._start_again()

    def _start_again(self) -> None:
        self.series = copy.deepcopy(self._earlier) if self._earlier.count else Series(self._earlier.rules)
        self.lost: Thinned[Step] = Thinned()
        # A step waits here, as it may be logged again; then the later line counts.
        self._pending: Step | None = None
        self._recent: collections.deque[Step] = collections.deque(maxlen=_RANK_SKEW)

    def take(self, found: Step | Evaluation, rank: int, *, profiled: bool = False) -> None:
        is_lost = found.step is not None and found.step >= self._until
        self.not_finite = self.not_finite or (None if is_lost else _not_finite(found))
        if rank != self.rank:
            self.shared = self.rank is not None
            if self.rank is not None and rank > self.rank:
                return
            self.rank = rank
            self._start_again()
        if isinstance(found, Evaluation):
            if not is_lost:
                self.series.add_evaluation(found)
            return
        # CVS leaves out the steps at which the profiler starts and stops.
        if profiled:
            self.last_step = found.step
            return
        pending = self._pending
        if pending and found.step > pending.step:
            self._keep(pending)
        elif pending and found.step == pending.step:
            self.repeats += 1
        elif pending and any((found.step, found.loss) == (old.step, old.loss) for old in self._recent):
            self.repeats += 1
            return
        elif pending:
            self.restarts += 1
            self._start_again()
        self._pending, self.last_step = found, found.step

    def take_rows(self, rows: Rows) -> None:
        """The same as `take` for each row. Stretches that hold a surprise are halved until it is found."""
        if len(rows) < 2 * FEWEST_ROWS:
            for row in rows.tolist():
                self.take(as_step(row), int(row[RANK]))
        elif not self._take_at_once(rows):
            self.take_rows(rows[: len(rows) // 2])
            self.take_rows(rows[len(rows) // 2 :])

    def finish(self) -> None:
        if self._pending:
            self._keep(self._pending)

    def _keep(self, step: Step) -> None:
        self._recent.append(step)
        if step.step >= self._until:
            self.lost.add(step)
        elif self._earlier.count and self._warming_up:
            # A restart compiles again, which says nothing about the run's speed.
            self.series.add(Step(step.step, loss=step.loss))
        else:
            self.series.add(step)

    @property
    def _warming_up(self) -> bool:
        return self.series.count + self.lost.count - self._earlier.count < _RESTART_WARM_UP

    def _take_at_once(self, rows: Rows) -> bool:
        """Take rows that merely go on, with repeats and higher ranks among them. False: they do more."""
        if self.rank is None or rows[:, RANK].min() < self.rank:
            return False
        own = rows[rows[:, RANK] == self.rank]
        if len(own) < 2 * FEWEST_ROWS:
            self.take_rows(own)
        elif not self._go_on(own):
            return False
        self.shared = self.shared or len(own) < len(rows)
        return True

    def _go_on(self, rows: Rows) -> bool:
        pending = self._pending
        if not pending or self._warming_up:
            return False
        known = np.array([(each.step, each.loss) for each in (*self._recent, pending)], float)
        reached = np.maximum.accumulate(np.maximum(rows[:, STEP], pending.step))
        is_late = rows[:, STEP] < reached
        timely, late = rows[~is_late], rows[is_late]
        distinct = timely[np.diff(timely[:, STEP], append=math.inf) > 0]
        repeats_pending = bool(len(distinct)) and distinct[0, STEP] == pending.step
        if len(late):
            table = np.concatenate((known[: len(known) - repeats_pending], distinct[:, [STEP, LOSS]]))
            places = np.searchsorted(table[:, 0], late[:, STEP])
            behind = np.searchsorted(table[:, 0], reached[is_late]) - places
            if behind.max() > _RANK_SKEW or (table[places] != late[:, [STEP, LOSS]]).any():
                return False
        self.repeats += len(rows) - len(distinct) + repeats_pending
        if not len(distinct):
            return True
        if not repeats_pending:
            self._keep(pending)
        settled, split = distinct[:-1], int(np.searchsorted(distinct[:-1, STEP], self._until))
        self.series.extend(settled[:split])
        self.lost.extend(len(settled) - split, lambda index: as_step(settled[split + index].tolist()))
        self._recent += map(as_step, settled[-_RANK_SKEW:].tolist())
        self._pending = as_step(distinct[-1].tolist())
        self.last_step = self._pending.step
        return True


def _not_finite(found: Step | Evaluation) -> str | None:
    if found.finite if isinstance(found, Step) else math.isfinite(found.loss):
        return None
    bad_loss = found.loss is not None and not math.isfinite(found.loss)
    kind = "the loss" if isinstance(found, Step) else "the evaluation loss"
    what = f"{kind} is {found.loss}" if bad_loss else "the throughput is not a finite number"
    return what if found.step is None else f"{what} at step {found.step}"
