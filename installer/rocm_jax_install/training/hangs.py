"""Tells a hang from a slow step, a compile or a save, by the run's own rhythm and the ranks' stacks."""

import collections
import json
import statistics
import time

from rocm_jax_install.cluster.session import Node, Session
from rocm_jax_install.logs.steps import parse_evaluation, parse_step
from rocm_jax_install.runs import stacks
from rocm_jax_install.runs.records import StackGroup
from rocm_jax_install.runs.stacks import Stack

LEAST_SECONDS, STEPS_OF_PATIENCE = 180, 20
SECONDS_WITHOUT_A_RHYTHM = 1800
LONGEST_WORK_SECONDS = 3600
# Less than the 100 s after which JAX ends the peers of a stopped rank, who would then look like the cause.
LOOK_SECONDS = 45
_GAPS_NEEDED, _GAPS_KEPT = 3, 20
_ANSWER_SECONDS = 10
# XLA repeats this for as long as a collective is stuck.
_STUCK = "may be stuck"


class HangWatch:
    """`timeout` is the user's: it holds whatever the ranks do, and 0 means never."""

    def __init__(self, session: Session, timeout: float | None) -> None:
        self._session, self._timeout = session, timeout
        self._progress = self._seen_at_work = self._looked = time.monotonic()
        self._step, self._step_time = -1, 0.0
        self._gaps: collections.deque[float] = collections.deque(maxlen=_GAPS_KEPT)
        self._stacks: dict[int, Stack] = {}
        self._last_look_ends: float | None = None
        self._silence_at_look = 0.0
        # Once it has ended the job.
        self.groups: list[StackGroup] = []
        self.reason: str | None = None

    def note_progress(self) -> None:
        self._progress = time.monotonic()

    def note_line(self, line: str) -> None:
        """Once steps have begun, only steps and evaluations count."""
        if step := parse_step(line):
            self.note_progress()
            if step.step > self._step:
                if self._step >= 0:
                    self._gaps.append(max(self._progress - self._step_time, step.seconds or 0))
                self._step, self._step_time = step.step, self._progress
        elif parse_evaluation(line) or (self._step < 0 and _STUCK not in line):
            self.note_progress()

    def note_stack(self, node: Node, line: str) -> None:
        self._stacks[node.rank] = Stack(**json.loads(line))
        if len(self._stacks) < len(self._session.nodes):
            return
        # A rank whose Python stands still holds up the saves of the others, so then only its own work counts.
        frozen = [each for each in self._stacks.values() if not each.threads and each.state != "blocked"]
        if any(each.is_at_long_work for each in frozen or self._stacks.values()):
            self._seen_at_work = time.monotonic()

    def _patience(self) -> float:
        if len(self._gaps) < _GAPS_NEEDED:
            return SECONDS_WITHOUT_A_RHYTHM
        return max(LEAST_SECONDS, STEPS_OF_PATIENCE * statistics.median_high(self._gaps))

    def _saw_stopped_rank(self) -> bool:
        return any(each.state == "stopped" for each in self._stacks.values())

    def _is_overdue(self, now: float) -> bool:
        silence = now - self._progress
        has_stopped_rank = self._looked > self._progress and self._saw_stopped_rank()
        if self._timeout:
            return silence > self._timeout or (has_stopped_rank and len(self._session.nodes) > 1)
        idle, patience = now - max(self._progress, self._seen_at_work), self._patience()
        return has_stopped_rank or idle > patience or silence > max(patience, LONGEST_WORK_SECONDS)

    def _look(self, now: float, *, is_last: bool) -> None:
        if is_last:
            self._last_look_ends = now + _ANSWER_SECONDS
        self._looked, self._stacks, self._silence_at_look = now, {}, now - self._progress
        self._session.ask_for_stacks(force=is_last)

    def should_end(self) -> str | None:
        now = time.monotonic()
        if self._timeout == 0:
            return None
        if self._last_look_ends:
            if now > self._last_look_ends or len(self._stacks) == len(self._session.nodes):
                self._last_look_ends = None
                # The last look may find a rank at work. It also wakes a stopped one, which may log a step.
                if self._saw_stopped_rank() or self._is_overdue(now):
                    self._conclude()
        elif self._is_overdue(now) and now - self._looked > 1:
            self._look(now, is_last=True)
        elif now - max(self._progress, self._looked) > LOOK_SECONDS:
            self._look(now, is_last=False)
        return self.reason

    @property
    def suspect(self) -> int | None:
        return next(iter(stacks.suspects(self.groups)), None)

    def _conclude(self) -> None:
        nodes = {node.rank: node for node in self._session.nodes}
        self.groups = stacks.grouped({rank: self._stacks.get(rank, Stack()) for rank in nodes})
        silence = f"no progress for {self._silence_at_look:.0f} s"
        if self._timeout and self._silence_at_look > self._timeout:
            silence = f"no progress for {self._timeout:g} s (--hang-timeout)"
        if self.suspect is None:
            self.reason = f"The job hung: {silence}, and no node stands out"
        else:
            who = f"Rank {self.suspect} ({nodes[self.suspect].name})"
            self.reason = f"{who} hung: {silence}. It is {stacks.whereabouts(self.groups[0])}"
