"""RCCL, built from source and laid over ROCm's own."""

from __future__ import annotations

import filecmp
import os
import shutil
from pathlib import Path
from typing import TYPE_CHECKING

from rocm_jax_install.base import files
from rocm_jax_install.base.console import Step
from rocm_jax_install.base.errors import Failure
from rocm_jax_install.building import runpaths
from rocm_jax_install.building.stage import Stage
from rocm_jax_install.host.preflight import Needs
from rocm_jax_install.manifests import schema
from rocm_jax_install.manifests.record import Component, Installed
from rocm_jax_install.manifests.schema import Source
from rocm_jax_install.python import site
from rocm_jax_install.stages.rocm import DEVEL, is_whole
from rocm_jax_install.state.prefix import Generation
from rocm_jax_install.state.store import Entry, Facts, Inputs

if TYPE_CHECKING:
    from rocm_jax_install.building.build_context import BuildContext


LIBRARY = "lib/librccl.so.1"
VIEW = "rocm_with_rccl"


def _lay_over(built: Path, folder: Path) -> list[Path]:
    """Unlink first: writing to a hard link would change the store's file, or uv's."""
    replaced = list(folder.glob("librccl.so*"))
    for path in replaced:
        path.unlink()
    for path in built.iterdir():
        (folder / path.name).unlink(missing_ok=True)
        files.link_or_copy(path, folder / path.name)
    return replaced


def _is_built(library: Path, entry: Entry) -> bool:
    return library.exists() and files.sha256_of(library) == entry.facts["sha256"]


class Rccl(Stage):
    name = "rccl"
    summary = "RCCL built from source, in place of ROCm's"
    needs = ("rocm",)
    compiles = True

    @property
    def spec(self) -> schema.Rccl:
        assert self.release.rccl is not None
        return self.release.rccl

    def sources(self) -> list[Source]:
        return [self.spec.source]

    def inputs(self) -> Inputs:
        return {
            "commit": self.target.commit(self.spec.source),
            "targets": ";".join(self.target.arch),
            "rocm": self.target.rocm_identity(),
            "glibc": self.target.python.glibc,
            "recipe": "1",
        }

    def host_needs(self, *, building: bool) -> Needs:
        if not building:
            return Needs()
        tools = ("git", "bash", "getopt", "make", "perl", "gzip", "g++")
        return Needs(tools, ("C++ headers",), disk_gb=1, scratch_gb=15, memory_gb=32)

    def check(self, generation: Generation, record: Installed) -> str | None:
        library = generation.rocm / LIBRARY
        # Hashing hundreds of megabytes is not cheap, so an untouched file is taken on trust.
        entry = self.target.prefix.store / (record.stages[self.name].entry or "")
        ours, made = entry / "tree" / library.name, (entry / "entry.json").stat().st_mtime
        if library.exists() and ours.exists() and filecmp.cmp(ours, library) and ours.stat().st_mtime <= made:
            return None
        intact = library.exists() and files.sha256_of(library) == record.files[f"rocm/{LIBRARY}"]
        return None if intact else "the rebuilt library was replaced"

    def is_intact(self, entry: Entry) -> bool:
        return _is_built(entry.tree / os.path.basename(LIBRARY), entry)

    def fetch(self, work: BuildContext, step: Step) -> None:
        work.fetch_source(self, self.spec.source, step, only=self.spec.directory)
        work.make_build_venv(self, step, with_jax=False)

    def build(self, work: BuildContext, step: Step, out: Path) -> Facts:
        project = work.folder(self) / "source" / self.spec.directory
        output, env = project / "build/release", work.build_variables(self)
        # Not the guide's -l, which drops the kernels that this node's own GPU does not use.
        command = ["./install.sh", f"--amdgpu_targets={';'.join(self.target.arch)}", "-j", str(work.jobs)]
        work.compile(self, [*command, *(["--no_clean"] if output.exists() else [])], project, env, step)
        for path in output.glob("librccl*"):
            shutil.copy(path, out, follow_symlinks=False)
        library = out / os.path.basename(LIBRARY)
        if not library.exists():
            raise Failure(f"The build left no {library.name} in {output}")
        home = f"{self.target.site_packages}/{DEVEL}/lib" if self.target.rocm_from_wheels else "rocm/lib"
        runpaths.relocate_tree(out, work.relocation(home, {}), env, step)
        return {**work.source_facts(self.spec.source), "sha256": files.sha256_of(library)}

    def finish(self, work: BuildContext, entry: Entry | None) -> None:
        assert entry is not None
        generation, built = work.generation, entry.tree
        work.overlaid.append(generation.rocm / LIBRARY)
        if self.target.rocm_from_wheels:
            # The plugin loads the copy in the libraries package, not the one under ROCM_PATH.
            holders = {path.parent for path in generation.site_packages.glob("_rocm_sdk_*/lib/librccl.so*")}
            holders.add(generation.site_packages / DEVEL / "lib")
            site.note_changes(
                generation.site_packages, [path for each in holders for path in _lay_over(built, each)]
            )
            return
        # A view of hard links: through symbolic ones, $ORIGIN would lead back to the stock library.
        stock = generation.rocm.resolve()
        inputs = {"rocm": stock.parent.name, "rccl": entry.path.name}

        def make_view(tree: Path) -> Facts:
            files.link_tree(stock, tree)
            _lay_over(built, tree / "lib")
            return {}

        view = work.tools.store.find(VIEW, inputs)
        if not (view and is_whole(view.tree) and _is_built(view.tree / LIBRARY, entry)):
            with work.tools.step(self.name, "laying it over ROCm"):
                view = work.tools.store.create(VIEW, inputs, make_view)
        files.link_relative(generation.rocm, view.tree)

    def components(self, work: BuildContext, entry: Entry | None) -> dict[str, Component]:
        assert entry is not None
        how = {"route": "source", "digest_source": "built", "reason": "it replaces the RCCL that ROCm ships"}
        return {"rccl": Component.model_validate(entry.facts | how)}
