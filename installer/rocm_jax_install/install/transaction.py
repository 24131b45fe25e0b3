"""The steps of an install that need the prefix's lock. runner.py puts them in order."""

import contextlib
import functools
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

from rocm_jax_install.base import console, files, tasks
from rocm_jax_install.base.errors import Failure
from rocm_jax_install.base.tasks import Task
from rocm_jax_install.building.build_context import BuildContext
from rocm_jax_install.building.services import Services
from rocm_jax_install.env import child_env
from rocm_jax_install.install import assemble, before_lock, generations, lookups, options, plan, verification
from rocm_jax_install.install.before_lock import InstallResult
from rocm_jax_install.install.plan import Plan
from rocm_jax_install.install.request import Request
from rocm_jax_install.logs.explain import add_causes
from rocm_jax_install.manifests.record import Installed
from rocm_jax_install.state import prefix_lock
from rocm_jax_install.state.prefix import Generation

if TYPE_CHECKING:
    from rocm_jax_install.install.bundle import Bundle


@contextlib.contextmanager
def services(
    request: Request, environ: Mapping[str, str], manifest_rules: Mapping[str, str], libraries: list[str]
) -> Iterator[Services]:
    """For the holder of the prefix's lock."""
    tools = Services(
        request.prefix,
        options.remember(request),
        environ,
        rules=options.mirrors_for(request, manifest_rules),
        cache=options.cache_for(request),
        offline=request.offline,
        accepted_digests=request.accepted_digests,
        libraries=libraries,
    )
    try:
        yield tools
    finally:
        tools.tidy()


@contextlib.contextmanager
def begin(
    request: Request, planned: Plan, environ: Mapping[str, str], bundle: "Bundle | None"
) -> Iterator["Transaction"]:
    prefix = request.prefix
    with prefix_lock.writing(prefix):
        # Another install may have finished while this one waited.
        if before_lock.active_record(prefix) != planned.active:
            planned = before_lock.make_plan(request, environ, bundle)
        target = planned.target
        with services(request, environ, target.release.mirrors, target.choices.python_libraries) as tools:
            generations.remove_leftovers(prefix)
            yield Transaction(request, planned, tools, bundle)
        prefix.update_links()
    prefix.make_requested_links(environ)


class Transaction:
    def __init__(self, request: Request, planned: Plan, tools: Services, bundle: "Bundle | None") -> None:
        self._request, self._planned, self._tools, self._bundle = request, planned, tools, bundle
        self._prefix, self._active = request.prefix, planned.active
        # Set if this run made its bytecode, rather than linking the last generation's.
        self._compiled: BuildContext | None = None

    def look_up(self) -> Plan:
        """The final plan, once the network, or the bundle, has settled what the first one left open."""
        request, first, tools = self._request, self._planned, self._tools
        if self._bundle and first.makes_generation:
            self._bundle.unpack(tools)
        target = lookups.settle(first.target, tools, update=request.update)
        final = plan.make(
            target, self._active, tools.cache.find, options.forced_stages(request, target.stages)
        )
        if final.makes_generation and final.host_needs() != first.host_needs(builds=self._bundle is None):
            before_lock.check_host(final, tools.environ)
        return final

    def active_is_enough(self, final: Plan) -> bool:
        return self._active is not None and not final.makes_generation and not self._request.update

    def gained_nothing(self, final: Plan, record: Installed) -> bool:
        """Whether --update found the same packages."""
        return (
            self._active is not None
            and not final.makes_generation
            and record.packages == self._active.packages
        )

    def keep_active(self) -> InstallResult:
        generation = self._prefix.require_active()
        record = generation.record()
        if due := before_lock.wants_verification(self._request, record, self._tools.environ):
            record = _verified(self._request, generation, record, self._tools)
        return InstallResult(generation, record, verified=due, seconds=self._tools.seconds)

    @contextlib.contextmanager
    def new_generation(self) -> Iterator[Generation]:
        """The next generation's place. It is cleared again unless it got its record."""
        newest = max((each.number for each in self._prefix.generations()), default=0)
        generation = self._prefix.generation(newest + 1)
        try:
            yield generation
        finally:
            if not generation.complete and generation.path.exists():
                self._tools.stop_children()
                with contextlib.suppress(OSError):
                    files.discard(generation.path)

    def assemble(self, final: Plan, generation: Generation) -> Installed:
        request, active = self._request, self._active
        jobs = options.jobs_for(request, self._tools.environ)
        context = BuildContext(final.target, self._tools, generation, jobs)
        previous = None if request.update or self._bundle else assemble.previous_lock(context, active)
        parent = active.generation if active else None
        record = assemble.Assembler(final, context).assemble(previous, parent=parent, afresh=request.update)
        if not self.gained_nothing(final, record):
            has_bytecode = active and assemble.inherit(context, active, record, packages=request.carry_over)
            if not has_bytecode:
                self._compiled = context
                # The disk can write the packages meanwhile, which shortens the flush before the switch.
                flush = functools.partial(files.flush_file_system, generation.path)
                compile_all = functools.partial(assemble.write_bytecode, context, record)
                tasks.run_all({"flush": Task(flush), "bytecode": Task(compile_all)})
        return record

    def verify(self, generation: Generation, record: Installed) -> Installed:
        return _verified(self._request, generation, record, self._tools) if self._request.verify else record

    def switch_to(self, generation: Generation, record: Installed) -> InstallResult:
        if self._compiled:
            assemble.share_bytecode(self._compiled, record)
        with self._tools.step("manifest", f"making generation {generation.number} the active one"):
            files.flush_file_system(generation.path)
            record = record.model_copy(update={"size": generations.measure(generation)})
            record.write(generation.record_path)
            self._prefix.switch_to(generation)
        return InstallResult(generation, record, True, self._request.verify, self._tools.seconds)


def _verified(request: Request, generation: Generation, record: Installed, tools: Services) -> Installed:
    """A failed generation keeps its record, and stays for inspection without ever being activated."""
    with tools.step("verify", f"checking generation {generation.number}") as step:
        result = verification.verify(
            generation,
            record,
            tools.environ,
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


def verify_only(request: Request, environ: Mapping[str, str]) -> InstallResult:
    """Verify what is there, as it is. Whoever cannot write the prefix gets the verdict, unrecorded."""
    prefix = request.prefix
    generation = prefix.require_active()
    if files.can_write(prefix.path):
        with prefix_lock.writing(prefix), services(request, environ, {}, []) as tools:
            generation = prefix.require_active()
            return InstallResult(
                generation, _verified(request, generation, generation.record(), tools), verified=True
            )
    scratch, record = child_env.scratch_path(prefix, environ), generation.record()
    child_env.make_private(scratch)
    try:
        with console.step("verify", f"checking generation {generation.number}") as step:
            result = verification.verify(
                generation,
                record,
                environ,
                scratch,
                step,
                train=request.train,
                timeout=request.verify_timeout,
            )
            verification.require_not_failed(result, generation)
    except Failure as failure:
        add_causes(failure)
        raise
    finally:
        with contextlib.suppress(OSError):
            scratch.rmdir()
    console.say(f"The result is not recorded, as {prefix.path} is not yours to write.")
    return InstallResult(generation, record.model_copy(update={"verification": result}), verified=True)
