"""What an install prints: the stage list, the dry run and the closing summary."""

import shlex
from collections.abc import Mapping
from dataclasses import replace

from rocm_jax_install.base import console
from rocm_jax_install.base.text import format_duration, format_table, plural
from rocm_jax_install.env.shells import source_command
from rocm_jax_install.install import before_lock
from rocm_jax_install.install.before_lock import InstallResult
from rocm_jax_install.install.plan import Plan
from rocm_jax_install.install.request import Request, load_manifest
from rocm_jax_install.manifests.record import Installed, Verification
from rocm_jax_install.python import site


def list_stages(request: Request, environ: Mapping[str, str], as_json: bool) -> None:
    record = before_lock.active_record(request.prefix)
    release = load_manifest(request, record)[0].release
    states: dict[str, str] = {}
    if record:
        planned = before_lock.make_plan(replace(request, words=(), force=False), environ)
        states = {
            each.stage.name: "installed" if each.verb == "keep" else f"out of date ({each.reason})"
            for each in planned.actions
            if each.stage.name in record.stages
        }
        packages = request.prefix.generation(record.generation).site_packages
        states["verify"] = site.verdict(record, list(site.drift(packages, record)))
    rows = [
        {
            "name": name,
            "default": name in release.default_stages,
            "state": states.get(name, "not installed"),
            "summary": stage.summary,
        }
        for name, stage in release.stage_classes().items()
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
    if release.offers("te"):
        console.say("te_source is another name for `te --force-source`.")
    return None


def dry_run(request: Request, planned: Plan, environ: Mapping[str, str], as_json: bool) -> None:
    from rocm_jax_install.install import advice, forecast, forecast_output

    target, expected = planned.target, forecast.make(request, planned, environ)
    notes = advice.notes(request, expected, environ)
    if as_json:
        facts = {
            "release": target.release.name,
            "arch": target.arch,
            "python": target.choices.python or None,
            "jobs": expected.jobs,
            "new_generation": planned.makes_generation,
        }
        console.emit_json({**facts, **forecast_output.as_data(expected, notes)})
    else:
        console.emit(console.plain(forecast_output.as_text(expected, notes, sources=True)))
        result = "would become a new generation" if planned.makes_generation else "is up to date"
        console.say(f"\nDry run: {forecast_output.aim(target)} {result}.")
    if planned.makes_generation:
        request.prefix.check_writable(by_trying=False)
        before_lock.check_host(planned, environ, builds=not expected.from_bundle)


def verdict(verification: Verification) -> str:
    """One line on how far the environment is proven."""
    passed = sum(check.status == "passed" for check in verification.checks)
    if verification.status == "passed":
        return f"passed: {plural(passed, 'check')} on {verification.platform}"
    if verification.status == "failed":
        return f"FAILED: {verification.reason}"
    return f"UNVERIFIED: no kernel has run ({verification.reason}); {plural(passed, 'other check')} passed"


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


def _compiled(verification: Verification) -> list[str]:
    """The targets for which every program compiled without a GPU."""
    statuses: dict[str, set[str]] = {}
    for check in verification.checks:
        if check.name.startswith("compile "):
            statuses.setdefault(check.name.split()[-1], set()).add(check.status)
    return [arch for arch, found in statuses.items() if found == {"passed"}]


def summarise(request: Request, outcome: InstallResult, seconds: float, as_json: bool) -> None:
    record, prefix = outcome.record, request.prefix.path
    result = record.verification
    if as_json:
        facts = record.model_dump(include={"release", "generation", "partial", "arch", "verification"})
        timings = {"total": seconds, **outcome.seconds}
        console.emit_json({**facts, "prefix": str(prefix), "changed": outcome.switched, "seconds": timings})
    subject = f"{describe(record)}, generation {record.generation}"
    if outcome.switched:
        console.say(f"\nInstalled {subject}, in {format_duration(seconds)}.")
        main = {
            name: record.components[name] for state in record.stages.values() if (name := state.component)
        }
        parts = [
            f"{name} {each.version or (each.commit or each.sha256 or 'yours')[:9]}"
            for name, each in main.items()
        ]
        console.say(f"  {', '.join(parts)}; {plural(len(record.packages), 'package')}")
    else:
        console.say(
            f"\nChecked {subject}." if outcome.verified else f"Nothing to do: {subject}, is up to date."
        )
    console.say(f"  Verification {verdict(result)}")
    if outcome.verified:
        if speeds := _speeds(result):
            console.say(f"  TFLOP/s: {', '.join(speeds)}")
        if compiled := _compiled(result):
            console.say(
                f"  Compiled, but not run, for {', '.join(compiled)}: GEMM, attention, a sharded step"
            )
        warnings: dict[str, list[str]] = {}
        for check in result.checks:
            if check.status == "warning":
                warnings.setdefault(check.detail, []).append(check.name)
        for detail, names in warnings.items():
            others = f" and {len(names) - 1} more" if names[1:] else ""
            console.say(f"  warning: {names[0]}{others}: {detail}")
    if result.status == "unverified" and "jax" in record.stages:
        where = " on a GPU node" if record.platform == "rocm" else ""
        console.say(f"  To complete it{where}: rocm-jax-install verify --prefix {shlex.quote(str(prefix))}")
    if outcome.switched and request.named & {"ucx", "openmpi"}:
        release = shlex.quote(record.choices.release or record.release)
        console.say(
            f"  RDMA's packages need root. For the commands: rocm-jax-install releases --admin {release}"
        )
    console.say(f"\n  {source_command(prefix)}")
