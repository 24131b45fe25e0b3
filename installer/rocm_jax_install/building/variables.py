"""Works out what env.sh sets, from the manifest's variables and the stages' own."""

import re
from collections.abc import Iterable, Mapping

from rocm_jax_install.building.target import Target
from rocm_jax_install.manifests.record import Activation
from rocm_jax_install.manifests.stage_names import built_in_stages


def fill(target: Target, paths: Mapping[str, str], values: Iterable[str]) -> list[str]:
    """Fill in the {placeholders}. A value that needs an absent stage is left out; other braces stay."""
    known = {"prefix": str(target.prefix.path), "arch": ";".join(target.arch), **paths}
    known["arch_commas"] = ",".join(target.arch)
    stages = built_in_stages() | target.release.stage_classes()
    names = {*known, *(name for name, stage in stages.items() if stage.folder)}
    placeholder = re.compile(rf"\{{({'|'.join(map(re.escape, names))})\}}")
    possible = (value for value in values if known.keys() >= set(placeholder.findall(value)))
    return [placeholder.sub(lambda match: known[match[1]], value) for value in possible]


def fill_table(target: Target, paths: Mapping[str, str], table: Mapping[str, str]) -> dict[str, str]:
    return {name: filled for name, value in table.items() for filled in fill(target, paths, [value])}


def from_manifest(target: Target, places: Mapping[str, str], *, building: bool = False) -> Activation:
    environment = target.release.environment
    paths = {name: fill(target, places, entries) for name, entries in environment.paths.items()}
    build_paths = {name: fill(target, places, entries) for name, entries in environment.build_paths.items()}
    if building:
        paths |= {name: [*entries, *paths.get(name, [])] for name, entries in build_paths.items()}
    return Activation(
        fixed=fill_table(target, places, environment.fixed),
        defaults=fill_table(target, places, environment.defaults),
        paths=paths,
        unset=environment.unset,
        drops_foreign_rocm=target.release.platform == "rocm",
        build_libraries=build_paths.get("LD_LIBRARY_PATH", []),
    )


def combine(parts: Iterable[Activation]) -> Activation:
    """Search paths join in order. Each name is set once: as a path, else fixed, else as a default."""
    listed = list(parts)
    paths: dict[str, list[str]] = {}
    for part in listed:
        for name, entries in part.paths.items():
            paths[name] = list(dict.fromkeys([*paths.get(name, []), *entries]))
    fixed = {name: value for part in listed for name, value in part.fixed.items() if name not in paths}
    taken = {*paths, *fixed}
    defaults = {name: value for part in listed for name, value in part.defaults.items() if name not in taken}
    taken |= defaults.keys()
    per_user = {name: value for part in listed for name, value in part.per_user.items() if name not in taken}
    unset = list(dict.fromkeys(name for part in listed for name in part.unset if name not in taken))
    taken |= {*per_user, *unset}
    return Activation(
        fixed=fixed,
        defaults=defaults,
        paths=paths,
        per_user=per_user,
        words={name: word for part in listed for name, word in part.words.items() if name not in taken},
        unset=unset,
        drops_foreign_rocm=any(part.drops_foreign_rocm for part in listed),
        own_rocm=next((part.own_rocm for part in listed if part.own_rocm), ""),
        build_libraries=[entry for part in listed for entry in part.build_libraries],
    )
