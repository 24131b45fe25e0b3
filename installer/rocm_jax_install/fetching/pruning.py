"""Lists what takes the room in a cache, and deletes the least recently used of it while others install."""

import contextlib
import os
import re
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from rocm_jax_install.base import files
from rocm_jax_install.base.errors import BadInput
from rocm_jax_install.fetching.cache import Note
from rocm_jax_install.manifests.record import read_stored

DAY = 86400
# An install marks each file as it takes it, and is done with it long before this has passed.
GRACE_SECONDS = DAY


@dataclass(frozen=True)
class Item:
    """What is deleted as one. The modification time of its path is that of its last use."""

    path: Path
    kind: str
    name: str
    size: int
    last_used: float


def _size(path: Path) -> int:
    inside = (os.path.join(folder, name) for folder, _, names in os.walk(path) for name in names)
    return sum(os.lstat(each).st_size for each in inside) if path.is_dir() else path.lstat().st_size


def _note_kinds(root: Path) -> Iterator[tuple[str, str]]:
    """For each note that names a file: that file's digest, and the note's kind."""
    for path in root.glob("notes/*.json"):
        with contextlib.suppress(OSError, BadInput):
            if sha256 := read_stored(Note, path).sha256:
                yield sha256, path.stem.rpartition("-")[0]


def _kind(name: str, note: str) -> str:
    if name.endswith(".whl"):
        return "wheels"
    # A build's note is named after its stage, as is its file.
    if name == f"{note}.tar" and note != "python":
        return "builds"
    return {"checkout": "checkouts", "bytecode": "bytecode"}.get(note, "downloads")


def list_items(root: Path) -> list[Item]:
    """The least recently used first."""
    if not ((root / "files").is_dir() and (root / "notes").is_dir()):
        raise BadInput(f"{root} is not a cache of rocm-jax-install: it has no `files` and `notes` folders")
    notes = dict(_note_kinds(root))
    found = []
    for path in (*root.glob("files/*"), *root.glob("partial/*"), *root.glob("unpacked-*")):
        # Another run may move or delete it meanwhile.
        with contextlib.suppress(FileNotFoundError):
            if path.is_symlink() or path.suffix == ".lock":
                continue
            if path.parent == root:
                kind, name = "linked packages", path.name
            elif path.parent.name == "files" and re.fullmatch("[0-9a-f]{64}", path.name):
                name = min((each.name for each in path.glob("*")), default=path.name)
                kind = _kind(name, notes.get(path.name, ""))
            elif path.parent.name == "partial" or path.name.startswith(files.TEMPORARY):
                kind, name = "unfinished", path.name
            else:
                continue
            found.append(Item(path, kind, name, _size(path), path.lstat().st_mtime))
    return sorted(found, key=lambda item: item.last_used)


def choose(items: list[Item], *, unused_days: float | None, max_size: int | None) -> list[Item]:
    """What to delete of `items`, which are in the order of `list_items`."""
    chosen, left, now = [], sum(item.size for item in items), time.time()
    for item in items:
        idle = now - item.last_used
        too_old = unused_days is not None and idle > unused_days * DAY
        if idle > GRACE_SECONDS and (too_old or (max_size is not None and left > max_size)):
            chosen.append(item)
            left -= item.size
    return chosen


def delete(chosen: list[Item]) -> list[Item]:
    """Returns what is gone: not what is another user's alone, nor what an install has just taken."""
    deleted = []
    for item in chosen:
        with contextlib.suppress(PermissionError, FileNotFoundError):
            if item.path.is_dir() and not os.access(item.path, os.R_OK | os.W_OK):
                continue
            aside = item.path.rename(files.temporary_name(item.path))
            if aside.lstat().st_mtime > item.last_used:
                with contextlib.suppress(OSError):
                    aside.rename(item.path)
                continue
            files.remove(aside)
            deleted.append(item)
    return deleted
