"""What depends on what in a generation: packages by their metadata, and components by their stages."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from importlib.metadata import PathDistribution

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from rocm_jax_install.audit.inventory import Item, release_of
from rocm_jax_install.base.errors import BadInput
from rocm_jax_install.manifests.record import Installed
from rocm_jax_install.manifests.release import Release
from rocm_jax_install.manifests.stage_names import built_in_stages
from rocm_jax_install.python import site
from rocm_jax_install.state.prefix import Generation

# By `Item.reference`, what each one depends on directly.
Graph = dict[str, set[str]]


def _requirements(distribution: site.Distribution) -> Iterator[Requirement]:
    for line in PathDistribution(distribution.info).requires or ():
        # Old packages have lines that today's rules refuse.
        with contextlib.suppress(InvalidRequirement):
            yield Requirement(line)


def _package_edges(
    generation: Generation, python: str, aliases: Mapping[str, str], extras: Sequence[tuple[str, str]]
) -> Iterator[tuple[str, str]]:
    """A package's extra counts if the release, or another package, asks for it."""
    required = {each.name: list(_requirements(each)) for each in site.distributions(generation.site_packages)}
    platform = {"python_version": ".".join(python.split(".")[:2]), "python_full_version": python}
    waiting, seen = {*((name, "") for name in required), *extras}, set()
    while waiting:
        seen.add(current := waiting.pop())
        name, extra = current
        for need in required.get(name, ()):
            if not need.marker or need.marker.evaluate({**platform, "extra": extra}):
                other: str = canonicalize_name(need.name)
                other = other if other in required else aliases.get(other, other)
                waiting |= {(other, each) for each in need.extras} - seen
                yield f"package:{name}", f"package:{other}"


def _component_edges(
    record: Installed, release: Release | None, components: Sequence[Item]
) -> Iterator[tuple[str, str]]:
    references = {item.name: item.reference for item in components}
    by_stage = {
        name: references[state.component]
        for name, state in record.stages.items()
        if state.component in references
    }
    for name, stage in (release.stage_classes() if release else built_in_stages()).items():
        if name in by_stage:
            yield from ((by_stage[name], by_stage[need]) for need in stage.needs if need in by_stage)
    # A package that was built from a repository rests on that source.
    yield from ((f"package:{item.package}", item.reference) for item in components if item.package)


def graph(generation: Generation, record: Installed, items: Sequence[Item]) -> Graph:
    """Of what is there now. A requirement that nothing meets has no edge."""
    try:
        release = release_of(generation)
    except BadInput:
        release = None  # take_stock has warned of it.
    present = [item for item in items if item.state != "removed"]
    components = [item for item in present if item.kind == "component"]
    # tensorflow-cpu meets a requirement for tensorflow.
    aliases = {item.name: item.package for item in components if item.package}
    extra = getattr(release.tables().get("maxtext"), "extra", None) if release else None
    python = record.components["python"].version
    assert python is not None
    found: Graph = {item.reference: set() for item in present}
    for one, other in (
        *_package_edges(generation, python, aliases, [("maxtext", extra)] if extra else []),
        *_component_edges(record, release, components),
    ):
        if one != other and one in found and other in found:
            found[one].add(other)
    return found


def reached_from(graph: Graph, starts: set[str]) -> set[str]:
    reached: set[str] = set()
    while starts:
        reached |= starts
        starts = {other for one in starts for other in graph[one]} - reached
    return reached
