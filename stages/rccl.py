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
from rocm_jax_install.building.stage import Description, Provided, Stage, short_ref
from rocm_jax_install.host.preflight import Needs
from rocm_jax_install.manifests.record import Component, Installed
from rocm_jax_install.manifests.schema import (
    InnerPath,
    Settings,
    Source,
)
from rocm_jax_install.python import site
from rocm_jax_install.stages.rocm import DEVEL, from_wheels, is_whole, relocation, rocm_identity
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


class RcclSettings(Settings):
    source: Source
    directory: InnerPath


class Rccl(Stage[RcclSettings]):
    name = table = "rccl"
    schema = RcclSettings
    summary = "RCCL built from source, in place of ROCm's"
    explanation = (
        "RCCL carries the collectives between GPUs. This stage compiles the release's commit for the GPUs "
        "of --arch, and lays it over the library that ROCm ships. Where it is optional, ROCm's own serves."
    )
    needs = ("rocm",)
    compiles = True

    def inputs(self) -> Inputs:
        return {
            "commit": self.target.commit(self.spec.source),
            "targets": ";".join(self.target.arch),
            "rocm": rocm_identity(self.target),
            "glibc": self.target.python.glibc,
            "recipe": "1",
        }

    def describe(self) -> Description:
        tools = ("git", "bash", "getopt", "make", "perl", "gzip", "g++")
        return Description(
            sources=[self.spec.source],
            build_host=Needs(tools, ("C++ headers",)),
            digested_file=os.path.basename(LIBRARY),
            version=short_ref(self.spec.source),
        )

    def check(self, generation: Generation, record: Installed) -> str | None:
        library = generation.rocm / LIBRARY
        # Hashing hundreds of megabytes is not cheap, so an untouched file is taken on trust.
        entry = self.target.prefix.store / (record.stages[self.name].entry or "")
        ours, made = entry / "tree" / library.name, (entry / "entry.json").stat().st_mtime
        if library.exists() and ours.exists() and filecmp.cmp(ours, library) and ours.stat().st_mtime <= made:
            return None
        intact = library.exists() and files.sha256_of(library) == record.files[f"rocm/{LIBRARY}"]
        return None if intact else "the rebuilt library was replaced"

    def fetch(self, context: BuildContext, step: Step) -> None:
        context.fetch_source(self, self.spec.source, step, only=self.spec.directory)
        context.make_build_venv(self, step, self.release.build.packages)

    def build(self, context: BuildContext, step: Step, out: Path) -> Facts:
        project = context.folder(self) / "source" / self.spec.directory
        output, env = project / "build/release", context.build_variables(self)
        # Not the guide's -l, which drops the kernels that this node's own GPU does not use.
        command = ["./install.sh", f"--amdgpu_targets={';'.join(self.target.arch)}", "-j", str(context.jobs)]
        context.compile(self, [*command, *(["--no_clean"] if output.exists() else [])], project, env, step)
        for path in output.glob("librccl*"):
            shutil.copy(path, out, follow_symlinks=False)
        library = out / os.path.basename(LIBRARY)
        if not library.exists():
            raise Failure(f"The build left no {library.name} in {output}")
        home = f"{self.target.site_packages}/{DEVEL}/lib" if from_wheels(self.target) else "rocm/lib"
        runpaths.relocate_tree(out, relocation(context, self, home, {}), env, step)
        return {**context.source_facts(self.spec.source), "sha256": files.sha256_of(library)}

    def _replace_stock(self, context: BuildContext, entry: Entry) -> None:
        generation, built = context.generation, entry.tree
        if from_wheels(self.target):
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

        view = context.tools.store.find(VIEW, inputs)
        if not (view and is_whole(view.tree) and _is_built(view.tree / LIBRARY, entry)):
            with context.tools.step(self.name, "laying it over ROCm"):
                view = context.tools.store.create(VIEW, inputs, make_view)
        files.link_relative(generation.rocm, view.tree)

    def provide(self, context: BuildContext, entry: Entry | None) -> Provided:
        assert entry is not None
        self._replace_stock(context, entry)
        how = {"route": "source", "digest_source": "built", "reason": "it replaces the RCCL that ROCm ships"}
        return Provided(
            {"rccl": Component.model_validate(entry.facts | how)}, files=[context.generation.rocm / LIBRARY]
        )
