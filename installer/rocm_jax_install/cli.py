"""The entry point: finds the command, and turns errors into messages and exit codes."""

import gc
import importlib
import io
import signal
import sys
from typing import NoReturn

import click

from rocm_jax_install import __version__, commands
from rocm_jax_install.base import console, process
from rocm_jax_install.base.errors import BadInput, Interrupted, Problem, did_you_mean, from_os_error
from rocm_jax_install.manifests.stage_names import STAGE_WORDS, command_names

PROGRAM = "rocm-jax-install"


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return command_names()

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in command_names():
            return None
        command: click.Command = importlib.import_module(f"{commands.__name__}.{cmd_name}").command
        return command

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if args and args[0].startswith("-") and args[0] not in ("-h", "--help", "--version"):
            if "--list" in args or "--dry-run" in args:
                args = ["all", *args]
            elif not ctx.resilient_parsing:
                raise BadInput(
                    f"The first word must be `all`, a stage or a command, not {args[0]}",
                    hint=f"Options come after it: {PROGRAM} all --prefix DIR",
                )
        return super().parse_args(ctx, args)

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        word = args[0]
        if command := self.get_command(ctx, word):
            return word, command, args[1:]
        if word not in STAGE_WORDS and ctx.resilient_parsing:
            return None, None, args[1:]
        from rocm_jax_install.commands._install import HELP_FLAGS, named_manifest
        from rocm_jax_install.commands.all import command as install

        if word not in STAGE_WORDS and word not in (own := named_manifest(args[1:], install).release.site):
            known = sorted({*command_names(), *STAGE_WORDS, *own})
            raise BadInput(
                f"Unknown stage or command `{word}`",
                hint=f"{did_you_mean(word, known)}\n      A stage of your own needs its --release FILE.",
            )
        if set(HELP_FLAGS) & set(args):
            from rocm_jax_install.commands._stage_help import explaining

            return word, explaining(word, args[1:], install), args[1:]
        return word, install, args[1:]

    def shell_complete(
        self, ctx: click.Context, incomplete: str
    ) -> "list[click.shell_completion.CompletionItem]":
        from click.shell_completion import CompletionItem

        words = sorted({*command_names(), *STAGE_WORDS})
        return [CompletionItem(word) for word in words if word.startswith(incomplete)]


@click.group(
    cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110}
)
@click.version_option(__version__)
def cli() -> None:
    """Install AMD's JAX/MaxText training stack without containers or root, prove it, and train on it.

    \b
      rocm-jax-install all --prefix ~/jax-stack         on an Instinct host
      rocm-jax-install all --prefix ~/jax-stack --cpu   anywhere else

    Stage names work in place of `all`; --list shows them.
    """


def _report(problem: Problem) -> int:
    console.say(f"error: {problem.summary}")
    for detail in problem.details:
        console.say(f"  {detail}")
    if problem.hint:
        console.say(f"hint: {problem.hint}")
    return problem.exit_code


def _run() -> int:
    try:
        process.raise_on_signals()
        result = cli.main(prog_name=PROGRAM, standalone_mode=False)
        return result if isinstance(result, int) else 0
    except Problem as problem:
        return _report(problem)
    except click.exceptions.NoArgsIsHelpError as error:
        console.say(error.format_message())
        return BadInput.exit_code
    except click.ClickException as error:
        return _report(BadInput(error.format_message(), hint="--help lists the options."))
    except OSError as error:
        return _report(from_os_error(error))
    except RecursionError:
        # The JSON, TOML and YAML parsers all recurse, and have no error of their own for it.
        return _report(BadInput("A file is nested too deeply to be read", hint="Check the files you named."))
    except Interrupted as stop:
        console.say(f"Stopped by {signal.Signals(stop.signal_number).name}.")
        return 128 + stop.signal_number


def main() -> NoReturn:
    # Loading pydantic makes many objects and no garbage; collecting would be a fifth of a quick run.
    gc.set_threshold(100_000)
    if isinstance(sys.stdout, io.TextIOWrapper) and isinstance(sys.stdout.buffer, io.RawIOBase):
        # Under PYTHONUNBUFFERED, Python drops the rest of a write that a full disk cuts short.
        sys.stdout = open(sys.stdout.fileno(), "w", 1, sys.stdout.encoding, closefd=False)  # noqa: SIM115
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    status = _run()
    try:
        console.check_output()
    except Problem as problem:
        status = max(status, _report(problem))
    gc.freeze()
    sys.exit(status)
