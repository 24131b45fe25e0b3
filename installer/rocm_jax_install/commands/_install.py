"""The options of an install, and carrying them out. `all` and `verify` share them."""

import contextlib
import shlex
import sys
import time
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import click

from rocm_jax_install.base.errors import BadInput, Failure
from rocm_jax_install.commands import _install_output, _options
from rocm_jax_install.commands._options import Command
from rocm_jax_install.env import entry_points
from rocm_jax_install.env.child_env import user_variables
from rocm_jax_install.fetching import mirrors
from rocm_jax_install.install import before_lock
from rocm_jax_install.install.request import Request, load_manifest
from rocm_jax_install.manifests.loader import Manifest, shipped_names
from rocm_jax_install.manifests.stage_names import STAGE_WORDS
from rocm_jax_install.state.prefix import Prefix

if TYPE_CHECKING:
    from rocm_jax_install.install.bundle import Bundle

HELP_FLAGS = ["-h", "--help"]


def _completing(words: list[str]) -> Any:
    return lambda _context, _parameter, start: [word for word in words if word.startswith(start)]


_INSTALL_OPTIONS = [
    click.argument("stages", nargs=-1, shell_complete=_completing(list(STAGE_WORDS))),
    _options.prefix_option,
    click.option(
        "--release",
        metavar="NAME|FILE",
        shell_complete=_completing(shipped_names()),
        help="A shipped release or your own manifest. [default: the prefix's own, else v26.5]",
    ),
    click.option("--cpu", is_flag=True, help="Short for --release cpu."),
    _options.rocm_option,
    click.option("--arch", metavar="LIST", help="GPU targets, such as gfx942 or mi355x. [default: detected]"),
    click.option(
        "--python", metavar="PATH", help="The interpreter. [default: a Python 3.12, found or fetched]"
    ),
    click.option(
        "--jobs", type=click.IntRange(1), metavar="N", help="Compile jobs. [default: $MAX_JOBS, or what fits]"
    ),
    _options.cache_option,
    click.option(
        "--link-packages/--no-link-packages",
        default=None,
        help="Hard-link Python packages with your other prefixes on the same --cache. They then share edits.",
    ),
    _options.mirror_option,
    _options.offline_option,
    click.option(
        "--bundle", metavar="FILE", type=click.Path(), help="Install from a bundle, with no network."
    ),
    click.option("--list", "list_stages", is_flag=True, help="Show the stages and their state."),
    click.option("--dry-run", is_flag=True, help="Show what would run, why, and its cost; change nothing."),
    click.option("--force", is_flag=True, help="Rebuild the named stages."),
    click.option("--update", is_flag=True, help="Look up branches and unpinned packages again."),
    click.option(
        "--force-source/--auto",
        "te_from_source",
        default=None,
        help="Build TransformerEngine from source, or choose by the host again.",
    ),
    click.option(
        "--accept-digest", metavar="SHA256", multiple=True, help="Trust a download that has changed."
    ),
    click.option("--no-carry-over", is_flag=True, help="Leave the packages that you added behind."),
    click.option("--no-verify", is_flag=True, help="Switch without verifying."),
    click.option("--train", is_flag=True, help="Also verify a few steps of real MaxText."),
    click.option(
        "--verify-timeout",
        type=click.IntRange(1),
        default=1800,
        show_default=True,
        metavar="SECONDS",
        help="Verification's time limit.",
    ),
    _options.json_option,
]


def install_options(command: Command) -> Command:
    for option in reversed(_INSTALL_OPTIONS):
        command = option(command)
    return command


def make_request(first_word: str, options: Mapping[str, Any]) -> Request:
    if options["cpu"] and options["release"] not in (None, "cpu"):
        raise BadInput("--cpu and --release name two releases")
    if options["no_verify"] and (options["train"] or "verify" in (first_word, *options["stages"])):
        raise BadInput("--no-verify contradicts `verify` and --train")
    request = Request(
        prefix=Prefix(_options.absolute("/nonexistent")),
        words=(first_word, *options["stages"]),
        release="cpu" if options["cpu"] else options["release"],
        arch=options["arch"],
        python=options["python"],
        jobs=options["jobs"],
        cache=_options.absolute(options["cache"]) if options["cache"] else None,
        mirrors=mirrors.parse(options["mirror_rules"]),
        offline=options["offline"] or bool(options["bundle"]),
        force=options["force"],
        update=options["update"],
        te_from_source=options["te_from_source"],
        accepted_digests=tuple(digest.lower() for digest in options["accept_digest"]),
        carry_over=not options["no_carry_over"],
        verify=not options["no_verify"],
        train=options["train"],
        verify_timeout=options["verify_timeout"],
        link_packages=options["link_packages"],
        rocm=options["rocm"],
    )
    if options["list_stages"]:
        return replace(request, prefix=_options.optional_prefix(options["prefix"]) or request.prefix)
    reads_only = request.words == ("verify",)
    return replace(request, prefix=_options.find_prefix(options["prefix"], changes_it=not reads_only))


def named_manifest(arguments: list[str], command: click.Command) -> Manifest:
    """The manifest that these arguments, or their prefix, name."""
    given = command.make_context(
        "all", list(arguments), resilient_parsing=True, help_option_names=HELP_FLAGS
    ).params
    prefix = _options.optional_prefix(given["prefix"]) or Prefix(_options.absolute("/nonexistent"))
    request = Request(prefix, release="cpu" if given["cpu"] else given["release"], rocm=given["rocm"])
    return load_manifest(request, before_lock.active_record(prefix))[0]


def _run(request: Request, environ: Mapping[str, str], bundle: "Bundle | None") -> before_lock.InstallResult:
    """The runner and its network libraries load only when there is work to do."""
    if request.words == ("verify",) and not bundle:
        from rocm_jax_install.install.transaction import verify_only

        return verify_only(request, environ)
    plan = before_lock.make_plan(request, environ, bundle)
    if result := before_lock.nothing_to_do(request, plan, environ):
        return result
    from rocm_jax_install.install.runner import install

    return install(request, environ, bundle, plan)


def carry_out(first_word: str, options: Mapping[str, Any]) -> None:
    started, environ = time.monotonic(), user_variables()
    request = make_request(first_word, options)
    with contextlib.ExitStack() as stack:
        bundle = None
        if options["bundle"]:
            from rocm_jax_install.install.bundle import opened

            bundle = stack.enter_context(opened(_options.absolute(options["bundle"])))
        if options["list_stages"]:
            return _install_output.list_stages(request, environ, options["as_json"])
        if options["dry_run"]:
            return _install_output.dry_run(
                request, before_lock.make_plan(request, environ, bundle), environ, options["as_json"]
            )
        try:
            outcome = _run(request, environ, bundle)
        except Failure as failure:
            again = f"Then run this again; finished work is kept: rocm-jax-install {shlex.join(sys.argv[1:])}"
            failure.hint = f"{failure.hint or 'Fix the cause shown above.'}\n      {again}"
            raise
    entry_points.update_prefix(request.prefix)
    return _install_output.summarise(request, outcome, time.monotonic() - started, options["as_json"])
