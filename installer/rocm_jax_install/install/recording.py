"""Writes a new generation's env.sh and lists, and makes its record."""

import os
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from rocm_jax_install import __version__
from rocm_jax_install.base import files
from rocm_jax_install.base.text import format_table
from rocm_jax_install.building import variables
from rocm_jax_install.building.build_context import BuildContext
from rocm_jax_install.building.stage import Provided, Stage
from rocm_jax_install.env import activation, entry_points, modulefile
from rocm_jax_install.fetching.git import is_commit, source_key
from rocm_jax_install.host import gpus, system
from rocm_jax_install.manifests.record import (
    Activation,
    Component,
    HostFacts,
    Installed,
    StageState,
    Verification,
)
from rocm_jax_install.manifests.stage_names import TENSORFLOW_VARIANTS


def _with_tree(provided: Provided, tree: Path) -> Provided:
    """An installed tree joins the search paths, and `audit` watches its files."""
    paths = {"PATH": [str(tree / "bin")], "LD_LIBRARY_PATH": [str(tree / "lib")]}
    paths = {name: entries for name, entries in paths.items() if os.path.isdir(entries[0])}
    own = sorted(path for path in tree.rglob("*") if path.is_file() and not path.is_symlink())
    combined = variables.combine([provided.activation, Activation(paths=paths)])
    return replace(provided, activation=combined, files=[*provided.files, *own])


def _activation(
    context: BuildContext, stages: Sequence[Stage[Any]], provided: Mapping[str, Provided]
) -> Activation:
    target, paths = context.target, {}
    for stage in stages:
        if (
            stage.folder
            and (path := provided[stage.name].path or context.generation.path / stage.folder).exists()
        ):
            paths[stage.name] = str(path)
    venv, *others = (
        each.activation.model_copy(
            update={"defaults": variables.fill_table(target, paths, each.activation.defaults)}
        )
        for each in provided.values()
    )
    return variables.combine([venv, variables.from_manifest(target, paths), *others])


def _constraints(context: BuildContext, excluded: Sequence[str]) -> str:
    packages = sorted(context.packages.items())
    pins = [f"{name}=={each.version}\n" for name, each in packages if each.origin != "editable"]
    # Otherwise a package that requires tensorflow would have pip lay it over tensorflow-cpu.
    return "".join([*pins, *(f"{name}<0  # The release excludes it.\n" for name in excluded)])


def _write_files(context: BuildContext, wanted: Activation, excluded: Sequence[str], title: str) -> None:
    generation, packages = context.generation, sorted(context.packages.items())
    listing = [
        ["Package", "Version"],
        ["-" * 7, "-" * 7],
        *([name, each.version] for name, each in packages),
    ]
    texts = {
        "env.sh": activation.render(wanted, title),
        modulefile.PLACE: modulefile.render(wanted, title),
        ".manifest/requirements.txt": format_table(listing) + "\n",
        generation.constraints_path.name: _constraints(context, excluded),
        **context.target.manifest.files(),
    }
    for name, text in texts.items():
        (generation.path / name).parent.mkdir(exist_ok=True)
        (generation.path / name).write_bytes(os.fsencode(text))
    entry_points.replace_activate_scripts(generation)
    entry_points.write_python_defaults(generation, wanted.defaults)


def describe_generation(
    context: BuildContext,
    stages: Sequence[Stage[Any]],
    provided: dict[str, Provided],
    parent: int | None,
    excluded: list[str],
) -> Installed:
    """The record is unverified, and not yet written."""
    target, generation = context.target, context.generation
    for stage in stages:
        if stage.installs_tree:
            provided[stage.name] = _with_tree(provided[stage.name], generation.path / stage.name)
        if stage.is_sites and not provided[stage.name].components:
            own = Component(route="source", reason=f"made by [{stage.table}]")
            provided[stage.name] = replace(provided[stage.name], components={stage.name: own})
    release, python, wanted = target.release, target.python, _activation(context, stages, provided)
    excluded = [name for name in excluded if name not in context.packages]
    title = f"rocm-jax-install: {release.name}, generation {generation.number}"
    _write_files(context, wanted, excluded, title)
    present = {
        *target.stages,
        *(TENSORFLOW_VARIANTS if set(TENSORFLOW_VARIANTS) & set(target.stages) else ()),
    }
    watched = [generation.env_script, generation.constraints_path]
    watched += (path for part in provided.values() for path in part.files)
    return Installed(
        release=release.name,
        generation=generation.number,
        parent=parent,
        created=time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime()),
        installer=__version__,
        prefix=str(target.prefix.path),
        platform=release.platform,
        partial=not present >= set(release.default_stages),
        arch=target.arch,
        host=HostFacts(
            name=os.uname().nodename,
            distribution=system.distribution().name,
            kernel=os.uname().release,
            machine=python.machine,
            glibc=python.glibc,
            glibcxx=python.glibcxx,
            gpus=[gpu.model or gpu.arch for gpu in gpus.from_kfd()],
        ),
        choices=target.choices.model_copy(update={"python": str(python.path)}),
        stages={
            stage.name: StageState(
                settings={
                    **(entry.inputs if (entry := context.entries[stage.name]) else {}),
                    **stage.settings(),
                },
                entry=entry.path.name if entry else None,
                route=target.routes.get(stage.name),
                component=next(iter(provided[stage.name].components), None),
            )
            for stage in stages
        },
        commits={
            source_key(source): target.commit(source)
            for stage in stages
            for source in stage.description.sources
            if not is_commit(source.ref)
        },
        components={name: each for part in provided.values() for name, each in part.components.items()},
        packages=[package for _, package in sorted(context.packages.items())],
        excluded=excluded,
        files={str(path.relative_to(generation.path)): files.sha256_of(path) for path in watched},
        variables=wanted.variables(),
        activation=wanted,
        imports=[module for part in provided.values() for module in part.imports],
        checks={name: part.check for name, part in provided.items() if part.check},
        verification=Verification(status="unverified", platform=release.platform, reason="--no-verify"),
    )
