"""Asks Slurm about its nodes and a job. A question that fails gives a warning, and an empty answer."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from rocm_jax_install.base import console, process
from rocm_jax_install.base.errors import Failure
from rocm_jax_install.cluster import hosts

GPUS_UNKNOWN = "Slurm's GPUs are unknown, so none is asked for"
_USABLE_STATES = ("idle", "mixed", "allocated", "completing", "planned")


def query(command: Sequence[str], env: Mapping[str, str], otherwise: str) -> list[str]:
    try:
        return process.output_of(command, env=env, timeout=60)
    except Failure as failure:
        console.warn(f"{otherwise}: {failure.summary}")
        return []


def gpu_count(gres: str) -> int:
    """From text such as `gpu:mi300x:8(S:0-1),shard:32`."""
    entries = (entry.split(":") for entry in re.sub(r"\(.*?\)", "", gres).split(","))
    return sum(int(parts[-1]) for parts in entries if parts[0] == "gpu" and parts[-1].isdecimal())


def granted_gpus(job: str, env: Mapping[str, str]) -> list[int]:
    """For each group of equal nodes, how many GPUs the job has on one."""
    shown = "\n".join(query(["scontrol", "--details", "show", "job", job], env, GPUS_UNKNOWN))
    return [gpu_count(gres) for gres in re.findall(r"^\s+Nodes=.* GRES(?:_IDX)?=(\S*)", shown, re.M)]


def substitutes_for(node: str, partition: str, env: Mapping[str, str]) -> set[str]:
    """The partition's other working nodes that have at least as many GPUs."""
    command = ["sinfo", "--noheader", "--Node", f"--partition={partition}", "--format=%N|%T|%G"]
    lines = query(command, env, "Slurm's other nodes are unknown")
    rows = {row[0]: row for line in lines if len(row := line.split("|")) == 3}
    wanted = gpu_count(rows[node][2]) if node in rows else 0
    # The * of a node that does not answer stays. Other marks are for power saving and the like.
    return {
        name
        for name, state, gres in rows.values()
        if name != node and state.rstrip("~#%+-") in _USABLE_STATES and gpu_count(gres) >= wanted
    }


def slurmd_timeout(env: Mapping[str, str]) -> int:
    """The seconds after which Slurm gives up a silent node, or 0."""
    shown = "\n".join(query(["scontrol", "show", "config"], env, "SlurmdTimeout is unknown"))
    timeout = re.search(r"^SlurmdTimeout\s*= (\d+)", shown, re.M)
    return int(timeout[1]) if timeout else 0


@dataclass(frozen=True)
class JobStatus:
    """What `scontrol show job` says."""

    shown: str

    def __getitem__(self, field: str) -> str:
        """Empty if it is unset or unknown."""
        found = re.search(rf"\s{field}=(\S*)", self.shown)
        return found[1] if found and found[1] not in ("None", "(null)") else ""

    def nodes(self, field: str) -> list[str]:
        return hosts.expand(self[field], field)

    def seconds(self, field: str) -> int | None:
        """From [DAYS-]HH:MM:SS. None for words such as UNLIMITED."""
        if not (parts := re.fullmatch(r"(?:(\d+)-)?(\d+):(\d+):(\d+)", self[field])):
            return None
        days, hours, minutes, seconds = map(int, parts.groups("0"))
        return ((days * 24 + hours) * 60 + minutes) * 60 + seconds


def job_status(job: str, env: Mapping[str, str]) -> JobStatus:
    lines = query(["scontrol", "show", "job", job], env, f"The state of job {job} is unknown")
    return JobStatus("\n".join(lines))
