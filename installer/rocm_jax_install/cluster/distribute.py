"""Installs a bundle on nodes that share no file system."""

import json
import tarfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rocm_jax_install.base import console
from rocm_jax_install.base.errors import BadInput
from rocm_jax_install.cluster import hosts, installer, variables
from rocm_jax_install.cluster.hosts import Nodes
from rocm_jax_install.cluster.session import Job, connect

_COPY = "bundle.tar"


@dataclass(frozen=True)
class Spread:
    # What `all --json` printed on each node where it worked, and the error on each other node.
    installed: dict[str, Any]
    failed: dict[str, str]


def install(bundle: Path, arguments: Sequence[str], request: Nodes, environ: Mapping[str, str]) -> Spread:
    """Run the installer with these arguments on every node. One that fails does not hold up the rest."""
    if not (bundle.is_file() and tarfile.is_tarfile(bundle)):
        raise BadInput(f"{bundle} is not a bundle", hint="`rocm-jax-install bundle` makes one.")
    with connect(request, environ, None, need_all=False) as session:
        nodes, stamp = session.nodes, f"{bundle.stat().st_size} {int(bundle.stat().st_mtime)}"
        look = Job(["stat", "--dereference", "--format=%s %Y", str(bundle)])
        seen = installer.ask(session, {node.rank: look for node in nodes}, 60)
        if lacking := [node for node in nodes if seen[node.rank].stdout != stamp]:
            with console.step("bundle", f"copying it to {hosts.fold(node.name for node in lacking)}") as step:
                session.upload(bundle, _COPY, lacking, step)
        copies = {node.rank: node.scratch / _COPY for node in lacking}
        with console.step("bundle", f"installing on {hosts.fold(node.name for node in nodes) or 'no node'}"):
            replies = installer.run(
                session,
                {
                    node.rank: [*arguments, f"--bundle={copies.get(node.rank, bundle)}", "--json"]
                    for node in nodes
                },
                {
                    node.rank: variables.values(variables.set_by_user(request, node, environ, {}))
                    for node in nodes
                },
                to_install=True,
                timeout=None,
            )
    named = {node.name: replies[node.rank] for node in nodes}
    return Spread(
        {name: json.loads(reply.stdout) for name, reply in named.items() if not reply.code},
        session.missing | {name: reply.complaint for name, reply in named.items() if reply.code},
    )
