"""TransformerEngine: AMD's prebuilt core where the host can load it, else a build from source."""

from __future__ import annotations

import shutil
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from packaging.version import Version

from rocm_jax_install.base import files
from rocm_jax_install.base.console import Step
from rocm_jax_install.base.errors import Failure
from rocm_jax_install.building.target import Target
from rocm_jax_install.host.preflight import Needs
from rocm_jax_install.manifests import schema
from rocm_jax_install.manifests.loader import canonical
from rocm_jax_install.manifests.record import Activation, Component, Installed, Route, StageState
from rocm_jax_install.manifests.schema import PinTable, Source
from rocm_jax_install.stages import fixups
from rocm_jax_install.stages.extension import JaxExtension
from rocm_jax_install.state.prefix import Generation
from rocm_jax_install.state.store import Entry, Facts, Inputs

if TYPE_CHECKING:
    from rocm_jax_install.building.build_context import BuildContext
    from rocm_jax_install.fetching.download import Downloader


PREBUILT, REQUESTED, HOST, UNLISTED = "prebuilt", "source-requested", "source-host", "source-unlisted"
# Records without a route have only its reason, under this key and in exactly these words.
_REASON = "from source because"
_OLD_WORDS = {"you asked for it with --force-source": REQUESTED, "the prebuilt one ": HOST}


def recorded_route(state: StageState) -> Route:
    if state.route or not (reason := state.settings.get(_REASON)):
        return state.route or Route(code=PREBUILT)
    codes = (code for words, code in _OLD_WORDS.items() if reason.startswith(words))
    return Route(code=next(codes, UNLISTED), reason=reason)


def _taking(target: Target, route: Route, *, undecided: bool = False) -> Target:
    routes = {**target.routes, "te": route}
    return replace(target, routes=routes, te_source_reason=route.reason or None, te_undecided=undecided)


def _misfit(target: Target, spec: schema.Te) -> str | None:
    python = target.python
    if Version(python.glibc) < Version(spec.glibc):
        return f"the prebuilt one needs glibc {spec.glibc}, and this host has {python.glibc}"
    if Version(python.glibcxx or "0") < Version(spec.glibcxx):
        return f"the prebuilt one needs libstdc++'s GLIBCXX_{spec.glibcxx}, and Python loads {python.glibcxx}"
    if python.minor != spec.python:
        return f"the prebuilt one is for Python {spec.python}, not {python.minor}"
    return None


def choose_route(target: Target, baseline: Installed | None, *, reconsider: bool) -> Target:
    """A route that works is kept, so that neither a pruned nightly nor another node changes it."""
    spec = target.release.te
    assert spec is not None
    state = baseline.stages.get("te") if baseline else None
    same_pin = state is not None and state.settings.get("release's version") == spec.version
    earlier = recorded_route(state) if state and same_pin else None
    if target.choices.te_from_source:
        requested = Route(code=REQUESTED, reason="you asked for it with --force-source")
        return _taking(target, earlier if earlier and earlier.code == REQUESTED else requested)
    if earlier and earlier.code in (HOST, UNLISTED) and not reconsider:
        return _taking(target, earlier)
    if misfit := _misfit(target, spec):
        return _taking(target, Route(code=HOST, reason=misfit))
    return _taking(target, Route(code=PREBUILT), undecided=not earlier or earlier.code != PREBUILT)


def confirm_route(target: Target, downloader: Downloader) -> Target:
    """Only a project page that loads and lacks the pin means source. A network error stays an error."""
    from rocm_jax_install.python import index

    try:
        for url, name, version in TransformerEngine(target).prebuilt_files():
            index.find(downloader, url, name, version, target.python)
    except index.NotListed as pruned:
        return _taking(target, Route(code=UNLISTED, reason=pruned.summary))
    except Failure as failure:
        failure.hint = f"{failure.hint or ''} `te --force-source` needs no index of AMD's.".strip()
        raise
    return replace(target, te_undecided=False)


