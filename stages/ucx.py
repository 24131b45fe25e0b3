"""UCX, the transport under OpenMPI."""

from __future__ import annotations

from typing import TYPE_CHECKING, ClassVar

from pydantic import Field

from rocm_jax_install.base.redact import public_url
from rocm_jax_install.building.stage import Description, Provided
from rocm_jax_install.host.preflight import Needs
from rocm_jax_install.manifests.record import Component
from rocm_jax_install.manifests.schema import Download, Settings, VersionText
from rocm_jax_install.stages.builders.autotools import AutotoolsBuild
from rocm_jax_install.stages.builders.source import BuildSettings
from rocm_jax_install.stages.rocm import rocm_identity
from rocm_jax_install.state.store import Entry, Inputs

if TYPE_CHECKING:
    from rocm_jax_install.building.build_context import BuildContext


class MpiSettings(Settings):
    version: VersionText
    archive: Download
    configure: list[str] = Field(default=[], description="Further arguments for ./configure")


class MpiLibrary(AutotoolsBuild):
    """UCX and OpenMPI: the autotools builder, with a table and a store key of their own."""

    schema: ClassVar[type[Settings]] = MpiSettings  # type: ignore[assignment]
    options: ClassVar[list[str]]

    @property
    def _own(self) -> MpiSettings:
        return MpiSettings.model_validate(self.release.tables()[self.table])

    @property
    def spec(self) -> BuildSettings:
        arguments = [*self.options, *self._own.configure]
        return BuildSettings(build="autotools", source=self._own.archive, arguments=arguments)

    def inputs(self) -> Inputs:
        archive = self._own.archive
        return {
            "archive": f"{public_url(archive.url)} {archive.sha256 or ''}".strip(),
            "configure": " ".join(self._own.configure),
            "rocm": rocm_identity(self.target),
            "glibc": self.target.python.glibc,
            "recipe": "1",
        }

    def describe(self) -> Description:
        return Description(
            build_host=Needs(("gcc", "g++", "make", "perl"), ("C++ headers",)),
            version=self._own.version,
            archives=[self._own.archive],
        )

    def provide(self, context: BuildContext, entry: Entry | None) -> Provided:
        assert entry is not None
        how = {"version": self._own.version, "route": "source", "reason": "it is configured for this ROCm"}
        return Provided({self.name: Component.model_validate(entry.facts | how)})


class Ucx(MpiLibrary):
    name = table = folder = "ucx"
    summary = "UCX with ROCm support, for MPI programs"
    explanation = (
        "MaxText does not need it. Have the RDMA development packages installed first, or it is built "
        "without verbs; `releases --admin RELEASE` prints the commands, and `ucx --force` rebuilds it."
    )
    needs = ("rocm",)
    # Its configure would otherwise take up a Go or Java that it happens to find, and fetch modules.
    options = ["--with-rocm={rocm}", "--without-go", "--without-java"]
