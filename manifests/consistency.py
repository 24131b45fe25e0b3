"""Finds the keys of a manifest that are each valid, but contradict one another."""

import graphlib
from collections.abc import Callable, Iterator

from packaging.utils import canonicalize_name
from packaging.version import Version

from rocm_jax_install.base.errors import did_you_mean
from rocm_jax_install.manifests import stage_names
from rocm_jax_install.manifests.release import Release
from rocm_jax_install.manifests.schema import ANY_VERSION

# A dotted key, and what is wrong with it.
Complaints = Iterator[tuple[str, str]]
# Placeholders, logs, components and a generation's folders have these names.
_RESERVED = ("arch", "arch_commas", "prefix", "packages", "bytecode", "modulefiles", "python", "tensorflow")
_RESERVED_TOO = ("bazelisk", "jaxlib", "llvm", "rocm_with_rccl", "te-jax")


def contradictions(release: Release, where: Callable[[str], str]) -> Complaints:
    if site_complaints := list(_site_stages(release)):
        yield from site_complaints
        return
    offered = release.stage_classes()
    for name in release.stages:
        if name not in (*stage_names.STAGE_NAMES, *offered):
            yield (
                "stages",
                f"must be 'venv' or another stage, not {name!r}. {did_you_mean(name, list(offered))}",
            )
        elif name not in offered:
            yield "stages", f"`{name}` is listed, but the manifest does not describe it"
    if set(stage_names.TENSORFLOW_VARIANTS) <= set(release.stages):
        yield "stages", "list tf_source or tf_cpu_fix, not both"
    for stage in offered.values():
        # A build cannot do without what it is built against.
        yield from (
            (stage.table, f"needs [{need}]") for need in stage.needs if stage.compiles and need not in offered
        )
    for key, table in release.tables().items():
        yield from ((f"{key}.{inner}".rstrip("."), text) for inner, text in table.contradictions(release))
    yield from _pins(release, where)
    costed = [*stage_names.STAGE_NAMES, stage_names.TE_SOURCE, stage_names.ROCM_WHEELS, stage_names.PACKAGES]
    for name in sorted(release.estimates.keys() - {*costed, *release.site}):
        yield f"estimates.{name}", f"there is no such stage. {did_you_mean(name, [*costed, *release.site])}"


def _site_stages(release: Release) -> Complaints:
    taken = {*stage_names.STAGE_WORDS, *stage_names.command_names(), *_RESERVED, *_RESERVED_TOO}
    for name in release.site.keys() & taken:
        yield f"site.{name}", f"`{name}` already means something to rocm-jax-install; choose another name"
    try:
        offered = [name for name in release.stage_classes() if name not in ("manifest", "verify")]
    except graphlib.CycleError as error:
        yield f"site.{error.args[1][0]}.needs", f"this makes a cycle: {' -> '.join(reversed(error.args[1]))}"
        return
    for name, table in release.site.items():
        for need in table.needs:
            if need not in offered:
                yield (
                    f"site.{name}.needs",
                    f"this release has no stage `{need}`. {did_you_mean(need, offered)}",
                )


def _pins(release: Release, where: Callable[[str], str]) -> Complaints:
    indexes = {key: pin.index for key, _, pin in (*release.pins(), *release.source_pins())}
    indexes |= {f"build.packages.{name}": pin.index for name, pin in release.build.packages.items()}
    for key, index in indexes.items():
        if index and index not in release.indexes:
            yield key, f"unknown index `{index}`; [indexes] has: {', '.join(release.indexes) or 'none'}"
    first: dict[str, tuple[str, str]] = {}
    for key, package, pin in release.pins():
        name: str = canonicalize_name(package)
        if name in release.python.excludes:
            yield key, f"{name} is also in python.excludes: {release.python.excludes[name]}"
        if pin.version == ANY_VERSION:
            if not pin.dependencies:
                yield key, "`dependencies = false` needs an exact version"
            continue
        other_key, other = first.setdefault(name, (key, pin.version))
        if Version(other) != Version(pin.version):
            yield key, f"{name} {pin.version} conflicts with {other} at {where(other_key)}"
    for name in release.python.overrides.keys() - first.keys():
        yield f"python.overrides.{name}", "an override needs a pin of the same name"
