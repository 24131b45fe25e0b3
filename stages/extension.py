"""What the stages that compile a JAX extension against ROCm have in common."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from rocm_jax_install.base.console import Step
from rocm_jax_install.building.stage import S, Stage
from rocm_jax_install.manifests.schema import PinTable
from rocm_jax_install.stages.builders.wheel import build_wheel
from rocm_jax_install.stages.jax import Jax
from rocm_jax_install.stages.rocm import rocm_identity
from rocm_jax_install.state.store import Inputs

if TYPE_CHECKING:
    from rocm_jax_install.building.build_context import BuildContext


class JaxExtension(Stage[S]):
    needs = ("rocm", "jax")
    compiles = True

    def _binding_pins(self) -> dict[str, PinTable]:
        """pybind11 and its company, which the manifests list with TransformerEngine."""
        return {name: pin for key, name, pin in self.release.pins() if key.startswith("te.packages.")}

    def built_against(self) -> Inputs:
        target, pybind11 = self.target, self._binding_pins().get("pybind11")
        return {
            "targets": ";".join(target.arch),
            "python": target.python.abi,
            "glibc": target.python.glibc,
            "rocm": rocm_identity(target),
            "jaxlib": Jax(target).spec.version,
            "pybind11": pybind11.version if pybind11 else "",
        }

    def make_build_venv(self, context: BuildContext, step: Step) -> None:
        pins = Jax(self.target).pins() | self._binding_pins() | self.release.build.packages
        context.make_build_venv(self, step, pins)

    def run_setup(
        self, context: BuildContext, step: Step, source: Path, own: dict[str, str], out: Path
    ) -> str:
        """Build as AMD does, with setup.py and its `own` variables. Returns the wheel's digest."""
        command = [str(context.folder(self) / "venv/bin/python"), "setup.py", "bdist_wheel"]
        return build_wheel(self, context, command, source, context.build_variables(self) | own, step, out)
