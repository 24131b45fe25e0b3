"""Going back to an earlier generation, and deleting what is no longer needed."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from rocm_jax_install.base import files
from rocm_jax_install.base.errors import BadInput
from rocm_jax_install.env import child_env
from rocm_jax_install.manifests.record import Installed
from rocm_jax_install.state.prefix import Generation, Prefix


def obstacle(prefix: Prefix, generation: Generation) -> str | None:
    """Why a generation cannot be activated."""
    if not generation.complete:
        return "it is unfinished" if generation.path.exists() else "it does not exist"
    try:
        record = generation.record()
    except BadInput as problem:
        return problem.summary
    if record.prefix != str(prefix.path):
        return f"it was made in {record.prefix}, before the prefix was moved"
    if not generation.python.exists():
        return "its Python is gone"
    return "it failed its verification" if record.verification.status == "failed" else None


def _predecessor(prefix: Prefix) -> Generation | None:
    """The generation that was active when the active one was made, else the nearest older one."""
    active = prefix.require_active()
    older = [
        each for each in prefix.generations() if each.number < active.number and not obstacle(prefix, each)
    ]
    with contextlib.suppress(BadInput):
        parent = active.record().parent
        older += [each for each in older if each.number == parent]
    return older[-1] if older else None


def roll_back(prefix: Prefix, number: int | None) -> Installed:
    generation = _predecessor(prefix) if number is None else prefix.generation(number)
    hint = "`rocm-jax-install status` lists the generations."
    if generation is None:
        raise BadInput("There is no earlier generation to go back to", hint=hint)
    if reason := obstacle(prefix, generation):
        raise BadInput(f"Generation {generation.number} cannot be activated: {reason}", hint=hint)
    prefix.switch_to(generation)
    return generation.record()


def remove_leftovers(prefix: Prefix) -> None:
    """What a killed run left. A half-made generation is never resumed: a new one is quick, and whole."""
    active = prefix.active()
    for generation in prefix.generations():
        if (
            not generation.complete
            and generation.is_all_ours
            and (not active or generation.number > active.number)
        ):
            files.discard(generation.path)
    for folder in (".", "generations", "store", "checkouts", "python", "cache", "cache/partial"):
        for path in (prefix.path / folder).glob(f"{files.TEMPORARY}????????????"):
            files.remove(path)


@dataclass(frozen=True)
class Garbage:
    paths: list[Path]
    # Generations that stay because the user put files in them.
    spared: list[Generation]

    def size(self) -> int:
        """The bytes that deleting frees: a file counts once all its hard links go."""
        links: dict[tuple[int, int], int] = {}
        total = 0
        for path in self.paths:
            for parent, _, names in os.walk(path):
                for found in (os.lstat(os.path.join(parent, name)) for name in names):
                    key = (found.st_dev, found.st_ino)
                    links[key] = links.get(key, 0) + 1
                    total += found.st_blocks * 512 if links[key] == found.st_nlink else 0
        return total


def _entries_of(generation: Generation) -> Iterator[str]:
    if generation.complete:
        yield from filter(None, (state.entry for state in generation.record().stages.values()))
    yield generation.rocm.resolve().parent.name


def find_garbage(prefix: Prefix, user: Mapping[str, str], *, keep: int, cache: bool) -> Garbage:
    """What `clean` deletes. Checkouts, logs and a shared cache are never part of it."""
    active = prefix.active()
    others = [each for each in prefix.generations() if each != active]
    usable = [each for each in others if not obstacle(prefix, each)]
    kept = [*usable[max(0, len(usable) - keep) :], *([active] if active else [])]
    spared = [each for each in others if each not in kept and not each.is_all_ours]
    needed = {name for generation in (*kept, *spared) for name in _entries_of(generation)}
    paths = [each.path for each in others if each not in (*kept, *spared)]
    # Before the first generation, the store is all that a failed install has to show for its hours.
    paths += [path for path in sorted(prefix.store.glob("*")) if active and path.name not in needed]
    paths += [
        child_env.scratch_path(prefix, user),
        *([prefix.cache] if cache else [prefix.cache / "partial", prefix.cache / "images"]),
    ]
    return Garbage([path for path in paths if path.is_dir() and os.listdir(path)], spared)
