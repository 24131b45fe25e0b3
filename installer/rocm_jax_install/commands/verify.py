from typing import Any

import click

from rocm_jax_install.commands._install import carry_out, install_options


@click.command("verify", short_help="Run kernels in the active environment and check their answers.")
@install_options
def command(**options: Any) -> None:
    """Prove that the active generation computes, and record the result."""
    carry_out("verify", options)
