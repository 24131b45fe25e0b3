"""A repository that the user gets as a checkout of their own."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from rocm_jax_install.building.target import Target
from rocm_jax_install.manifests.schema import Source


class Checkout(NamedTuple):
    name: str
    source: Source
    submodules: Sequence[str] = ()
    # The folders to check out, if not all.
    only: Sequence[str] = ()

    def cache_key(self, target: Target) -> dict[str, object]:
        only = {"only": list(self.only)} if self.only else {}
        return {"commit": target.commit(self.source), "submodules": list(self.submodules), **only}

    def path(self, target: Target) -> Path:
        name = f"{self.name}-{target.commit(self.source)}"
        return target.prefix.checkouts / (f"{name}-sparse" if self.only else name)
