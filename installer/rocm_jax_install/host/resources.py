"""The processors and memory that this process may really use."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

GIB = 1 << 30
NETWORK_FILE_SYSTEMS = ("nfs", "nfs4", "lustre", "gpfs", "beegfs", "cifs", "ceph", "wekafs")
# A rule of thumb for C++ and HIP template code. An out-of-memory failure suggests a lower job count.
MEMORY_PER_JOB = 4 * GIB


def read_setting(path: Path) -> str:
    """A file of /sys or /proc. Empty if it is absent or not ours to read."""
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""


def cgroup_folders(controller: str, root: Path) -> Iterator[Path]:
    """Our cgroup and each one above it, in either cgroup version. Slurm sets its limits higher up."""
    for controllers, group in re.findall(r"^\d+:(.*?):(/.*)", read_setting(root / "proc/self/cgroup"), re.M):
        if controllers == "" or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            yield from (mount / level.relative_to("/") for level in (Path(group), *Path(group).parents))


def memory_bytes(root: Path = Path("/")) -> int | None:
    """The machine's memory, or the tightest cgroup limit if that is less."""
    limits = [int(kb) * 1024 for kb in re.findall(r"MemTotal:\s+(\d+)", read_setting(root / "proc/meminfo"))]
    for folder in cgroup_folders("memory", root):
        values = (read_setting(folder / name) for name in ("memory.max", "memory.limit_in_bytes"))
        limits += [int(value) for value in values if value.isdecimal()]
    return min(limits, default=None)


def available_memory_bytes(root: Path = Path("/")) -> int | None:
    """What other programs leave of `memory_bytes` just now."""
    found = re.search(r"MemAvailable:\s+(\d+)", read_setting(root / "proc/meminfo"))
    limit = memory_bytes(root)
    return min(int(found[1]) * 1024, limit) if found and limit else limit


def busy_processors(jobs: int) -> int:
    """More jobs than processors are no quicker."""
    return min(jobs, processors())


def processor_quota(root: Path = Path("/")) -> int | None:
    """How many processors' worth of time the tightest cgroup allows."""
    limits = []
    for folder in cgroup_folders("cpu", root):
        old_style = [read_setting(folder / f"cpu.cfs_{name}_us") for name in ("quota", "period")]
        quota = read_setting(folder / "cpu.max").split() or old_style
        if len(quota) == 2 and all(value.isdecimal() and int(value) for value in quota):
            limits.append(-(-int(quota[0]) // int(quota[1])))
    return min(limits, default=None)


def processors(root: Path = Path("/")) -> int:
    allowed = len(os.sched_getaffinity(0))
    return min(allowed, processor_quota(root) or allowed)


def task_limit(root: Path = Path("/")) -> int | None:
    """The most processes and threads that the tightest cgroup allows."""
    values = (read_setting(folder / "pids.max") for folder in cgroup_folders("pids", root))
    return min((int(value) for value in values if value.isdecimal()), default=None)


def jobs_that_fit(root: Path = Path("/")) -> int:
    memory = memory_bytes(root)
    return max(1, min(processors(root), memory // MEMORY_PER_JOB)) if memory else processors(root)


def file_system_type(path: Path, root: Path = Path("/")) -> str | None:
    mounts = re.findall(r"^\S+ (\S+) (\S+)", read_setting(root / "proc/mounts"), re.M)
    holding: list[tuple[str, str]] = [
        (point, kind) for point, kind in mounts if path.is_relative_to(point.replace("\\040", " "))
    ]
    kind = max(reversed(holding), key=lambda mount: len(mount[0]))[1] if holding else None
    return kind and kind.removeprefix("fuse.")
