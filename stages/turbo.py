"""Primus-Turbo's JAX kernels, built from source."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from rocm_jax_install.base.console import Step
from rocm_jax_install.host.preflight import Needs
from rocm_jax_install.manifests.record import Component
from rocm_jax_install.manifests.schema import Source
from rocm_jax_install.stages.extension import JaxExtension
from rocm_jax_install.state.store import Entry, Facts, Inputs

if TYPE_CHECKING:
    from rocm_jax_install.building.build_context import BuildContext


class Turbo(JaxExtension):
    name = "turbo"
    summary = "Primus-Turbo's kernels for JAX"
    part = "turbo"

    def sources(self) -> list[Source]:
        return [self.release.turbo.source] if self.release.turbo else []

    def inputs(self) -> Inputs:
        return {"commit": self.target.commit(self.sources()[0]), **self.built_against(), "recipe": "1"}

    def host_needs(self, *, building: bool) -> Needs:
        if not building:
            return Needs()
        return Needs(("git", "g++"), ("Python.h", "C++ headers"), disk_gb=1, scratch_gb=10, memory_gb=16)

    def fetch(self, work: BuildContext, step: Step) -> None:
        work.fetch_source(self, self.sources()[0], step, submodules=True)
        work.make_build_venv(self, step, with_jax=True)

    def build(self, work: BuildContext, step: Step, out: Path) -> Facts:
        variables = {"PRIMUS_TURBO_FRAMEWORK": "JAX", "GPU_ARCHS": ";".join(self.target.arch)}
        # Its version comes from git's tags, which a checkout of one commit lacks.
        variables["SETUPTOOLS_SCM_PRETEND_VERSION"] = f"0+g{self.target.commit(self.sources()[0])[:9]}"
        sha256 = self.build_wheel(work, step, work.folder(self) / "source", variables, out)
        return {**work.source_facts(self.sources()[0]), "sha256": sha256}

    def imports(self) -> list[str]:
        return ["primus_turbo.jax.lax"]

    def components(self, work: BuildContext, entry: Entry | None) -> dict[str, Component]:
        assert entry is not None
        built = work.package_component("primus-turbo", "AMD publishes no wheel of it")
        return {"turbo": built.model_copy(update={"commit": entry.facts["commit"]})}
