"""The options of an install, and what it prints. `all` and `verify` share them."""

import contextlib
import shlex
import sys
import time
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import click

from rocm_jax_install import console, runner
from rocm_jax_install.choose import Request
from rocm_jax_install.commands import _options
from rocm_jax_install.commands._options import Command
from rocm_jax_install.errors import BadInput, Failure
from rocm_jax_install.fetching import mirrors
from rocm_jax_install.manifests.loader import shipped_names
from rocm_jax_install.manifests.record import Installed, Verification
from rocm_jax_install.plan import Plan
from rocm_jax_install.prefix import Prefix
from rocm_jax_install.runner import Outcome
from rocm_jax_install.stage_names import STAGE_WORDS
from rocm_jax_install.stages import STAGES
from rocm_jax_install.surroundings import user_variables
from rocm_jax_install.text import format_duration, format_table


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
    click.option("--arch", metavar="LIST", help="GPU targets, such as gfx942 or mi355x. [default: detected]"),
    click.option(
        "--python", metavar="PATH", help="The interpreter. [default: a Python 3.12, found or fetched]"
    ),
    click.option(
        "--jobs", type=click.IntRange(1), metavar="N", help="Compile jobs. [default: $MAX_JOBS, or what fits]"
    ),
    _options.cache_option,
    _options.mirror_option,
    _options.offline_option,
    click.option(
        "--bundle", metavar="FILE", type=click.Path(), help="Install from a bundle, with no network."
    ),
    click.option("--list", "list_stages", is_flag=True, help="Show the stages and their state."),
    click.option("--dry-run", is_flag=True, help="Show what would run and why; change nothing."),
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
    )
    if options["list_stages"]:
        return replace(request, prefix=_options.optional_prefix(options["prefix"]) or request.prefix)
    reads_only = request.words == ("verify",)
    return replace(request, prefix=_options.find_prefix(options["prefix"], changes_it=not reads_only))


def carry_out(first_word: str, options: Mapping[str, Any]) -> None:
    started, user = time.monotonic(), user_variables()
    request = make_request(first_word, options)
    with contextlib.ExitStack() as stack:
        bundle = None
        if options["bundle"]:
            from rocm_jax_install.bundle import opened

            bundle = stack.enter_context(opened(_options.absolute(options["bundle"])))
        if options["list_stages"]:
            return _list(request, user, options["as_json"])
        if options["dry_run"]:
            return _dry_run(request, runner.make_plan(request, user, bundle), user, options["as_json"])
        try:
            only_verify = request.words == ("verify",) and not bundle
            outcome = (
                runner.verify_only(request, user) if only_verify else runner.install(request, user, bundle)
            )
        except Failure as failure:
            again = f"Then run this again; finished work is kept: rocm-jax-install {shlex.join(sys.argv[1:])}"
            failure.hint = f"{failure.hint or 'Mend the cause shown above.'}\n      {again}"
            raise
    return _summarise(request, outcome, time.monotonic() - started, options["as_json"])


def _list(request: Request, user: Mapping[str, str], as_json: bool) -> None:
    from rocm_jax_install import choose

    record = runner.active_record(request.prefix)
    release = choose.load_manifest(request, record)[0].release
    states: dict[str, str] = {}
    if record:
        planned = runner.make_plan(replace(request, words=(), force=False), user)
        states = {
            each.stage.name: "installed" if each.verb == "keep" else f"out of date ({each.reason})"
            for each in planned.actions
            if each.stage.name in record.stages
        }
        states["verify"] = record.verification.status
    rows = [
        {
            "name": name,
            "default": name in release.stages,
            "state": states.get(name, "not installed"),
            "summary": stage.summary,
        }
        for name, stage in STAGES.items()
        if release.offers(name)
    ]
    if as_json:
        return console.emit_json({"release": release.name, "stages": rows})
    table = [
        [
            str(row["name"]),
            "default" if row["default"] else "optional",
            str(row["summary"]),
            str(row["state"]),
        ]
        for row in rows
    ]
    console.emit(format_table([["STAGE", f"IN {release.name}", "WHAT", "STATE"], *table]))
    if release.te:
        console.say("te_source is another name for `te --force-source`.")
    return None


