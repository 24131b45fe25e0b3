"""Atomic file operations: a kill at any moment leaves the whole result or none."""

import contextlib
import errno
import fcntl
import hashlib
import itertools
import json
import os
import shutil
import stat
import time
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

TEMPORARY = ".tmp-"
_HASHED_AT_ONCE = 256 << 10


def temporary_name(final: Path) -> Path:
    """A fresh name beside `final`. Unlike mkstemp and mkdtemp, what is made there obeys the umask."""
    return final.with_name(f"{TEMPORARY}{os.urandom(6).hex()}")


@contextlib.contextmanager
def staged(final: Path) -> Iterator[Path]:
    """Yield a temporary path, and rename what was made there to `final` if the block succeeds.

    The rename also keeps a hard link's other names from seeing the change.
    """
    temporary = temporary_name(final)
    try:
        yield temporary
        os.replace(temporary, final)
    except OSError as error:
        if error.filename in (None, str(temporary)):
            error.filename = str(final)
        raise
    finally:
        remove(temporary)


@contextlib.contextmanager
def atomic_file(path: Path, mode: int | None = None) -> Iterator[BinaryIO]:
    with staged(path) as temporary, temporary.open("xb") as file:
        if mode is not None:
            os.fchmod(file.fileno(), mode)
        yield file
        file.flush()
        os.fsync(file.fileno())


def write_atomically(path: Path, content: str | bytes, mode: int | None = None) -> None:
    with atomic_file(path, mode) as file:
        file.write(os.fsencode(content))


def set_link(link: Path, target: Path | str) -> None:
    """Point a symbolic link at `target`, in one step."""
    with staged(link) as temporary:
        temporary.symlink_to(target)


def link_relative(link: Path, target: Path) -> None:
    """A link that still holds after the folder around both ends is moved."""
    set_link(link, os.path.relpath(target, link.parent))


def link_or_copy(source: Path | str, destination: Path | str) -> None:
    try:
        os.link(source, destination, follow_symlinks=False)
    except OSError:
        shutil.copy2(source, destination, follow_symlinks=False)


def dated(path: Path) -> Path:
    return path.with_name(path.name + time.strftime("-%Y%m%d-%H%M%S"))


def new_folder(parent: Path, name: str) -> Path:
    """Make a folder that is named for the time, and that no other command in the same second gets."""
    parent.mkdir(parents=True, exist_ok=True)
    first = folder = dated(parent / name)
    for number in itertools.count(2):
        with contextlib.suppress(FileExistsError):
            folder.mkdir()
            break
        folder = first.with_name(f"{first.name}-{number}")
    return folder


def claim_folder(folder: Path) -> bool:
    """Make a folder that only we can enter. False if the name is taken by anything but a folder of ours."""
    with contextlib.suppress(FileExistsError):
        folder.mkdir(mode=0o700)
    found = folder.lstat()
    return found.st_uid == os.getuid() and stat.S_ISDIR(found.st_mode)


def can_link(source: Path, destination: Path) -> bool:
    """Whether hard links can lead from one folder to the other. Two mounts of one file system refuse them."""
    original, link = temporary_name(source / "trial"), temporary_name(destination / "trial")
    try:
        original.touch()
        os.link(original, link)
    except OSError:
        return False
    finally:
        original.unlink(missing_ok=True)
        link.unlink(missing_ok=True)
    return True


def link_tree(source: Path, destination: Path) -> None:
    """Mirror a tree by hard links, or by copies where the file system has none."""
    destination.mkdir(exist_ok=True)
    with os.scandir(source) as entries:
        for entry in entries:
            if entry.is_dir(follow_symlinks=False):
                link_tree(Path(entry.path), destination / entry.name)
            else:
                link_or_copy(entry.path, destination / entry.name)


def remove(path: Path) -> None:
    """Delete a file, link or tree, including the read-only folders that Bazel leaves."""
    if path.is_symlink() or not path.is_dir():
        path.unlink(missing_ok=True)
        return
    try:
        shutil.rmtree(path)
    except PermissionError:
        os.chmod(path, stat.S_IRWXU)
        for parent, folders, _ in os.walk(path):
            for folder in (os.path.join(parent, name) for name in folders):
                if not os.path.islink(folder):
                    os.chmod(folder, stat.S_IRWXU)
        shutil.rmtree(path)


def discard(path: Path) -> None:
    """Take a tree out of use in one step, then delete it: half of it is never left under its name."""
    if os.path.lexists(path):
        remove(path.rename(temporary_name(path)))


def flush_file_system(path: Path) -> None:
    """Wait until everything written to this file system is on disk."""
    import ctypes

    descriptor = os.open(path, os.O_RDONLY)
    try:
        if ctypes.CDLL(None, use_errno=True).syncfs(descriptor) != 0:
            number = ctypes.get_errno()
            raise OSError(number, os.strerror(number), str(path))
    finally:
        os.close(descriptor)


def read_blocks(path: Path, size: int = 1 << 20) -> Iterator[bytes]:
    with path.open("rb", buffering=0) as file:
        while block := file.read(size):
            yield block


def sha256_of(path: Path | str) -> str:
    """Makes few system calls: among threads that hash small files, each hands over the interpreter's lock."""
    digest, descriptor = hashlib.sha256(), os.open(path, os.O_RDONLY)
    try:
        while block := os.read(descriptor, _HASHED_AT_ONCE):
            digest.update(block)
    except OSError as error:
        error.filename = str(path)
        raise
    finally:
        os.close(descriptor)
    return digest.hexdigest()


def key_of(data: object) -> str:
    """A short, stable name for plain data."""
    return hashlib.sha256(json.dumps(data, sort_keys=True).encode()).hexdigest()[:16]


def nearest_existing(path: Path) -> Path:
    return next(folder for folder in (path, *path.parents) if os.path.exists(folder))


def free_bytes(path: Path) -> int:
    return shutil.disk_usage(nearest_existing(path)).free


# The kernel's own number, which Cray's DVS lets out.
_ENOTSUPP = 524


def has_flock(folder: Path) -> bool:
    descriptor = os.open(nearest_existing(folder), os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return error.errno not in (errno.ENOSYS, errno.EOPNOTSUPP, errno.ENOLCK, _ENOTSUPP)
    finally:
        os.close(descriptor)
    return True


def can_write(folder: Path) -> bool:
    """Whether files can be made in this folder, which need not exist yet."""
    existing = nearest_existing(folder)
    return existing.is_dir() and os.access(existing, os.W_OK | os.X_OK)
