"""What a stage may use while one candidate generation is being made."""

import re
import shutil
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import ClassVar, Protocol
from urllib.parse import urlsplit

from packaging.utils import canonicalize_name

from rocm_jax_install.base import files, process
from rocm_jax_install.base.console import Step
from rocm_jax_install.base.errors import Failure
from rocm_jax_install.base.redact import public_url
from rocm_jax_install.base.text import format_size
from rocm_jax_install.building.checkout import Checkout
from rocm_jax_install.building.compile_clock import CompileClock
from rocm_jax_install.building.services import Services
from rocm_jax_install.building.target import Target
from rocm_jax_install.building.variables import from_manifest
from rocm_jax_install.env import child_env
from rocm_jax_install.fetching import archive
from rocm_jax_install.host import resources
from rocm_jax_install.logs.explain import explain_lines
from rocm_jax_install.manifests.record import Component, Package
from rocm_jax_install.manifests.schema import PinTable, Source
from rocm_jax_install.python.lock import Lock
from rocm_jax_install.python.requirements import Wanted
from rocm_jax_install.python.resolve import Resolver, ask
from rocm_jax_install.python.wheels import Wheel, Wheelhouse, built_wheel
from rocm_jax_install.state.prefix import Generation
from rocm_jax_install.state.store import Entry, Facts, Inputs

_OUT_OF_MEMORY = ("compiler-killed", "host-memory")
_COMPILING = "compiling"
# How a build finds an installed tree that it needs.
_TREE_PATHS = {
    "PATH": "/bin",
    "CPATH": "/include",
    "PKG_CONFIG_PATH": "/lib/pkgconfig",
    "CMAKE_PREFIX_PATH": "",
}
_TREE_PATHS |= dict.fromkeys(("LIBRARY_PATH", "LD_LIBRARY_PATH"), "/lib")


def _ran_out_of_memory(step: Step, logged_before: int) -> bool:
    """Reads the whole build's log: the other jobs of a parallel build go on printing after the kill."""
    assert step.log_path is not None
    with step.log_path.open(errors="replace") as log:
        log.seek(logged_before)
        hints = [line for line in log if re.search("(?i)kill|memory|signal 9|abruptly|bad_alloc", line)]
    return any(finding.id in _OUT_OF_MEMORY for finding in explain_lines(hints))


class Builder(Protocol):
    """What the context knows of a stage."""

    name: ClassVar[str]
    folder: ClassVar[str | None]
    installs_tree: ClassVar[bool]
    resumes_after_kill: ClassVar[bool]

    def inputs(self) -> Inputs | None: ...

    def needed_stages(self) -> Sequence["Builder"]: ...


