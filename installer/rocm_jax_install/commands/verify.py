from typing import TYPE_CHECKING, Any

import click

from rocm_jax_install.base import console
from rocm_jax_install.base.errors import BadInput, Failure
from rocm_jax_install.base.text import plural
from rocm_jax_install.commands import _nodes, _options
from rocm_jax_install.commands._install import carry_out, install_options
from rocm_jax_install.env.child_env import user_variables

if TYPE_CHECKING:
    from rocm_jax_install.cluster.hosts import Nodes


@click.command("verify", short_help="Run kernels in the active environment and check their answers.")
@install_options
@_nodes.node_options
def command(**options: Any) -> None:
    """Prove that the active generation computes, and record the result.

    With --nodes or --hosts, prove it on every node and across them, and name those that are wrong or slow.
    """
    if nodes := _nodes.other_nodes(options):
        return _on_nodes(nodes, options)
    return carry_out("verify", options)


def _on_nodes(nodes: "Nodes", options: dict[str, Any]) -> None:
    from rocm_jax_install.cluster import verify
    from rocm_jax_install.cluster.verdict import shortened

    used = (*_nodes.NAMES, "prefix", "train", "verify_timeout", "as_json", "force")
    if unused := [*options["stages"], *_nodes.repeated(options, used)]:
        raise BadInput(f"{unused[0].partition('=')[0]} does not go with `verify` on other nodes")
    prefix = _options.find_prefix(options["prefix"])
    generation = prefix.require_active()
    nodes = _nodes.for_generation(nodes, generation)
    verdict = verify.verify(
        generation, nodes, user_variables(), train=options["train"], timeout=options["verify_timeout"]
    )
    if options["as_json"]:
        console.emit_json(verdict.as_data())
    else:
        console.emit(verdict.as_text())
    if verdict.errors:
        raise Failure(
            "Verification failed",
            details=[f"- {line}" for line in shortened(verdict.errors)],
            hint="`doctor` with the same nodes shows where they differ.",
        )
    verify.record_success(prefix, generation, verdict)
    console.say(f"Verification passed on {plural(nodes.count, 'node')}.")
