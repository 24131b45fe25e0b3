"""aws-ofi-nccl, the plugin through which RCCL uses libfabric, and so Slingshot."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

from pydantic import Field

from rocm_jax_install.base.console import Step
from rocm_jax_install.base.errors import Failure
from rocm_jax_install.host import slingshot
from rocm_jax_install.host.preflight import Needs
from rocm_jax_install.manifests.schema import Settings, Source, VersionText
from rocm_jax_install.stages.builders.autotools import AutotoolsBuild
from rocm_jax_install.stages.builders.source import BuildSettings

if TYPE_CHECKING:
    from rocm_jax_install.building.build_context import BuildContext


class OfiSettings(Settings):
    version: VersionText
    source: Source
    libfabric: str | None = Field(
        default=None,
        description="Its folder. Else Cray's newest under /opt/cray/libfabric, else the system's",
    )
    configure: list[str] = Field(default=[], description="Further arguments for ./configure")


class RcclOfi(AutotoolsBuild):
    name = table = folder = "rccl_ofi"
    summary = "RCCL's libfabric plugin, for Slingshot"
    explanation = (
        "Only for a site that has no plugin for this ROCm; `doctor` on a compute node tells. It needs the "
        "headers of libfabric and hwloc. Jobs on several Slingshot nodes then use it by themselves."
    )
    needs = ("rocm",)
    schema: ClassVar[type[Settings]] = OfiSettings  # type: ignore[assignment]
    build_tools = Needs(("gcc", "g++", "make", "git", "autoconf", "automake", "libtoolize"), ("C++ headers",))

    @property
    def _own(self) -> OfiSettings:
        return OfiSettings.model_validate(self.release.tables()[self.table])

    @property
    def _libfabric(self) -> Path:
        return Path(os.path.realpath(self._own.libfabric or slingshot.libfabric()))

    @property
    def spec(self) -> BuildSettings:
        own = self._own
        arguments = ["--with-rocm={rocm}", "--disable-tests", "--disable-werror"]
        # It would pass `-isystem /usr/include`, which breaks the C++ headers.
        if self._libfabric != Path("/usr"):
            arguments.append(f"--with-libfabric={self._libfabric}")
        arguments += own.configure
        return BuildSettings(build="autotools", source=own.source, version=own.version, arguments=arguments)

    def fetch(self, context: BuildContext, step: Step) -> None:
        if not (header := self._libfabric / "include/rdma/fabric.h").exists():
            raise Failure(
                f"libfabric's headers are not on this host: there is no {header}",
                hint="Build where they are, or name their folder in a manifest, as rccl_ofi.libfabric.",
            )
        super().fetch(context, step)
