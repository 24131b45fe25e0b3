"""An install from top to bottom: preflight, decide, assemble, verify, switch."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

from rocm_jax_install.base import console, files
from rocm_jax_install.base.errors import BadInput, Failure
from rocm_jax_install.env import child_env
from rocm_jax_install.fetching import mirrors
from rocm_jax_install.fetching.cache import Cache
from rocm_jax_install.host import preflight, resources
from rocm_jax_install.install import generations, plan, verification
from rocm_jax_install.install.plan import Plan
from rocm_jax_install.install.request import Request, choose, load_manifest
from rocm_jax_install.manifests.record import Installed
from rocm_jax_install.state import prefix_lock
from rocm_jax_install.state.prefix import Generation, Prefix, StateFile

if TYPE_CHECKING:
    from rocm_jax_install.building.services import Services
    from rocm_jax_install.install.bundle import Bundle


@dataclass(frozen=True)
class InstallResult:
    generation: Generation
    record: Installed
    switched: bool = False
    verified: bool = False
    seconds: Mapping[str, float] = field(default_factory=dict)


def active_record(prefix: Prefix) -> Installed | None:
    return generation.record() if (generation := prefix.active()) else None


def cache_for(request: Request) -> Cache:
    shared = request.cache or request.prefix.state().cache
    if shared and os.path.lexists(shared) and not os.path.isdir(shared):
        raise BadInput(f"--cache: {shared} is not a folder")
    if request.link_packages and not shared:
        raise BadInput("--link-packages needs --cache DIR", hint="The linked files lie in that cache.")
    return Cache(request.prefix.cache, Path(shared) if shared else None)


def mirrors_for(request: Request, manifest_rules: Mapping[str, str]) -> dict[str, str]:
    return mirrors.normalised({**manifest_rules, **(request.mirrors or request.prefix.state().mirrors)})


def jobs_for(request: Request, user: Mapping[str, str]) -> int:
    text = user.get("MAX_JOBS", "")
    if text and not request.jobs and not (text.isdecimal() and int(text)):
        raise BadInput(f"MAX_JOBS must be a positive number, not `{text}`")
    return request.jobs or (int(text) if text else resources.jobs_that_fit())


def forced_stages(request: Request, stages: list[str]) -> set[str]:
    return set() if not request.force else set(stages) if "all" in request.words else set(request.named)


def make_plan(request: Request, user: Mapping[str, str], bundle: "Bundle | None" = None) -> Plan:
    """Uses no network and writes nothing, so it is also the dry run."""
    request.prefix.check_ours()
    record = active_record(request.prefix)
    if bundle:
        target = bundle.target(request, record, user)
    else:
        target = choose(request, *load_manifest(request, record), record, user)
    mirrors_for(request, target.release.mirrors)
    return plan.make(target, record, cache_for(request).note, forced_stages(request, list(target.stages)))


def check_host(planned: Plan, user: Mapping[str, str], *, builds: bool = True) -> None:
    target, needs = planned.target, planned.host_needs(builds=builds)
    env, scratch = child_env.clean(user), child_env.scratch_path(target.prefix, user)
    host, prefix = target.release.host, target.prefix.path
    preflight.enforce(preflight.check_install(host, target.python, needs, env, prefix, scratch))


@contextlib.contextmanager
def toolbox(
    request: Request, user: Mapping[str, str], manifest_rules: Mapping[str, str], libraries: list[str]
) -> Iterator["Services"]:
    """For the holder of the prefix's lock."""
    from rocm_jax_install.building.services import Services

    tools = Services(
        request.prefix,
        remember(request),
        user,
        rules=mirrors_for(request, manifest_rules),
        cache=cache_for(request),
        offline=request.offline,
        accepted_digests=request.accepted_digests,
        libraries=libraries,
    )
    try:
        yield tools
    finally:
        tools.tidy()


def _to_remember(request: Request) -> dict[str, object]:
    rules = {"mirrors": mirrors.without_credentials(request.mirrors)} if request.mirrors else {}
    return {**rules, **({"cache": str(request.cache)} if request.cache else {})}


def remember(request: Request) -> StateFile:
    memory = StateFile(request.prefix)
    memory.update(**_to_remember(request))
    return memory


def _wants_verification(request: Request, record: Installed, user: Mapping[str, str]) -> bool:
    asked = "verify" in request.words or request.train
    return request.verify and (asked or verification.is_due(record, user))


