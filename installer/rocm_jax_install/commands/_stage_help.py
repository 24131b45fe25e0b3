"""`STAGE --help`: what the stage is, and what the chosen release says of it."""

import copy
import shlex
from collections.abc import Iterator
from typing import Any

import click

from rocm_jax_install.base import console
from rocm_jax_install.base.errors import Problem
from rocm_jax_install.base.text import plural
from rocm_jax_install.building.stage import Stage, short_ref
from rocm_jax_install.commands._install import named_manifest
from rocm_jax_install.install.forecast_output import rough_size, rough_time
from rocm_jax_install.manifests.estimates import estimate_of
from rocm_jax_install.manifests.loader import Manifest
from rocm_jax_install.manifests.release import Release
from rocm_jax_install.manifests.schema import Download, Source
from rocm_jax_install.manifests.stage_names import ROCM_WHEELS, TE_SOURCE, built_in_stages
from rocm_jax_install.stages.builders.source import BuildSettings
from rocm_jax_install.stages.rocm import RocmSettings
from rocm_jax_install.stages.te import TeSettings
from rocm_jax_install.stages.tf_cpu_fix import TensorFlowWheel


def _settings(stage: type[Stage[Any]], release: Release) -> Iterator[str]:
    table = stage.spec_in(release)
    if version := getattr(table, "version", None):
        yield f"Version: {version}"
    # tf_cpu_fix shares its table with tf_source, and has no use for the source.
    source = None if stage is TensorFlowWheel else getattr(table, "source", getattr(table, "archive", None))
    if isinstance(source, Source):
        yield f"Source: {source.repository} at {short_ref(source)}"
    elif isinstance(source, Download):
        yield f"Source: {source.url}"
    if isinstance(table, TeSettings):
        if table.core:
            yield f"Prebuilt for: glibc {table.glibc} or later, Python {table.python}"
        if table.targets:
            yield f"Only for: {', '.join(table.targets)}"
        if table.source_note:
            yield f"From source: {table.source_note}"
    if isinstance(table, BuildSettings):
        checks = [*(f"import {module}" for module in table.check.imports), shlex.join(table.check.command)]
        yield from [f"Checked by: {'; '.join(filter(None, checks))}"] if any(checks) else []
    if needs := [need for need in stage.needs if release.offers(need)]:
        yield f"Needs: {', '.join(needs)}"


def _estimates(stage: type[Stage[Any]], release: Release) -> Iterator[str]:
    table = stage.spec_in(release)
    keys = {"Estimates": ROCM_WHEELS if isinstance(table, RocmSettings) and table.wheels else stage.name}
    keys |= {"Estimates from source": TE_SOURCE} if isinstance(table, TeSettings) else {}
    for label, key in keys.items():
        estimate, parts = estimate_of(release, key), []
        if time := estimate.time:
            jobs = f" with {plural(time.jobs, 'job')}" if time.jobs else ""
            parts.append(f"~{rough_time(time.minutes[0] * 60, time.minutes[-1] * 60)}{jobs}")
        sizes = {kind: getattr(estimate, kind) for kind in ("download", "disk", "scratch", "memory")}
        parts += [f"{kind} {rough_size(size)}" for kind, size in sizes.items() if size]
        yield from [f"{label}: {', '.join(parts)}"] if parts else []


def _in_release(name: str, manifest: Manifest) -> str:
    release = manifest.release
    if not (stage := release.stage_classes().get(name)):
        return f"The release {release.name} has no such stage. --release names another."
    role = "is part of `all`" if name in release.default_stages else "is installed only once you name it"
    facts = [*_settings(stage, release), *_estimates(stage, release)]
    if stage.table:
        where = f" in {manifest.origins[stage.table]}" if name in release.site else ""
        facts.append(f"Settings: [{stage.table}]{where}")
    # click leaves a paragraph that starts with \b as it is.
    return "\b\n" + console.plain("\n  ".join([f"In {release.name}, it {role}.", *facts]))


def explaining(word: str, arguments: list[str], install: click.Command) -> click.Command:
    """The install command, with the help of this stage."""
    name = "te" if word == TE_SOURCE else word
    stages = built_in_stages()
    try:
        manifest = named_manifest(arguments, install)
        stages, in_release = stages | manifest.release.stage_classes(), _in_release(name, manifest)
    except Problem as problem:
        in_release = f"What the release says of it cannot be shown: {problem.summary}"
    paragraphs = [
        f"{stages[name].summary}.",
        stages[name].explanation,
        in_release,
        "This installs the stage and what it needs, as a new generation. --dry-run shows the cost on this "
        "host, with the source of each estimate.",
    ]
    command = copy.copy(install)
    command.help = "\n\n".join(filter(None, paragraphs))
    return command