class TransformerEngine(JaxExtension):
    name = "te"
    summary = "TransformerEngine, prebuilt if this host can load it"
    part = "te"

    @property
    def spec(self) -> schema.Te:
        assert self.release.te is not None
        return self.release.te

    @property
    def from_source(self) -> bool:
        return self.target.te_source_reason is not None

    def _build_targets(self) -> str:
        # Some kernels are compiled only when both targets are, yet always linked.
        return ";".join(self.release.host.targets if self.release.fixups.te_all_targets else self.target.arch)

    def prebuilt_files(self) -> list[tuple[str, str, str]]:
        """(index URL, name, version) of the JAX part, then of the core."""
        spec, indexes = self.spec, self.release.indexes
        core = [
            (indexes[spec.core.index].url, name, spec.version) for name in spec.core.names if spec.core.index
        ]
        return [(indexes[spec.extension_index].url, spec.extension, spec.version), *core]

    def pins(self) -> dict[str, PinTable]:
        core = set(map(canonical, self.spec.core.names)) if self.from_source else set()
        return {name: pin for name, pin in super().pins().items() if name not in core}

    def sources(self) -> list[Source]:
        return [self.spec.source] if self.from_source else []

    def inputs(self) -> Inputs:
        inputs = {**self.built_against(), "recipe": "1"}
        if not self.from_source:
            return {"route": "prebuilt", **inputs, self.spec.extension: self.spec.version}
        variables = self.release.environment.defaults | self.release.environment.fixed
        backends = {name: value for name, value in variables.items() if name.startswith("NVTE_FUSED_ATTN_")}
        commit = self.target.commit(self.spec.source)
        return {"route": "source", **inputs, **backends, "commit": commit, "targets": self._build_targets()}

    def settings(self) -> dict[str, str]:
        reason = {_REASON: self.target.te_source_reason or ""} if self.from_source else {}
        fixup = fixups.setting(self.release, "te_core_name")
        return {"release's version": self.spec.version, **reason, **super().settings(), **fixup}

    def host_needs(self, *, building: bool) -> Needs:
        # Even the prebuilt one compiles its attention kernels at first use.
        if not building:
            return Needs(("nm",), ("C++ headers",))
        if not self.from_source:
            return Needs(("nm", "g++"), ("C++ headers", "Python.h"))
        # AOTriton, which is built along with it, wants liblzma and makes a venv of its own.
        tools = ("nm", "g++", "git", "make", "perl", "pkg-config")
        return Needs(
            tools, ("C++ headers", "Python.h", "lzma.h", "ensurepip"), disk_gb=5, scratch_gb=30, memory_gb=16
        )

    def _why_source(self) -> str:
        return "; ".join(filter(None, [self.target.te_source_reason, self.spec.source_note]))

    def fetch(self, work: BuildContext, step: Step) -> None:
        from rocm_jax_install.fetching import archive
        from rocm_jax_install.python import index

        if self.from_source:
            step.note(f"building from source: {self._why_source()}")
            work.fetch_source(self, self.spec.source, step, submodules=True)
        else:
            found = index.find(work.tools.downloader, *self.prebuilt_files()[0], self.target.python)
            self._extension = work.wheelhouse.fetch(found, step)
            if found.is_wheel:
                return
            archive.unpack(files.read_blocks(self._extension.path), work.folder(self) / "sdist", found.url)
        work.make_build_venv(self, step, with_jax=True)

    def build(self, work: BuildContext, step: Step, out: Path) -> Facts:
        variables = {"USE_ROCM": "1", "NVTE_FRAMEWORK": "jax", "NVTE_USE_ROCM": "1"}
        if self.from_source:
            source = work.folder(self) / "source"
            variables |= {
                "NVTE_ROCM_ARCH": self._build_targets(),
                "PYTHONPATH": str(source / "3rdparty/hipify_torch"),
            }
            return {
                **work.source_facts(self.spec.source),
                "sha256": self.build_wheel(work, step, source, variables, out),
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
        source = next((work.folder(self) / "sdist").iterdir())
        return {**facts, "sha256": self.build_wheel(work, step, source, variables, out)}

    def finish(self, work: BuildContext, entry: Entry | None) -> None:
        cores = [canonical(name) for name in self.spec.core.names if canonical(name) != "transformer-engine"]
        if self.release.fixups.te_core_name and not self.from_source:
            with work.tools.step(self.name, "applying fix-ups") as step:
                for core in cores:
                    fixups.te_core_name(work.generation.site_packages, core, step)

    def activation(self, generation: Generation, entry: Entry | None) -> Activation:
        # TE finds the kernels that it compiled at first use by their name alone.
        assert entry is not None
        return Activation(per_user={"CK_JIT_CACHE_DIR": f"ck_jit/te-{files.key_of(entry.inputs)}"})

    def imports(self) -> list[str]:
        return ["transformer_engine.jax"]

    def components(self, work: BuildContext, entry: Entry | None) -> dict[str, Component]:
        assert entry is not None
        if self.from_source:
            built = work.package_component(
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
        core = work.package_component(
            self.spec.core.names[-1], "this host's glibc, libstdc++ and Python can load it"
        )
        return {"te": core, "te-jax": Component.model_validate(extension)}
