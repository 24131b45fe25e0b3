"""The processors and memory that this process may really use."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

GIB = 1 << 30
# A rule of thumb for C++ and HIP template code. An out-of-memory failure suggests a lower job count.
MEMORY_PER_JOB = 4 * GIB


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def _cgroup_folders(controller: str, root: Path) -> Iterator[Path]:
    """Our cgroup and each one above it, in either cgroup version. Slurm sets its limits higher up."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers == "" or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            yield from (mount / level.relative_to("/") for level in (Path(group), *Path(group).parents))


def memory_bytes(root: Path = Path("/")) -> int | None:
    """The machine's memory, or the tightest cgroup limit if that is less."""
    limits = [int(kb) * 1024 for kb in re.findall(r"MemTotal:\s+(\d+)", _read(root / "proc/meminfo"))]
    for folder in _cgroup_folders("memory", root):
        values = (_read(folder / name) for name in ("memory.max", "memory.limit_in_bytes"))
        limits += [int(value) for value in values if value.isdecimal()]
    return min(limits, default=None)


def processors(root: Path = Path("/")) -> int:
    limits = [len(os.sched_getaffinity(0))]
    for folder in _cgroup_folders("cpu", root):
        old_style = [_read(folder / f"cpu.cfs_{name}_us") for name in ("quota", "period")]
        quota = _read(folder / "cpu.max").split() or old_style
        if len(quota) == 2 and all(value.isdecimal() for value in quota):
            limits.append(-(-int(quota[0]) // int(quota[1])))
    return max(1, min(limits))


def jobs_that_fit(root: Path = Path("/")) -> int:
    memory = memory_bytes(root)
    return max(1, min(processors(root), memory // MEMORY_PER_JOB)) if memory else processors(root)


def file_system_type(path: Path, root: Path = Path("/")) -> str | None:
    mounts = [line.split()[1:3] for line in _read(root / "proc/mounts").splitlines()]
    holding = [(point, kind) for point, kind in mounts if path.is_relative_to(point.replace("\\040", " "))]
    return max(reversed(holding), key=lambda mount: len(mount[0]))[1] if holding else None
