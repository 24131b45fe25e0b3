"""build = "autotools": configure, make and make install."""

from __future__ import annotations

import shutil
from pathlib import Path
from typing import TYPE_CHECKING

from rocm_jax_install.base.console import Step
from rocm_jax_install.base.errors import Failure
from rocm_jax_install.host.preflight import Needs
from rocm_jax_install.stages.builders.source import BuildSettings, SourceBuild
from rocm_jax_install.stages.builders.tree import baked_prefix, install_tree
from rocm_jax_install.state.store import Facts

if TYPE_CHECKING:
    from rocm_jax_install.building.build_context import BuildContext


class AutotoolsBuild(SourceBuild[BuildSettings]):
    summary = "A library of this site, built with configure and make"
    installs_tree = True
    build_tools = Needs(("gcc", "make"), scratch_gb=2)

    def fetch(self, context: BuildContext, step: Step) -> None:
        super().fetch(context, step)
        project, path = self.project(context, "configure", "configure.ac"), context.tools.env["PATH"]
        if not (project / "configure").exists() and not shutil.which("autoreconf", path=path):
            raise Failure(
                "Its source has no `configure` script, and this host has no autoreconf to make one",
                hint="Name a release archive that has the script, or ask for autoconf, automake and libtool.",
            )

    def build(self, context: BuildContext, step: Step, out: Path) -> Facts:
        project, env = self.project(context), self.environment(context)
        if not (project / "configure").exists():
            # A repository holds only what makes the script.
            generate = (
                ["bash", "autogen.sh"] if (project / "autogen.sh").exists() else ["autoreconf", "--install"]
            )
            context.compile(self, generate, project, env | {"NOCONFIGURE": "1"}, step)
        build, baked = context.folder(self) / "build", baked_prefix(self.name)
        build.mkdir(exist_ok=True)
        options = [f"--prefix={baked}", f"--libdir={baked}/lib", *self.filled(context, self.spec.arguments)]
        context.compile(self, [project / "configure", *options], build, env, step)
        context.compile(self, ["make", "-j", str(context.jobs)], build, env, step)
        install_tree(self, context, ["make", "install", f"DESTDIR={build.parent}/staging"], env, step, out)
        return self.facts()
