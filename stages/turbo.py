"""Primus-Turbo's JAX kernels, built from source."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from rocm_jax_install.base.console import Step
from rocm_jax_install.building.stage import Description, Provided, short_ref
from rocm_jax_install.host.preflight import Needs
from rocm_jax_install.manifests.schema import (
    Source,
    WithPackages,
)
from rocm_jax_install.stages.extension import JaxExtension
from rocm_jax_install.state.store import Entry, Facts, Inputs

if TYPE_CHECKING:
    from rocm_jax_install.building.build_context import BuildContext


class TurboSettings(WithPackages):
    source: Source


class Turbo(JaxExtension[TurboSettings]):
    name = table = "turbo"
    schema = TurboSettings
    summary = "Primus-Turbo's kernels for JAX"
    explanation = (
        "AMD publishes no wheel of it, so it is compiled for the GPUs of --arch. PRIMUS_TURBO_BRANCH names "
        "another branch."
    )

    def inputs(self) -> Inputs:
        return {"commit": self.target.commit(self.spec.source), **self.built_against(), "recipe": "1"}

    def describe(self) -> Description:
        needs = Needs(("git", "g++"), ("Python.h", "C++ headers"))
        return Description(sources=[self.spec.source], build_host=needs, version=short_ref(self.spec.source))

    def fetch(self, context: BuildContext, step: Step) -> None:
        context.fetch_source(self, self.spec.source, step, submodules=True)
        self.make_build_venv(context, step)

    def build(self, context: BuildContext, step: Step, out: Path) -> Facts:
        # AMD's image has both targets, but its setup.py selects the kernels of those that it is given.
        variables = {"PRIMUS_TURBO_FRAMEWORK": "JAX", "GPU_ARCHS": ";".join(self.target.arch)}
        # Its version comes from git's tags, which a checkout of one commit lacks.
        variables["SETUPTOOLS_SCM_PRETEND_VERSION"] = f"0+g{self.target.commit(self.spec.source)[:9]}"
        sha256 = self.run_setup(context, step, context.folder(self) / "source", variables, out)
        return {**context.source_facts(self.spec.source), "sha256": sha256}

    def provide(self, context: BuildContext, entry: Entry | None) -> Provided:
        assert entry is not None
        built = context.package_component("primus-turbo", "AMD publishes no wheel of it")
        component = built.model_copy(update={"commit": entry.facts["commit"]})
        return Provided({"turbo": component}, imports=["primus_turbo.jax.lax"])
