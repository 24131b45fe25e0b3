"""What to know before carrying out a plan: quicker ways, nightlies that may be gone, and stages' notes."""

import datetime
import shlex
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Literal

from rocm_jax_install.base.errors import Problem
from rocm_jax_install.host import preflight, site_rocm
from rocm_jax_install.install import availability, before_lock
from rocm_jax_install.install.forecast import Forecast, Row
from rocm_jax_install.install.plan import Plan
from rocm_jax_install.install.request import SOURCE_VARIABLES, Request
from rocm_jax_install.manifests import loader
from rocm_jax_install.manifests.release import Release
from rocm_jax_install.stages.rocm import is_the_sites
from rocm_jax_install.stages.te import TransformerEngine


@dataclass(frozen=True)
class Advice:
    kind: Literal["note", "nightly", "quicker"]
    text: str


def _lasting_releases(platform: str) -> Iterator[Release]:
    """The shipped releases that bring their own ROCm and rest on no nightly, the newest first."""
    for name in reversed(loader.shipped_names()):
        release = loader.load(name).release
        if (
            release.platform == platform
            and not is_the_sites(release)
            and not availability.nightly_parts(release)
        ):
            yield release


def _long_builds(planned: Plan) -> dict[str, str]:
    """Our own stages that compile at length, by their keys under [estimates]."""
    stages = (action.stage for action in planned.actions if action.verb == "build")
    return {
        stage.estimate_key: stage.name
        for stage in stages
        if stage.compiles and not (stage.is_sites or stage.description.mostly_prebuilt)
    }


def _release_that_compiles_less(request: Request, planned: Plan, environ: Mapping[str, str]) -> Iterator[str]:
    target, builds = planned.target, _long_builds(planned)
    if not builds or "all" not in request.words or request.force:
        return
    # These name commits of this release, and mean nothing to another.
    environ = {name: value for name, value in environ.items() if name not in SOURCE_VARIABLES}
    for release in _lasting_releases(target.release.platform):
        if release.name == target.release.name or any(preflight.check_platform(release.host, target.python)):
            continue
        try:
            other = before_lock.make_plan(
                replace(request, release=release.name, arch=",".join(target.arch) or None), environ
            )
        except Problem:
            # It lacks this GPU, or a stage that was named.
            continue
        if (fewer := _long_builds(other)).keys() < builds.keys():
            spared = [name for key, name in builds.items() if key not in fewer]
            prebuilt = " and ".join(filter(release.offers, spared))
            absent = " or ".join(name for name in spared if not release.offers(name))
            how = ", and ".join(
                filter(None, [prebuilt and f"takes {prebuilt} prebuilt", absent and f"has no {absent}"])
            )
            is_shipped = target.choices.release in loader.shipped_names()
            way = f"--release {release.name}" if is_shipped else f'extends = "{release.name}"'
            yield f"`{way}` compiles less on this host (glibc {target.python.glibc}): it {how}."
            return


def _on_the_sites_rocm(request: Request, planned: Plan, environ: Mapping[str, str]) -> Iterator[str]:
    target = planned.target
    if target.site_rocm or target.release.platform != "rocm" or "all" not in request.words:
        return
    if request.force or not _long_builds(planned):
        return
    versions = loader.load(loader.SYSTEM_RELEASE).rocm_versions
    if fitting := [each for each in site_rocm.on_this_host(environ) if each.series in versions]:
        way = f"`--rocm {fitting[-1].root}` uses this host's ROCm {fitting[-1].version}"
    else:
        way = f"`--rocm DIR` uses a ROCm that the site has ({', '.join(versions)})"
    yield f"{way}, compiles nothing and takes minutes. It leaves out TransformerEngine."


