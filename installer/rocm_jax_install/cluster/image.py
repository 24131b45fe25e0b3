"""A generation as one tar file, with the user's edits and added packages, for nodes to unpack."""

import contextlib
import hashlib
import io
import json
import math
import os
import subprocess
import tarfile
import tempfile
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from rocm_jax_install.base import console, files
from rocm_jax_install.base.errors import Failure
from rocm_jax_install.state.prefix import Generation

_LEFT_OUT = (".git", "__pycache__")
# Two fifths of a venv's files, which no training reads. A copy links to them, so they need no look.
_LINKED = ("site-packages/tensorflow/include", "site-packages/pytype", "site-packages/nvidia")
# A network file system answers many questions at once in the time of one.
_AT_ONCE = 48
_MOST_ARGUMENTS = 500


@dataclass(frozen=True)
class Look:
    # Changes whenever a copy would be out of date.
    key: str
    # Without bytecode, so a copy takes more.
    size: int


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


def _look_into(folders: list[bytes]) -> list[bytes]:
    """`f`, path and stamp of each file; `d` and path of each folder."""
    # One level at a time, or a single process would get most of site-packages.
    command: list[str | bytes] = ["find", *folders, "-mindepth", "1", "-maxdepth", "1"]
    for name in _LEFT_OUT:
        command += ["-name", name, "-prune", "-o"]
    for path in _LINKED:
        command += ["-path", f"*/{path}", "-prune", "-o"]
    command += ["-type", "d", "-printf", r"d %p\0", "-o", "-printf", r"f %p %s %T@ %m\0"]
    # It fails for a file that goes meanwhile or a closed folder, and still lists the rest.
    return subprocess.run(command, capture_output=True, env={"PATH": os.defpath}).stdout.split(b"\0")


def look_at(generation: Generation) -> Look:
    """Only a look at every file shows an edit in place."""
    # `verify` rewrites the record, and changes no code.
    record = b"f %b " % os.fsencode(generation.record_path)
    stamps, folders = [], list(map(os.fsencode, _parts(generation)))
    with ThreadPoolExecutor(_AT_ONCE) as pool:
        while folders:
            size = min(_MOST_ARGUMENTS, math.ceil(len(folders) / _AT_ONCE))
            batches = [folders[start : start + size] for start in range(0, len(folders), size)]
            lines = [line for listing in pool.map(_look_into, batches) for line in listing]
            stamps += [line for line in lines if line.startswith(b"f ") and not line.startswith(record)]
            folders = [line.removeprefix(b"d ") for line in lines if line.startswith(b"d ")]
    if not stamps:
        raise Failure(f"`find` lists no files in {generation.path}", hint="--node-local needs GNU findutils.")
    key = hashlib.sha256(b"\0".join(sorted(stamps))).hexdigest()[:16]
    return Look(key, sum(int(stamp.rsplit(b" ", 3)[1]) for stamp in stamps))


def _pack(generation: Generation, path: Path) -> None:
    prefix, links = generation.prefix.path, []

    def admit(member: tarfile.TarInfo) -> tarfile.TarInfo | None:
        if member.issym() and os.path.isabs(member.linkname):
            links.append(member.name)
        if member.name.endswith(_LINKED):
            member.type, member.linkname, member.size = tarfile.SYMTYPE, str(prefix / member.name), 0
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
def of(generation: Generation, key: str, environ: Mapping[str, str]) -> Iterator[Image]:
    """The prefix keeps each generation's latest image. Whoever cannot write it gets a temporary one."""
    kept = generation.prefix.cache / "images"
    for path in kept.glob(f"{generation.number}-{key}-*.tar"):
        if os.access(path, os.R_OK):
            yield Image(path, path.stem.rpartition("-")[2])
            return
    with contextlib.ExitStack() as stack:
        if not files.can_write(kept):
            kept = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=environ.get("SRC_DIR") or None)))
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
