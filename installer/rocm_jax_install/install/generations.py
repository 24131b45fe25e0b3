"""Going back to an earlier generation, and deleting what is no longer needed."""

import contextlib
import os
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from rocm_jax_install.base import console, files, process
from rocm_jax_install.base.errors import BadInput
from rocm_jax_install.env import child_env
from rocm_jax_install.manifests.record import Installed
from rocm_jax_install.python import site
from rocm_jax_install.state import holders
from rocm_jax_install.state.holders import Holder
from rocm_jax_install.state.prefix import Generation, Prefix

# In the prefix's cache.
_SHORT_LIVED = ("images", "partial")
_READ_BY_JOBS = ("images", "kernels-", "pytest-")

DAY = 86400
# Longer than most clusters let a job run.
DEFAULT_UNUSED_DAYS = 30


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
    held: Mapping[int, Sequence[Holder]]
    # Generations that stay only because they were used lately: by number, when that was.
    recent: Mapping[int, float]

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


def _unneeded_entries(prefix: Prefix, staying: Sequence[Generation]) -> list[Path]:
    try:
        needed = {name for generation in staying for name in _entries_of(generation)}
    except BadInput as problem:
        console.warn(f"All builds stay, as a generation may need any of them: {problem.summary}")
        return []
    return [path for path in sorted(prefix.store.glob("*")) if path.name not in needed]


def _downloads(prefix: Prefix, *, everything: bool, jobs_run: bool) -> list[Path]:
    if everything and not jobs_run:
        return [prefix.cache]
    paths = [path for path in sorted(prefix.cache.glob("*")) if everything or path.name in _SHORT_LIVED]
    return [path for path in paths if not (jobs_run and path.name.startswith(_READ_BY_JOBS))]


def find_garbage(
    prefix: Prefix, environ: Mapping[str, str], *, keep: int, unused_days: float, downloads: bool, force: bool
) -> Garbage:
    """What `clean` deletes. Checkouts, Pythons, logs and a shared cache are never part of it."""
    active, last_used = prefix.active(), holders.last_used(prefix)
    in_use = {} if force else holders.find(prefix)
    others = [each for each in prefix.generations() if each != active]
    usable = [each for each in others if not obstacle(prefix, each)]
    chosen = usable[max(0, len(usable) - keep) :]

    paths, spared, held, recent = [], [], {}, {}
    for generation in others:
        number = generation.number
        # An install beside a dry run may have made it just now.
        used = last_used.get(number, time.time())
        # The file server's clock may be ahead of ours.
        is_recent = max(0, time.time() - used) < unused_days * DAY
        if generation in chosen:
            continue
        if not generation.is_all_ours:
            spared.append(generation)
        elif number in in_use:
            held[number] = in_use[number]
        elif generation.complete and is_recent and not force:
            recent[number] = used
        else:
            paths.append(generation.path)

    # Before the first generation, the store is all that a failed install has to show for its hours.
    if active:
        paths += _unneeded_entries(prefix, [each for each in prefix.generations() if each.path not in paths])
    jobs_run = any(each.kind == "job" for listed in in_use.values() for each in listed)
    paths.append(child_env.scratch_path(prefix, environ))
    paths += _downloads(prefix, everything=downloads, jobs_run=jobs_run)
    return Garbage([path for path in paths if path.is_dir() and os.listdir(path)], spared, held, recent)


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
