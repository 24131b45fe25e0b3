"""Released functions that the package itself no longer needs, in terms of what replaced them."""

import os
from collections.abc import Mapping
from pathlib import Path

from rocm_jax_install.cluster import transport
from rocm_jax_install.cluster.hosts import Nodes
from rocm_jax_install.cluster.launchers import launcher_for
from rocm_jax_install.cluster.launchers.slurm import Slurm
from rocm_jax_install.cluster.launchers.ssh import Ssh


def in_allocation(user: Mapping[str, str]) -> bool:
    return bool(user.get("SLURM_JOB_ID"))


def own_job(on_node: Mapping[str, str], user: Mapping[str, str]) -> str | None:
    job, step = on_node.get("SLURM_JOB_ID"), on_node.get("SLURM_STEP_ID")
    return (job and step and f"{job}.{step}") if in_allocation(user) else job


def allocation_options(nodes: Nodes) -> list[str]:
    return Slurm(nodes, os.environ).allocation_options()


def launchers(nodes: Nodes, user: Mapping[str, str]) -> list[list[str]]:
    launcher = launcher_for(nodes, user)
    if isinstance(launcher, Ssh):
        return [launcher.command(host.name) for host in nodes.hosts]
    return [[word for command in launcher.preview() for word in command]]


def commands(nodes: Nodes, user: Mapping[str, str], python: Path | None) -> list[list[str]]:
    launcher = launcher_for(nodes, user)
    salloc = launcher.preview()[0] if launcher.scheduler and not in_allocation(user) else []
    return [[*salloc, *link.command] for link in transport.links(launcher, python)]
