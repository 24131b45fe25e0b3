import click

from rocm_jax_install.base import console


@click.command("completion", short_help="Print the shell's completion script.")
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
@click.pass_context
def command(context: click.Context, shell: str) -> None:
    """Print a completion script. With rocm-jax-install on PATH, put this in ~/.bashrc:

    \b
      eval "$(rocm-jax-install completion bash)"
    """
    from click.shell_completion import get_completion_class

    root, kind = context.find_root(), get_completion_class(shell)
    assert kind is not None
    console.emit(kind(root.command, {}, "rocm-jax-install", "_ROCM_JAX_INSTALL_COMPLETE").source())
