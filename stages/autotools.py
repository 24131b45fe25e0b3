"""What UCX and OpenMPI have in common: configure, make, and a tree that can be moved."""

from __future__ import annotations

import shutil
from pathlib import Path
from typing import TYPE_CHECKING

from rocm_jax_install.base import files
from rocm_jax_install.base.console import Step
from rocm_jax_install.base.errors import Failure
from rocm_jax_install.base.redact import public_url
from rocm_jax_install.building import runpaths
from rocm_jax_install.building.stage import Stage
from rocm_jax_install.host.preflight import Needs
from rocm_jax_install.manifests import schema
from rocm_jax_install.manifests.record import Activation, Component, Installed
from rocm_jax_install.manifests.schema import Download
from rocm_jax_install.state.prefix import Generation
from rocm_jax_install.state.store import Entry, Facts, Inputs

if TYPE_CHECKING:
    from rocm_jax_install.building.build_context import BuildContext


class Autotools(Stage):
    compiles = True

    @property
    def spec(self) -> schema.Autotools:
        spec: schema.Autotools = getattr(self.release, self.name)
        return spec

    def options(self, work: BuildContext) -> list[str]:
        raise NotImplementedError

    def downloads(self) -> list[Download]:
        return [self.spec.archive]

    def inputs(self) -> Inputs:
        return {
            "archive": f"{public_url(self.spec.archive.url)} {self.spec.archive.sha256 or ''}".strip(),
            "configure": " ".join(self.spec.configure),
            "rocm": self.target.rocm_identity(),
            "glibc": self.target.python.glibc,
            "recipe": "1",
        }

    def host_needs(self, *, building: bool) -> Needs:
        return Needs(("gcc", "g++", "make", "perl"), ("C++ headers",), scratch_gb=2) if building else Needs()

    def check(self, generation: Generation, record: Installed) -> str | None:
        return None if (generation.path / self.name / "lib").is_dir() else "its libraries are gone"

    def fetch(self, work: BuildContext, step: Step) -> None:
        source, archive = work.folder(self) / "source", self.spec.archive
        if source.exists():
            self._fetched = work.tools.downloader.fetch(archive.url, archive.sha256, step)
        else:
            with files.staged(source) as temporary:
                self._fetched = work.tools.downloader.unpack(archive.url, archive.sha256, temporary, step)

    def build(self, work: BuildContext, step: Step, out: Path) -> Facts:
        folder, env = work.folder(self), work.build_variables(self)
        configure = next((folder / "source").glob("*/configure"), None)
        if configure is None:
            raise Failure(f"{self._fetched.url} has no configure script")
        build, staging = folder / "build", folder / "staging"
        build.mkdir(exist_ok=True)
        files.remove(staging)
        # The prefix is baked in, and must be one that nobody can ever create.
        baked = Path("/nonexistent", self.name)
        options = [f"--prefix={baked}", f"--libdir={baked}/lib", *self.options(work), *self.spec.configure]
        work.compile(self, [configure, *options], build, env, step)
        work.compile(self, ["make", "-j", str(work.jobs)], build, env, step)
        work.compile(self, ["make", "install", f"DESTDIR={staging}"], build, env, step)
        shutil.copytree(staging / baked.relative_to("/"), out, symlinks=True, dirs_exist_ok=True)
        for path in list(out.rglob("*.la")):
            path.unlink()
        for path in out.glob("lib/pkgconfig/*.pc"):
            files.write_atomically(path, path.read_text().replace(str(baked), "${pcfiledir}/../.."))
        places = {baked: self.name, work.generation.path / "ucx": "ucx"}
        runpaths.relocate_tree(out, work.relocation(self.name, places), env, step)
        return self._fetched.facts()

    def place(self, work: BuildContext, entry: Entry | None) -> None:
        """A real folder in the generation, so that $ORIGIN reaches its neighbours."""
        assert entry is not None
        files.link_tree(entry.tree, work.generation.path / self.name)

    def places(self, generation: Generation) -> dict[str, str]:
        return {self.name: str(generation.path / self.name)}

    def activation(self, generation: Generation, entry: Entry | None) -> Activation:
        home = generation.path / self.name
        return Activation(paths={"PATH": [str(home / "bin")], "LD_LIBRARY_PATH": [str(home / "lib")]})

    def components(self, work: BuildContext, entry: Entry | None) -> dict[str, Component]:
        assert entry is not None
        how = {"version": self.spec.version, "route": "source", "reason": "it is configured for this ROCm"}
        return {self.name: Component.model_validate(entry.facts | how)}
