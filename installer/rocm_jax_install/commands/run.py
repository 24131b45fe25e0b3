"""`run`: a command inside the environment, on one node or many."""

from typing import Any

import click

from rocm_jax_install.base import console
from rocm_jax_install.commands import _nodes, _options


@click.command(
    short_help="Run a command inside the environment, on one node or many.",
    context_settings={"allow_interspersed_args": False},
)
@click.argument("words", nargs=-1, required=True, metavar="-- COMMAND...", type=click.UNPROCESSED)
@_options.prefix_option
@_nodes.node_options
@_nodes.node_local_option
@_nodes.hang_option
@click.option("--dry-run", is_flag=True, help="Show the commands, and each variable with its source.")
@_nodes.sbatch_option
def command(words: tuple[str, ...], **options: Any) -> int:
    """Run COMMAND inside the active generation, and exit as it does.

    With --nodes or --hosts it runs once on each node, and the first rank that fails ends them all.
    """
    from rocm_jax_install.cluster import running
    from rocm_jax_install.env.child_env import user_variables

    prefix, nodes = _options.find_prefix(options["prefix"]), _nodes.chosen_nodes(options)
    generation, environ = prefix.require_active(), user_variables()
    _options.mark_in_use(generation)
    nodes = _nodes.for_generation(nodes, generation)
    if options["sbatch"]:
        console.emit(_nodes.batch_script(nodes, prefix.path, options, list(words)))
    elif options["dry_run"]:
        console.emit(running.describe(generation, nodes, environ, words))
    elif nodes.is_local and not nodes.node_local:
        running.become(generation, nodes, environ, words)
    else:
        running.everywhere(generation, nodes, environ, words, options["hang_timeout"])
    return 0
