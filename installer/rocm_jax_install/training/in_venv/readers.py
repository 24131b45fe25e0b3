"""Reads the documents of one file, in flat memory. A mistake is named with its line."""

import bz2
import csv
import gzip
import importlib
import io
import itertools
import json
import lzma
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple

from rocm_jax_install.base.errors import BadInput
from rocm_jax_install.base.text import MIB, as_text
from rocm_jax_install.training.data_files import kind_of

from . import conversations
from .conversations import LAYOUTS, Conversation

LONGEST_LINE = 256 * MIB
# A longer text is tokenised in parts, on several cores. It stays one document.
LONGEST_PART = 1 << 16
_BESIDE_IDS = ("labels", "attention_mask")
# The columns that are read together with each of these.
_BESIDE = {**LAYOUTS, "input_ids": _BESIDE_IDS}
_LFS_POINTER = b"version https://git-lfs.github.com/spec/"
_JSON_HINT = "JSON Lines has one {...} on each line. A .json file may also be one array of them."
# Up to the last space between two words, where every usual tokenizer ends a token.
_TO_LAST_WORD = re.compile(r".*\w(?= \w)", re.DOTALL)


class Text(NamedTuple):
    text: str
    begins: bool = True
    ends: bool = True


class Ids(NamedTuple):
    where: str
    items: list[Any]
    labels: list[int] | None = None
    attention_mask: list[int] | None = None


Document = Text | Ids | Conversation
Row = tuple[str, object]


def one_line(error: Exception) -> str:
    return " ".join(str(error).split())[:400] or type(error).__name__


def _open_zstandard(path: str) -> Any:
    """The zstandard package takes a file that is cut short for a whole one."""
    return importlib.import_module("pyarrow").CompressedInputStream(path, "zstd")


def _open_text(path: str) -> IO[str]:
    openers: dict[str, Callable[[str], Any]] = {
        ".gz": gzip.open,
        ".bz2": bz2.open,
        ".xz": lzma.open,
        ".zst": _open_zstandard,
    }
    return as_text(io.BufferedReader(openers.get(Path(path).suffix.lower(), io.FileIO)(path), LONGEST_PART))


def _lines(file: IO[str], title: str) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(LONGEST_LINE), ""), 1):
        if len(line) == LONGEST_LINE:
            raise BadInput(
                f"{title}, line {number}: longer than the limit of {LONGEST_LINE // MIB} MiB", hint=_JSON_HINT
            )
        yield line


def _parse(text: str, title: str, line: int) -> Any:
    try:
        return json.loads(text, strict=False)
    except (ValueError, RecursionError) as error:
        line += getattr(error, "lineno", 1) - 1
        cause = getattr(error, "msg", "nested too deeply")
        raise BadInput(f"{title}, line {line}: this is not JSON ({cause})", hint=_JSON_HINT) from None


def _json_rows(path: str, title: str, wanted: Iterable[str]) -> Iterator[Row]:
    with _open_text(path) as file:
        lines = ((number, line) for number, line in enumerate(_lines(file, title), 1) if line.strip())
        for count, (number, line) in enumerate(lines):
            if count or not line.lstrip().startswith("["):
                yield f"{title}, line {number}", _parse(line.rstrip(), title, number)
                continue
            if len(rest := file.read(LONGEST_LINE)) == LONGEST_LINE:
                limit = f"the limit of {LONGEST_LINE // MIB} MiB for a JSON array"
                raise BadInput(f"{title} is over {limit}", hint="Save it as JSON Lines, which has none.")
            for place, item in enumerate(_parse(line + rest, title, number), 1):
                yield (
                    f"{title}, item {place}",
                    dict.fromkeys(set(wanted) - LAYOUTS.keys(), item) if isinstance(item, str) else item,
                )


def _csv_rows(path: str, title: str, _wanted: Iterable[str]) -> Iterator[Row]:
    """Every cell stays text: pandas would make nothing of `NA`, and a number of `007`."""
    csv.field_size_limit(LONGEST_LINE)
    with _open_text(path) as file:
        lines = _lines(file, title)
        # Excel's `sep=;` comes before the header.
        heads = ((count, line) for count, line in enumerate(lines) if line.strip()[:4] not in ("", "sep="))
        blank, head = next(heads, (0, ""))
        delimiter = max("\t,;" if ".tsv" in Path(path).name.lower() else ",;\t", key=head.count)
        is_spaced = f"{delimiter} " in head
        reader = csv.reader(
            itertools.chain([head], lines), delimiter=delimiter, skipinitialspace=is_spaced, strict=True
        )
        hint = f"Put a cell in double quotes if it holds {delimiter!r} or a line break, and double its own."
        try:
            names = [name.strip() for name in next(reader, [])]
            for cells in filter(None, reader):
                where = f"{title}, line {blank + reader.line_num}"
                if any(cells[len(names) :]) or (len(cells) < len(names) and "".join(cells).strip()):
                    raise BadInput(f"{where} has {len(cells)} cells, and the header {len(names)}", hint=hint)
                yield where, dict(itertools.zip_longest(names, cells[: len(names)]))
        except csv.Error as error:
            where = f"{title}, line {blank + reader.line_num}"
            raise BadInput(f"{where}: this is not CSV ({error})", hint=hint) from None


