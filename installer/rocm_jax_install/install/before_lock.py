"""Planning and preflight, before the prefix is locked. A run with nothing to do imports no more."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from rocm_jax_install.base import console, files
from rocm_jax_install.building.target import NOT_LOOKED_UP
from rocm_jax_install.env import child_env
from rocm_jax_install.fetching.cache import Cache
from rocm_jax_install.fetching.git import source_key
from rocm_jax_install.host import preflight as host_checks
from rocm_jax_install.install import options, plan, verification
from rocm_jax_install.install.plan import Plan
from rocm_jax_install.install.request import Request, choose, load_manifest
from rocm_jax_install.manifests.record import Installed
from rocm_jax_install.state import prefix_lock
from rocm_jax_install.state.prefix import Generation, Prefix

if TYPE_CHECKING:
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


def make_plan(request: Request, environ: Mapping[str, str], bundle: "Bundle | None" = None) -> Plan:
    """Uses no network and writes nothing, so it is also the dry run."""
    request.prefix.check_ours()
    record = active_record(request.prefix)
    if bundle:
        target = bundle.target(request, record, environ)
    else:
        target = choose(request, *load_manifest(request, record), record, environ)
    # A bad option is refused even where there is nothing to do.
    options.mirrors_for(request, target.release.mirrors)
    options.jobs_for(request, environ)
    forced = options.forced_stages(request, target.stages)
    cache = options.cache_for(request)
    planned = plan.make(target, record, cache.note, forced)
    if not request.update and (frozen := _frozen_in_cache(planned, cache)):
        return plan.make(replace(target, commits={**target.commits, **frozen}), record, cache.note, forced)
    return planned


def _frozen_in_cache(planned: Plan, cache: Cache) -> dict[str, str]:
    """The commits of branches that another prefix has looked up. Its builds are cached under those."""
    sources = (source for action in planned.actions for source in action.stage.description.sources)
    keys = {source_key(source) for source in sources if planned.target.commit(source) == NOT_LOOKED_UP}
    return {key: note.facts["commit"] for key in keys if (note := cache.note("ref", key))}


def wants_verification(request: Request, record: Installed, environ: Mapping[str, str]) -> bool:
    asked = "verify" in request.words or request.train
    return request.verify and (asked or verification.is_due(record, environ))


def nothing_to_do(request: Request, planned: Plan, environ: Mapping[str, str]) -> InstallResult | None:
    """The result, if the active generation is all that was asked for."""
    prefix, record = request.prefix, planned.active
    if not record or planned.makes_generation or request.update or prefix_lock.holder(prefix):
        return None
    state = prefix.state()
    has_new_options = state != state.model_copy(update=options.to_remember(request))
    if (has_new_options and files.can_write(prefix.path)) or wants_verification(request, record, environ):
        return None
    prefix.make_requested_links(environ)
    return InstallResult(prefix.generation(record.generation), record)


def check_host(planned: Plan, environ: Mapping[str, str], *, builds: bool = True) -> None:
    target, needs = planned.target, planned.host_needs(builds=builds)
    env, scratch = child_env.clean(environ), child_env.scratch_path(target.prefix, environ)
    host, prefix = target.release.host, target.prefix.path
    host_checks.enforce(host_checks.check_install(host, target.python, needs, env, prefix, scratch))


def preflight(request: Request, planned: Plan, environ: Mapping[str, str], *, from_bundle: bool) -> None:
    prefix = request.prefix
    prefix.check_writable()
    if planned.makes_generation:
        check_host(planned, environ, builds=not from_bundle)
    if not prefix.state_path.exists() and prefix.path.is_dir() and any(prefix.path.glob("[!.]*")):
        console.say(
            f"{prefix.path} holds other files, which stay as they are. An empty --prefix keeps them apart."
        )
