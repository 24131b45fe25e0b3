"""This machine alone."""

import os
from collections.abc import Mapping

from rocm_jax_install.cluster.launchers.base import AgentCommand, Launcher, Link


class Local(Launcher):
    def links(self, agent: AgentCommand) -> list[Link]:
        return [Link(agent("0"), [0], self.env)]

    def names(self, seen: Mapping[str, str]) -> list[str]:
        return [seen.get("SLURMD_NODENAME") or os.uname().nodename]
