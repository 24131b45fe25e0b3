"""build = "cmake": CMake and Ninja, both from the package index."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from rocm_jax_install.base.console import Step
from rocm_jax_install.host.preflight import Needs
from rocm_jax_install.manifests.schema import ANY_VERSION, PinTable
from rocm_jax_install.stages.builders.source import BuildSettings, SourceBuild
from rocm_jax_install.stages.builders.tree import baked_prefix, install_tree
from rocm_jax_install.state.store import Facts

if TYPE_CHECKING:
    from rocm_jax_install.building.build_context import BuildContext


class CMakeBuild(SourceBuild[BuildSettings]):
    summary = "A library of this site, built with CMake"
    installs_tree = True
    build_tools = Needs(("gcc",), scratch_gb=2)

    def fetch(self, context: BuildContext, step: Step) -> None:
        super().fetch(context, step)
        self.project(context, "CMakeLists.txt")
        pinned, latest = self.release.build.packages, PinTable(version=ANY_VERSION)
        tools = {name: pinned.get(name, latest) for name in ("cmake", "ninja")}
        context.make_build_venv(self, step, tools | self.spec.build_packages)

    def build(self, context: BuildContext, step: Step, out: Path) -> Facts:
        project, env = self.project(context), self.environment(context)
        build, cmake = context.folder(self) / "build", context.folder(self) / "venv/bin/cmake"
        options = [f"-DCMAKE_INSTALL_PREFIX={baked_prefix(self.name)}", "-DCMAKE_INSTALL_LIBDIR=lib"]
        options += ["-DCMAKE_BUILD_TYPE=Release", "-DCMAKE_INSTALL_RPATH_USE_LINK_PATH=ON"]
        options += self.filled(context, self.spec.arguments)
        context.compile(
            self, [cmake, "-S", project, "-B", build, "-G", "Ninja", *options], project, env, step
        )
        context.compile(self, [cmake, "--build", "."], build, env, step)
        install_tree(self, context, [cmake, "--install", "."], env, step, out)
        return self.facts()
