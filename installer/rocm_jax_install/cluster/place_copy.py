"""Usage: python place_copy.py KEY [IMAGE SHA256]

Runs on a node, from the session's scratch folder, with the standard library alone. Finds this user's copy
of a generation, or makes it from the image. Prints {"copy": PATH}, {"free": BYTES} or {"reason": TEXT}.
"""

import contextlib
import fcntl
import hashlib
import json
import os
import re
import shutil
import stat
import sys
import tarfile
import time
from pathlib import Path
from typing import IO, cast

MOST_COPIES = 2
# A job that has just been given its copy may not have started yet.
STARTING_SECONDS = 600
# These hold absolute paths.
TEXTS = (
    "env.sh",
    "venv/pyvenv.cfg",
    "venv/bin/*",
    "venv/lib/*/site-packages/*.pth",
    "venv/lib/*/site-packages/__editable__*.py",
)


class Hashing:
    def __init__(self, file: IO[bytes]) -> None:
        self._file, self.digest = file, hashlib.sha256()

    def read(self, size: int) -> bytes:
        self.digest.update(data := self._file.read(size))
        return data


def folder_under(parent: Path) -> Path:
    return parent.resolve() / f"rocm-jax-copies-{os.getuid()}"


def is_private(folder: Path) -> bool:
    found = folder.lstat()
    return stat.S_ISDIR(found.st_mode) and found.st_uid == os.getuid() and not found.st_mode & 0o077


def private_folder() -> Path:
    """Beside the scratch folder, and so under SRC_DIR or TMPDIR."""
    folder = folder_under(Path(__file__).resolve().parent.parent)
    if not re.fullmatch(r"[\w/.,+=@%~-]+", str(folder)):
        raise ValueError(f"{folder} has characters that env.sh cannot hold")
    with contextlib.suppress(FileExistsError):
        folder.mkdir(0o700)
    if not is_private(folder):
        raise ValueError(f"{folder} is not private to you")
    return folder


def is_in_use(copy: Path) -> bool:
    """env.sh puts the copy's path into the environment of each process of a job."""
    for path in Path("/proc").glob("[0-9]*/environ"):
        with contextlib.suppress(OSError):
            if os.fsencode(copy) in path.read_bytes():
                return True
    return time.time() - copy.stat().st_mtime < STARTING_SECONDS


def make_room(folder: Path) -> None:
    unfinished = folder / ".unfinished"
    shutil.rmtree(unfinished, ignore_errors=True)
    newest_first = sorted(folder.glob("[!.]*"), key=lambda copy: -copy.stat().st_mtime)
    for copy in newest_first[MOST_COPIES - 1 :]:
        if not is_in_use(copy):
            shutil.rmtree(copy.rename(unfinished))


def relocate(tree: Path, final: Path) -> None:
    """Point the paths into what was copied at the copy. Other paths into the prefix stay."""
    contents = json.loads((tree / "image.json").read_bytes())
    parts = b"|".join(re.escape(os.fsencode(part)) for part in contents["parts"])
    pattern = re.compile(re.escape(os.fsencode(contents["prefix"])) + rb"(?=/(?:%b)(?![\w.-]))" % parts)

    def moved(text: bytes) -> bytes:
        return pattern.sub(lambda _: os.fsencode(final), text)

    for path in (tree / name for name in contents["absolute_links"]):
        target = moved(os.readlink(os.fsencode(path)))
        path.unlink()
        os.symlink(target, path)
    for path in (path for texts in TEXTS for path in (tree / contents["parts"][0]).glob(texts)):
        if path.is_file() and not path.is_symlink():
            old, mode = path.read_bytes(), path.stat().st_mode
            if b"\0" not in old and (new := moved(old)) != old:
                path.unlink()
                path.write_bytes(new)
                path.chmod(mode)


def unpack(image: Path, sha256: str, final: Path) -> None:
    tree = final.with_name(".unfinished")
    try:
        with image.open("rb") as file:
            reader = Hashing(file)
            with tarfile.open(fileobj=cast("IO[bytes]", reader), mode="r|", bufsize=1 << 16) as archive:
                archive.extractall(tree, filter="tar")
            while reader.read(1 << 20):
                pass
        if reader.digest.hexdigest() != sha256:
            raise tarfile.TarError("it does not match its digest")
        relocate(tree, final)
        # Or a power cut would leave empty files under the final name.
        os.sync()
        tree.rename(final)
    finally:
        shutil.rmtree(tree, ignore_errors=True)


def place(key: str, image: str = "", sha256: str = "") -> dict[str, object]:
    folder = private_folder()
    copy = folder / key
    with (folder / ".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not copy.exists():
            make_room(folder)
            if not image:
                return {"free": shutil.disk_usage(folder).free, "folder": str(folder)}
            unpack(Path(image), sha256, copy)
        os.utime(copy)
    return {"copy": str(copy)}


if __name__ == "__main__":
    try:
        print(json.dumps(place(*sys.argv[1:])))
    except tarfile.TarError as error:
        print(json.dumps({"reason": f"the image is damaged: {error}", "damaged": True}))
    except (OSError, ValueError) as error:
        print(json.dumps({"reason": str(error)}))
