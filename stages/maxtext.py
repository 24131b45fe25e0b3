"""MaxText: ROCm's fork as an editable checkout, or the released wheel."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

import tomli

from rocm_jax_install.base import files
from rocm_jax_install.base.console import Step
from rocm_jax_install.base.errors import BadInput, Failure
from rocm_jax_install.base.text import read_text
from rocm_jax_install.building.stage import Stage
from rocm_jax_install.host.preflight import Needs
from rocm_jax_install.manifests import schema
from rocm_jax_install.manifests.record import Component, Installed, Package
from rocm_jax_install.manifests.schema import Source
from rocm_jax_install.manifests.stage_names import TENSORFLOW_VARIANTS
from rocm_jax_install.python import site
from rocm_jax_install.stages import fixups
from rocm_jax_install.state.prefix import Generation
from rocm_jax_install.state.store import Entry

if TYPE_CHECKING:
    from rocm_jax_install.building.build_context import BuildContext
    from rocm_jax_install.python.requirements import Wanted


# What MaxText's own `install_pre_train_extra_deps --with-tf` reads.
_TENSORFLOW_FLOORS = "src/dependencies/extra_deps/tf_requirements.txt"
_TENSORFLOW_ARCHIVES = "src/dependencies/extra_deps/jetstream_github_deps.txt"
_TRAINER = "maxtext.trainers.pre_train.train"


class MaxText(Stage):
    name = "maxtext"
    summary = "MaxText and its dependencies"
    part = "maxtext"

    @property
    def spec(self) -> schema.MaxText:
        assert self.release.maxtext is not None
        return self.release.maxtext

    def sources(self) -> list[Source]:
        return [self.spec.source] if self.spec.source and not self.target.own_maxtext else []

    def _folder(self) -> Path | None:
        ours = [
            self.target.prefix.checkouts / f"maxtext-{self.target.commit(each)}" for each in self.sources()
        ]
        return self.target.own_maxtext or next(iter(ours), None)

    def settings(self) -> dict[str, str]:
        settings = {**super().settings(), **fixups.setting(self.release, "maxtext_tensorflow")}
        if not self.spec.requirements:
            return {**settings, "extra": self.spec.extra or ""}
        settings["requirements"] = " ".join([self.spec.requirements, *self.spec.archives])
        if own := self.target.own_maxtext:
            if not (own / self.spec.requirements).is_file():
                raise BadInput(
                    f"MAXTEXT_DIR: {own} is not a MaxText checkout: it has no {self.spec.requirements}",
                    hint="With MAXTEXT_DIR set to nothing, the release's own MaxText is used.",
                )
            return {
                **settings,
                "checkout": str(own),
                "floors": files.sha256_of(own / self.spec.requirements)[:16],
            }
        return {**settings, "commit": self.target.commit(self.sources()[0])}

    def host_needs(self, *, building: bool) -> Needs:
        return Needs(tools=("git",) if self.spec.source else (), disk_gb=5)

    def check(self, generation: Generation, record: Installed) -> str | None:
        return (
            "its checkout is gone"
            if self.spec.source and not (generation.path / "maxtext").exists()
            else None
        )

    def _read(self, work: BuildContext, path: str, *, required: bool = True) -> str:
        folder, text = self._folder(), None
        assert folder is not None
        if not self.target.own_maxtext:
            text = work.tools.git.read(folder, self.target.commit(self.sources()[0]), path)
        elif (folder / path).is_file():
            text = read_text(folder / path)
        if text is None and required:
            raise Failure(f"{folder} has no {path}", hint="The manifest's [maxtext] table names that file.")
        return text or ""

    def prepare(self, work: BuildContext) -> Wanted:
        from rocm_jax_install.python.requirements import Wanted, as_floors, as_written

        if not self.spec.requirements:
            return Wanted([f"maxtext[{self.spec.extra}]"] if self.spec.extra else [])
        for source in self.sources():
            work.checkout("maxtext", source)
        python = self.target.python.minor
        wanted = as_floors(self._read(work, self.spec.requirements), self.spec.requirements, python)
        optional = (
            [_TENSORFLOW_FLOORS, _TENSORFLOW_ARCHIVES] if self.release.fixups.maxtext_tensorflow else []
        )
        for path in (*self.spec.archives, *optional):
            wanted.add(as_floors(self._read(work, path, required=path not in optional), path, python))
        # With its build backend in the venv, the editable install needs no network, now or from a bundle.
        backend = tomli.loads(self._read(work, "pyproject.toml")).get("build-system", {}).get("requires", [])
        wanted.add(as_written("\n".join([*backend, "editables"]), "pyproject.toml"))
        return wanted

    def finish(self, work: BuildContext, entry: Entry | None) -> None:
        if (folder := self._folder()) is None:
            return
        with work.tools.step(self.name, f"installing {folder} as editable") as step:
            before = site.distributions(work.generation.site_packages)
            work.wheelhouse.install_editable(folder, work.generation.venv, step)
            for each in site.distributions(work.generation.site_packages):
                if each not in before:
                    package = Package(
                        name=each.name, version=each.version, origin="editable", url=folder.as_uri()
                    )
                    work.packages[each.name] = package
        link = files.set_link if self.target.own_maxtext else files.link_relative
        link(work.generation.path / "maxtext", folder)

    def places(self, generation: Generation) -> dict[str, str]:
        return {"maxtext": str(folder)} if (folder := self._folder()) else {}

    def imports(self) -> list[str]:
        stages = set(self.target.stages)
        if "jax" not in stages or not stages & set(TENSORFLOW_VARIANTS):
            return []
        folder = self._folder()
        has_trainer = folder is None or (folder / "src" / f"{_TRAINER.replace('.', '/')}.py").exists()
        return ["maxtext", _TRAINER] if has_trainer else ["maxtext"]

    def components(self, work: BuildContext, entry: Entry | None) -> dict[str, Component]:
        if not self.spec.source:
            return {"maxtext": work.package_component("maxtext")}
        if own := self.target.own_maxtext:
            return {
                "maxtext": Component(
                    url=own.as_uri(), route="source", reason="your own checkout, MAXTEXT_DIR"
                )
            }
        facts = work.source_facts(self.spec.source)
        return {
            "maxtext": Component.model_validate(
                {**facts, "route": "source", "reason": "an editable checkout"}
            )
        }

    def export(self, work: BuildContext, step: Step, entry: Entry | None) -> None:
        for source in self.sources():
            work.pristine_checkout("maxtext", source, (), step)
