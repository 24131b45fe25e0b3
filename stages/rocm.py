"""ROCm: TheRock's tarball, unpacked into the store, or AMD's rocm-sdk wheels, expanded in the venv."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from rocm_jax_install.base import console, files, process
from rocm_jax_install.base.console import Step
from rocm_jax_install.base.errors import Failure
from rocm_jax_install.base.redact import public_url
from rocm_jax_install.building.stage import Stage
from rocm_jax_install.host.preflight import Needs
from rocm_jax_install.manifests import schema
from rocm_jax_install.manifests.record import Component, Installed
from rocm_jax_install.manifests.schema import Download
from rocm_jax_install.stages import fixups
from rocm_jax_install.state.prefix import Generation
from rocm_jax_install.state.store import Entry, Facts, Inputs

if TYPE_CHECKING:
    from rocm_jax_install.building.build_context import BuildContext


DEVEL = "_rocm_sdk_devel"
_EVERY_TARGET = "multiarch"
_ESSENTIALS = ("bin/hipcc", "include/hip/hip_runtime.h", "lib/libamdhip64.so")
_ALSO_EXPECTED = ("bin/rocminfo", "lib/llvm/amdgcn/bitcode")


def _lacking(tree: Path, names: list[str]) -> list[str]:
    return [name for name in names if not (tree / name).exists()]


def is_whole(tree: Path) -> bool:
    return not _lacking(tree, list(_ESSENTIALS))


class Rocm(Stage):
    name = "rocm"
    summary = "ROCm's compilers and libraries"
    part = "rocm"

    @property
    def spec(self) -> schema.Rocm:
        assert self.release.rocm is not None
        return self.release.rocm

    def _tarballs(self) -> dict[str, Download]:
        """The tarballs that cover our targets, the smallest first."""
        if (tarball := self.spec.tarball) is None:
            return {}
        family = {target: each for target, each in tarball.families.items() if [target] == self.target.arch}
        return {**family, _EVERY_TARGET: tarball}

    def downloads(self) -> list[Download]:
        return list(self._tarballs().values())

    def fitting_inputs(self) -> Iterator[Inputs]:
        for targets, tarball in self._tarballs().items():
            yield {"tarball": public_url(tarball.url), "sha256": tarball.sha256 or "", "targets": targets}

    def inputs(self) -> Inputs | None:
        return next(self.fitting_inputs(), None)

    def settings(self) -> dict[str, str]:
        return {
            "version": self.spec.version,
            **super().settings(),
            **fixups.setting(self.release, "single_comgr"),
        }

    def host_needs(self, *, building: bool) -> Needs:
        return Needs(libraries=("libnuma.so.1",), disk_gb=45 if building or self.spec.wheels else 0)

    def check(self, generation: Generation, record: Installed) -> str | None:
        lacking = _lacking(generation.rocm, list(_ESSENTIALS))
        return f"{lacking[0]} is missing" if lacking else None

    def is_intact(self, entry: Entry) -> bool:
        return is_whole(entry.tree)

    def fetch(self, work: BuildContext, step: Step) -> None:
        """Only makes sure that the tarball is there: `build` streams it while others compile."""
        from rocm_jax_install.fetching.network import Gone

        *smaller, whole = self.downloads()
        cached = [
            each for each in (*smaller, whole) if work.tools.downloader.is_cached(each.url, each.sha256)
        ]
        self._tarball = next(iter(cached or smaller), whole)
        try:
            if not cached:
                work.tools.network.size_of(self._tarball.url)
        except Gone:
            if self._tarball is whole:
                raise
            step.note(
                f"the server has no tarball for {self.target.arch[0]} alone; taking the one for every GPU"
            )
            self._tarball = whole
            work.tools.network.size_of(whole.url)

    def build(self, work: BuildContext, step: Step, out: Path) -> Facts:
        fetched = work.tools.downloader.unpack(self._tarball.url, self._tarball.sha256, out, step)
        if lacking := _lacking(out, [*_ESSENTIALS, *_ALSO_EXPECTED, ".info/version"]):
            raise Failure(f"{fetched.url} is not a whole ROCm: it lacks {', '.join(lacking)}")
        version = (out / ".info/version").read_text().strip()
        doubts = [f"it lacks {name}" for name in self._lacking_kernels(out)]
        doubts += [] if version.startswith(self.spec.version) else [f"it is version {version}"]
        complaint = (
            f"{fetched.url} should be ROCm {self.spec.version} for {', '.join(self.target.arch)}, but "
        )
        if doubts and "THEROCK_TARBALL" not in self.target.choices.variables:
            raise Failure(complaint + " and ".join(doubts))
        if doubts:
            console.warn(complaint + " and ".join(doubts))
        return {**fetched.facts(), "version": version}

    def _lacking_kernels(self, tree: Path) -> list[str]:
        return _lacking(tree, [f".kpack/blas_lib_{target}.kpack" for target in self.target.arch])

    def place(self, work: BuildContext, entry: Entry | None) -> None:
        if entry:
            files.link_relative(work.generation.rocm, entry.tree)
            return
        with work.tools.step(self.name, "expanding the SDK") as step:
            command: list[str | Path] = [work.generation.venv / "bin/rocm-sdk", "init"]
            output = process.output_of(command, env=work.tools.env, cwd=work.tools.scratch, step=step)
            if skipped := [line for line in output if "WARNING: skipping" in line]:
                raise Failure("rocm-sdk left out a device package", details=skipped)
            devel = work.generation.site_packages / DEVEL
            if lacking := _lacking(devel, list(_ESSENTIALS)):
                raise Failure(f"{devel} is not a whole ROCm: it lacks {', '.join(lacking)}")
            for name in _lacking(devel, list(_ALSO_EXPECTED)):
                console.warn(f"{devel} lacks {name}")
            files.link_relative(work.generation.rocm, devel)
            if self.release.fixups.single_comgr:
                fixups.single_comgr(work.generation.site_packages, step)

    def places(self, generation: Generation) -> dict[str, str]:
        return {"rocm": str(generation.site_packages / DEVEL if self.spec.wheels else generation.rocm)}

    def components(self, work: BuildContext, entry: Entry | None) -> dict[str, Component]:
        if entry:
            return {"rocm": Component.model_validate({**entry.facts, "route": "prebuilt"})}
        assert self.spec.wheels is not None
        return {"rocm": work.package_component(self.spec.wheels.names[0], "from the rocm-sdk wheels")}

    def export(self, work: BuildContext, step: Step, entry: Entry | None) -> None:
        """The tarball is far smaller than its tree."""
        if entry:
            pinned = entry.facts["sha256"] if entry.facts["digest_source"] == "pinned" else None
            work.tools.downloader.fetch(entry.facts["url"], pinned, step)
