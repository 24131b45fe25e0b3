"""Looks up what a manifest says that a stage costs."""

import functools

from rocm_jax_install.manifests import loader
from rocm_jax_install.manifests.release import Release
from rocm_jax_install.manifests.schema import Estimate


@functools.cache
def _shipped(name: str, platform: str) -> dict[str, Estimate]:
    if name in loader.shipped_names():
        return loader.load(name).release.estimates
    releases = (loader.load(each).release for each in reversed(loader.shipped_names()))
    return next(release.estimates for release in releases if release.platform == platform)


def estimate_of(release: Release, key: str) -> Estimate:
    """A manifest with no estimates, such as a bundle's, borrows its namesake's, else the newest release's."""
    return (release.estimates or _shipped(release.name, release.platform)).get(key) or Estimate()
