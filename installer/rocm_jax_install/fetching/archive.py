"""The one unpacker: streams a tar archive in flat memory, and writes nothing outside its target.

Symbolic links are made last, so no member is ever written through one.
"""

import contextlib
import hashlib
import itertools
import os
import queue
import tarfile
import threading
from collections.abc import Callable, Generator, Iterable, Iterator
from pathlib import Path
from typing import Any

from isal import igzip_lib

from rocm_jax_install.base import files, process
from rocm_jax_install.base.errors import Failure
from rocm_jax_install.base.text import MIB
from rocm_jax_install.fetching.tar import LARGEST_TREE as LARGEST_TREE
from rocm_jax_install.fetching.tar import MOST_MEMBERS as MOST_MEMBERS
from rocm_jax_install.fetching.tar import Member, Reader, Refused
from rocm_jax_install.fetching.writeback import Writeback

_MOST_LINK_TEXT = 32 * MIB
_CHUNK = MIB


class BadArchive(Failure):
    def __init__(self, name: str, cause: str) -> None:
        super().__init__(f"{name} is refused: {cause}")
        self.cause = cause


def _decompressor(start: bytes) -> Callable[[], Any] | None:
    if start.startswith(b"\x1f\x8b"):
        return lambda: igzip_lib.IgzipDecompressor(flag=igzip_lib.DECOMP_GZIP)
    if start.startswith(b"BZh"):
        import bz2

        return bz2.BZ2Decompressor
    if start.startswith(b"\xfd7zXZ"):
        import lzma

        return lzma.LZMADecompressor
    return None


def decompressed(blocks: Iterable[bytes], name: str) -> Iterator[bytes]:
    """The content of a gzip, bzip2, xz or plain stream. Reading it to the end checks its checksum."""
    source, start = iter(blocks), b""
    while len(start) < 6 and (block := next(source, b"")):
        start += block
    new = _decompressor(start)
    if new is None:
        yield from itertools.chain([start], source)
        return
    stream = new()
    for block in itertools.chain([start], source):
        while block or not (stream.eof or stream.needs_input):
            if stream.eof:
                # Another stream may follow, or padding.
                if not (block := block.lstrip(b"\0")):
                    break
                stream = new()
            try:
                chunk = stream.decompress(block, _CHUNK)
            except Exception as error:  # Each library has its own class.
                raise BadArchive(name, f"it is damaged ({error})") from None
            block = stream.unused_data if stream.eof else b""
            yield chunk
    if not stream.eof:
        raise BadArchive(name, "it is truncated")


def _read_ahead(chunks: Iterator[bytes]) -> Generator[bytes]:
    """Run the producer on another core. It is idle again by the time that this generator is closed."""
    pipe: queue.Queue[bytes | BaseException | None] = queue.Queue(maxsize=16)
    closed = threading.Event()

    def produce() -> None:
        try:
            for chunk in chunks:
                if closed.is_set():
                    return
                pipe.put(chunk)
            pipe.put(None)
        except BaseException as error:
            pipe.put(error)

    producer = threading.Thread(target=produce, daemon=True)
    producer.start()
    try:
        while (item := pipe.get()) is not None:
            process.check_cancelled()
            if isinstance(item, BaseException):
                raise item
            yield item
    finally:
        closed.set()
        while producer.is_alive():
            with contextlib.suppress(queue.Empty):
                pipe.get_nowait()
            producer.join(0.005)


