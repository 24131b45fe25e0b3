"""ROCm: TheRock's tarball in the store, AMD's rocm-sdk wheels in the venv, or links to the site's own."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import Field

from rocm_jax_install.base import console, files, process
from rocm_jax_install.base.console import Step
from rocm_jax_install.base.errors import Failure
from rocm_jax_install.base.redact import public_url
from rocm_jax_install.building.runpaths import Relocation
from rocm_jax_install.building.stage import Description, Provided, Stage
from rocm_jax_install.building.target import Target
from rocm_jax_install.host.preflight import Needs
from rocm_jax_install.manifests.record import Activation, Component, Installed
from rocm_jax_install.manifests.release import Release
from rocm_jax_install.manifests.schema import (
    Distributions,
    Download,
    Name,
    Pins,
    PinTable,
    VersionText,
    WithPackages,
)
from rocm_jax_install.manifests.schema import Target as GfxTarget
from rocm_jax_install.manifests.stage_names import ROCM_SYSTEM, ROCM_WHEELS
from rocm_jax_install.stages import fixups, rocm_system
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


class Tarball(Download):
    families: dict[GfxTarget, Download] = Field(
        default={}, description="Smaller tarballs, each for one target"
    )


class RocmWheels(Distributions):
    device_prefix: Name = Field(description="Followed by a gfx target, the name of its device package")


class RocmSettings(WithPackages):
    version: VersionText
    tarball: Tarball | None = None
    wheels: RocmWheels | None = None
    system: bool = Field(default=False, description="true uses the site's ROCm, of this version's series")
    gemm_fallback: rocm_system.GemmFallback = Field(
        default="Triton", description="With `system`: what the plugin uses for GEMMs that hipBLASLt cannot do"
    )

    def pins(self, arch: list[str]) -> Pins:
        yield from super().pins(arch)
        if wheels := self.wheels:
            for name in (*wheels.names, *(wheels.device_prefix + target for target in arch)):
                yield "wheels", name, PinTable(version=self.version, index=wheels.index)

    def contradictions(self, release: Release) -> Iterator[tuple[str, str]]:
        if [bool(self.tarball), bool(self.wheels), self.system].count(True) != 1:
            yield (
                "",
                'needs `tarball` or `wheels` or `system`, only one (`remove = ["rocm.tarball"]` drops one)',
            )
        if self.system and "rccl" in release.tables():
            yield "system", "[rccl] would be laid over the site's ROCm, which is never written to"


def is_the_sites(release: Release) -> bool:
    return bool((spec := Rocm.spec_in(release)) and spec.system)


def from_wheels(target: Target) -> bool:
    return bool((spec := Rocm.spec_in(target.release)) and spec.wheels)


def rocm_identity(target: Target) -> str:
    """Which ROCm a build links against. The GPU families of one tarball count as the same."""
    if site := target.site_rocm:
        return f"{site.version} of the site, with {site.build}"
    rocm = Rocm(target).spec
    if rocm.tarball is None:
        return f"{rocm.version} from wheels, for {target.python.abi}"
    return f"{rocm.version} from {public_url(rocm.tarball.url)} {rocm.tarball.sha256 or ''}".strip()


def relocation(context: BuildContext, stage: Stage[Any], home: str, places: Mapping[Path, str]) -> Relocation:
    """For a built tree that will lie at `home` in the generation. ROCm's wheels are on no search path."""
    folders = [need.folder for need in stage.needed_stages() if need.folder]
    on_wheels = "rocm" in folders and from_wheels(context.target)
    always = ["rocm/lib", "rocm/lib/rocm_sysdeps/lib"] if on_wheels else []
    if stage.is_sites:
        always += [f"{each.name}/lib" for each in (stage, *stage.needed_stages()) if each.installs_tree]
    if "rocm" in folders and (site := context.target.site_rocm):
        places = {site.libraries: "rocm/lib", **places}
    return Relocation(
        home,
        {**{context.generation.path / folder: folder for folder in folders}, **places},
        forbidden=[context.tools.scratch, context.target.prefix.path],
        always=always,
    )


