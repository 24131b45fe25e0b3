"""UCX, the transport under OpenMPI."""

from __future__ import annotations

from typing import TYPE_CHECKING

from rocm_jax_install.stages.autotools import Autotools

if TYPE_CHECKING:
    from rocm_jax_install.building.build_context import BuildContext


class Ucx(Autotools):
    name = "ucx"
    summary = "UCX with ROCm support, for MPI programs"
    needs = ("rocm",)

    def options(self, work: BuildContext) -> list[str]:
        # Its configure would otherwise take up a Go or Java that it happens to find, and fetch modules.
        return [f"--with-rocm={work.steady_path('rocm')}", "--without-go", "--without-java"]
