"""What the builders of C and C++ libraries share: an installed tree that can be moved."""

from __future__ import annotations

import shutil
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rocm_jax_install.base import files
from rocm_jax_install.base.console import Step
from rocm_jax_install.base.errors import Failure
from rocm_jax_install.building import runpaths
from rocm_jax_install.building.stage import Stage
from rocm_jax_install.stages.rocm import relocation

if TYPE_CHECKING:
    from rocm_jax_install.building.build_context import BuildContext


def baked_prefix(name: str) -> Path:
    """A build remembers its prefix, so that must be one that nobody can ever create."""
    return Path("/nonexistent", name)


def install_tree(
    stage: Stage[Any],
    context: BuildContext,
    command: list[str | Path],
    env: dict[str, str],
    step: Step,
    out: Path,
) -> None:
    """Run the build tool's install command in the stage's `build` folder, and make the result movable."""
    baked, staging = baked_prefix(stage.name), context.folder(stage) / "staging"
    files.remove(staging)
    context.compile(stage, command, context.folder(stage) / "build", env | {"DESTDIR": str(staging)}, step)
    if not (installed := staging / baked.relative_to("/")).is_dir():
        raise Failure(f"The build installed nothing under its prefix, {baked}")
    shutil.copytree(installed, out, symlinks=True, dirs_exist_ok=True)
    for path in list(out.rglob("*.la")):
        path.unlink()
    for path in out.glob("lib/pkgconfig/*.pc"):
        files.write_atomically(path, path.read_text().replace(str(baked), "${pcfiledir}/../.."))
    runpaths.relocate_tree(out, relocation(context, stage, stage.name, {baked: stage.name}), env, step)
