"""What the stages that compile a JAX extension against ROCm have in common."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from rocm_jax_install.base import files
from rocm_jax_install.base.console import Step
from rocm_jax_install.base.errors import Failure
from rocm_jax_install.building import runpaths
from rocm_jax_install.building.stage import Stage
from rocm_jax_install.state.store import Inputs

if TYPE_CHECKING:
    from rocm_jax_install.building.build_context import BuildContext


def only_wheel(folder: Path, pattern: str = "*.whl") -> Path:
    wheels = list(folder.glob(pattern))
    if len(wheels) != 1:
        raise Failure(f"The build should leave one {pattern} in {folder}, but left {len(wheels)}")
    return wheels[0]


class JaxExtension(Stage):
    needs = ("rocm", "jax")
    compiles = True

    def built_against(self) -> Inputs:
        target = self.target
        pybind11 = self.release.te.packages.get("pybind11") if self.release.te else None
        return {
            "targets": ";".join(target.arch),
            "python": target.python.abi,
            "glibc": target.python.glibc,
            "rocm": target.rocm_identity(),
            "jaxlib": self.release.jax.version,
            "pybind11": pybind11.version if pybind11 else "",
        }

    def build_wheel(
        self, work: BuildContext, step: Step, source: Path, variables: dict[str, str], out: Path
    ) -> str:
        """Run setup.py in the throwaway venv. Returns the digest of the wheel that it leaves in `out`."""
        venv = work.folder(self) / "venv"
        env = work.build_variables(self) | variables
        files.remove(source / "dist")
        work.compile(self, [venv / "bin/python", "setup.py", "bdist_wheel"], source, env, step)
        relocation = work.relocation(self.target.site_packages, {venv: "venv"})
        return files.sha256_of(
            runpaths.relocate_wheel(only_wheel(source / "dist"), out, relocation, env, step)
        )
