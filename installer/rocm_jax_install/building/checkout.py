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

    def path(self, target: Target) -> Path:
        return (
            target.prefix.checkouts / f"{self.name}-{target.commit(self.source)}{'-sparse' * bool(self.only)}"
        )
