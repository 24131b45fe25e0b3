"""Reads a tar stream with `tarfile`, in flat memory, and refuses what that would pass over or load whole."""

import itertools
import tarfile
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from rocm_jax_install.base.text import MIB, format_size

MOST_MEMBERS = 250_000
LARGEST_TREE = 500 * 10**9
_LARGEST_HEADER = MIB
_MOST_HEADERS = 16

Kind = Literal["file", "folder", "symlink", "hard link"]
_KINDS: dict[bytes, Kind] = {
    tarfile.LNKTYPE: "hard link",
    tarfile.SYMTYPE: "symlink",
    tarfile.DIRTYPE: "folder",
}
_KINDS |= dict.fromkeys((tarfile.REGTYPE, tarfile.AREGTYPE, tarfile.CONTTYPE), "file")


class Refused(Exception):
    """Why the stream cannot be read, as a clause about the archive."""


class Member(NamedTuple):
    name: str
    kind: Kind
    size: int
    executable: bool
    modified: float
    link: str


class Reader:
    """Also the file that `tarfile` reads the headers from. Content goes past it, and is not copied."""

    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks, self._rest = chunks, memoryview(b"")
        self._position = self._content_end = self._header_reads = 0
        self._last_read = b""

    def members(self) -> Iterator[Member]:
        """Each member, within the limits. The stream is then checked to its last byte."""
        file: Any = self
        try:
            archive: Any = tarfile.TarFile(fileobj=file, encoding="utf-8")
            for count, found in enumerate(iter(archive.next, None), 1):
                # tarfile keeps every member that it has seen.
                archive.members.clear()
                yield self._checked(found, count)
                self.seek(archive.offset)
        except (tarfile.TarError, ValueError) as error:
            raise Refused(f"it is damaged, or not a tar archive ({error})") from None
        # tarfile takes a header that it cannot read for the end. Reading on reaches gzip's checksum.
        for chunk in itertools.chain([self._last_read, bytes(self._rest)], self._chunks):
            self._advance(len(chunk))
            if chunk.strip(b"\0"):
                raise Refused("it is damaged (a header cannot be read, or there is data after its end)")

    def _checked(self, found: tarfile.TarInfo, count: int) -> Member:
        kind = _KINDS.get(found.type)
        if kind is None or found.issparse():
            raise Refused(f"its member {found.name!r} is not a plain file, folder or link")
        if count > MOST_MEMBERS:
            raise Refused(f"it has more than the limit of {MOST_MEMBERS:,} members")
        size = found.size if kind == "file" else 0
        if size < 0:
            raise ValueError("a size is negative")
        self._advance(0, ahead=size)
        self._content_end, self._header_reads = self._position + size, 0
        return Member(found.name, kind, size, bool(found.mode & 0o100), float(found.mtime), found.linkname)

    def content(self) -> Iterator[memoryview]:
        """The content of the member that was yielded last."""
        return self._views(self._content_end - self._position)

    def _advance(self, size: int, ahead: int = 0) -> None:
        self._position += size
        if self._position + ahead > LARGEST_TREE:
            raise Refused(f"it unpacks to more than the limit of {format_size(LARGEST_TREE)}")

    def _views(self, size: int) -> Iterator[memoryview]:
        while size > 0:
            while not self._rest:
                if (chunk := next(self._chunks, None)) is None:
                    raise Refused("it is truncated")
                self._rest = memoryview(chunk)
            view, self._rest = self._rest[:size], self._rest[size:]
            size -= len(view)
            self._position += len(view)
            yield view

    def read(self, size: int) -> bytes:
        self._header_reads += 1
        if size > _LARGEST_HEADER:
            raise Refused(f"a header is larger than the limit of {_LARGEST_HEADER // MIB} MiB")
        if self._header_reads > 2 * _MOST_HEADERS:
            raise ValueError(f"a member has more than {_MOST_HEADERS} headers")
        self._last_read = b"".join(self._views(size))
        return self._last_read

    def tell(self) -> int:
        return self._position

    def seek(self, position: int) -> None:
        for _ in self._views(position - self._position):
            pass