class _Tree:
    def __init__(self, root: Path, name: str, writeback: Writeback | None) -> None:
        self._root, self._name, self._writeback = os.path.realpath(root), name, writeback
        self._links: dict[str, str] = {}
        self._link_text = 0
        self._last_folder = self._root + "/"

    def _inside(self, member: str) -> str:
        parts = [part for part in member.split("/") if part not in ("", ".")]
        if member.startswith("/") or ".." in parts:
            raise BadArchive(self._name, f"its member {member!r} lies outside the target")
        return "/".join([self._root, *parts])

    def add(self, member: Member, content: Iterator[memoryview]) -> None:
        path = self._inside(member.name)
        if path == self._root and member.kind != "folder":
            raise BadArchive(self._name, "a member would replace the target")
        self._enter(path if member.kind == "folder" else path.rpartition("/")[0])
        if member.kind == "file":
            self._write(path, member, content)
        elif member.kind == "symlink":
            self._defer_link(path, member.link)
        elif member.kind == "hard link":
            self._hard_link(path, self._inside(member.link))

    def _enter(self, folder: str) -> None:
        """The last member's folder exists, and so do those above it."""
        if not self._last_folder.startswith(folder + "/"):
            try:
                os.mkdir(folder)
            except OSError:
                os.makedirs(folder, exist_ok=True)
            self._last_folder = folder + "/"

    def _write(self, path: str, member: Member, content: Iterator[memoryview]) -> None:
        flags, mode = os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o777 if member.executable else 0o666
        try:
            descriptor = os.open(path, flags, mode)
        except FileExistsError:
            os.unlink(path)
            descriptor = os.open(path, flags, mode)
        try:
            size = 0
            for view in content:
                before, size = size, size + len(view)
                while view:
                    view = view[os.write(descriptor, view) :]
                if self._writeback:
                    self._writeback.grew(descriptor, before, size)
            # make decides by these times whether a release tarball needs autoconf again.
            os.utime(descriptor, (member.modified, member.modified))
        except OSError as error:
            error.filename = error.filename or path
            raise
        finally:
            os.close(descriptor)

    def _defer_link(self, path: str, target: str) -> None:
        self._links[path] = target
        self._link_text += len(path) + len(target)
        if self._link_text > _MOST_LINK_TEXT:
            raise BadArchive(self._name, f"its links' names pass the limit of {_MOST_LINK_TEXT // MIB} MiB")

    def _hard_link(self, path: str, source: str) -> None:
        if source in self._links:
            self._defer_link(path, self._links[source])
        elif not os.path.isfile(source):
            raise BadArchive(self._name, f"its hard link {os.path.relpath(path, self._root)!r} has no target")
        elif source != path:
            Path(path).unlink(missing_ok=True)
            files.link_or_copy(source, path)

    def make_links(self, may_lead_out: Callable[[str], bool]) -> None:
        for path, target in self._links.items():
            if os.path.lexists(path):
                shown = os.path.relpath(path, self._root)
                raise BadArchive(self._name, f"a member would be written through its link {shown!r}")
            os.symlink(target, path)
        for path, target in self._links.items():
            shown = os.path.relpath(path, self._root)
            if not may_lead_out(shown) and (
                os.path.isabs(target) or not Path(os.path.realpath(path)).is_relative_to(self._root)
            ):
                raise BadArchive(self._name, f"its link {shown!r} leads outside the target, to {target!r}")


def _visit(blocks: Iterable[bytes], name: str, visit: Callable[[Member, Iterator[memoryview]], None]) -> None:
    """Call `visit` with each member and its content, and check the archive to its last byte."""
    with contextlib.closing(_read_ahead(decompressed(blocks, name))) as chunks:
        reader = Reader(chunks)
        try:
            for member in reader.members():
                visit(member, reader.content())
        except Refused as refusal:
            raise BadArchive(name, str(refusal)) from None
        except (ValueError, OverflowError, RecursionError) as error:
            raise BadArchive(name, f"it is damaged ({error})") from None


def unpack(
    blocks: Iterable[bytes],
    target: Path,
    name: str,
    *,
    links_may_lead_out: bool = False,
    write_behind: bool = False,
    nested_links_may_lead_out: bool = False,
) -> None:
    """Unpack into `target`, which is emptied first. On failure the caller must not use it.

    `write_behind` is for a large tree that will not be read again soon.
    """
    files.remove(target)
    target.mkdir(parents=True)
    writeback = Writeback(target) if write_behind else None
    tree = _Tree(target, name, writeback)
    try:
        _visit(blocks, name, tree.add)
    except (NotADirectoryError, IsADirectoryError, FileExistsError) as error:
        raise BadArchive(name, f"two members claim {error.filename}") from None
    tree.make_links(lambda link: links_may_lead_out or (nested_links_may_lead_out and "/" in link))
    if writeback:
        writeback.wait()


def digests(path: Path) -> dict[str, str]:
    """The sha256 of each file in a tar archive, by its path."""
    found: dict[str, str] = {}

    def note(member: Member, content: Iterator[memoryview]) -> None:
        if member.kind == "file":
            digest = hashlib.sha256()
            for view in content:
                digest.update(view)
            found[os.path.normpath(member.name)] = digest.hexdigest()
        elif member.kind == "hard link" and os.path.normpath(member.link) in found:
            found[os.path.normpath(member.name)] = found[os.path.normpath(member.link)]

    _visit(files.read_blocks(path), str(path), note)
    return found


def check_whole(path: Path, name: str) -> None:
    """Refuse a compressed file or zip whose own checksums do not hold."""
    if not name.endswith((".zip", ".whl")):
        for _ in decompressed(files.read_blocks(path), name):
            process.check_cancelled()
        return
    import zipfile

    try:
        with zipfile.ZipFile(path) as archive:
            damaged = archive.testzip()
    except Exception as error:  # zipfile lets each decompressor's own class through.
        damaged = str(error)
    if damaged:
        raise BadArchive(name, f"it is damaged or truncated ({damaged})")


def anonymous(member: tarfile.TarInfo) -> tarfile.TarInfo:
    member.uid = member.gid = 0
    member.uname = member.gname = ""
    return member


def pack(tree: Path, archive: Path) -> None:
    """Uncompressed, as what we pack is mostly wheels and git's packs."""
    with tarfile.open(archive, "w", format=tarfile.GNU_FORMAT) as tar:
        tar.add(tree, ".", filter=anonymous)
