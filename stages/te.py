"""TransformerEngine: AMD's prebuilt core where the host can load it, else a build from source."""

from __future__ import annotations

import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from packaging.utils import canonicalize_name
from packaging.version import Version
from pydantic import Field

from rocm_jax_install.base import files
from rocm_jax_install.base.console import Step
from rocm_jax_install.base.errors import BadInput, Failure, UnfitHost
from rocm_jax_install.building.stage import Description, Provided, RoutedStage, short_ref
from rocm_jax_install.host.preflight import Needs
from rocm_jax_install.manifests.record import Activation, Component, Route, StageState
from rocm_jax_install.manifests.release import Release
from rocm_jax_install.manifests.schema import (
    Distributions,
    Name,
    Pins,
    PinTable,
    Source,
    VersionText,
    WithPackages,
)
from rocm_jax_install.manifests.schema import Target as GfxTarget
from rocm_jax_install.manifests.stage_names import TE_SOURCE
from rocm_jax_install.stages import fixups
from rocm_jax_install.stages.extension import JaxExtension
from rocm_jax_install.state.store import Entry, Facts, Inputs

if TYPE_CHECKING:
    from rocm_jax_install.building.build_context import BuildContext
    from rocm_jax_install.fetching.download import Downloader


PREBUILT, REQUESTED, HOST, UNLISTED = "prebuilt", "source-requested", "source-host", "source-unlisted"
# A distribution packages these apart from the libraries.
_SDK_FILES = ("bin/hipcc", "include/hip/hip_runtime.h", "include/hipblaslt/hipblaslt.h")
# Records without a route have only its reason, under this key and in exactly these words.
_REASON = "from source because"
_OLD_WORDS = {"you asked for it with --force-source": REQUESTED, "the prebuilt one ": HOST}


class TeSettings(WithPackages):
    version: VersionText
    targets: list[GfxTarget] = Field(default=[], description="The GPUs that it supports; else the release's")
    core: Distributions | None = Field(
        default=None, description="If left out, it is always built from source"
    )
    glibc: VersionText = Field(default="0", description="The oldest that loads the prebuilt core")
    glibcxx: VersionText = "0"
    python: VersionText = "0"
    extension: Name = Field(
        default="", description="The JAX part: a wheel, or an sdist that is compiled here"
    )
    extension_index: Name = ""
    source: Source
    source_note: str = Field(default="", description="Said whenever TransformerEngine is built from source")

    def pins(self, arch: list[str]) -> Pins:
        yield from super().pins(arch)
        if core := self.core:
            yield from (
                ("core", name, PinTable(version=self.version, index=core.index)) for name in core.names
            )

    def source_pins(self) -> Pins:
        if self.core and self.extension_index:
            yield (
                "extension_index",
                self.extension,
                PinTable(version=self.version, index=self.extension_index),
            )

    def contradictions(self, release: Release) -> Iterator[tuple[str, str]]:
        for key in ("glibc", "glibcxx", "python", "extension", "extension_index"):
            if self.core and key not in self.model_fields_set:
                yield key, "this key is required with `core`"

    @property
    def core_names(self) -> list[str]:
        return [canonicalize_name(name) for name in self.core.names] if self.core else []


def _require_sdk(rocm: Path) -> None:
    if lacking := [name for name in _SDK_FILES if not (rocm / name).exists()]:
        raise UnfitHost(
            f"TransformerEngine cannot be built against {rocm}, which lacks {', '.join(lacking)}",
            hint="Ask for ROCm's development packages, or name a whole ROCm with --rocm.",
        )


