"""Streams a log, plain or gzipped, and removes the prefixes that launchers put on each line."""

import contextlib
import gzip
import io
import re
import sys
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, cast

from rocm_jax_install.base.errors import BadInput
from rocm_jax_install.base.text import as_text

STDIN = "-"
_BLOCK = 1 << 19
# A longer line keeps this many characters of its start and of its end.
_LONGEST_LINE, _KEPT_OF_LONG_LINE = 1 << 20, 1 << 16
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
    # kubectl logs --timestamps and CI systems, then Ray.
    r"(?:\d{4}-\d\d-\d\dT[\d:.]+Z )?(?:\([^()]{1,80} pid=\d+[^()]{0,60}\) )?"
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
# Primus and other wrappers pass a program's errors on as INFO, so that level does not always count.
_LOGGED_AS = re.compile(
    r"""(?x)
    (?P<warning>
        (?<!\w)[IW]\d{4}\ \d\d:(?!.*Training\ stopped) | \d:\ [IW]\  | ^\[?[IW]\ \S+:\d+\]  # absl
      | \bWARNING\b | \[WARN | <warn> | \b[Ww]arning(?:\ ?:|\ \[) | \wWarning:\  | NCCL\ INFO
      | ^(?:INFO|DEBUG):
      | (?: (?:^|[-|]\ )(?:INFO|DEBUG)\ +[-|\w] | \d\ \[[IW]\]\ ) (?!.*[Ee]rror:\ )
    )
    | (?<!\w)[EF]\d{4}\ \d\d: | \d:\ [EF]\ \S+:\d | \[(?:ERROR|CRITICAL|FATAL)\ *\]
    """
)


def level_of(line: str) -> Literal["warning", "error", None]:
    """The level that a logger gave a line. Anything milder counts as a warning."""
    level = _LOGGED_AS.search(strip_colours(line[:400]))
    return None if not level else "warning" if level["warning"] else "error"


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
        with _opened(source) as file:
            text = as_text(_unpacked(file, name), errors="replace")
            try:
                while block := text.read(_BLOCK):
                    yield block if block.endswith("\n") else block + _rest_of_line(text)
            finally:
                text.detach()  # Or it would close stdin.
    except (gzip.BadGzipFile, zlib.error) as error:
        raise BadInput(f"{name} is a damaged gzip file: {error}") from None
    except OSError as error:
        raise BadInput(f"Cannot read {name}: {error.strerror}") from None


def _opened(source: Path | str) -> contextlib.AbstractContextManager[io.BufferedReader]:
    if str(source) != STDIN:
        return open(source, "rb")
    if sys.stdin is None:
        raise BadInput("Cannot read standard input: it is closed", hint="Name a log, or pipe one in.")
    return contextlib.nullcontext(cast(io.BufferedReader, sys.stdin.buffer))


def _unpacked(file: io.BufferedReader, name: str) -> io.BufferedReader:
    start = file.peek(8)
    for magic, program in _OTHER_FORMATS.items():
        if start.startswith(magic):
            raise BadInput(
                f"{name} is compressed, and not with gzip",
                hint=f"Pipe it through `{program}`, and give - as the file name.",
            )
    return io.BufferedReader(_Gunzipped(file)) if start.startswith(_GZIP) else file


class _Gunzipped(io.RawIOBase):
    """A gzip file that simply ends where its writer was killed."""

    def __init__(self, file: io.BufferedReader) -> None:
        self._file = gzip.GzipFile(fileobj=file)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            return self._file.readinto1(buffer)
        except EOFError:
            return 0


def _rest_of_line(text: io.TextIOWrapper) -> str:
    rest = text.readline(_LONGEST_LINE)
    while not rest.endswith("\n") and (more := text.readline(_LONGEST_LINE)):
        rest = f"{rest[:_KEPT_OF_LONG_LINE]} ... {(rest + more)[-_KEPT_OF_LONG_LINE:]}"
    return rest.removesuffix("\n") + "\n"
