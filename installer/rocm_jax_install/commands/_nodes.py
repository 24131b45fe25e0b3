"""The options that choose nodes, which several commands share."""

import itertools
import re
import shlex
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import click

from rocm_jax_install.base import console
from rocm_jax_install.base.errors import BadInput
from rocm_jax_install.base.redact import MASK, redact
from rocm_jax_install.commands._options import Command, absolute
from rocm_jax_install.env.child_env import user_variables
from rocm_jax_install.state.prefix import Generation

if TYPE_CHECKING:
    from rocm_jax_install.cluster.hosts import Nodes

NAMES = ("nodes", "hosts", "gpus_per_node", "slurm", "ssh_config", "env")
_NODE_OPTIONS = [
    click.option(
        "--nodes",
        type=click.IntRange(1, 10_000),
        metavar="N",
        help="Use N nodes through Slurm: those of this allocation, else a new one.",
    ),
    click.option(
        "--hosts",
        metavar="LIST|FILE",
        help="Use these nodes through SSH: node[01-04], a hostfile or a CVS cluster file.",
    ),
    click.option(
        "--gpus-per-node", type=click.IntRange(1), metavar="N", help="GPUs on each node. [default: all]"
    ),
    click.option(
        "--slurm", metavar="OPTION", multiple=True, help="For Slurm, such as --slurm=--time=60. Repeatable."
    ),
    click.option(
        "--ssh-config",
        metavar="FILE",
        type=click.Path(exists=True, dir_okay=False),
        help="Use this in place of ~/.ssh/config.",
    ),
    click.option(
        "--env", metavar="NAME[=VALUE]", multiple=True, help="Set, or pass on, a variable. Repeatable."
    ),
]

hang_option = click.option(
    "--hang-timeout",
    type=click.IntRange(0),
    metavar="SECONDS",
    help="End a run whose nodes all make no progress for this long. 0: never. "
    "[default: a training's own rhythm; 1800 for `run`]",
)
node_local_option = click.option(
    "--node-local/--no-node-local",
    default=None,
    help="Start from a copy of the environment on each node's own disk. "
    "[default for a training, if the prefix is on NFS, Lustre or GPFS]",
)
sbatch_option = click.option("--sbatch", is_flag=True, help="Print a Slurm batch script for this command.")


def node_options(command: Command) -> Command:
    """Adds the keyword arguments that `chosen_nodes` reads."""
    for option in reversed(_NODE_OPTIONS):
        command = option(command)
    return command


def _variables(given: tuple[str, ...]) -> dict[str, str]:
    from rocm_jax_install.cluster.hosts import VARIABLE_NAME

    variables, environ = {}, user_variables()
    for text in given:
        name, has_value, value = text.partition("=")
        if not VARIABLE_NAME.fullmatch(name):
            raise BadInput(f"--env: `{name}` is not a variable's name")
        if not has_value and name not in environ:
            raise BadInput(f"--env {name}: it is not set in this shell", hint=f"Write --env {name}=VALUE.")
        variables[name] = value if has_value else environ[name]
    return variables


def chosen_nodes(options: Mapping[str, Any]) -> "Nodes":
    """The nodes that the options name: this machine, without --nodes and --hosts."""
    from rocm_jax_install.cluster import hosts

    try:
        slurm_options = [word for text in options["slurm"] for word in shlex.split(text)]
    except ValueError as error:
        raise BadInput(f"--slurm: {error}") from None
    chosen = hosts.choose(
        options["nodes"],
        options["hosts"],
        gpus_per_node=options["gpus_per_node"],
        slurm_options=slurm_options,
        ssh_config=absolute(options["ssh_config"]) if options["ssh_config"] else None,
        variables=_variables(options["env"]),
    )
    return replace(chosen, node_local=options.get("node_local"))


def for_generation(nodes: "Nodes", generation: Generation) -> "Nodes":
    """The same nodes, without asking Slurm for GPUs if the generation is of the cpu release."""
    return replace(nodes, needs_gpus=generation.record().platform != "cpu")


def other_nodes(options: Mapping[str, Any]) -> "Nodes | None":
    """For commands that work on this machine in their own way: the nodes, if any were named."""
    if options["nodes"] or options["hosts"] is not None:
        return chosen_nodes(options)
    if stray := [name for name in NAMES[2:] if options[name]]:
        raise BadInput(f"--{stray[0].replace('_', '-')} needs --nodes or --hosts")
    return None


def repeated(options: Mapping[str, Any], leave_out: tuple[str, ...]) -> list[str]:
    """The current command's options as words again, for running it somewhere else."""
    words = []
    for option in click.get_current_context().command.params:
        value = options.get(option.name or "")
        if (
            not isinstance(option, click.Option)
            or option.name in leave_out
            or value in (None, option.default)
        ):
            continue
        if option.is_flag:
            words += option.opts[:1] if value else option.secondary_opts[:1]
        else:
            words += [f"{option.opts[0]}={each}" for each in (value if option.multiple else [value])]
    return words


def compare(nodes: "Nodes", arguments: list[str], as_json: bool) -> int:
    """Run `doctor ARGUMENTS` on the nodes, print how they compare, and return the worst exit code."""
    from rocm_jax_install.cluster.comparison import examine

    comparison = examine(nodes, user_variables(), arguments)
    if as_json:
        console.emit_json(comparison.as_data())
    else:
        console.emit(comparison.as_text())
    return comparison.exit_code


def batch_script(nodes: "Nodes", prefix: object, options: Mapping[str, Any], rest: list[str]) -> str:
    """A script that repeats the current command under sbatch. One that would hold a secret is refused."""
    from rocm_jax_install.cluster.preview import batch_script

    own = repeated(options, ("prefix", "sbatch", "slurm"))
    _refuse_secrets([*nodes.options, *options["env"], *own, *rest])
    name = click.get_current_context().info_name or ""
    return batch_script(nodes, [name, f"--prefix={prefix}", *own, "--", *rest])


def _refuse_secrets(words: list[str]) -> None:
    hint = "Export it, as HF_TOKEN for Hugging Face: sbatch passes your variables on."
    # The user of ssh://git@host is no secret.
    words = [re.sub(r"ssh://[\w.-]+@", "ssh://", word) for word in words]
    # An option and its value may be two words.
    for text in (*words, *map(" ".join, itertools.pairwise(words))):
        if (masked := redact(text)) != text:
            named = re.search(rf"([\w-]+)[= ]['\"]?{re.escape(MASK)}", masked)
            what = f"the value of {named[1]}" if named else f"the secret in `{masked[:200]}`"
            raise BadInput(f"The batch script would hold {what}", hint=hint)
