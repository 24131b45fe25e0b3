"""TensorFlow as PyPI's CPU wheel: no build, and no bundled NCCL to shadow RCCL."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from pydantic import Field

from rocm_jax_install.building.stage import Description, Provided, Stage
from rocm_jax_install.manifests.record import Installed
from rocm_jax_install.manifests.release import Release
from rocm_jax_install.manifests.schema import (
    Download,
    Pins,
    PinTable,
    Sha256,
    Source,
    Url,
    VersionText,
    WithPackages,
)
from rocm_jax_install.stages import fixups
from rocm_jax_install.state.prefix import Generation
from rocm_jax_install.state.store import Entry

if TYPE_CHECKING:
    from rocm_jax_install.building.build_context import BuildContext


class TensorFlowSettings(WithPackages):
    version: VersionText
    source: Source | None = None
    bazelisk: Download | None = None
    llvm_repository: Url | None = Field(default=None, description="Where the llvm_archive fix-up finds LLVM")
    llvm_sha256: Sha256 | None = Field(
        default=None, description="The LLVM that a branch must still pin, or the build is refused"
    )

    def offers(self, stage: str) -> bool:
        return stage != "tf_source" or self.source is not None

    def pins(self, arch: list[str]) -> Pins:
        yield from super().pins(arch)
        yield "version", "tensorflow-cpu", PinTable(version=self.version)

    def contradictions(self, release: Release) -> Iterator[tuple[str, str]]:
        if self.source and not self.bazelisk:
            yield "bazelisk", "this key is required with `source`"
        if self.source and release.fixups.llvm_archive and not self.llvm_repository:
            yield "llvm_repository", "the llvm_archive fix-up needs this key"


class TensorFlowWheel(Stage[TensorFlowSettings]):
    name = "tf_cpu_fix"
    table = "tensorflow"
    schema = TensorFlowSettings
    summary = "TensorFlow for the CPU, as a prebuilt wheel"
    explanation = (
        "Takes PyPI's tensorflow-cpu in place of the tf_source build. On ROCm its LLVM can crash Grain's "
        "data workers. The prefix remembers the choice until you name tf_source."
    )

    def describe(self) -> Description:
        return Description(version=self.spec.version)

    def check(self, generation: Generation, record: Installed) -> str | None:
        # Uninstalling a stock tensorflow takes the files of ours with it.
        present = (generation.site_packages / "tensorflow/__init__.py").exists()
        return None if present else "TensorFlow's files are gone"

    def provide(self, context: BuildContext, entry: Entry | None) -> Provided:
        with context.tools.step(self.name, "applying fix-ups") as step:
            fixups.tensorflow_text_requirement(context.generation.site_packages, step)
        return Provided(
            {
                "tensorflow": context.package_component(
                    "tensorflow-cpu", "tf_cpu_fix takes the released CPU wheel"
                )
            },
            imports=["tensorflow", *(["tensorflow_text"] if "tensorflow-text" in self.pins() else [])],
        )
