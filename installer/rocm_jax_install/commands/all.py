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


@click.command("all", short_help="Install every default stage of the release, then verify.")
@install_options
@_nodes.node_options
@click.pass_context
def command(context: click.Context, /, **options: Any) -> None:
    """Install the stack, or the named stages and what they need.

    The result is a new generation, which becomes the active one only once it is whole and verified.
    With --nodes or --hosts, install a --bundle on each of those nodes.
    """
    first_word = context.info_name or "all"
    if nodes := _nodes.other_nodes(options):
        return _on_nodes(nodes, first_word, options)
    return carry_out(first_word, options)


def _on_nodes(nodes: "Nodes", first_word: str, options: dict[str, Any]) -> None:
    from rocm_jax_install.cluster import distribute
    from rocm_jax_install.cluster.session import grouped

    if not options["bundle"]:
        raise BadInput(
            "Installing on other nodes needs --bundle FILE",
            hint="Nodes that share the prefix need no install of their own. For others, install here, "
            "then pack it with `rocm-jax-install bundle`.",
        )
    if options["list_stages"]:
        raise BadInput("--list does not go with --nodes or --hosts")
    prefix = _options.find_prefix(options["prefix"], changes_it=True)
    arguments = [first_word, *options["stages"], f"--prefix={prefix.path}"]
    arguments += _nodes.repeated(options, (*_nodes.NAMES, "prefix", "bundle", "as_json"))
    spread = distribute.install(_options.absolute(options["bundle"]), arguments, nodes, user_variables())
    if options["as_json"]:
        console.emit_json({"format": 1, "nodes": spread.installed, "failed": spread.failed})
    for line in grouped({name: _state(result) for name, result in spread.installed.items()}):
        console.say(line)
    if spread.failed:
        raise Failure(
            f"The install failed on {len(spread.failed)} of {plural(nodes.count, 'node')}",
            details=grouped(spread.failed),
            hint="Fix them and run this again; the others have nothing left to do.",
        )
    if not (options["dry_run"] or prefix.current.exists()):
        console.say(f"To start jobs from this machine, install the bundle in {prefix.path} here too.")


def _state(result: dict[str, Any]) -> str:
    if "actions" in result:
        return f"would install {result['release']}" if result["new_generation"] else "is up to date"
    verb = "installed" if result["changed"] else "already had"
    checked = result["verification"]
    why = f" ({checked['reason']})" if checked["reason"] else ""
    return f"{verb} {result['release']}, generation {result['generation']}; {checked['status']}{why}"
