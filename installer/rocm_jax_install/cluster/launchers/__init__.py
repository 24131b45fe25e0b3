"""The ways to start a process on each node. Another scheduler is one more file, named in this table."""

from collections.abc import Mapping

from rocm_jax_install.cluster.hosts import Nodes
from rocm_jax_install.cluster.launchers.base import Launcher
from rocm_jax_install.cluster.launchers.local import Local
from rocm_jax_install.cluster.launchers.slurm import Slurm
from rocm_jax_install.cluster.launchers.ssh import Ssh

LAUNCHERS: dict[str, type[Launcher]] = {"local": Local, "slurm": Slurm, "ssh": Ssh}


def launcher_for(request: Nodes, env: Mapping[str, str]) -> Launcher:
    return LAUNCHERS[request.engine](request, env)
