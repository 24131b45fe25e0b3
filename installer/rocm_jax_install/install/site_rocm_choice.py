"""Chooses the site's ROCm for a release that brings none, and the release's pins for that ROCm."""

import os
from collections.abc import Mapping
from dataclasses import dataclass

from rocm_jax_install.base.errors import BadInput, UnfitHost
from rocm_jax_install.host import site_rocm
from rocm_jax_install.host.site_rocm import SiteRocm
from rocm_jax_install.manifests import loader
from rocm_jax_install.manifests.loader import Manifest
from rocm_jax_install.stages.rocm import Rocm
from rocm_jax_install.state.prefix import Prefix


@dataclass(frozen=True)
class Place:
    """A folder, with its links as the user named it, and who named it."""

    path: str
    source: str


def choose_place(flag: str | None, remembered: str | None, environ: Mapping[str, str]) -> Place:
    """Modules set ROCM_PATH in every shell, so it does not move a prefix off a ROCm that is still there."""
    if flag:
        return Place(flag, "--rocm")
    if remembered and site_rocm.find(remembered):
        return Place(remembered, "the prefix's own ROCm")
    if environ.get("ROCM_PATH"):
        return Place(os.path.abspath(environ["ROCM_PATH"]), "ROCM_PATH")
    if remembered and not site_rocm.find(site_rocm.DEFAULT_PLACE):
        return Place(remembered, "the prefix's own ROCm")
    return Place(site_rocm.DEFAULT_PLACE, "the default place")


def _ways_on(served: list[str], environ: Mapping[str, str]) -> str:
    fitting = [each for each in site_rocm.on_this_host(environ) if each.series in served]
    if fitting:
        return f"This host has ROCm {fitting[-1].version}: add --rocm {fitting[-1].root}."
    return (
        "Name the site's with --rocm DIR (`module avail rocm` may list some). "
        f"`--release {loader.DEFAULT_RELEASE}` brings its own."
    )


def settle(
    manifest: Manifest, place: Place, prefix: Prefix, environ: Mapping[str, str]
) -> tuple[Manifest, SiteRocm]:
    """The ROCm in that place, and the manifest as it reads for that ROCm's version."""
    spec = Rocm.spec_in(manifest.release)
    assert spec is not None
    served = manifest.rocm_versions or [site_rocm.series_of(spec.version)]
    if (found := site_rocm.find(place.path)) is None:
        why = (
            "it has no libamdhip64.so with a version"
            if os.path.isdir(place.path)
            else "there is no such folder"
        )
        problem = BadInput if place.source == "--rocm" else UnfitHost
        raise problem(
            f"There is no ROCm in {place.path} ({place.source}): {why}", hint=_ways_on(served, environ)
        )
    if any(found.root.is_relative_to(ours) for ours in (prefix.store, prefix.path / "generations")):
        raise BadInput(
            f"{place.path} ({place.source}) is part of this prefix, and `clean` would delete it",
            hint=_ways_on(served, environ),
        )
    if found.series not in served:
        hint = _ways_on(served, environ)
        if found.series in loader.load(loader.SYSTEM_RELEASE).rocm_versions:
            hint = f"`--release {loader.SYSTEM_RELEASE}` has one for it. {hint}"
        raise UnfitHost(
            f"{place.path} ({place.source}) is ROCm {found.version}, for which {manifest.release.name} has "
            f"no JAX plugin. It works with ROCm {', '.join(served)}",
            hint=hint,
        )
    if found.series != site_rocm.series_of(spec.version):
        manifest = loader.load(str(manifest.path), rocm_version=found.series)
    return manifest, found