class Rocm(Stage[RocmSettings]):
    name = table = folder = "rocm"
    schema = RocmSettings
    summary = "ROCm's compilers and libraries"
    explanation = (
        "Installs ROCm inside the prefix, from a tarball or from wheels as the release says. Nothing is "
        "compiled, and the kernel driver stays the host's. --arch chooses the GPUs whose kernels it brings; "
        "naming only yours keeps the download small. With --rocm DIR it only links to the site's ROCm."
    )
    activity = "downloading and unpacking"

    def _tarballs(self) -> dict[str, Download]:
        """The tarballs that cover our targets, the smallest first."""
        if (tarball := self.spec.tarball) is None:
            return {}
        family = {target: each for target, each in tarball.families.items() if [target] == self.target.arch}
        return {**family, _EVERY_TARGET: tarball}

    def _every_inputs(self) -> list[Inputs]:
        return [
            {"tarball": public_url(tarball.url), "sha256": tarball.sha256 or "", "targets": targets}
            for targets, tarball in self._tarballs().items()
        ]

    def inputs(self) -> Inputs | None:
        return next(iter(self._every_inputs()), None)

    def describe(self) -> Description:
        if site := self.target.site_rocm:
            note = rocm_system.note(site, self.target, self.spec.gemm_fallback)
            return Description(site.settings(), version=site.version, estimate=ROCM_SYSTEM, note=note)
        return Description(
            {"version": self.spec.version, **fixups.setting(self.release, "single_comgr")},
            host=Needs(libraries=("libnuma.so.1",)),
            other_inputs=self._every_inputs()[1:],
            essential_files=_ESSENTIALS,
            version=self.spec.version,
            estimate=ROCM_WHEELS if self.spec.wheels else "",
            archives=list(self._tarballs().values()),
        )

    def check(self, generation: Generation, record: Installed) -> str | None:
        site = self.target.site_rocm
        lacking = _lacking(generation.rocm, rocm_system.places(site) if site else list(_ESSENTIALS))
        return f"{lacking[0]} is missing" if lacking else None

    def fetch(self, context: BuildContext, step: Step) -> None:
        """Only makes sure that the tarball is there: `build` streams it while others compile."""
        from rocm_jax_install.fetching.network import Gone

        *smaller, whole = self._tarballs().values()
        cached = [
            each for each in (*smaller, whole) if context.tools.downloader.is_cached(each.url, each.sha256)
        ]
        self._tarball = next(iter(cached or smaller), whole)
        try:
            if not cached:
                context.tools.network.size_of(self._tarball.url)
        except Gone:
            if self._tarball is whole:
                raise
            step.note(
                f"the server has no tarball for {self.target.arch[0]} alone; taking the one for every GPU"
            )
            self._tarball = whole
            context.tools.network.size_of(whole.url)

    def build(self, context: BuildContext, step: Step, out: Path) -> Facts:
        fetched = context.tools.downloader.unpack(self._tarball.url, self._tarball.sha256, out, step)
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

    def place(self, context: BuildContext, entry: Entry | None) -> None:
        if entry:
            files.link_relative(context.generation.rocm, entry.tree)
            return
        if site := self.target.site_rocm:
            rocm_system.link(site, context.generation.rocm)
            return
        with context.tools.step(self.name, "expanding the SDK") as step:
            command: list[str | Path] = [context.generation.venv / "bin/rocm-sdk", "init"]
            output = process.output_of(command, env=context.tools.env, cwd=context.tools.scratch, step=step)
            if skipped := [line for line in output if "WARNING: skipping" in line]:
                raise Failure("rocm-sdk left out a device package", details=skipped)
            devel = context.generation.site_packages / DEVEL
            if lacking := _lacking(devel, list(_ESSENTIALS)):
                raise Failure(f"{devel} is not a whole ROCm: it lacks {', '.join(lacking)}")
            for name in _lacking(devel, list(_ALSO_EXPECTED)):
                console.warn(f"{devel} lacks {name}")
            files.link_relative(context.generation.rocm, devel)
            if self.release.fixups.single_comgr:
                fixups.single_comgr(context.generation.site_packages, step)

    def provide(self, context: BuildContext, entry: Entry | None) -> Provided:
        if entry:
            return Provided({"rocm": Component.model_validate({**entry.facts, "route": "prebuilt"})})
        if site := self.target.site_rocm:
            found = Component(
                version=site.version, url=site.root.as_uri(), route="prebuilt", reason="the site's own"
            )
            activation = Activation(
                defaults=rocm_system.variables(site, self.target, self.spec.gemm_fallback),
                own_rocm="" if site.is_shared else str(site.root),
            )
            return Provided({"rocm": found}, activation)
        assert self.spec.wheels is not None
        component = context.package_component(self.spec.wheels.names[0], "from the rocm-sdk wheels")
        return Provided({"rocm": component}, path=context.generation.site_packages / DEVEL)
