"""Options that several commands share."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click

from rocm_jax_install.base import console
from rocm_jax_install.base.errors import BadInput
from rocm_jax_install.env.child_env import user_variables
from rocm_jax_install.state.prefix import Generation, Prefix

Command = TypeVar("Command", bound=Callable[..., Any])

prefix_option = click.option(
    "--prefix", metavar="DIR", type=click.Path(), help="The install's folder. [default: $PRIMUS_JAX_BASE]"
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
mirror_option = click.option(
    "--mirror",
    "mirror_rules",
    metavar="FROM=TO",
    multiple=True,
    help="Rewrite a URL prefix, for downloads, indexes and git. `pypi=URL` replaces PyPI. Repeatable.",
)
cache_option = click.option(
    "--cache", metavar="DIR", type=click.Path(), help="Share downloads and builds with other prefixes here."
)
rocm_option = click.option(
    "--rocm",
    metavar="DIR",
    type=click.Path(),
    # Its links stay, so that a later run follows /opt/rocm to where it leads then.
    callback=lambda _context, _option, path: os.path.abspath(os.path.expanduser(path)) if path else None,
    help="Use the site's ROCm in DIR, and compile nothing: the release `system`.",
)
offline_option = click.option("--offline", is_flag=True, help="Use no network; fail if something is missing.")
step_option = click.option(
    "--step",
    type=click.IntRange(0),
    metavar="N",
    help="Take the run's checkpoint of step N. [default: the last]",
)


def absolute(path: str) -> Path:
    return Path(os.path.realpath(os.path.expanduser(path)))


def optional_prefix(option: str | None, *, changes_it: bool = False) -> Prefix | None:
    """A command that changes nothing also takes the prefix whose env.sh is active."""
    named = option or user_variables().get("PRIMUS_JAX_BASE")
    named = named or (None if changes_it else os.environ.get("PRIMUS_JAX_BASE"))
    return Prefix(absolute(named)) if named else None


def mark_in_use(generation: Generation) -> None:
    """Keep `clean` from deleting it until the current command ends, and say if its ROCm has changed."""
    from rocm_jax_install.host import site_rocm
    from rocm_jax_install.state import marks

    record = generation.record()
    if change := site_rocm.change_since(record):
        console.warn(f"{change.message}. To go on with what is there now: {site_rocm.repair(record)}")
    context = click.get_current_context()
    if not (context.params.get("dry_run") or context.params.get("sbatch")):
        context.with_resource(marks.in_use(generation, context.info_name or ""))


def generation_for_model(option: str | None, model: str) -> Generation:
    """The active one, marked as in use. A run knows its prefix."""
    from rocm_jax_install.runs.folder import RunFolder

    record = None if optional_prefix(option) else RunFolder(absolute(model)).record()
    prefix = Generation(Path(record.generation)).prefix if record else find_prefix(option)
    mark_in_use(generation := prefix.require_active())
    return generation


def find_prefix(option: str | None, *, changes_it: bool = False) -> Prefix:
    if prefix := optional_prefix(option, changes_it=changes_it):
        return prefix
    example = os.environ.get("PRIMUS_JAX_BASE") or "~/jax-stack"
    raise BadInput("No prefix was named", hint=f"Add --prefix {example}, or set PRIMUS_JAX_BASE.")
