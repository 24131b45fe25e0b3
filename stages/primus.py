"""Primus, AMD's training launcher, as a checkout."""

from __future__ import annotations

from typing import TYPE_CHECKING

from rocm_jax_install.base import files
from rocm_jax_install.base.console import Step
from rocm_jax_install.base.errors import Failure
from rocm_jax_install.building.stage import Stage
from rocm_jax_install.host.preflight import Needs
from rocm_jax_install.manifests import schema
from rocm_jax_install.manifests.record import Component, Installed
from rocm_jax_install.manifests.schema import Source
from rocm_jax_install.state.prefix import Generation
from rocm_jax_install.state.store import Entry

if TYPE_CHECKING:
    from rocm_jax_install.building.build_context import BuildContext
    from rocm_jax_install.python.requirements import Wanted


class Primus(Stage):
    name = "primus"
    summary = "The Primus launcher"
    needs = ("maxtext",)

    @property
    def spec(self) -> schema.Primus:
        assert self.release.primus is not None
        return self.release.primus

    def sources(self) -> list[Source]:
        return [self.spec.source]

    def settings(self) -> dict[str, str]:
        settings = {
            "commit": self.target.commit(self.spec.source),
            "submodules": " ".join(self.spec.submodules),
        }
        return settings | ({"folders": " ".join(self.spec.folders)} if self.spec.folders else {})

    def host_needs(self, *, building: bool) -> Needs:
        return Needs(tools=("git", "bash"))

    def check(self, generation: Generation, record: Installed) -> str | None:
        return None if (generation.path / "Primus").exists() else "its checkout is gone"

    def prepare(self, work: BuildContext) -> Wanted | None:
        from rocm_jax_install.python.requirements import as_written

        folder = work.checkout("Primus", self.spec.source, self.spec.submodules, self.spec.folders)
        files.link_relative(work.generation.path / "Primus", folder)
        if "jaxreqs" not in self.target.stages:
            return None
        text = work.tools.git.read(folder, self.target.commit(self.spec.source), self.spec.requirements)
        if text is None:
            raise Failure(f"{folder} has no {self.spec.requirements}")
        return as_written(text, self.spec.requirements)

    def components(self, work: BuildContext, entry: Entry | None) -> dict[str, Component]:
        facts = work.source_facts(self.spec.source)
        return {
            "primus": Component.model_validate(
                {**facts, "route": "source", "reason": "it runs from a checkout"}
            )
        }

    def export(self, work: BuildContext, step: Step, entry: Entry | None) -> None:
        work.pristine_checkout("Primus", self.spec.source, self.spec.submodules, step, self.spec.folders)
