"""TensorFlow as PyPI's CPU wheel: no build, and no bundled NCCL to shadow RCCL."""

from __future__ import annotations

from typing import TYPE_CHECKING, ClassVar

from rocm_jax_install.building.stage import Stage
from rocm_jax_install.manifests.record import Component, Installed
from rocm_jax_install.manifests.stage_names import StageName
from rocm_jax_install.state.prefix import Generation
from rocm_jax_install.state.store import Entry

if TYPE_CHECKING:
    from rocm_jax_install.building.build_context import BuildContext


class TensorFlowWheel(Stage):
    name: ClassVar[StageName] = "tf_cpu_fix"
    summary = "TensorFlow for the CPU, as a prebuilt wheel"
    part = "tensorflow"

    def check(self, generation: Generation, record: Installed) -> str | None:
        # Uninstalling a stock tensorflow takes the files of ours with it.
        present = (generation.site_packages / "tensorflow/__init__.py").exists()
        return None if present else "TensorFlow's files are gone"

    def imports(self) -> list[str]:
        return ["tensorflow", *(["tensorflow_text"] if "tensorflow-text" in self.pins() else [])]

    def components(self, work: BuildContext, entry: Entry | None) -> dict[str, Component]:
        return {
            "tensorflow": work.package_component("tensorflow-cpu", "tf_cpu_fix takes the released CPU wheel")
        }
