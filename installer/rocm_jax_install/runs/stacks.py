"""The stacks of a job that hung: which ranks are alike, which one the others wait for, and where it is."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from rocm_jax_install.cluster import hosts
from rocm_jax_install.runs.records import StackGroup

_PACKAGES = re.compile(r".*/(?:site-packages|rocm-jax-node-\w+|lib/python[\d.]+)/|.*/(?=maxtext/|primus/)")
_COMPILING = re.compile(r"jax/_src/(compiler|interpreters/(mlir|partial_eval))\.py:")
_PROFILING = re.compile(r"jax/_src/profiler\.py:\d+ in (start|stop)_trace")
_SAVING = re.compile(r"orbax/")
_SAVING_THREADS = ("async_save", "save_finalize")
_BARRIER = re.compile(r" in (sync_global_(devices|processes)|wait_at_barrier)$")
# A compiled step is called from the training loop with no Python between.
_WAITING = re.compile(r"jax/|maxtext/trainers/")
_FRAMES_SHOWN = 8
_GROUPS_SHOWN = 4


@dataclass(frozen=True)
class Stack:
    """What a rank's agent found. It is empty if the process did not answer."""

    frames: Sequence[str] = ()
    threads: Sequence[str] = ()
    state: str | None = None

    @property
    def short_frames(self) -> list[str]:
        """Without the folders, which differ from node to node."""
        return [_PACKAGES.sub("", frame, count=1) for frame in self.frames]

    @property
    def is_at_long_work(self) -> bool:
        """Compiling, profiling, saving and restoring log nothing. To wait at their barriers is no work."""
        frames = self.short_frames
        if any(name.startswith(_SAVING_THREADS) for name in self.threads):
            return True
        is_working = any(work.match(frame) for frame in frames for work in (_COMPILING, _PROFILING, _SAVING))
        return is_working and not any(map(_BARRIER.search, frames))


def grouped(stacks: Mapping[int, Stack]) -> list[StackGroup]:
    """The likeliest cause first: stopped or blocked, then not waiting for the others, then the rarest."""
    ranks: dict[tuple[str | None, tuple[str, ...]], list[int]] = {}
    for rank, stack in sorted(stacks.items()):
        ranks.setdefault((stack.state, tuple(stack.short_frames)), []).append(rank)
    groups = [
        StackGroup(ranks=each, state=state, frames=list(frames)) for (state, frames), each in ranks.items()
    ]
    return sorted(groups, key=_innocence)


def _is_waiting(group: StackGroup) -> bool:
    frames = group.frames
    if not frames or _COMPILING.match(frames[0]):
        return False
    return bool(_WAITING.match(frames[0])) or any(map(_BARRIER.search, frames))


def _innocence(group: StackGroup) -> tuple[bool, bool, int]:
    return group.state is None, _is_waiting(group), len(group.ranks)


def suspects(groups: Sequence[StackGroup]) -> list[int]:
    """No rank, if none differs from the others in a way that tells."""
    if len(groups) == 1:
        return groups[0].ranks if len(groups[0].ranks) == 1 else []
    return groups[0].ranks if groups and _innocence(groups[0]) < _innocence(groups[1]) else []


def whereabouts(group: StackGroup) -> str:
    if not group.frames:
        return "blocked in the kernel, as by a GPU or a file system" if group.state == "blocked" else "silent"
    verb = {"stopped": "stopped", "blocked": "blocked in the kernel"}.get(group.state or "")
    return f"{verb or ('waiting' if _is_waiting(group) else 'stuck')} at {group.frames[0]}"


def describe(groups: Sequence[StackGroup], nodes: Sequence[str], *, in_full: bool = False) -> list[str]:
    lines = []
    for group in groups if in_full else groups[:_GROUPS_SHOWN]:
        lines.append(f"{hosts.fold(nodes[rank] for rank in group.ranks)}: {whereabouts(group)}")
        lines += [f"    from {frame}" for frame in group.frames[1 : None if in_full else _FRAMES_SHOWN]]
    return lines
