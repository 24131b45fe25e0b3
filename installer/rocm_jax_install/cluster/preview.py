"""Dry runs and batch scripts: what would be run, without reaching any node."""

import itertools
import os
import shlex
import sys
from collections.abc import Mapping, Sequence

from rocm_jax_install.base import console
from rocm_jax_install.base.redact import MASK, is_secret_name
from rocm_jax_install.cluster import facts, hosts, transport
from rocm_jax_install.cluster.facts import Facts
from rocm_jax_install.cluster.hosts import Nodes
from rocm_jax_install.cluster.launchers import launcher_for
from rocm_jax_install.cluster.session import Node
from rocm_jax_install.cluster.variables import Setting, Settings
from rocm_jax_install.manifests.record import Installed
from rocm_jax_install.state.prefix import Generation

_SCRATCH = "<scratch>"
START = "import sys; sys.path.insert(0, sys.argv.pop(1)); from rocm_jax_install.cli import main; main()"


def own_command() -> list[str]:
    """Starts this very installer, from a checkout or a package."""
    return [sys.executable, "-I", "-c", START, str(transport.PACKAGE.parent)]


def placeholder_nodes(request: Nodes, environ: Mapping[str, str], generation: Generation) -> list[Node]:
    """This machine as it is, or other nodes with <placeholders> for what only they know."""
    if request.is_local:
        here = facts.gather(environ, _SCRATCH, generation=str(generation.path))
        return [Node(0, here.hostname, here)]
    launcher = launcher_for(request, environ)
    names = launcher.names(environ)
    names += [f"<node{rank}>" for rank in range(len(names), request.count)]
    nodes = []
    for rank, name in enumerate(names):
        address = (request.hosts[rank].address if request.hosts else None) or "<address>"
        unknown = Facts(
            hostname=name,
            environment=dict(environ) if launcher.passes_variables else {},
            scratch=_SCRATCH,
            free_port="<port>",
            addresses={address: "<interface>"},
            address=address,
            network=name,
            rdma={"<ports>": 1},
            generation=str(generation.path),
        )
        nodes.append(Node(rank, name, unknown))
    return nodes


def describe(
    request: Nodes,
    environ: Mapping[str, str],
    record: Installed,
    nodes: Sequence[Node],
    settings: Sequence[Settings],
    command: Sequence[str],
) -> str:
    lines = [f"Nodes: {hosts.fold(node.name for node in nodes)}"]
    if launches := launcher_for(request, environ).preview():
        lines += ["", "Reached with:", *(f"  {shlex.join(each)}" for each in launches)]
    lines += ["", "Command, after env.sh:", f"  {shlex.join(command)}", "", "Variables:"]
    activation = record.activation
    from_script = {name: Setting(value, "env.sh") for name, value in activation.variables().items()}
    fixed = {name: each for name, each in from_script.items() if name in activation.fixed}
    rows = []
    for name, first in (from_script | settings[0] | fixed).items():
        distinct = list(dict.fromkeys(each.get(name, first).value for each in settings))
        value = shlex.quote(first.value) if not first.value.startswith("<") else first.value
        if name not in fixed and len(distinct) > 1:
            value = f"{distinct[0]} ... {distinct[-1]}"
        rows.append((f"{name}={MASK if is_secret_name(name) else value}", first.source))
    rows.sort(key=lambda row: row[1] == "env.sh")
    lines += [f"  {assignment:<48}  # {source}" for assignment, source in rows]
    return console.plain("\n".join(lines))


def batch_script(request: Nodes, arguments: Sequence[str]) -> str:
    """A script that runs the installer with these arguments inside the allocation."""
    requeues = any(each.startswith("--restarts=") for each in itertools.takewhile("--".__ne__, arguments))
    lines = ["#!/bin/sh", *launcher_for(request, os.environ).batch_directives(requeues=requeues)]
    lines += ["", f"cd {shlex.quote(os.getcwd())} || exit", f"exec {shlex.join(own_command())} \\"]
    return "\n".join([*lines, f"    {shlex.join(arguments)}"])
