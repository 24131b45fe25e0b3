"""Going back to an earlier generation, and deleting what is no longer needed."""

import contextlib
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from rocm_jax_install.base import files, process
from rocm_jax_install.base.errors import BadInput
from rocm_jax_install.env import child_env
from rocm_jax_install.manifests.record import Installed
from rocm_jax_install.python import site
from rocm_jax_install.state import holders
from rocm_jax_install.state.holders import Holder
from rocm_jax_install.state.prefix import Generation, Prefix

# In the prefix's cache.
_SHORT_LIVED = ("images", "partial")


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
    # Generations that only their holders keep, by number.
    held: Mapping[int, Sequence[Holder]] = field(default_factory=dict)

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


def _downloads(prefix: Prefix, *, everything: bool, jobs_run: bool) -> list[Path]:
    """Running jobs read the nodes' images and the compiled kernels."""
    if everything and not jobs_run:
        return [prefix.cache]
    paths = [path for path in sorted(prefix.cache.glob("*")) if everything or path.name in _SHORT_LIVED]
    return [path for path in paths if not (jobs_run and path.name.startswith(("images", "kernels-")))]


def find_garbage(
    prefix: Prefix, user: Mapping[str, str], *, keep: int, cache: bool, force: bool = False
) -> Garbage:
    """What `clean` deletes. Checkouts, logs and a shared cache are never part of it."""
    active, in_use = prefix.active(), {} if force else holders.find(prefix)
    others = [each for each in prefix.generations() if each != active]
    usable = [each for each in others if not obstacle(prefix, each)]
    kept = [*usable[max(0, len(usable) - keep) :], *([active] if active else [])]
    spared = [each for each in others if each not in kept and not each.is_all_ours]
    held = [each for each in others if each not in (*kept, *spared) and each.number in in_use]
    needed = {name for generation in (*kept, *spared, *held) for name in _entries_of(generation)}
    paths = [each.path for each in others if each not in (*kept, *spared, *held)]
    # Before the first generation, the store is all that a failed install has to show for its hours.
    paths += [path for path in sorted(prefix.store.glob("*")) if active and path.name not in needed]
    jobs_run = any(each.kind == "job" for listed in in_use.values() for each in listed)
    paths += [child_env.scratch_path(prefix, user), *_downloads(prefix, everything=cache, jobs_run=jobs_run)]
    return Garbage(
        [path for path in paths if path.is_dir() and os.listdir(path)],
        spared,
        {each.number: in_use[each.number] for each in held},
    )


def measure(generation: Generation) -> int | None:
    """Its bytes on disk, with its ROCm and its checkouts. Generations share most of them."""
    links = [path for path in generation.path.iterdir() if path.is_symlink() and path.exists()]
    command = ["du", "--summarize", "--total", "--dereference-args", "--block-size=1"]
    done = process.run([*command, generation.path, *links], env={"PATH": os.defpath}, check=False)
    total = done.tail[-1].split()[0] if done.tail else ""
    return int(total) if total.isdecimal() else None


def left_behind(old: Generation, new: Generation) -> list[site.Distribution]:
    """The packages that the user added to one generation, and that the other lacks."""
    there = {(each.name, each.version) for each in site.distributions(new.site_packages)}
    added = site.added_by_user(old.site_packages, old.record())
    return [each for each in added if (each.name, each.version) not in there]
