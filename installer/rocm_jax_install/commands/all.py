from typing import Any

import click

from rocm_jax_install.commands._install import carry_out, install_options


@click.command("all", short_help="Install every default stage of the release, then verify.")
@install_options
@click.pass_context
def command(context: click.Context, /, **options: Any) -> None:
    """Install the stack, or the named stages and what they need.

    The result is a new generation, which becomes the active one only once it is whole and verified.
    """
    carry_out(context.info_name or "all", options)
