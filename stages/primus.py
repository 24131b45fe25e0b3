"""Primus, AMD's training launcher, as a checkout."""

from __future__ import annotations

from typing import TYPE_CHECKING

from pydantic import Field

from rocm_jax_install.base.errors import Failure
from rocm_jax_install.building.checkout import Checkout
from rocm_jax_install.building.stage import Description, Provided, Stage, short_ref
from rocm_jax_install.host.preflight import Needs
from rocm_jax_install.manifests.record import Component
from rocm_jax_install.manifests.schema import (
    InnerPath,
    Settings,
    Source,
)
from rocm_jax_install.state.store import Entry

if TYPE_CHECKING:
    from rocm_jax_install.building.build_context import BuildContext
    from rocm_jax_install.python.requirements import Wanted


class PrimusSettings(Settings):
    source: Source
    submodules: list[InnerPath] = []
    folders: list[InnerPath] = Field(default=[], description="Check out only these; all if left out")
    requirements: InnerPath


class Primus(Stage[PrimusSettings]):
    name = table = "primus"
    schema = PrimusSettings
    summary = "The Primus launcher"
    explanation = (
        "Checks out AMD's launcher and its model configs, for `train` and `bench`. The checkout is yours to "
        "edit. PRIMUS_COMMIT names another commit."
    )
    needs = ("maxtext",)
    folder = "Primus"

    def describe(self) -> Description:
        spec = self.spec
        settings = {"commit": self.target.commit(spec.source), "submodules": " ".join(spec.submodules)}
        return Description(
            settings | ({"folders": " ".join(spec.folders)} if spec.folders else {}),
            sources=[spec.source],
            checkout=Checkout("Primus", spec.source, spec.submodules, spec.folders),
            host=Needs(tools=("git", "bash")),
            version=short_ref(spec.source),
        )

    def requirements(self, context: BuildContext) -> Wanted | None:
        from rocm_jax_install.python.requirements import as_written

        if "jaxreqs" not in self.target.stages:
            return None
        folder = (context.generation.path / "Primus").resolve()
        text = context.tools.git.read(folder, self.target.commit(self.spec.source), self.spec.requirements)
        if text is None:
            raise Failure(f"{folder} has no {self.spec.requirements}")
        return as_written(text, self.spec.requirements)

    def provide(self, context: BuildContext, entry: Entry | None) -> Provided:
        how = {"route": "source", "reason": "it runs from a checkout"}
        return Provided({"primus": Component.model_validate(context.source_facts(self.spec.source) | how)})
