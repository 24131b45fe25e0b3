"""Reads text in UTF-8, -16 or -32 with any line ending, and formats sizes, times, tables and CSV cells."""

import io
import json
import re
from pathlib import Path

from rocm_jax_install.base.errors import BadInput

MIB = 1 << 20


def detect_encoding(start: bytes) -> str:
    """The codec for a file that begins with these bytes. It drops a byte order mark."""
    # A log that was truncated under its writer begins with a run of zeros, which is no sign of UTF-32.
    return json.detect_encoding(start if any(start[:4]) else b"")


def as_text(file: io.BufferedReader, errors: str = "strict") -> io.TextIOWrapper:
    """The file as text, with \\n line endings."""
    return io.TextIOWrapper(file, detect_encoding(file.peek(4)), errors)


def read_text(path: Path, limit: int = MIB) -> str:
    """The text of a small file, with \\n line endings. Larger files are refused unread."""
    try:
        with path.open("rb") as file:
            data = file.read(limit + 1)
    except OSError as error:
        raise BadInput(f"Cannot read {path}: {error.strerror}") from None
    if len(data) > limit:
        raise BadInput(f"{path} is larger than the limit of {limit // MIB} MiB")
    try:
        return as_text(io.BufferedReader(io.BytesIO(data))).read()
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise BadInput(f"{path}, line {line}: this is not UTF-8 text", hint="Save it as UTF-8.") from None


def spreadsheet_cell(text: str, *, never_a_number: bool = False) -> str:
    """Text that a spreadsheet will not run as a formula, nor, if asked, turn from 2.10 into 2.1."""
    text = re.sub(r"[\x00-\x1f]", " ", text)
    is_number = never_a_number and re.fullmatch(r"\d*\.?\d+(e\d+)?", text, re.IGNORECASE)
    return f"'{text}" if is_number or text.lstrip().startswith(("=", "+", "-", "@")) else text


def plural(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count} {noun}s"


def format_count(count: float) -> str:
    return f"{count / 1e9:.1f} billion" if count >= 1e9 else f"{count / 1e6:.1f} million"


def format_size(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size < 1000:
            return f"{size:.0f} {unit}" if unit == "B" else f"{size:.1f} {unit}"
        size /= 1000
    return f"{size:.1f} TB"


def format_duration(seconds: float) -> str:
    if seconds < 60:
        return f"{seconds:.1f} s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"


def format_table(rows: list[list[str]]) -> str:
    """Left-aligned columns, two spaces apart."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
