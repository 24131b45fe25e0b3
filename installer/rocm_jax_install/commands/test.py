"""`test`: MaxText's own unit tests, inside the environment."""

import dataclasses
import tempfile
from pathlib import Path

import click

from rocm_jax_install.base import console, files
from rocm_jax_install.base.errors import BadInput, Failure
from rocm_jax_install.commands._options import find_prefix, json_option, mark_in_use, prefix_option
from rocm_jax_install.commands._results import PATH

_PYTEST_USAGE_ERROR, _PYTEST_NO_TESTS = 4, 5


@click.command("test", context_settings={"ignore_unknown_options": True, "help_option_names": ["--help"]})
@click.argument("arguments", metavar="[PYTEST ARGUMENT]...", nargs=-1, type=click.UNPROCESSED)
@prefix_option
@click.option("--cloud", is_flag=True, help="Run the tests that need Google Cloud too.")
@click.option(
    "--checkout", metavar="DIR", type=PATH, help="The MaxText to test. [default: the prefix's own checkout]"
)
@click.option("--out", metavar="DIR", type=PATH, help="The folder for the reports. [default: ./tests-TIME]")
@click.option("--offline", is_flag=True, help="Do not fetch the plugins that write HTML and CSV.")
@json_option
def command(
    arguments: tuple[str, ...],
    prefix: str | None,
    cloud: bool,
    checkout: Path | None,
    out: Path | None,
    offline: bool,
    as_json: bool,
) -> None:
    """Run MaxText's unit tests, by default the decoupled ones, which need no cloud.

    Other arguments go to pytest, which runs in the checkout:

    \b
      rocm-jax-install test tests/unit/attention_test.py -k flash -x
    """
    from rocm_jax_install.unit_tests import maxtext

    found = find_prefix(prefix)
    generation = found.require_active()
    mark_in_use(generation)
    checkout = maxtext.find_checkout(generation, checkout)
    with tempfile.TemporaryDirectory() as spare:
        plugins = maxtext.report_plugins(found, generation, Path(spare), offline=offline)
        folder = (out or files.new_folder(Path(), "tests")).absolute()
        folder.mkdir(parents=True, exist_ok=True)
        show = console.say if as_json else console.emit
        outcome = maxtext.run(generation, checkout, plugins, folder, arguments, cloud=cloud, show=show)
    if as_json:
        mode = "cloud" if cloud else "decoupled"
        console.emit_json(
            {"format": 1, "mode": mode, "checkout": str(checkout), **dataclasses.asdict(outcome)}
        )
    console.say(f"Reports in {folder}: {', '.join(Path(file).name for file in outcome.files)}")
    if outcome.exit_code == _PYTEST_USAGE_ERROR:
        raise BadInput(
            "pytest could not start; its message is above", hint=f"Paths are relative to {checkout}."
        )
    if outcome.exit_code == _PYTEST_NO_TESTS:
        hint = (
            None if cloud else "Only tests marked `decoupled` run without --cloud; older MaxText marks none."
        )
        raise Failure("No test was selected", hint=hint)
    if outcome.failed:
        raise Failure(f"{outcome.failed} of {outcome.failed + outcome.passed} MaxText tests failed")
    if outcome.exit_code:
        hint = f"`rocm-jax-install explain {outcome.files[-1]}` may say why."
        raise Failure(f"pytest ended with status {outcome.exit_code}", hint=hint)
