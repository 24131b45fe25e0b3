"""What `status` knows of each generation, without a look at its files."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field

from rocm_jax_install.base.errors import BadInput
from rocm_jax_install.host import site_rocm
from rocm_jax_install.install import generations
from rocm_jax_install.manifests.record import Component, Installed
from rocm_jax_install.python import site
from rocm_jax_install.state import holders
from rocm_jax_install.state.holders import Holder
from rocm_jax_install.state.prefix import Generation, Prefix


@dataclass(frozen=True)
class Overview:
    generation: Generation
    is_active: bool
    problem: str | None
    holders: list[Holder]
    # None if it is unfinished or damaged.
    record: Installed | None = None
    # Its parent, or the nearest older generation if that one is gone.
    compared_with: int | None = None
    changes: list[str] = field(default_factory=list)
    drift: list[str] = field(default_factory=list)
    added: list[str] = field(default_factory=list)
    # How the site's ROCm has changed under it.
    rocm_change: str | None = None


def _version(part: Component) -> str:
    return part.version or (part.commit or part.sha256 or "")[:12]


def _differences(before: dict[str, str], after: dict[str, str]) -> Iterator[str]:
    for name in {**after, **before}:
        if name not in after:
            yield f"{name} removed"
        elif name not in before:
            yield f"{name} {after[name]} added"
        elif before[name] != after[name]:
            yield f"{name} {before[name]} -> {after[name]}"


def _parts(record: Installed) -> dict[str, str]:
    components = {name: _version(part) for name, part in record.components.items()}
    packages = {each.name: each.version for each in record.packages if each.name not in components}
    return {"release": record.release, "GPUs": ",".join(record.arch), **components, **packages}


def _tuning(record: Installed) -> dict[str, str]:
    """Without the variables that hold the generation's own path, and so always differ."""
    return {name: value for name, value in record.variables.items() if record.prefix not in value}


def changes(before: Installed, after: Installed) -> list[str]:
    """The release and the components come first, and then other packages."""
    old, new = _parts(before), _parts(after)
    rebuilt = [
        f"{name} rebuilt"
        for name, stage in after.stages.items()
        if name in before.stages and stage.entry != before.stages[name].entry
        if old.get(stage.component or name) == new.get(stage.component or name)
    ]
    variables = _differences(_tuning(before), _tuning(after))
    return [*_differences(old, new), *rebuilt, *variables]


def survey(prefix: Prefix, active: Generation | None) -> list[Overview]:
    in_use, records, listed = holders.find(prefix), dict[int, Installed](), []
    for generation in prefix.generations():
        with contextlib.suppress(*(() if generation == active else (BadInput, FileNotFoundError))):
            records[generation.number] = generation.record()
    for generation in prefix.generations():
        number, folder = generation.number, generation.site_packages
        known = (generation, generation == active, generations.obstacle(prefix, generation))
        if not (record := records.get(number)):
            listed.append(Overview(*known, in_use.get(number, [])))
            continue
        older = max((each for each in records if each < number), default=None)
        other = record.parent if record.parent in records else older
        listed.append(
            Overview(
                *known,
                in_use.get(number, []),
                record,
                compared_with=other,
                changes=changes(records[other], record) if other else [],
                drift=list(site.drift(folder, record)),
                added=[f"{each.name} {each.version}" for each in site.added_by_user(folder, record)],
                rocm_change=change.message if (change := site_rocm.change_since(record)) else None,
            )
        )
    return listed