class TransformerEngine(JaxExtension[TeSettings], RoutedStage[TeSettings]):
    name = table = "te"
    schema = TeSettings
    summary = "TransformerEngine, prebuilt if this host can load it"
    explanation = (
        "Gives MaxText its fused attention and FP8 kernels. It takes AMD's prebuilt core and compiles only "
        "the small JAX part. It compiles everything if this host's glibc, libstdc++ or Python cannot load "
        "that core, if AMD's index no longer lists it, or with --force-source (te_source for short). --auto "
        "lets the host decide again."
    )

    def recorded_route(self, state: StageState) -> Route:
        if state.route or not (reason := state.settings.get(_REASON)):
            return state.route or Route(code=PREBUILT)
        codes = (code for words, code in _OLD_WORDS.items() if reason.startswith(words))
        return Route(code=next(codes, UNLISTED), reason=reason)

    def _misfit(self) -> str | None:
        spec, python = self.spec, self.target.python
        if Version(python.glibc) < Version(spec.glibc):
            return f"needs glibc {spec.glibc}, and this host has {python.glibc}"
        if Version(python.glibcxx or "0") < Version(spec.glibcxx):
            return f"needs libstdc++'s GLIBCXX_{spec.glibcxx}, and Python loads {python.glibcxx}"
        return f"is for Python {spec.python}, not {python.minor}" if python.minor != spec.python else None

    def choose_route(self, earlier: StageState | None, *, reconsider: bool) -> Route:
        """A route that works is kept, so that neither a pruned nightly nor another node changes it."""
        if not self.spec.core:
            return Route(code=UNLISTED, reason="AMD has no prebuilt one for this release")
        same_pin = earlier and earlier.settings.get("release's version") == self.spec.version
        route = self.recorded_route(earlier) if earlier and same_pin else Route(code="")
        if self.target.choices.te_from_source:
            requested = Route(code=REQUESTED, reason="you asked for it with --force-source")
            return route if route.code == REQUESTED else requested
        if route.code in (HOST, UNLISTED) and not reconsider:
            return route
        if misfit := self._misfit():
            return Route(code=HOST, reason=f"the prebuilt one {misfit}")
        return Route(code=PREBUILT, confirmed=route.code == PREBUILT)

    def confirm_route(self, downloader: Downloader) -> Route:
        """Only a project page that loads and lacks the pin means source. A network error stays an error."""
        from rocm_jax_install.python import index

        try:
            for url, name, version in self.prebuilt_files():
                index.find(downloader, url, name, version, self.target.python)
        except index.NotListed as pruned:
            return Route(code=UNLISTED, reason=pruned.summary)
        except Failure as failure:
            failure.hint = f"{failure.hint or ''} `te --force-source` needs no index of AMD's.".strip()
            raise
        return Route(code=PREBUILT)

    @property
    def _route(self) -> Route:
        return self.target.routes.get(self.name) or Route(code=PREBUILT)

    @property
    def from_source(self) -> bool:
        return self._route.code != PREBUILT

    @property
    def _unsupported(self) -> list[str]:
        return [each for each in self.target.arch if each not in (self.spec.targets or self.target.arch)]

    def _build_targets(self) -> str:
        if self._unsupported == self.target.arch:
            raise BadInput(
                f"TransformerEngine does not support {', '.join(self._unsupported)}, "
                f"only {' and '.join(self.spec.targets)}",
                hint="Leave `te` out: training then uses JAX's own attention.",
            )
        # Some kernels are compiled only when both targets are, yet always linked.
        if self.release.fixups.te_all_targets:
            return ";".join(self.spec.targets or self.release.host.targets)
        return ";".join(each for each in self.target.arch if each not in self._unsupported)

    def prebuilt_files(self) -> list[tuple[str, str, str]]:
        """(index URL, name, version) of the JAX part, then of the core."""
        spec, indexes = self.spec, self.release.indexes
        assert spec.core is not None
        core = [
            (indexes[spec.core.index].url, name, spec.version) for name in spec.core.names if spec.core.index
        ]
        return [(indexes[spec.extension_index].url, spec.extension, spec.version), *core]

    def inputs(self) -> Inputs:
        inputs = {**self.built_against(), "recipe": "1"}
        if not self.from_source:
            return {"route": "prebuilt", **inputs, self.spec.extension: self.spec.version}
        variables = self.release.environment.defaults | self.release.environment.fixed
        backends = {name: value for name, value in variables.items() if name.startswith("NVTE_FUSED_ATTN_")}
        commit = self.target.commit(self.spec.source)
        return {"route": "source", **inputs, **backends, "commit": commit, "targets": self._build_targets()}

    def describe(self) -> Description:
        spec = self.spec
        settings = {"release's version": spec.version, **fixups.setting(self.release, "te_core_name")}
        # Even the prebuilt one compiles its attention kernels at first use.
        host = Needs(("nm",), ("C++ headers",))
        if not self.from_source:
            build_host = Needs(("nm", "g++"), ("C++ headers", "Python.h"))
            return Description(
                settings,
                host=host,
                build_host=build_host,
                glibc=spec.glibc,
                version=spec.version.partition("+")[0],
                mostly_prebuilt=True,
                note=spec.source_note and f"`te --force-source` gives another version: {spec.source_note}",
                if_pruned="is compiled from source instead, which takes longer",
            )
        notes, quicker = [spec.source_note], ""
        if self._unsupported:
            notes.append(
                f"it does not support {', '.join(self._unsupported)}, which keeps JAX's own attention"
            )
        if self._route.code != UNLISTED and not self._misfit():
            quicker = "`te --auto` takes the prebuilt TransformerEngine, which this host can load"
        # AOTriton, which is built along with it, wants liblzma and makes a venv of its own.
        tools = ("nm", "g++", "git", "make", "perl", "pkg-config")
        return Description(
            settings | {_REASON: self._route.reason},
            sources=[spec.source],
            host=host,
            build_host=Needs(tools, ("C++ headers", "Python.h", "lzma.h", "ensurepip")),
            unused_pins=spec.core_names,
            version=short_ref(spec.source),
            estimate=TE_SOURCE,
            note="; ".join(filter(None, notes)),
            quicker=quicker,
        )

    def _why_source(self) -> str:
        return "; ".join(filter(None, [self._route.reason, self.spec.source_note]))

    def fetch(self, context: BuildContext, step: Step) -> None:
        from rocm_jax_install.fetching import archive
        from rocm_jax_install.python import index

        if site := self.target.site_rocm:
            _require_sdk(site.root)
        if self.from_source:
            step.note(f"building from source: {self._why_source()}")
            context.fetch_source(self, self.spec.source, step, submodules=True)
        else:
            found = index.find(context.tools.downloader, *self.prebuilt_files()[0], self.target.python)
            self._extension = context.wheelhouse.fetch(found, step)
            if found.is_wheel:
                return
            archive.unpack(files.read_blocks(self._extension.path), context.folder(self) / "sdist", found.url)
        self.make_build_venv(context, step)

    def build(self, context: BuildContext, step: Step, out: Path) -> Facts:
        variables = {"USE_ROCM": "1", "NVTE_FRAMEWORK": "jax", "NVTE_USE_ROCM": "1"}
        if self.from_source:
            source = context.folder(self) / "source"
            variables |= {
                "NVTE_ROCM_ARCH": self._build_targets(),
                "PYTHONPATH": str(source / "3rdparty/hipify_torch"),
            }
            return {
                **context.source_facts(self.spec.source),
                "sha256": self.run_setup(context, step, source, variables, out),
            }
        extension = self._extension
        facts = {
            "url": extension.url,
            "download_sha256": extension.sha256,
            "digest_source": extension.digest_source,
        }
        if extension.path.suffix == ".whl":
            shutil.copyfile(extension.path, out / extension.path.name)
            return {**facts, "sha256": extension.sha256, "prebuilt": "yes"}
        source = next((context.folder(self) / "sdist").iterdir())
        return {**facts, "sha256": self.run_setup(context, step, source, variables, out)}

    def provide(self, context: BuildContext, entry: Entry | None) -> Provided:
        cores = [name for name in self.spec.core_names if name != "transformer-engine"]
        if self.release.fixups.te_core_name and not self.from_source:
            with context.tools.step(self.name, "applying fix-ups") as step:
                for core in cores:
                    fixups.te_core_name(context.generation.site_packages, core, step)
        assert entry is not None
        # TE finds the kernels that it compiled at first use by their name alone.
        activation = Activation(per_user={"CK_JIT_CACHE_DIR": f"ck_jit/te-{files.key_of(entry.inputs)}"})
        return Provided(self._components(context, entry), activation, ["transformer_engine.jax"])

    def _components(self, context: BuildContext, entry: Entry) -> dict[str, Component]:
        if self.from_source:
            built = context.package_component(
                next(entry.tree.iterdir()).name.partition("-")[0], self._why_source()
            )
            return {"te": built.model_copy(update={"commit": entry.facts["commit"]})}
        extension = {
            "version": self.spec.version,
            "url": entry.facts["url"],
            "sha256": entry.facts["download_sha256"],
            "digest_source": entry.facts["digest_source"],
            "route": "prebuilt" if "prebuilt" in entry.facts else "source",
            "reason": "the JAX part of the prebuilt TransformerEngine",
        }
        core = context.package_component(
            self.spec.core_names[-1], "this host's glibc, libstdc++ and Python can load it"
        )
        return {"te": core, "te-jax": Component.model_validate(extension)}