class BuildContext:
    def __init__(self, target: Target, tools: Services, generation: Generation, jobs: int) -> None:
        self.target, self.tools, self.generation, self.jobs = target, tools, generation, jobs
        self.resolver = Resolver(target.manifest, target.python, tools.uv, tools.downloader)
        self.wheelhouse = Wheelhouse(target.python, tools.uv, tools.downloader)
        self.lock: Lock | None = None
        self.packages: dict[str, Package] = {}
        # Each stage's store entry, as soon as it has one.
        self.entries: dict[str, Entry | None] = {}

    def built_wheels(self, stages: Iterable[str]) -> list[Wheel]:
        entries = filter(None, map(self.entries.get, stages))
        return [
            built_wheel(path, files.sha256_of(path), entry.facts.get("url"))
            for entry in entries
            for path in entry.tree.glob("*.whl")
        ]

    def package_component(self, name: str, reason: str | None = None) -> Component:
        package = self.packages[canonicalize_name(name)]
        facts = package.model_dump(include={"version", "url", "sha256", "digest_source"})
        return Component(route="source" if package.origin == "built" else "prebuilt", reason=reason, **facts)

    def publish(self, stage: Builder, entry: Entry) -> None:
        """Keep a store entry in the cache, for other prefixes."""
        note = self.tools.cache.note(stage.name, entry.inputs)
        unshared = self.tools.cache.shares and not self.tools.cache.shared_has(stage.name, entry.inputs)
        if unshared or not (note and note.facts == entry.facts and self.tools.cache.file(note.sha256)):
            with self.tools.cache.keeping(stage.name, entry.inputs, f"{stage.name}.tar", entry.facts) as path:
                archive.pack(entry.tree, path)

    def check_out(self, checkout: Checkout) -> Path:
        """The user's checkout of a commit. It is made once, and after that it is theirs."""
        folder = checkout.path(self.target)
        if not folder.exists():
            with self.tools.step(checkout.name.lower(), "checking out") as step:
                blocks = files.read_blocks(self.pristine_checkout(checkout, step))
                folder.parent.mkdir(exist_ok=True)
                with files.staged(folder) as temporary:
                    archive.unpack(blocks, temporary, checkout.name, links_may_lead_out=True)
        return folder

    def pristine_checkout(self, checkout: Checkout, step: Step) -> Path:
        """The checkout as a tar file in the cache, without anyone's edits."""
        name, source, submodules, only = checkout
        commit, key = self.target.commit(source), checkout.cache_key(self.target)
        if not (found := self.tools.cache.find("checkout", key)):
            clone = files.temporary_name(self.tools.uv.folder / name)
            self.tools.git.check_out(source.repository, commit, clone, step, only=only, submodules=submodules)
            with self.tools.cache.keeping("checkout", key, f"{name}.tar") as path:
                archive.pack(clone, path)
            files.remove(clone)
            found = self.tools.cache.find("checkout", key)
        if not found:
            raise Failure(f"The checkout of {name} vanished from the cache")
        return found[0]

    def folder(self, stage: Builder) -> Path:
        """The stage's build folder. It survives a failure, so that the build resumes."""
        return self.tools.scratch / f"build-{stage.name}-{files.key_of(stage.inputs())}"

    def open_folder(self, stage: Builder, step: Step, *, afresh: bool) -> None:
        folder = self.folder(stage)
        if (folder / _COMPILING).exists() and not stage.resumes_after_kill:
            step.note("the last build was cut off, so its half-written files are thrown away")
            afresh = True
        if afresh:
            files.discard(folder)
        if not folder.exists():
            CompileClock(self.tools.scratch, stage.name, stage.inputs()).reset()
        folder.mkdir(exist_ok=True)

    def fetch_source(
        self, stage: Builder, source: Source, step: Step, *, only: str | None = None, submodules: bool = False
    ) -> None:
        folder = self.folder(stage) / "source"
        if not folder.exists():
            commit, which = self.target.commit(source), None if submodules else ()
            self.tools.git.check_out(source.repository, commit, folder, step, only=only, submodules=which)

    def source_facts(self, source: Source) -> Facts:
        return {"url": public_url(source.repository), "commit": self.target.commit(source)}

    def make_build_venv(
        self, stage: Builder, step: Step, pins: Mapping[str, PinTable], wanted: Wanted | None = None
    ) -> None:
        """A throwaway venv with these packages. What it shares with the lock has the lock's version."""
        question = ask(self.target.manifest, pins, wanted or Wanted(), self.target.python)
        lock = self.resolver.resolve(question, step, previous=self.lock)
        wheels = self.wheelhouse.gather(lock.packages, {}, step)
        self.resolver.keep(lock)
        venv = self.folder(stage) / "venv"
        assert self.target.python.path is not None
        self.tools.uv.make_venv(venv, self.target.python.path, step)
        self.wheelhouse.install(wheels, venv, step)

    def build_paths(self, stage: Builder) -> dict[str, str]:
        """The folders of what it needs, by paths that the next attempt has too, as build caches need."""
        paths = {}
        for need in stage.needed_stages():
            if need.folder:
                files.set_link(self.tools.scratch / need.folder, self.generation.path / need.folder)
                paths[need.name] = str(self.tools.scratch / need.folder)
        return paths

    def build_variables(self, stage: Builder) -> dict[str, str]:
        """The release's variables, as AMD builds with them, and none of the user's."""
        paths = self.build_paths(stage)
        places = {"rocm": paths["rocm"]} if "rocm" in paths else {}
        wanted = from_manifest(self.target, places, building=True)
        env = {**self.tools.env, **(wanted.defaults | wanted.fixed if places else {})}
        for name, entries in wanted.paths.items():
            env = child_env.prepend(env, name, entries)
        trees = [paths[need.name] for need in stage.needed_stages() if need.installs_tree]
        for name, inner in _TREE_PATHS.items():
            env = child_env.prepend(env, name, [tree + inner for tree in trees])
        env = child_env.prepend(env, "PATH", [str(self.folder(stage) / "venv/bin")])
        env |= {"JAX_PLATFORMS": "cpu", "DECOUPLE_GCLOUD": "TRUE"}
        env |= dict.fromkeys(("MAX_JOBS", "CMAKE_BUILD_PARALLEL_LEVEL"), str(self.jobs))
        if index := self.tools.uv.index:
            # Some builds run pip themselves. It ignores a plain-HTTP index unless told that it is meant.
            env["PIP_INDEX_URL"] = index
            if index.startswith("http://"):
                env["PIP_TRUSTED_HOST"] = urlsplit(public_url(index)).netloc
        if ccache := shutil.which("ccache", path=env["PATH"]):
            env |= {f"CMAKE_{language}_COMPILER_LAUNCHER": ccache for language in ("C", "CXX", "HIP")}
            # Hashing the compiler's content, as each generation gives it another path.
            env |= {"CCACHE_BASEDIR": str(self.tools.scratch), "CCACHE_COMPILERCHECK": "content"}
            env["CCACHE_DIR"] = self.tools.environ.get("CCACHE_DIR") or str(
                self.target.prefix.cache / "ccache"
            )
        return env

    def compile(
        self, stage: Builder, command: Sequence[str | Path], cwd: Path, env: Mapping[str, str], step: Step
    ) -> None:
        marker = self.folder(stage) / _COMPILING
        marker.touch()
        logged_before = step.log_path.stat().st_size if step.log_path else 0
        try:
            with CompileClock(self.tools.scratch, stage.name, stage.inputs()).running(self.jobs):
                process.run(command, env=env, cwd=cwd, step=step)
        except process.CommandFailed as failure:
            if failure.finished.returncode > 0:
                marker.unlink()
            if failure.finished.returncode in (-9, 137) or _ran_out_of_memory(step, logged_before):
                self._blame_memory(failure)
            raise
        marker.unlink()

    def _blame_memory(self, failure: Failure) -> None:
        memory, fewer = resources.memory_bytes(), max(1, min(self.jobs // 2, resources.jobs_that_fit()))
        failure.summary = f"the compiler was killed, most likely for lack of memory ({failure.summary})"
        failure.hint = (
            f"{self.jobs} jobs shared {format_size(memory or 0)}. Add --jobs {fewer}; the build resumes."
        )
        if self.jobs == 1:
            failure.hint = f"Even one job does not fit in {format_size(memory or 0)}: ask for more memory."
