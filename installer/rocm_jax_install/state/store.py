"""Finished builds, each in a folder named for its inputs. An entry is never changed once it is there."""

import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from rocm_jax_install.base import files
from rocm_jax_install.manifests.record import Versioned, read_stored

Inputs = dict[str, str]
Facts = dict[str, str]
_OLDEST_GLIBC_MINOR = 17


class EntryFile(Versioned):
    stage: str
    inputs: Inputs
    facts: Facts


@dataclass(frozen=True)
class Entry:
    path: Path
    inputs: Inputs
    facts: Facts

    @property
    def tree(self) -> Path:
        return self.path / "tree"


def with_older_glibcs(inputs: Inputs) -> Iterator[Inputs]:
    """The inputs, then those of each build that also fits: what was linked on an older glibc still loads."""
    yield inputs
    if "glibc" in inputs:
        major, minor = inputs["glibc"].split(".")[:2]
        for older in range(int(minor) - 1, _OLDEST_GLIBC_MINOR - 1, -1):
            yield {**inputs, "glibc": f"{major}.{older}"}


class Store:
    def __init__(self, path: Path) -> None:
        self.path = path

    def entry(self, name: str) -> Entry | None:
        path = self.path / name
        if not (path / "entry.json").exists() or not (path / "tree").is_dir():
            return None
        described = read_stored(EntryFile, path / "entry.json", f"Delete {path}; it is then made again.")
        return Entry(path, described.inputs, described.facts)

    def _revisions(self, stage: str, inputs: Mapping[str, str]) -> list[str]:
        """A forced rebuild goes beside the old entry, which running jobs may be using. Newest first."""
        stem = f"{stage}-{files.key_of(inputs)}"
        names = (
            [name for name in os.listdir(self.path) if name.startswith(stem)] if self.path.is_dir() else []
        )
        return sorted(names, key=_revision, reverse=True)

    def find(self, stage: str, inputs: Inputs) -> Entry | None:
        return next(filter(None, map(self.entry, self._revisions(stage, inputs))), None)

    def create(self, stage: str, inputs: Inputs, fill: Callable[[Path], Facts]) -> Entry:
        """Let `fill` write a tree, and publish it under its final name only once it is whole and on disk."""
        self.path.mkdir(exist_ok=True)
        earlier = self._revisions(stage, inputs)
        suffix = f".{_revision(earlier[0]) + 1}" if earlier else ""
        final = self.path / f"{stage}-{files.key_of(inputs)}{suffix}"
        with files.staged(final) as temporary:
            (temporary / "tree").mkdir(parents=True)
            facts = fill(temporary / "tree")
            EntryFile(stage=stage, inputs=inputs, facts=facts).write(temporary / "entry.json")
            files.flush_file_system(temporary)
        return Entry(final, inputs, facts)


def _revision(name: str) -> int:
    suffix = name.partition(".")[2]
    return int(suffix) if suffix.isdecimal() else 1
