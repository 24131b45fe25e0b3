"""OpenMPI over our UCX. MaxText itself does not use it."""

from rocm_jax_install.base import files
from rocm_jax_install.stages.ucx import MpiLibrary, Ucx
from rocm_jax_install.state.store import Inputs


class OpenMpi(MpiLibrary):
    name = table = folder = "openmpi"
    summary = "OpenMPI over UCX"
    explanation = (
        "For MPI programs of your own; MaxText does not need it. UCX is built first, and both join env.sh."
    )
    needs = ("rocm", "ucx")
    options = ["--with-ucx={ucx}"]

    def inputs(self) -> Inputs:
        ucx = {name: value for name, value in Ucx(self.target).inputs().items() if name != "glibc"}
        return {**super().inputs(), "ucx": files.key_of(ucx)}
