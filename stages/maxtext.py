"""MaxText: ROCm's fork as an editable checkout, or the released wheel."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import tomli
from pydantic import Field

from rocm_jax_install.base import files
from rocm_jax_install.base.errors import BadInput, Failure
from rocm_jax_install.base.text import read_text
from rocm_jax_install.building.checkout import Checkout
from rocm_jax_install.building.stage import Description, Provided, Stage, short_ref
from rocm_jax_install.host.preflight import Needs
from rocm_jax_install.manifests.record import Component, Installed, Package
from rocm_jax_install.manifests.release import Release
from rocm_jax_install.manifests.schema import (
    InnerPath,
    Name,
    Pins,
    PinTable,
    Source,
    VersionText,
    WithPackages,
)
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


class MaxTextSettings(WithPackages):
    source: Source | None = None
    requirements: InnerPath | None = Field(default=None, description="The file of floors, in the checkout")
    archives: list[InnerPath] = Field(default=[], description="Files that list `name @ URL`, in the checkout")
    version: VersionText | None = Field(default=None, description="Take this wheel in place of a checkout")
    extra: Name | None = None

    def pins(self, arch: list[str]) -> Pins:
        yield from super().pins(arch)
        yield from [("version", "maxtext", PinTable(version=self.version))] if self.version else []

    def contradictions(self, release: Release) -> Iterator[tuple[str, str]]:
        if bool(self.version) == bool(self.source):
            yield "", "needs `source` or `version`, not both"
        if self.source and not self.requirements:
            yield "requirements", "this key is required with `source`"


class MaxText(Stage[MaxTextSettings]):
    name = table = folder = "maxtext"
    schema = MaxTextSettings
    summary = "MaxText and its dependencies"
    explanation = (
        "Installs ROCm's fork as an editable checkout, which is yours to edit, or the released wheel where "
        "the release names one. MAXTEXT_DIR names a checkout of your own, and MAXTEXT_BRANCH another "
        "branch."
    )

    def _checkout(self) -> Checkout | None:
        return (
            Checkout("maxtext", self.spec.source)
            if self.spec.source and not self.target.own_maxtext
            else None
        )

    def _folder(self) -> Path | None:
        return checkout.path(self.target) if (checkout := self._checkout()) else self.target.own_maxtext

    def _settings(self) -> dict[str, str]:
        spec, own = self.spec, self.target.own_maxtext
        if not (spec.source and spec.requirements):
            return {"extra": spec.extra or ""}
        settings = {"requirements": " ".join([spec.requirements, *spec.archives])}
        if not own:
            return {**settings, "commit": self.target.commit(spec.source)}
        if not (own / spec.requirements).is_file():
            raise BadInput(
                f"MAXTEXT_DIR: {own} is not a MaxText checkout: it has no {spec.requirements}",
                hint="With MAXTEXT_DIR set to nothing, the release's own MaxText is used.",
            )
        return {**settings, "checkout": str(own), "floors": files.sha256_of(own / spec.requirements)[:16]}

    def describe(self) -> Description:
        checkout = self._checkout()
        return Description(
            self._settings() | fixups.setting(self.release, "maxtext_tensorflow"),
            sources=[checkout.source] if checkout else [],
            checkout=checkout,
            host=Needs(tools=("git",) if self.spec.source else ()),
            version=short_ref(checkout.source) if checkout else self.spec.version or "MAXTEXT_DIR",
        )

    def check(self, generation: Generation, record: Installed) -> str | None:
        return (
            "its checkout is gone"
            if self.spec.source and not (generation.path / "maxtext").exists()
            else None
        )

    def _read(self, context: BuildContext, path: str, *, required: bool = True) -> str:
        folder, text = self._folder(), None
        assert folder is not None
        if checkout := self._checkout():
            text = context.tools.git.read(folder, self.target.commit(checkout.source), path)
        elif (folder / path).is_file():
            text = read_text(folder / path)
        if text is None and required:
            raise Failure(f"{folder} has no {path}", hint="The manifest's [maxtext] table names that file.")
        return text or ""

    def requirements(self, context: BuildContext) -> Wanted:
        from rocm_jax_install.python.requirements import Wanted, as_floors, as_written

        if not self.spec.requirements:
            return Wanted([f"maxtext[{self.spec.extra}]"] if self.spec.extra else [])
        python = self.target.python.minor
        wanted = as_floors(self._read(context, self.spec.requirements), self.spec.requirements, python)
        optional = (
            [_TENSORFLOW_FLOORS, _TENSORFLOW_ARCHIVES] if self.release.fixups.maxtext_tensorflow else []
        )
        for path in (*self.spec.archives, *optional):
            wanted.add(as_floors(self._read(context, path, required=path not in optional), path, python))
        # With its build backend in the venv, the editable install needs no network, now or from a bundle.
        backend = (
            tomli.loads(self._read(context, "pyproject.toml")).get("build-system", {}).get("requires", [])
        )
        wanted.add(as_written("\n".join([*backend, "editables"]), "pyproject.toml"))
        return wanted

    def _install_editable(self, context: BuildContext, folder: Path) -> None:
        with context.tools.step(self.name, f"installing {folder} as editable") as step:
            before = site.distributions(context.generation.site_packages)
            context.wheelhouse.install_editable(folder, context.generation.venv, step)
            for each in site.distributions(context.generation.site_packages):
                if each not in before:
                    package = Package(
                        name=each.name, version=each.version, origin="editable", url=folder.as_uri()
                    )
                    context.packages[each.name] = package

    def provide(self, context: BuildContext, entry: Entry | None) -> Provided:
        folder, stages = self._folder(), set(self.target.stages)
        has_trainer = folder is None or (folder / "src" / f"{_TRAINER.replace('.', '/')}.py").exists()
        can_import = "jax" in stages and stages & set(TENSORFLOW_VARIANTS)
        imports = []
        if can_import:
            imports = ["maxtext", _TRAINER] if has_trainer else ["maxtext"]
        if folder is None:
            return Provided({"maxtext": context.package_component("maxtext")}, imports=imports)
        self._install_editable(context, folder)
        if checkout := self._checkout():
            facts = context.source_facts(checkout.source) | {"reason": "an editable checkout"}
        else:
            files.set_link(context.generation.path / "maxtext", folder)
            facts = {"url": folder.as_uri(), "reason": "your own checkout, MAXTEXT_DIR"}
        return Provided(
            {"maxtext": Component.model_validate(facts | {"route": "source"})}, imports=imports, path=folder
        )
