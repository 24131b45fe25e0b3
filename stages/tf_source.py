"""TensorFlow built from ROCm's fork, whose LLVM does not clash with ROCm's in data-loading workers."""

from __future__ import annotations

import re
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from rocm_jax_install.base import files, process
from rocm_jax_install.base.console import Step
from rocm_jax_install.building import runpaths
from rocm_jax_install.building.stage import Description, Provided
from rocm_jax_install.host import resources
from rocm_jax_install.host.preflight import Needs
from rocm_jax_install.manifests.record import Component
from rocm_jax_install.manifests.schema import Source
from rocm_jax_install.stages.builders.wheel import only_wheel
from rocm_jax_install.stages.rocm import relocation
from rocm_jax_install.stages.tf_cpu_fix import TensorFlowWheel
from rocm_jax_install.state.store import Entry, Facts, Inputs

if TYPE_CHECKING:
    from rocm_jax_install.building.build_context import BuildContext
    from rocm_jax_install.python.requirements import Wanted


_WHEELS = "bazel-bin/tensorflow/tools/pip_package/wheel_house"


def _download_hosts(source: Path) -> list[str]:
    """The hosts of the quoted URLs in the files that declare Bazel's external repositories."""
    patterns = (
        "WORKSPACE",
        "tensorflow/workspace*.bzl",
        "third_party/**/workspace.bzl",
        "third_party/repo.bzl",
    )
    texts = (path.read_text(errors="replace") for pattern in patterns for path in source.glob(pattern))
    return sorted({host for text in texts for host in re.findall(r'(?m)^[^#\n]*?"https?://([\w.-]+)/', text)})


class TensorFlowSource(TensorFlowWheel):
    name = "tf_source"
    summary = "TensorFlow for the CPU, built with Bazel"
    explanation = (
        "MaxText's data loading imports TensorFlow. This stage compiles ROCm's fork, whose LLVM does not "
        "clash with ROCm's. It is a long build, which resumes if it is stopped, and Bazel downloads more by "
        "itself. tf_cpu_fix is the quick alternative."
    )
    compiles = True
    # Bazel checks the digest of every output before it trusts one.
    resumes_after_kill = True

    @property
    def _source(self) -> Source:
        assert self.spec.source is not None
        return self.spec.source

    def inputs(self) -> Inputs:
        python = self.target.python
        return {
            "commit": self.target.commit(self._source),
            "python": python.abi,
            "glibc": python.glibc,
            "recipe": "1",
        }

    def describe(self) -> Description:
        tools = ("git", "g++", "zip", "unzip", "xxd")
        quicker = (
            "`all tf_cpu_fix` takes PyPI's TensorFlow in place of tf_source. It needs no build, "
            "but its LLVM can crash Grain's data workers on ROCm"
        )
        is_needed = any(self.name in table.needs for table in self.release.site.values())
        return Description(
            sources=[self._source],
            build_host=Needs(tools, ("C++ headers",)),
            version=self.spec.version,
            quicker="" if is_needed else quicker,
        )

    def requirements(self, context: BuildContext) -> Wanted:
        from rocm_jax_install.python.requirements import Wanted

        # The released wheel of the same version says which dependencies ours has.
        return Wanted(built=["tensorflow-cpu"])

    def fetch(self, context: BuildContext, step: Step) -> None:
        from rocm_jax_install.stages import llvm_archive

        folder, bazelisk = context.folder(self), self.spec.bazelisk
        assert bazelisk is not None
        fetched = context.tools.downloader.fetch(bazelisk.url, bazelisk.sha256, step)
        files.write_atomically(folder / "bazel", fetched.path.read_bytes(), 0o755)
        self._facts = {f"bazelisk_{name}": value for name, value in fetched.facts().items()}
        context.fetch_source(self, self._source, step)
        (folder / "distdir").mkdir(exist_ok=True)
        if self.release.fixups.llvm_archive and self.spec.llvm_repository:
            self._facts |= llvm_archive.provide(context, self.spec.llvm_repository, folder, step)
        hosts = ", ".join(_download_hosts(folder / "source")) or "the hosts that its rules name"
        step.note(
            f"Bazel downloads itself and TensorFlow's dependencies, past any --mirror, from {hosts} and "
            "what those name in turn. Without a way there, use `all tf_cpu_fix` or a bundle."
        )

    def build(self, context: BuildContext, step: Step, out: Path) -> Facts:
        folder = context.folder(self)
        source = folder / "source"
        env = context.build_variables(self)
        env |= {name: value for name, value in context.tools.environ.items() if name.startswith("BAZELISK_")}
        env.setdefault("BAZELISK_HOME", str(self.target.prefix.cache / "bazelisk"))
        bazel: list[str | Path] = [folder / "bazel", f"--output_user_root={folder / 'output'}"]
        memory = resources.memory_bytes()
        arguments = [
            "build",
            "//tensorflow/tools/pip_package:wheel",
            "--repo_env=WHEEL_NAME=tensorflow_cpu",
            f"--repo_env=HERMETIC_PYTHON_VERSION={self.target.python.minor}",
            f"--distdir={folder / 'distdir'}",
            f"--jobs={context.jobs}",
            # Bazel would count the machine's memory, not our cgroup's.
            *([f"--local_resources=memory={memory * 3 // 4 >> 20}"] if memory else []),
        ]
        context.compile(self, [*bazel, *arguments], source, env, step)
        # Its server would hold gigabytes through the next build. After a failure, the run's end stops it.
        process.run([*bazel, "shutdown"], env=env, cwd=source, step=step, timeout=120, check=False)
        wheel = only_wheel(source / _WHEELS, "tensorflow_cpu-*.whl")
        moves = relocation(context, self, self.target.site_packages, {})
        built = runpaths.relocate_wheel(wheel, out, moves, env, step)
        return {**context.source_facts(self._source), **self._facts, "sha256": files.sha256_of(built)}

    def provide(self, context: BuildContext, entry: Entry | None) -> Provided:
        assert entry is not None
        reason = "the released wheel's LLVM clashes with ROCm's"
        built = context.package_component("tensorflow-cpu", reason).model_copy(
            update={"commit": entry.facts["commit"]}
        )
        components = {"tensorflow": built}
        for tool in ("bazelisk", "llvm"):
            facts = {
                k.removeprefix(f"{tool}_"): v for k, v in entry.facts.items() if k.startswith(f"{tool}_")
            }
            if facts:
                facts = {"route": "prebuilt", "reason": "used to build TensorFlow", **facts}
                components[tool] = Component.model_validate(facts)
        return replace(super().provide(context, entry), components=components)
