"""build = "wheel": a Python project, built by its own backend in a throwaway venv."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import tomli
from packaging.utils import canonicalize_name

from rocm_jax_install.base import files
from rocm_jax_install.base.console import Step
from rocm_jax_install.base.errors import Failure
from rocm_jax_install.base.text import read_text
from rocm_jax_install.building import runpaths
from rocm_jax_install.building.stage import Provided, Stage
from rocm_jax_install.host.preflight import Needs
from rocm_jax_install.stages.builders.source import BuildSettings, SourceBuild
from rocm_jax_install.stages.rocm import relocation
from rocm_jax_install.state.store import Entry, Facts, Inputs

if TYPE_CHECKING:
    from rocm_jax_install.building.build_context import BuildContext


def only_wheel(folder: Path, pattern: str = "*.whl") -> Path:
    wheels = list(folder.glob(pattern))
    if len(wheels) != 1:
        raise Failure(f"The build should leave one {pattern} in {folder}, but left {len(wheels)}")
    return wheels[0]


def build_wheel(
    stage: Stage[Any],
    context: BuildContext,
    command: Sequence[str | Path],
    project: Path,
    env: Mapping[str, str],
    step: Step,
    out: Path,
) -> str:
    """Run a command that leaves a wheel in dist/. Puts a movable one into `out`, and returns its digest."""
    files.remove(project / "dist")
    context.compile(stage, command, project, env, step)
    moves = relocation(context, stage, stage.target.site_packages, {context.folder(stage) / "venv": "venv"})
    return files.sha256_of(runpaths.relocate_wheel(only_wheel(project / "dist"), out, moves, env, step))


class WheelBuild(SourceBuild[BuildSettings]):
    summary = "A Python package of this site"
    build_tools = Needs(scratch_gb=1)

    def inputs(self) -> Inputs:
        return {**super().inputs(), "python": self.target.python.abi}

    def fetch(self, context: BuildContext, step: Step) -> None:
        from rocm_jax_install.python.requirements import as_written

        super().fetch(context, step)
        path = self.project(context, "pyproject.toml", "setup.py") / "pyproject.toml"
        try:
            backend = tomli.loads(read_text(path) if path.exists() else "").get("build-system", {})
        except tomli.TOMLDecodeError as error:
            raise Failure(f"Its pyproject.toml is not valid TOML: {error}") from None
        wanted = as_written("\n".join(backend.get("requires", ["setuptools", "wheel"])), "pyproject.toml")
        # ROCm is found by its path.
        stages = [stage for stage in (*self.needed_stages(), self) if stage.name not in ("venv", "rocm")]
        pins = {name: pin for stage in stages for name, pin in stage.pins().items()}
        context.make_build_venv(self, step, pins | self.spec.build_packages, wanted)

    def build(self, context: BuildContext, step: Step, out: Path) -> Facts:
        from uv import find_uv_bin

        venv = context.folder(self) / "venv"
        context.wheelhouse.install(
            context.built_wheels([each.name for each in self.needed_stages()]), venv, step
        )
        command = [find_uv_bin(), "build", "--wheel", "--no-build-isolation", "--no-config", "--no-sources"]
        command += ["--offline", "--no-cache", f"--python={venv}", "--out-dir=dist"]
        command += [f"--config-setting={each}" for each in self.filled(context, self.spec.arguments)]
        sha256 = build_wheel(
            self, context, command, self.project(context), self.environment(context), step, out
        )
        return {**self.facts(), "sha256": sha256, "digest_source": "built"}

    def provide(self, context: BuildContext, entry: Entry | None) -> Provided:
        from rocm_jax_install.python import site

        provided = super().provide(context, entry)
        package = context.built_wheels([self.name])[0].package
        (installed,) = (
            each for each in site.distributions(context.generation.site_packages) if each.name == package.name
        )
        versions = {name: each.version for name, each in context.packages.items()}
        unmet = [
            str(need)
            for need in installed.requirements(self.target.python.minor)
            if not (
                (version := versions.get(canonicalize_name(need.name)))
                and need.specifier.contains(version, True)
            )
        ]
        if unmet:
            raise Failure(
                f"{package.name} requires {', '.join(unmet)}, which this environment does not have",
                hint=f'List each under [{self.table}.packages], as NAME = "VERSION". The build is kept.',
            )
        component = provided.components[self.name].model_copy(update={"version": package.version})
        return replace(provided, components={self.name: component})
