"""Kernel settings and limits that slow a job down or stop it."""

import re
from collections.abc import Iterator

from rocm_jax_install.base.text import format_size
from rocm_jax_install.health.machine import Machine
from rocm_jax_install.host import resources
from rocm_jax_install.host.preflight import GB, Finding

# Rules of thumb. Below them, compiling and feeding the GPUs starve.
_MEMORY_PER_GPU = 8 * GB
_LEAST_TASKS = 4096
# The size at which JAX's ROCm plugin warns.
_SMALL_SHARED_MEMORY_KB = 64 * 1024


def iommu_mode(machine: Machine) -> str | None:
    """None if it cannot be found out."""
    words = machine.read("proc/cmdline").split()
    default_domain = machine.read("sys/kernel/iommu_groups/0/type")
    if default_domain == "identity" or {"iommu=pt", "iommu.passthrough=1"} & {*words}:
        return "passthrough"
    groups = machine.root / "sys/kernel/iommu_groups"
    if {"iommu=off", "amd_iommu=off", "intel_iommu=off"} & {*words} or (
        groups.is_dir() and not any(groups.iterdir())
    ):
        return "off"
    return "translated" if words or default_domain else None


def memlock(machine: Machine) -> tuple[str, str] | None:
    """The soft and the hard limit, in bytes or "unlimited"."""
    found = re.search(
        r"Max locked memory +(\d+|unlimited) +(\d+|unlimited)", machine.read("proc/self/limits")
    )
    return (found[1], found[2]) if found else None


def check_settings(machine: Machine) -> Iterator[Finding]:
    if (balancing := machine.read("proc/sys/kernel/numa_balancing")) not in ("", "0"):
        yield Finding(
            "warning",
            "Automatic NUMA balancing is on, and stalls the GPUs as it moves pages",
            "Have it turned off.",
            evidence=(f"/proc/sys/kernel/numa_balancing is {balancing}",),
            as_root=(
                "echo kernel.numa_balancing=0 | sudo tee /etc/sysctl.d/90-numa-balancing.conf",
                "sudo sysctl kernel.numa_balancing=0",
            ),
        )
    if iommu_mode(machine) == "translated":
        yield Finding(
            "warning",
            "The IOMMU is not in passthrough mode, which can hang transfers between GPUs",
            "Have the node booted with iommu=pt.",
            evidence=("/proc/cmdline has no iommu=pt",),
            as_root=("# Add iommu=pt to GRUB_CMDLINE_LINUX in /etc/default/grub, update GRUB, and reboot.",),
        )


def check_memlock(machine: Machine, *, has_rdma: bool) -> Iterator[Finding]:
    soft, hard = memlock(machine) or ("unlimited", "unlimited")
    if soft == "unlimited":
        return
    as_root: tuple[str, ...] = ()
    if hard == "unlimited":
        fix = "Run `ulimit -l unlimited` in the job."
    elif "SLURM_JOB_ID" in machine.env:
        fix = "Slurm copies the login node's limit: try `srun --propagate=NONE`. Else slurmd's own is low."
        as_root = ("# Set LimitMEMLOCK=infinity with `sudo systemctl edit slurmd`, and restart slurmd.",)
    else:
        fix = "Have the limit lifted, then log in again."
        as_root = ("echo '* - memlock unlimited' | sudo tee /etc/security/limits.d/90-memlock.conf",)
    yield Finding(
        "warning" if has_rdma else "note",
        f"Locked memory is limited to {format_size(int(soft))}, and RDMA needs it unlimited",
        fix,
        evidence=(f"memlock: soft {soft}, hard {hard}",),
        as_root=as_root if has_rdma else (),
    )


def check_limits(machine: Machine, gpu_count: int) -> Iterator[Finding]:
    memory = resources.memory_bytes(machine.root)
    if memory and memory < gpu_count * _MEMORY_PER_GPU:
        yield Finding(
            "warning",
            f"{format_size(memory)} of host memory is little for {gpu_count} GPUs",
            "Ask the scheduler for more: in Slurm, --mem=0 takes all of a node's.",
            evidence=(f"the lesser of MemTotal and the cgroup's limit is {memory} bytes",),
        )
    processors = resources.processors() if machine.is_live else resources.processor_quota(machine.root)
    if processors and processors < gpu_count:
        yield Finding(
            "warning",
            f"{gpu_count} GPUs share too few processors",
            "Ask the scheduler for more: in Slurm, --exclusive or --cpus-per-task.",
            evidence=(f"the affinity mask and the cgroup allow {processors}",),
        )
    if (tasks := resources.task_limit(machine.root)) and tasks < _LEAST_TASKS:
        yield Finding(
            "warning",
            "The cgroup allows few threads, and XLA starts several for each processor",
            "Have the limit raised (in Docker: --pids-limit=-1).",
            evidence=(f"pids.max is {tasks}",),
        )
    sizes = re.findall(r"^\S+ /dev/shm \S+ \S*\bsize=(\d+)k", machine.read("proc/mounts"), re.M)
    if gpu_count > 1 and sizes and int(sizes[-1]) <= _SMALL_SHARED_MEMORY_KB:
        yield Finding(
            "warning",
            "/dev/shm is too small for RCCL",
            "In Docker, pass --shm-size=64g.",
            evidence=(f"its size is {sizes[-1]} kB",),
            as_root=("sudo mount -o remount,size=50% /dev/shm",),
        )