def _quicker(request: Request, expected: Forecast, environ: Mapping[str, str]) -> Iterator[str]:
    compiled = [row.stage for row in expected.rows if row.stage and row.how == "compile"]
    yield from (f"{stage.description.quicker}." for stage in compiled if stage.description.quicker)
    if not compiled:
        return
    yield from _on_the_sites_rocm(request, expected.plan, environ)
    yield from _release_that_compiles_less(request, expected.plan, environ)
    if not (request.force or request.cache or request.prefix.state().cache):
        yield (
            "`--cache DIR` takes builds that another prefix has left there, and keeps these for the next. "
            "`--bundle FILE` installs another machine's, with no compiling."
        )


def _fetches_nightly(row: Row) -> bool:
    if not (row.stage and row.downloads):
        return False
    stage, pins = row.stage, list(row.stage.pins().values())
    if stage.description.mostly_prebuilt:
        pins += [pin for _, _, pin in stage.spec.source_pins()]
    return any(pin.index and stage.release.indexes[pin.index].nightly for pin in pins)


def _nightlies(expected: Forecast) -> Iterator[str]:
    target = expected.plan.target
    release, parts = target.release, availability.nightly_parts(target.release)
    stages = [row.stage for row in expected.rows if row.stage and _fetches_nightly(row)]
    if not stages:
        changing = {row.stage.table for row in expected.rows if row.stage and row.verb != "keep"}
        if unneeded := [part for part in parts if part in changing]:
            yield f"{release.name} pins a nightly of {', '.join(unneeded)}, but this plan downloads none."
        return
    if expiry := availability.expiry(release):
        due = f"{'were' if expiry < datetime.date.today() else 'are'} due to be deleted about {expiry}"
    else:
        due = "may have been deleted"
    check = shlex.join(["rocm-jax-install", "releases", "--check", target.choices.release or release.name])
    names = ", ".join(stage.name for stage in stages)
    yield f"{release.name} takes {names} from nightly builds, which {due}. To ask the servers: `{check}`."
    for stage in (each for each in stages if each.description.if_pruned):
        yield f"If its nightly is gone, {stage.name} {stage.description.if_pruned}."
    if stuck := [stage.name for stage in stages if not stage.description.if_pruned]:
        lasting = next(_lasting_releases(release.platform), None)
        instead = f", or `--release {lasting.name}`, which needs no nightly" if lasting else ""
        yield (
            f"If that of {' or '.join(stuck)} is gone, the run stops early. Then use the --cache or a "
            f"--bundle of an earlier install{instead}. "
            "`rocm-jax-install bundle` keeps this install for later."
        )


def _without_transformer_engine(request: Request, planned: Plan) -> Iterator[str]:
    target, spec = planned.target, TransformerEngine.spec_in(planned.target.release)
    if not (spec and planned.makes_generation and "all" in request.words) or "te" in target.stages:
        return
    supported = [each for each in target.arch if each in (spec.targets or target.arch)]
    way = f"`te` compiles it for {', '.join(supported)}" if supported else "It does not support these GPUs"
    yield (
        "Without TransformerEngine, attention is not fused: it is slower, its memory grows with the square "
        f"of the sequence, and AMD's tuned batch sizes may not fit. {way}."
    )


def _remarks(request: Request, expected: Forecast) -> Iterator[str]:
    for row in expected.rows:
        if row.stage and row.verb != "keep" and row.stage.description.note:
            yield f"{row.name}: {row.stage.description.note.rstrip('.')}."
    yield from _without_transformer_engine(request, expected.plan)
    if request.offline and (missing := [row.name for row in expected.rows if row.downloads]):
        yield f"--offline forbids the download of {', '.join(missing)}, which the cache seems to lack."


def notes(request: Request, expected: Forecast, environ: Mapping[str, str]) -> list[Advice]:
    if expected.from_bundle:
        return []
    return [
        *(Advice("note", text) for text in _remarks(request, expected)),
        *(Advice("nightly", text) for text in _nightlies(expected)),
        *(Advice("quicker", text) for text in _quicker(request, expected, environ)),
    ]