def _table_rows(path: str, title: str, wanted: Iterable[str]) -> Iterator[Row]:
    arrow = importlib.import_module("pyarrow")
    with arrow.OSFile(path) as file:
        is_arrow_file = file.read(6) == b"ARROW1"
        file.seek(0)
        if kind_of(title) == "parquet":
            parquet = importlib.import_module("pyarrow.parquet")
            table = parquet.ParquetFile(file, buffer_size=MIB, pre_buffer=False)
            columns = _needed(table.schema_arrow.names, wanted, title)
            batches = table.iter_batches(256, columns=columns)
        elif is_arrow_file:
            table = arrow.ipc.open_file(file)
            columns = _needed(table.schema.names, wanted, title)
            batches = map(table.get_batch, range(table.num_record_batches))
        else:
            batches = arrow.ipc.open_stream(file)
            columns = _needed(batches.schema.names, wanted, title)
        rows = (row for batch in batches for row in batch.select(columns).to_pylist())
        yield from ((f"{title}, row {number}", row) for number, row in enumerate(rows, 1))


def _holders(names: list[str], wanted: Iterable[str], where: str) -> list[str]:
    """The columns that may hold the document, the likeliest first."""
    spelled = {name.lower(): name for name in names}
    found = [each if each in names else spelled[each.lower()] for each in wanted if each.lower() in spelled]
    if not found:
        usual = "text" if "text" in wanted else min(wanted)
        raise BadInput(
            f"{where} has no column `{usual}`; it has: {', '.join(names[:12]) or 'none'}",
            hint="Name the column that holds the text, the messages or the token ids: "
            "train_data_columns=NAME, or eval_data_columns=NAME.",
        )
    return found


def _needed(names: list[str], wanted: Iterable[str], where: str) -> list[str]:
    found = _holders(names, wanted, where)
    beside = {each for column in found for each in _BESIDE.get(column.lower(), ())}
    return found + [name for name in names if name.lower() in beside and name not in found]


def _content(where: str, row: object, wanted: Sequence[str]) -> str | Ids | Conversation:
    if not isinstance(row, Mapping):
        raise BadInput(f"{where}: this is not a JSON object", hint=_JSON_HINT)
    for column in _holders(list(row), wanted, where):
        value = row[column]
        if value in (None, "", []):
            continue
        # A column that the user names is read alone, and its text stays text.
        is_layout = column.lower() in LAYOUTS and len(wanted) > 1
        if is_layout or (isinstance(value, list) and isinstance(value[0], dict)):
            return conversations.read({key.lower(): each for key, each in row.items()}, column.lower(), where)
        if isinstance(value, list):
            beside = (row.get(name) if column == "input_ids" else None for name in _BESIDE_IDS)
            return Ids(where, value, *(each if isinstance(each, list) else None for each in beside))
        if not isinstance(value, str):
            raise BadInput(f"{where}: `{column}` holds {type(value).__name__}, not text")
        return value
    return ""


def _parts(file: IO[str]) -> Iterator[Text]:
    rest, begins = file.read(LONGEST_PART), True
    while more := file.read(LONGEST_PART):
        found = _TO_LAST_WORD.match(rest)
        cut = found.end() if found else rest.rfind("\n") + 1 or len(rest)
        yield Text(rest[:cut], begins, ends=False)
        rest, begins = rest[cut:] + more, False
    yield Text(rest, begins)


def refuse_lfs_pointer(path: str, title: str) -> None:
    with open(path, "rb") as start:
        if start.read(len(_LFS_POINTER)) == _LFS_POINTER:
            hint = f"Run `git lfs pull` in {Path(path).parent}."
            raise BadInput(f"{title} is a pointer of Git LFS, and not the data", hint=hint)


def _read(path: str, title: str, wanted: Sequence[str]) -> Iterator[Document]:
    refuse_lfs_pointer(path, title)
    readers = {"json": _json_rows, "csv": _csv_rows, "parquet": _table_rows, "arrow": _table_rows}
    if not (reader := readers.get(kind_of(title) or "")):
        with _open_text(path) as file:
            for part in _parts(file):
                if "\0" in part.text:
                    raise BadInput(f"{title} is not text: it holds a NUL byte")
                yield part
        return
    for where, row in reader(path, title, wanted):
        content = _content(where, row, wanted)
        if not isinstance(content, str):
            yield content
        elif len(content) > LONGEST_PART:
            yield from _parts(io.StringIO(content))
        else:
            yield Text(content)


def columns(named: str | None, has_template: bool) -> list[str]:
    """A row's document is in the first of these that it has. Some have both text and a conversation."""
    if named:
        return [named]
    return [*LAYOUTS, "text", "input_ids"] if has_template else ["text", "input_ids", *LAYOUTS]


def documents(path: str, title: str, wanted: Sequence[str]) -> Iterator[Document]:
    """`title` is the name by which the user knows the file. A row with nothing in it gives an empty text."""
    try:
        yield from _read(path, title, wanted)
    except BadInput:
        raise
    except UnicodeError:
        raise BadInput(f"{title} is not UTF-8 text", hint="Save it as UTF-8.") from None
    except Exception as error:
        raise BadInput(f"Cannot read {title}: {one_line(error)}") from None
