"""Works out what env.sh sets, from the manifest's variables and the stages' own."""

import re
from collections.abc import Iterable, Mapping

from rocm_jax_install.building.target import Target
from rocm_jax_install.manifests.record import Activation

_PLACEHOLDER = re.compile(r"\{(rocm|maxtext|ucx|openmpi|prefix|arch|arch_commas)\}")


def from_manifest(target: Target, places: Mapping[str, str], *, building: bool = False) -> Activation:
    """A value that needs a part which is not installed is left out. Other braces are plain text."""
    environment = target.release.environment
    known = {
        "prefix": str(target.prefix.path),
        "arch": ";".join(target.arch),
        "arch_commas": ",".join(target.arch),
    }
    known |= places

    def fill(values: Iterable[str]) -> list[str]:
        possible = (value for value in values if known.keys() >= set(_PLACEHOLDER.findall(value)))
        return [_PLACEHOLDER.sub(lambda match: known[match[1]], value) for value in possible]

    def fill_table(table: Mapping[str, str]) -> dict[str, str]:
        return {name: filled for name, value in table.items() for filled in fill([value])}

    paths = {name: fill(entries) for name, entries in environment.paths.items()}
    build_paths = {name: fill(entries) for name, entries in environment.build_paths.items()}
    if building:
        paths |= {name: [*entries, *paths.get(name, [])] for name, entries in build_paths.items()}
    return Activation(
        fixed=fill_table(environment.fixed),
        defaults=fill_table(environment.defaults),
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
    return Activation(
        fixed=fixed,
        defaults=defaults,
        paths=paths,
        per_user={
            name: value for part in listed for name, value in part.per_user.items() if name not in taken
        },
        unset=list(dict.fromkeys(name for part in listed for name in part.unset if name not in taken)),
        drops_foreign_rocm=any(part.drops_foreign_rocm for part in listed),
        build_libraries=[entry for part in listed for entry in part.build_libraries],
    )
