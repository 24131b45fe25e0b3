"""Reads the members of a tar stream: ustar, GNU and pax.

The standard library's reader spends as long on a header as the kernel does on making the file.
"""

import struct
from collections.abc import Iterator
from typing import Literal, NamedTuple

from rocm_jax_install.base.text import MIB, format_size

MOST_MEMBERS = 250_000
LARGEST_TREE = 500 * 10**9
_LARGEST_HEADER = MIB
_MOST_HEADERS = 16
_BLOCK = 512
_END = bytes(_BLOCK)
# Name, mode, size, time, checksum, type, link target, magic, and the start of a long name.
_HEADER = struct.Struct("100s8s16x12s12s8sc100s8s80x155s12x")
_USTAR = b"ustar\x0000"

Kind = Literal["file", "folder", "symlink", "hard link"]
_KINDS: dict[bytes, Kind] = {
    b"0": "file",
    b"\0": "file",
    b"7": "file",
    b"1": "hard link",
    b"2": "symlink",
    b"5": "folder",
}
_GNU_NAMES = {b"L": b"path", b"K": b"linkpath"}
_PAX, _PAX_FOR_ALL = b"x", b"g"
_PAX_KEYS = (b"path", b"linkpath", b"size", b"mtime")


class Refused(Exception):
    """Why the stream cannot be read, as a clause about the archive."""


class Member(NamedTuple):
    name: str
    kind: Kind
    size: int
    executable: bool
    modified: float
    link: str


def _text(field: bytes) -> str:
    return field.partition(b"\0")[0].decode(errors="surrogateescape")


def _number(field: bytes) -> int:
    if field[0] == 0x80:
        return int.from_bytes(field[1:], "big")
    if field[0] == 0xFF:
        return int.from_bytes(field, "big", signed=True)
    return int(field.rstrip(b" \0") or b"0", 8)


def _pax_records(data: bytes) -> dict[bytes, bytes]:
    """Each is `LENGTH KEY=VALUE` and a line feed, where the length counts all of that."""
    records, start = {}, 0
    while data[start : start + 1].strip(b"\0"):
        space = data.index(b" ", start)
        end = start + int(data[start:space])
        key, equals, value = data[space + 1 : end - 1].partition(b"=")
        if not (end > space and key and equals and data[end - 1 : end] == b"\n"):
            raise ValueError("a pax record is not valid")
        if key.startswith(b"GNU.sparse."):
            raise Refused("it holds a sparse file")
        if key in _PAX_KEYS:
            if b"\0" in value:
                raise ValueError("a pax record holds a NUL")
            records[key] = value
        start = end
    return records


class Reader:
    """Moves only forward, and copies no content."""

    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks = chunks
        self._rest = memoryview(b"")
        self._unread = self._claimed = 0

    def members(self) -> Iterator[Member]:
        """Each member, within the limits. The stream is then checked to its last byte."""
        for_all: dict[bytes, bytes] = {}
        count = 0
        try:
            while member := self._next(for_all):
                if (count := count + 1) > MOST_MEMBERS:
                    raise Refused(f"it has more than the limit of {MOST_MEMBERS:,} members")
                self._claim(member.size)
                self._unread = member.size
                yield member
                for _ in self._views(self._unread + -member.size % _BLOCK):
                    pass
        except ValueError as error:
            raise Refused(f"it is damaged, or not a tar archive ({error})") from None
        self._finish()

    def content(self) -> Iterator[memoryview]:
        """That of the latest member."""
        for view in self._views(self._unread):
            self._unread -= len(view)
            yield view

    def _claim(self, size: int) -> None:
        if size < 0:
            raise ValueError("a size is negative")
        self._claimed += size
        if self._claimed > LARGEST_TREE:
            raise Refused(f"it unpacks to more than the limit of {format_size(LARGEST_TREE)}")

    def _views(self, size: int) -> Iterator[memoryview]:
        while size:
            while not self._rest:
                if (chunk := next(self._chunks, None)) is None:
                    raise Refused("it is truncated")
                self._rest = memoryview(chunk)
            view, self._rest = self._rest[:size], self._rest[size:]
            size -= len(view)
            yield view

    def _next(self, for_all: dict[bytes, bytes]) -> Member | None:
        extra = dict(for_all)
        for _ in range(_MOST_HEADERS):
            if (header := b"".join(self._views(_BLOCK))) == _END:
                return None
            name, mode, size, time, checksum, code, link, magic, start = _HEADER.unpack(header)
            # The checksum counts its own field as spaces.
            if b"%o" % (sum(header) - sum(checksum) + 8 * 32) != checksum.strip(b" \0").lstrip(b"0"):
                raise ValueError("a header's checksum is wrong")
            if code in _GNU_NAMES:
                extra[_GNU_NAMES[code]] = self._extension(_number(size))
                continue
            if code in (_PAX, _PAX_FOR_ALL):
                records = _pax_records(self._extension(_number(size)))
                extra |= records
                for_all |= records if code == _PAX_FOR_ALL else {}
                continue
            if magic == _USTAR and start[0]:
                name = start.partition(b"\0")[0] + b"/" + name
            path = _text(extra.get(b"path", name))
            if (kind := _KINDS.get(code)) is None:
                raise Refused(f"its member {path!r} is not a plain file, folder or link")
            # The oldest format marks a folder by its name alone.
            kind = "folder" if code == b"\0" and path.endswith("/") else kind
            return Member(
                path,
                kind,
                int(extra.get(b"size") or _number(size)) if kind == "file" else 0,
                bool(_number(mode) & 0o100),
                float(extra.get(b"mtime") or _number(time)),
                _text(extra.get(b"linkpath", link)),
            )
        raise ValueError(f"a member has more than {_MOST_HEADERS} headers")

    def _extension(self, size: int) -> bytes:
        """The content of a header that describes the next one."""
        if size > _LARGEST_HEADER:
            raise Refused(f"a header is larger than the limit of {_LARGEST_HEADER // MIB} MiB")
        self._claim(size)
        return b"".join(self._views(size + -size % _BLOCK))[:size]

    def _finish(self) -> None:
        """Only padding may follow the end. Reading it also reaches the compression's checksum."""
        chunk: bytes | None = bytes(self._rest)
        while chunk is not None:
            self._claim(len(chunk))
            if chunk.strip(b"\0"):
                raise Refused("it is damaged (there is data after its end)")
            chunk = next(self._chunks, None)
