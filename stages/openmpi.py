"""OpenMPI over our UCX. MaxText itself does not use it."""

from __future__ import annotations

from typing import TYPE_CHECKING

from rocm_jax_install.base import files
from rocm_jax_install.stages.autotools import Autotools
from rocm_jax_install.stages.ucx import Ucx
from rocm_jax_install.state.store import Inputs

if TYPE_CHECKING:
    from rocm_jax_install.building.build_context import BuildContext


class OpenMpi(Autotools):
    name = "openmpi"
    summary = "OpenMPI over that UCX"
    needs = ("rocm", "ucx")

    def inputs(self) -> Inputs:
        ucx = {name: value for name, value in Ucx(self.target).inputs().items() if name != "glibc"}
        return {**super().inputs(), "ucx": files.key_of(ucx)}

    def options(self, work: BuildContext) -> list[str]:
        return [f"--with-ucx={work.steady_path('ucx')}"]
