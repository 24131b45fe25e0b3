"""Who needs which generation: jobs and unfinished runs by their marks, and this host's processes."""

import contextlib
import functools
import os
import re
import shutil
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from rocm_jax_install.base import console, process
from rocm_jax_install.base.errors import Failure
from rocm_jax_install.state import marks
from rocm_jax_install.state.marks import Mark
from rocm_jax_install.state.prefix import Prefix

# Generous, as file servers stall and clocks differ.
_EXPIRY_SECONDS = 10 * marks.HEARTBEAT_SECONDS
_FORGET_SECONDS = 7 * 86400
_SHOWN = 3


@dataclass(frozen=True)
class Holder:
    generation: int
    kind: Literal["job", "run", "process"]
    description: str


@functools.cache
def _slurm_jobs() -> list[str]:
    with contextlib.suppress(Failure):
        if shutil.which("squeue"):
            return process.output_of(
                ["squeue", "--all", "--noheader", "--format=%A"], env=os.environ, timeout=5
            )
    return []


def _age(path: Path) -> float:
    try:
        return time.time() - path.stat().st_mtime
    except OSError:
        return float("inf")


def _is_running(path: Path, mark: Mark) -> bool:
    if mark.pid_namespace == process.pid_namespace():
        try:
            os.kill(mark.pid, 0)
        except PermissionError:
            pass
        except (ProcessLookupError, OverflowError):
            return False
    # Slurm suspends a job's heartbeat with the job.
    return _age(path) < _EXPIRY_SECONDS or (mark.slurm_job is not None and mark.slurm_job in _slurm_jobs())


def _can_resume(record: str, checkpoints: str) -> bool:
    try:
        os.stat(record)
        return any(map(str.isdecimal, os.listdir(checkpoints)))
    except PermissionError:
        return True
    except (OSError, ValueError):
        return False


def _holder(path: Path, mark: Mark) -> Holder | None:
    if mark.run and mark.checkpoints:
        text = f"{mark.user}'s unfinished run in {Path(mark.run).parent}"
        return Holder(mark.generation, "run", text) if _can_resume(mark.run, mark.checkpoints) else None
    job = f", Slurm job {mark.slurm_job}" if mark.slurm_job else ""
    text = f"{mark.user}'s `{mark.command}` on {mark.host} (process {mark.pid}{job})"
    return Holder(mark.generation, "job", text) if _is_running(path, mark) else None


def _read(path: str) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.read()
    except OSError:
        return b""


def _processes(prefix: Prefix) -> Iterator[tuple[int, Holder]]:
    """By program, activation or loaded libraries. Of other users' processes, Linux shows only the first."""
    in_use = re.compile(re.escape(os.fsencode(prefix.path / "generations")) + rb"/(\d+)/")
    for pid in map(int, filter(str.isdecimal, os.listdir("/proc"))):
        program = _read(f"/proc/{pid}/cmdline").partition(b"\0")[0]
        variable = re.search(rb"\0VIRTUAL_ENV=[^\0]*", b"\0" + _read(f"/proc/{pid}/environ"))
        signs = program + (variable[0] if variable else b"")
        # One that was started through the link `current` names no generation.
        if b"python" in program and not in_use.search(signs):
            signs = _read(f"/proc/{pid}/maps")
        for number in set(map(int, in_use.findall(signs))):
            with contextlib.suppress(OSError):
                user = process.user_name(os.stat(f"/proc/{pid}").st_uid)
                text = f"{user}'s `{os.fsdecode(os.path.basename(program))}` on this host (process {pid})"
                yield pid, Holder(number, "process", "your shell" if pid == os.getpid() else text)


def find(prefix: Prefix) -> dict[int, list[Holder]]:
    """By generation."""
    holders, marked = [], set()
    for path, mark in marks.read_all(prefix):
        if holder := _holder(path, mark):
            holders.append(holder)
            if holder.kind == "job" and mark.pid_namespace == process.pid_namespace():
                marked.add((mark.pid, mark.generation))
    holders += [holder for pid, holder in _processes(prefix) if (pid, holder.generation) not in marked]
    found: dict[int, list[Holder]] = {}
    for holder in holders:
        found.setdefault(holder.generation, []).append(holder)
    return found


def describe(holders: Sequence[Holder]) -> list[str]:
    """A few lines, even for a job of a thousand ranks."""
    lines = [console.plain(each.description) for each in holders[:_SHOWN]]
    if len(holders) > _SHOWN:
        lines.append(f"{len(holders) - _SHOWN} more")
    return lines


def last_used(prefix: Prefix) -> dict[int, float]:
    """By generation, the latest sign of use. It stands in for the holders that cannot be seen from here."""
    signs = {number: [until] for number, until in prefix.active_until().items()}
    for number, times in signs.items():
        with contextlib.suppress(OSError):
            times.append(prefix.generation(number).record_path.stat().st_mtime)
        # Its Python reads this at each start, on any node. Most file systems note that once a day.
        with contextlib.suppress(OSError):
            times.append((prefix.generation(number).venv / "pyvenv.cfg").stat().st_atime)
    for path, mark in marks.read_all(prefix):
        if mark.generation in signs and not mark.run:
            signs[mark.generation].append(time.time() - _age(path))
    return {number: max(times) for number, times in signs.items()}


def forget_stale(prefix: Prefix) -> None:
    """An expired mark stays for a week, as its job may only be cut off from the file server."""
    for path, mark in marks.read_all(prefix):
        is_old = not mark.run and _age(path) > _FORGET_SECONDS and not _holder(path, mark)
        if is_old or not prefix.generation(mark.generation).path.exists():
            with contextlib.suppress(OSError):
                path.unlink()
