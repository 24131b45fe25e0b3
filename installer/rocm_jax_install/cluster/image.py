"""A generation as one tar file, with the user's edits and added packages, for nodes to unpack."""

import contextlib
import io
import json
import os
import tarfile
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from rocm_jax_install.base import console, files
from rocm_jax_install.state.prefix import Generation

_LEFT_OUT = (".git", "__pycache__")


@dataclass(frozen=True)
class Image:
    path: Path
    sha256: str


def _parts(generation: Generation) -> list[Path]:
    """The generation, then the folders of its prefix that it links to: checkouts, ROCm and Python."""
    prefix = generation.prefix.path
    targets = (
        path.resolve() for path in (*generation.path.iterdir(), generation.python) if path.is_symlink()
    )
    inner = (target.relative_to(prefix).parts for target in targets if target.is_relative_to(prefix))
    tops = (Path(prefix, *names[: 1 if names[0] == "python" else 2]) for names in inner if names)
    return list(dict.fromkeys([generation.path, *sorted(tops)]))


def _stamps(generation: Generation) -> Iterator[tuple[str, int, int]]:
    """Enough to notice pip and an editor, without a look at each file of the venv."""
    paths = [*generation.site_packages.glob("*.dist-info/RECORD"), *generation.site_packages.glob("*.p*")]
    for checkout in (part for part in _parts(generation) if part.parent.name == "checkouts"):
        for folder, folders, names in os.walk(checkout):
            folders[:] = (name for name in folders if name not in _LEFT_OUT)
            paths += (Path(folder, name) for name in names)
    for path in sorted([generation.env_script, *paths]):
        found = path.lstat()
        yield str(path), found.st_size, found.st_mtime_ns


def key_of(generation: Generation) -> str:
    """Changes whenever a copy would be out of date."""
    return files.key_of(list(_stamps(generation)))


def _pack(generation: Generation, path: Path) -> None:
    prefix, links = generation.prefix.path, []

    def admit(member: tarfile.TarInfo) -> tarfile.TarInfo | None:
        if member.issym() and os.path.isabs(member.linkname):
            links.append(member.name)
        is_history = member.name.startswith("checkouts/") and member.name.endswith("/.git")
        return None if is_history else member

    parts = [str(part.relative_to(prefix)) for part in _parts(generation)]
    with tarfile.open(path, "w", format=tarfile.GNU_FORMAT) as archive:
        for part in parts:
            archive.add(prefix / part, part, filter=admit)
        contents = json.dumps({"format": 1, "prefix": str(prefix), "parts": parts, "absolute_links": links})
        member = tarfile.TarInfo("image.json")
        member.size = len(contents)
        archive.addfile(member, io.BytesIO(contents.encode()))


@contextlib.contextmanager
def of(generation: Generation, key: str, user: Mapping[str, str]) -> Iterator[Image]:
    """The prefix keeps each generation's latest image. Whoever cannot write it gets a temporary one."""
    kept = generation.prefix.cache / "images"
    for path in kept.glob(f"{generation.number}-{key}-*.tar"):
        if os.access(path, os.R_OK):
            yield Image(path, path.stem.rpartition("-")[2])
            return
    with contextlib.ExitStack() as stack:
        if not files.can_write(kept):
            kept = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=user.get("SRC_DIR") or None)))
        kept.mkdir(parents=True, exist_ok=True)
        for older in kept.glob(f"{generation.number}-*.tar"):
            if key not in older.name:
                older.unlink(missing_ok=True)
        temporary = files.temporary_name(kept / "image")
        stack.callback(temporary.unlink, missing_ok=True)
        with console.step("node-local", f"packing generation {generation.number}"):
            _pack(generation, temporary)
            sha256 = files.sha256_of(temporary)
        yield Image(temporary.rename(kept / f"{generation.number}-{key}-{sha256}.tar"), sha256)
