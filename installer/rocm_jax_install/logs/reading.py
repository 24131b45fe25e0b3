"""Streams a log as people keep it, and sees through what launchers put in front of each line."""

import codecs
import contextlib
import re
import sys
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from rocm_jax_install.base.errors import BadInput
from rocm_jax_install.base.text import detect_encoding

STDIN = "-"
_CHUNK = 1 << 20
# A line that outgrows a chunk keeps this many characters of its start and of its end.
_KEPT_OF_LONG_LINE = 1 << 16
_GZIP = b"\x1f\x8b"
_OTHER_FORMATS = {
    b"\xfd7zXZ\x00": "xz -dc",
    b"\x28\xb5\x2f\xfd": "zstd -dc",
    b"BZh91AY": "bzip2 -dc",
    b"PK\x03\x04": "unzip -p",
}

_COLOURS = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]")
_LEVEL = r"\[(?:TRACE|DEBUG|INFO|SUCCESS|WARN|WARNING|ERROR|CRITICAL) *\]"
_PREFIX = re.compile(
    # srun --label, then mpirun --tag-output or torchrun.
    r"(?: *(?P<task>\d{1,6}):(?: |$))?"
    r"(?:\[\d+,(?P<mpi>\d+)\] ?<std(?:out|err)>:|\[rank(?P<torch>\d+)\]: ?)?"
    # Primus's shell scripts.
    r"(?:(?:\[[\d :-]{19}\] )?\[NODE-(?:(?P<node>\d+)|\?)\([^)]*\)\] " + _LEVEL + " ?)?"
    # Primus's logger. It pads the level to 11 characters, and may add the caller.
    r"(?:\[\d{8} [\d:]{8}\](?:\[[^\]]*\]){0,3}?\[rank-(?P<rank>\d+)/\d+\](?:\[[^\]]*\]){0,3}?"
    r"(?:\[(?:DEBUG|ERROR)\] {0,4}|\[INFO\] {0,5}|\[(?:WARNING|SUCCESS)\] {0,2}|" + _LEVEL + " ?)"
    r"(?:\[[^\]]*:\d+\] ?: ?)?)?"
    # absl, in Python and in C++.
    r"(?:[IWEF]\d{4} [\d:.]+ +\d+ [^\s\]]+:\d+\] ?|\d{4}-\d\d-\d\d [\d:.]+: [IWEF] [^\s\]]+:\d+\] ?)?"
)


def strip_colours(text: str) -> str:
    return _COLOURS.sub("", text) if "\x1b" in text else text


def split_prefix(line: str) -> tuple[int | None, str]:
    """The rank that wrote a line, if the line says, and the message without colours and prefixes.

    The message keeps its indentation. The outermost label wins, as it numbers the processes of the job.
    """
    line = strip_colours(line)
    prefix = _PREFIX.match(line)
    assert prefix is not None  # Every part is optional.
    rank = next(filter(None, prefix.group("task", "mpi", "torch", "rank", "node")), None)
    return None if rank is None else int(rank), line[prefix.end() :]


def read_blocks(source: Path | str) -> Iterator[str]:
    """The text of a file, or of stdin for "-", in blocks of whole lines that each end with \\n.

    Takes gzip (cut short too), UTF-8, -16 and -32, and any line ending; bytes that are not text become
    U+FFFD. Colours stay. Memory is bounded: a line of over a megabyte loses its middle.
    """
    name = "standard input" if str(source) == STDIN else str(source)
    try:
        with contextlib.nullcontext(sys.stdin.buffer) if str(source) == STDIN else open(source, "rb") as file:
            yield from _whole_lines(_decoded(_unpacked(file, name)))
    except OSError as error:
        raise BadInput(f"Cannot read {name}: {error.strerror}") from None


def read_lines(source: Path | str) -> Iterator[str]:
    """The lines of `read_blocks`, without their ends."""
    for block in read_blocks(source):
        yield from block[:-1].split("\n")


def _unpacked(file: BinaryIO, name: str) -> Iterator[bytes]:
    data = file.read(_CHUNK)
    for magic, program in _OTHER_FORMATS.items():
        if data.startswith(magic):
            raise BadInput(
                f"{name} is compressed, and not with gzip",
                hint=f"Pipe it through `{program}`, and give - as the file name.",
            )
    if data.startswith(_GZIP):
        yield from _inflated(data, file, name)
        return
    while data:
        yield data
        data = file.read(_CHUNK)


def _inflated(data: bytes, file: BinaryIO, name: str) -> Iterator[bytes]:
    """Unlike gzip.open, this gives all that there is of a file whose writer was killed."""
    inflater = zlib.decompressobj(zlib.MAX_WBITS | 16)
    while True:
        try:
            plain = inflater.decompress(data, _CHUNK)
        except zlib.error as error:
            raise BadInput(f"{name} is a damaged gzip file: {error}") from None
        if plain:
            yield plain
        if inflater.eof:
            data = (inflater.unused_data + file.read(len(_GZIP))).lstrip(b"\0")
            inflater = zlib.decompressobj(zlib.MAX_WBITS | 16)
        else:
            data = inflater.unconsumed_tail
        data = data or file.read(_CHUNK)
        if not (data or plain):
            return


def _decoded(chunks: Iterator[bytes]) -> Iterator[str]:
    first = next(chunks, b"")
    decoder = codecs.getincrementaldecoder(detect_encoding(first[:4]))(errors="replace")
    yield decoder.decode(first)
    yield from map(decoder.decode, chunks)
    yield decoder.decode(b"", final=True)


def _whole_lines(texts: Iterator[str]) -> Iterator[str]:
    pending = ""
    for text in texts:
        text = pending + text
        # A \r at the very end may be the first half of \r\n, so it waits for the next text.
        held = "\r" if text.endswith("\r") else ""
        if "\r" in text:
            text = text.removesuffix(held).replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")
        end = text.rfind("\n") + 1
        if end:
            yield text[:end]
        pending = text[end:] + held
        if len(pending) > _CHUNK:
            pending = f"{pending[:_KEPT_OF_LONG_LINE]} ... {pending[-_KEPT_OF_LONG_LINE:]}"
    if pending:
        yield pending.removesuffix("\r") + "\n"