def install(request: Request, user: Mapping[str, str], bundle: "Bundle | None" = None) -> InstallResult:
    prefix = request.prefix
    jobs = jobs_for(request, user)
    planned, before = make_plan(request, user, bundle), prefix.active()
    if before and not (planned.makes_generation or request.update or prefix_lock.holder(prefix)):
        record, state = before.record(), prefix.state()
        news = state != state.model_copy(update=_to_remember(request)) and files.can_write(prefix.path)
        if not (news or _wants_verification(request, record, user)):
            prefix.make_requested_links(user)
            return InstallResult(before, record)
    prefix.check_writable()
    if planned.makes_generation:
        check_host(planned, user, builds=bundle is None)
    if not prefix.state_path.exists() and prefix.path.is_dir() and any(prefix.path.glob("[!.]*")):
        console.say(
            f"{prefix.path} holds other files, which stay as they are. An empty --prefix keeps them apart."
        )
    with prefix_lock.writing(prefix):
        if prefix.active() != before:
            planned = make_plan(request, user, bundle)
        target = planned.target
        with toolbox(request, user, target.release.mirrors, target.choices.python_libraries) as tools:
            outcome = _install_locked(request, planned, tools, jobs, bundle)
        prefix.update_links()
    prefix.make_requested_links(user)
    return replace(outcome, seconds=tools.seconds)


def _install_locked(
    request: Request, planned: Plan, tools: "Services", jobs: int, bundle: "Bundle | None"
) -> InstallResult:
    from rocm_jax_install.building.build_context import BuildContext
    from rocm_jax_install.install import assemble, lookups

    prefix, record = request.prefix, active_record(request.prefix)
    generations.remove_leftovers(prefix)
    if bundle and planned.makes_generation:
        bundle.unpack(tools)
    target = lookups.settle(planned.target, tools, update=request.update)
    final = plan.make(target, record, tools.cache.find, forced_stages(request, list(target.stages)))
    if record and not (final.makes_generation or request.update):
        return _keep_active(request, record, tools)
    if final.host_needs() != planned.host_needs(builds=bundle is None):
        check_host(final, tools.user)
    with _candidate(tools) as candidate:
        work = BuildContext(target, tools, candidate, jobs)
        previous = None if request.update or bundle else assemble.previous_lock(work, record)
        parent = record.generation if record else None
        made = assemble.Assembler(final, work).assemble(previous, parent=parent, afresh=request.update)
        if record and not final.makes_generation and made.packages == record.packages:
            return _keep_active(request, record, tools)
        has_bytecode = record is not None and assemble.inherit(
            work, record, made, packages=request.carry_over
        )
        if request.verify:
            made = _verified(request, candidate, made, tools)
        elif not has_bytecode:
            assemble.write_bytecode(work, made)
        with tools.step("manifest", f"making generation {candidate.number} the active one"):
            files.flush_file_system(candidate.path)
            made.write(candidate.record_path)
            prefix.switch_to(candidate)
    return InstallResult(candidate, made, switched=True, verified=request.verify)


@contextlib.contextmanager
def _candidate(tools: "Services") -> Iterator[Generation]:
    """The next generation's place. It is cleared again unless it got its record."""
    prefix = tools.prefix
    candidate = prefix.generation(max((each.number for each in prefix.generations()), default=0) + 1)
    try:
        yield candidate
    finally:
        if not candidate.complete and candidate.path.exists():
            tools.stop_children()
            with contextlib.suppress(OSError):
                files.discard(candidate.path)


def _keep_active(request: Request, record: Installed, tools: "Services") -> InstallResult:
    active = request.prefix.require_active()
    due = _wants_verification(request, record, tools.user)
    return _verify_active(request, active, tools) if due else InstallResult(active, record)


def _verified(request: Request, generation: Generation, record: Installed, tools: "Services") -> Installed:
    """A failed generation keeps its record, and stays for inspection without ever being activated."""
    with tools.step("verify", f"checking generation {generation.number}") as step:
        result = verification.verify(
            generation,
            record,
            tools.user,
            tools.uv.folder,
            step,
            train=request.train,
            timeout=request.verify_timeout,
            owner=request.prefix.identity,
        )
        record = verification.with_result(record, result)
        if generation.complete or result.status == "failed":
            record.write(generation.record_path)
        verification.require_not_failed(result, generation)
    return record


def _verify_active(request: Request, generation: Generation, tools: "Services") -> InstallResult:
    return InstallResult(
        generation, _verified(request, generation, generation.record(), tools), verified=True
    )


def verify_only(request: Request, user: Mapping[str, str]) -> InstallResult:
    """Verify what is there, as it is. Whoever cannot write the prefix gets the verdict, unrecorded."""
    prefix = request.prefix
    generation = prefix.require_active()
    if files.can_write(prefix.path):
        with prefix_lock.writing(prefix), toolbox(request, user, {}, []) as tools:
            return _verify_active(request, prefix.require_active(), tools)
    scratch, record = child_env.scratch_path(prefix, user), generation.record()
    child_env.make_private(scratch)
    try:
        with console.step("verify", f"checking generation {generation.number}") as step:
            result = verification.verify(
                generation, record, user, scratch, step, train=request.train, timeout=request.verify_timeout
            )
            verification.require_not_failed(result, generation)
    except Failure as failure:
        from rocm_jax_install.logs.explain import add_causes

        add_causes(failure)
        raise
    finally:
        with contextlib.suppress(OSError):
            scratch.rmdir()
    console.say(f"The result is not recorded, as {prefix.path} is not yours to write.")
    return InstallResult(generation, record.model_copy(update={"verification": result}), verified=True)
