"""OpenMPI over our UCX. MaxText itself does not use it."""

from rocm_jax_install.base import files
from rocm_jax_install.stages.ucx import MpiLibrary, Ucx
from rocm_jax_install.state.store import Inputs


class OpenMpi(MpiLibrary):
    name = table = folder = "openmpi"
    summary = "OpenMPI over that UCX"
    needs = ("rocm", "ucx")
    options = ["--with-ucx={ucx}"]

    def inputs(self) -> Inputs:
        ucx = {name: value for name, value in Ucx(self.target).inputs().items() if name != "glibc"}
        return {**super().inputs(), "ucx": files.key_of(ucx)}
