"""Reads text files as people save them: with or without a BOM, in UTF-8 or UTF-16, any line ending.

Also words sizes, times, tables and cells for them.
"""

import codecs
import re
from pathlib import Path

from rocm_jax_install.base.errors import BadInput

MIB = 1 << 20


def detect_encoding(start: bytes) -> str:
    """The codec for a file that begins with these bytes. It drops a BOM."""
    if start.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    if len(start) >= 4 and start[0] and start[2] and not (start[1] or start[3]):
        return "utf-16-le"
    if len(start) >= 4 and start[1] and start[3] and not (start[0] or start[2]):
        return "utf-16-be"
    return "utf-8-sig"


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
        text = data.decode(detect_encoding(data[:4]))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise BadInput(f"{path}, line {line}: this is not UTF-8 text", hint="Save it as UTF-8.") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def spreadsheet_cell(text: str, *, never_a_number: bool = False) -> str:
    """Text that a spreadsheet will not run as a formula, nor, if asked, turn from 2.10 into 2.1."""
    text = re.sub(r"[\x00-\x1f]", " ", text)
    is_number = never_a_number and re.fullmatch(r"\d*\.?\d+(e\d+)?", text, re.IGNORECASE)
    return f"'{text}" if is_number or text.lstrip().startswith(("=", "+", "-", "@")) else text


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
