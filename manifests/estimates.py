"""Looks up what a manifest says that a stage costs."""

import functools

from rocm_jax_install.manifests import loader
from rocm_jax_install.manifests.release import Release
from rocm_jax_install.manifests.schema import Estimate


@functools.cache
def _shipped(platform: str) -> dict[str, Estimate]:
    releases = (loader.load(name).release for name in reversed(loader.shipped_names()))
    return next(release.estimates for release in releases if release.platform == platform)


def estimate_of(release: Release, key: str) -> Estimate:
    """A manifest with no estimates, such as a bundle's, borrows those of its platform's newest release."""
    return (release.estimates or _shipped(release.platform)).get(key) or Estimate()
