"""The download and build cache: files by their digest, and notes that map a key to a digest.

The prefix has its own cache; --cache adds a shared one. Writing needs no lock, because each file appears by
rename. A bundle is a subset of a cache.
"""

import contextlib
import errno
import os
import shutil
import stat
from collections.abc import Callable, Iterator
from pathlib import Path

from rocm_jax_install.base import console, files, process
from rocm_jax_install.base.errors import BadInput, Cancelled
from rocm_jax_install.manifests.record import Versioned, read_stored


class Note(Versioned):
    sha256: str | None = None
    facts: dict[str, str] = {}


def mark_used(folder: Path) -> None:
    """For `clean --cache`. A folder's time, since only its owner may set a file's, and atime is often off."""
    with contextlib.suppress(OSError):
        os.utime(folder)


class Cache:
    def __init__(self, own: Path, shared: Path | None) -> None:
        self.own = own
        self._roots = [own, shared] if shared and shared != own else [own]
        folders = (".", "files", "notes", "partial")
        self.shares = len(self._roots) > 1 and all(files.can_write(self._roots[1] / name) for name in folders)
        self.writable = self._roots[1] if self.shares else own
        # What was read or written, by its path inside a cache: a bundle packs exactly this.
        self.used: dict[str, Path] = {}
        # The verdicts of this run. A damaged file in a read-only cache cannot be deleted.
        self._sound: set[Path] = set()
        self._damaged: set[Path] = set()

    def folder(self, *names: str, root: Path | None = None) -> Path:
        """Folders copy the mode of the cache's own, so that whoever may write there may write in them."""
        folder = root or self.writable
        folder.mkdir(parents=True, exist_ok=True)
        mode = stat.S_IMODE(folder.stat().st_mode)
        for name in names:
            folder /= name
            with contextlib.suppress(FileExistsError):
                folder.mkdir()
                folder.chmod(mode)
        return folder

    def _file_mode(self, root: Path) -> int:
        return root.stat().st_mode & 0o044 | 0o600

    def copies(self, sha256: str) -> Iterator[Path]:
        """Files that claim this digest. The caller must check."""
        for root in self._roots:
            with contextlib.suppress(OSError):
                names = os.listdir(root / "files" / sha256)
                paths = (root / "files" / sha256 / name for name in names if not name.startswith("."))
                yield from (path for path in paths if os.access(path, os.R_OK) and path not in self._damaged)

    def has(self, sha256: str | None) -> bool:
        return sha256 is not None and next(self.copies(sha256), None) is not None

    def file_names(self) -> set[str]:
        """The name of every file, for telling what is here before its digest is known."""
        return {path.name for root in self._roots for path in root.glob("files/*/*")}

    def use(self, path: Path) -> Path:
        """Note that a file has been found to match its digest."""
        mark_used(path.parent)
        self.used[f"files/{path.parent.name}/{path.name}"] = path
        self._sound.add(path)
        self._damaged.discard(path)
        return path

    def evict(self, path: Path) -> None:
        console.warn(f"{path} does not match its digest, and is not used")
        self._damaged.add(path)
        with contextlib.suppress(OSError):
            path.unlink()

    def file(self, sha256: str | None) -> Path | None:
        """The file with this digest, checked."""
        if not sha256:
            return None
        for path in self.copies(sha256):
            mark_used(path.parent)
            if path in self._sound or files.sha256_of(path) == sha256:
                return self.use(path)
            self.evict(path)
        return None

    def add(self, path: Path, sha256: str, name: str, *, root: Path | None = None) -> Path:
        """Move a file in. Where another user's copy is in the way, the prefix's own cache takes it."""
        root = root or self.writable
        try:
            final = self.folder("files", sha256, root=root) / name
            path.chmod(self._file_mode(root))
            try:
                os.replace(path, final)
            except OSError as error:
                if error.errno != errno.EXDEV:
                    raise
                with files.staged(final) as temporary:
                    shutil.copy(path, temporary)
                path.unlink()
        except PermissionError:
            if root == self.own:
                raise
            return self.add(path, sha256, name, root=self.own)
        return self.use(final)

    def note(self, kind: str, key: object) -> Note | None:
        name = f"notes/{kind}-{files.key_of(key)}.json"
        for path in (root / name for root in self._roots):
            try:
                note = read_stored(Note, path)
            except OSError:
                continue
            except BadInput as problem:
                console.warn(f"{problem.summary}; it is not used")
                continue
            if note.sha256 is None or self.has(note.sha256):
                self.used[name] = path
                return note
        return None

    def shared_has(self, kind: str, key: object) -> bool:
        return Cache(self.writable, None).note(kind, key) is not None

    def write_note(self, kind: str, key: object, note: Note) -> None:
        name = f"notes/{kind}-{files.key_of(key)}.json"
        for root in dict.fromkeys((self.writable, self.own)):
            try:
                self.folder("notes", root=root)
                note.write(root / name, self._file_mode(root))
            except PermissionError:
                if root == self.own:
                    raise
        self.used[name] = self.own / name

    def find(self, kind: str, key: object) -> tuple[Path, dict[str, str]] | None:
        """The checked file that was kept under this key, and its facts."""
        note = self.note(kind, key)
        path = self.file(note.sha256) if note else None
        return (path, note.facts) if note and path else None

    @contextlib.contextmanager
    def building(self, kind: str, key: object, on_wait: Callable[[], None]) -> Iterator[None]:
        """Wait while another install makes this entry of a shared cache, or until that one dies."""
        import filelock

        with contextlib.ExitStack() as stack:
            if self.shares and files.has_flock(self.writable):
                path = self.folder("partial") / f"{kind}-{files.key_of(key)}.lock"
                lock, waited = filelock.UnixFileLock(path, mode=self.writable.stat().st_mode & 0o666), False
                while not lock.is_locked:
                    try:
                        stack.enter_context(lock.acquire(blocking=False))
                    except filelock.Timeout:
                        if not waited:
                            on_wait()
                        waited = True
                        if process.cancelled.wait(0.5):
                            raise Cancelled from None
                    except PermissionError:
                        break
            yield

    @contextlib.contextmanager
    def keeping(
        self, kind: str, key: object, name: str, facts: dict[str, str] | None = None
    ) -> Iterator[Path]:
        """Yield a path to write a file to; it is then kept under the key."""
        temporary = files.temporary_name(self.folder("partial") / name)
        try:
            yield temporary
            sha256 = files.sha256_of(temporary)
            self.add(temporary, sha256, name)
        finally:
            temporary.unlink(missing_ok=True)
        self.write_note(kind, key, Note(sha256=sha256, facts=facts or {}))
