"""One ssh for each node."""

import shlex
from collections.abc import Mapping

from rocm_jax_install.cluster.launchers.base import AgentCommand, Launcher, Link, node_timeout


class Ssh(Launcher):
    passes_variables = False
    hint = "Check that `ssh HOST true` works without a question."

    def command(self, host: str) -> list[str]:
        # Nobody could answer the prompts of many hosts, so an unknown host key is an error.
        options = ["-o", "BatchMode=yes", "-o", f"ConnectTimeout={node_timeout(self.env)}"]
        return ["ssh", "-T", *options, *self.nodes.options, "--", host]

    def links(self, agent: AgentCommand) -> list[Link]:
        self.require("ssh")
        return [
            Link([*self.command(host.name), "exec " + shlex.join(agent(str(rank)))], [rank], self.env)
            for rank, host in enumerate(self.nodes.hosts)
        ]

    def names(self, seen: Mapping[str, str]) -> list[str]:
        return [host.name for host in self.nodes.hosts]

    def preview(self) -> list[list[str]]:
        return [self.command("HOST")]