def _dry_run(request: Request, planned: Plan, user: Mapping[str, str], as_json: bool) -> None:
    from rocm_jax_install.verification import is_due

    target, record = planned.target, runner.active_record(request.prefix)
    notes = {"te": target.te_source_reason and f"from source: {target.te_source_reason}"}
    rows = [
        [
            action.stage.name,
            action.verb,
            "; ".join(
                filter(None, [action.reason, None if action.verb == "keep" else notes.get(action.stage.name)])
            ),
        ]
        for action in planned.actions
    ]
    rows += [[name, "remove", "no longer part of this environment"] for name in planned.removed]
    if not request.verify:
        rows.append(["verify", "skip", "--no-verify"])
    elif planned.makes_generation or not record:
        rows.append(["verify", "run", "every new generation is verified before the switch"])
    else:
        due = "verify" in request.words or request.train or is_due(record, user)
        rows.append(
            [
                "verify",
                "run" if due else "keep",
                f"generation {record.generation}: {record.verification.status}",
            ]
        )
    if as_json:
        actions = [dict(zip(("stage", "action", "reason"), row, strict=True)) for row in rows]
        facts = {"release": target.release.name, "arch": target.arch, "python": target.choices.python or None}
        console.emit_json(
            {
                **facts,
                "jobs": runner.jobs_for(request, user),
                "new_generation": planned.makes_generation,
                "actions": actions,
            }
        )
    else:
        console.emit(format_table([["STAGE", "ACTION", "WHY"], *rows]))
        aim = f"{target.release.name}{' for ' + ', '.join(target.arch) if target.arch else ''}"
        result = "would become a new generation" if planned.makes_generation else "is up to date"
        console.say(f"Dry run: {aim} in {target.prefix.path} {result}.")
    if planned.makes_generation:
        request.prefix.check_writable(by_trying=False)
        runner.check_host(planned, user, builds=not request.offline)


def verdict(verification: Verification) -> str:
    """One line on how far the environment is proven."""
    passed = sum(check.status == "passed" for check in verification.checks)
    if verification.status == "passed":
        return f"passed: {passed} checks on {verification.platform}"
    if verification.status == "failed":
        return f"FAILED: {verification.reason}"
    return f"UNVERIFIED: no kernel has run ({verification.reason}); {passed} other checks passed"


def describe(record: Installed) -> str:
    targets = f" for {', '.join(record.arch)}" if record.arch else ""
    return f"{record.release}{targets}{' (partial)' if record.partial else ''}"


def _speeds(verification: Verification) -> list[str]:
    """The slowest device of each kernel."""
    slowest: dict[str, float] = {}
    for check in verification.checks:
        if "tflops" in check.metrics:
            slowest[check.name] = min(check.metrics["tflops"], slowest.get(check.name, float("inf")))
    return [f"{name} {tflops:.3g}" for name, tflops in slowest.items()]


def _summarise(request: Request, outcome: Outcome, seconds: float, as_json: bool) -> None:
    record, prefix = outcome.record, request.prefix.path
    result = record.verification
    if as_json:
        facts = record.model_dump(include={"release", "generation", "partial", "arch", "verification"})
        timings = {"total": seconds, **outcome.seconds}
        console.emit_json({**facts, "prefix": str(prefix), "changed": outcome.switched, "seconds": timings})
    subject = f"{describe(record)}, generation {record.generation}"
    if outcome.switched:
        console.say(f"\nInstalled {subject}, in {format_duration(seconds)}.")
        parts = [
            f"{name} {each.version or (each.commit or 'yours')[:9]}"
            for name, each in record.components.items()
            if name
            in (
                "python",
                "rocm",
                "jax",
                "te",
                "tensorflow",
                "maxtext",
                "primus",
                "rccl",
                "turbo",
                "ucx",
                "openmpi",
            )
        ]
        console.say(f"  {', '.join(parts)}; {len(record.packages)} packages")
    else:
        console.say(
            f"\nChecked {subject}." if outcome.verified else f"Nothing to do: {subject}, is up to date."
        )
    console.say(f"  Verification {verdict(result)}")
    if outcome.verified:
        if speeds := _speeds(result):
            console.say(f"  TFLOP/s: {', '.join(speeds)}")
        for check in result.checks:
            if check.status == "warning":
                console.say(f"  warning: {check.name}: {check.detail}")
    if result.status == "unverified" and "jax" in record.stages:
        where = " on a GPU node" if record.platform == "rocm" else ""
        console.say(f"  To complete it{where}: rocm-jax-install verify --prefix {shlex.quote(str(prefix))}")
    if outcome.switched and request.named & {"ucx", "openmpi"}:
        release = shlex.quote(record.choices.release or record.release)
        console.say(
            f"  RDMA's packages need root. For the commands: rocm-jax-install releases --admin {release}"
        )
    console.say(f"\n  source {shlex.quote(str(prefix / 'env.sh'))}")
