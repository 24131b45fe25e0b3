"""Copies a tokenizer, or a corpus, into a form that MaxText reads with no network."""

import contextlib
import hashlib
import importlib
import io
import json
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any

from rocm_jax_install.base import files
from rocm_jax_install.base.errors import BadInput
from rocm_jax_install.base.text import MIB, detect_encoding, format_size

Table = dict[str, Any]
LONGEST_LINE = 256 * MIB
PART_BYTES = 1024 * MIB
# MaxText's TikTokenTokenizer adds these to the ranks in the file.
TIKTOKEN_SPECIAL_TOKENS = 256


def one_line(error: Exception) -> str:
    return " ".join(str(error).split())[:400] or type(error).__name__


def copy_tokenizer(source: str, folder: Path) -> Table:
    """Its type as MaxText names it, its file in `folder`, and its number of ids."""
    path = Path(source)
    if path.is_dir() and not any(path.glob("*.json")) and (path / "tokenizer.model").exists():
        path /= "tokenizer.model"
    if path.is_file() and path.suffix != ".json":
        return copy_tokenizer_file(path, folder)
    transformers = importlib.import_module("transformers")
    try:
        if path.is_file() and not path.with_name("tokenizer_config.json").exists():
            tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=source)
        else:
            tokenizer = transformers.AutoTokenizer.from_pretrained(path.parent if path.is_file() else source)
    except Exception as error:
        hint = (
            None
            if path.exists()
            else "Check the name. A gated model needs HF_TOKEN, and its licence accepted."
        )
        raise BadInput(f"Cannot load the tokenizer {source}: {one_line(error)}", hint=hint) from None
    # With a config and no vocabulary, transformers makes an empty tokenizer.
    if not tokenizer.encode("a", add_special_tokens=False):
        raise BadInput(f"The tokenizer {source} has no vocabulary")
    tokenizer.save_pretrained(folder)
    return {"type": "huggingface", "file": "", "size": max(tokenizer.get_vocab().values()) + 1}


def copy_tokenizer_file(path: Path, folder: Path) -> Table:
    """Llama 2's and Llama 3's are both called tokenizer.model, and only their contents differ."""
    try:
        kind, size = (
            "sentencepiece",
            len(importlib.import_module("sentencepiece").SentencePieceProcessor(str(path))),
        )
    except (RuntimeError, OSError):
        os.environ["TIKTOKEN_CACHE_DIR"] = ""
        try:
            ranks = importlib.import_module("tiktoken.load").load_tiktoken_bpe(str(path))
        except ValueError:
            ranks = {}
        if not ranks:
            raise BadInput(f"{path} is neither a SentencePiece nor a tiktoken tokenizer") from None
        kind, size = "tiktoken", len(ranks) + TIKTOKEN_SPECIAL_TOKENS
    # MaxText wants the word tiktoken in the path of such a file.
    shutil.copyfile(path, folder / f"tokenizer.{kind}")
    return {"type": kind, "file": f"tokenizer.{kind}", "size": size}


def open_text(path: str) -> IO[str]:
    fsspec = importlib.import_module("fsspec")
    unpack = fsspec.compression.compr[fsspec.utils.infer_compression(path)]
    with unpack(open(path, "rb"), mode="rb") as file:
        encoding = detect_encoding(file.read(4))
    return io.TextIOWrapper(unpack(open(path, "rb"), mode="rb"), encoding)


def text_of(row: object, column: str, where: str) -> str:
    if not isinstance(row, dict):
        raise BadInput(f"{where}: this is not a JSON object", hint="JSON Lines has one {...} on each line.")
    if column not in row:
        raise BadInput(
            f"{where} has no column `{column}`; it has: {', '.join(list(row)[:12]) or 'none'}",
            hint="Name the column that holds the text: train_data_columns=NAME, or eval_data_columns=NAME.",
        )
    if not isinstance(text := row[column], str | None):
        raise BadInput(f"{where}: `{column}` holds {type(text).__name__}, not text")
    return text or ""


def json_lines(path: str, column: str) -> Iterator[str]:
    with open_text(path) as file:
        for number, line in enumerate(iter(lambda: file.readline(LONGEST_LINE), ""), 1):
            if len(line) == LONGEST_LINE:
                raise BadInput(f"{path}, line {number}: longer than the limit of {LONGEST_LINE // MIB} MiB")
            try:
                row = json.loads(line, strict=False) if line.strip() else {column: ""}
            except (ValueError, RecursionError) as error:
                raise BadInput(
                    f"{path}, line {number}: this is not JSON ({getattr(error, 'msg', 'nested too deeply')})",
                    hint="JSON Lines has one {...} on each line.",
                ) from None
            yield text_of(row, column, f"{path}, line {number}")


def parquet_rows(path: str, column: str) -> Iterator[str]:
    file = importlib.import_module("pyarrow.parquet").ParquetFile(path, buffer_size=MIB, pre_buffer=False)
    text_of(dict.fromkeys(file.schema_arrow.names), column, path)
    for batch in file.iter_batches(256, columns=[column]):
        yield from (text_of(row, column, path) for row in batch.to_pylist())


def hub_rows(source: Table, column: str) -> Iterator[str]:
    datasets = importlib.import_module("datasets")
    for row in datasets.load_dataset(source["path"], streaming=True, **source["options"]):
        yield text_of(row, column, source["path"])


def pieces(file: IO[str], longest: int) -> Iterator[str]:
    """The whole text, cut where needed at a line's end, else at a space."""
    rest = file.read(longest)
    while more := file.read(longest):
        rest += more
        while len(rest) > longest:
            cut = rest.rfind("\n", longest // 2, longest) + 1 or rest.rfind(" ", 0, longest) + 1 or longest
            yield rest[:cut]
            rest = rest[cut:]
    yield rest


def documents(source: Table, column: str, longest: int) -> Iterator[str]:
    path, kind = source["path"], source["kind"]
    try:
        if kind == "text":
            with open_text(path) as file:
                yield from pieces(file, longest)
            return
        readers = {"json": json_lines, "parquet": parquet_rows}
        for text in hub_rows(source, column) if kind == "hub" else readers[kind](path, column):
            yield from pieces(io.StringIO(text), longest) if len(text) > longest else [text]
    except BadInput:
        raise
    except UnicodeError:
        raise BadInput(f"{path} is not UTF-8 text", hint="Save it as UTF-8.") from None
    except Exception as error:
        hint = "There is no such file either. A gated data set needs HF_TOKEN." if kind == "hub" else None
        raise BadInput(f"Cannot read {path}: {one_line(error)}", hint=hint) from None


def field(number: int, content: bytes) -> bytes:
    """A length-delimited field of a protocol buffer."""
    head, size = [number << 3 | 2], len(content)
    while size > 127:
        head.append(size & 127 | 128)
        size >>= 7
    return bytes([*head, size]) + content


def example(column: str, text: bytes) -> bytes:
    """A tf.train.Example with one feature. TensorFlow, which could write it, is slow to import."""
    return field(1, field(1, field(1, column.encode()) + field(2, field(1, field(1, text)))))


def write_records(texts: Iterable[bytes], column: str, folder: Path) -> Iterator[bytes]:
    """Passes the texts on, and writes them as ArrayRecord files, which Grain can shuffle as a whole."""
    array_record = importlib.import_module("array_record.python.array_record_module")
    parts, size = 0, 0
    with contextlib.ExitStack() as open_part:
        for text in texts:
            if size >= parts * PART_BYTES:
                open_part.close()
                # Random access is fast only with groups of one.
                path = folder / f"part-{parts:05}.array_record"
                writer = array_record.ArrayRecordWriter(str(path), "group_size:1,uncompressed")
                open_part.callback(writer.close)
                parts += 1
            writer.write(example(column, text))
            size += len(text)
            yield text


def measure(texts: Iterable[bytes]) -> Table:
    count, size, digest = 0, 0, hashlib.sha256()
    for text in texts:
        count, size = count + 1, size + len(text)
        digest.update(b"%d:%b" % (len(text), text))
        if not count % 10_000:
            print(f"{count:,} documents, {format_size(size)}", flush=True)
    return {"documents": count, "size": size, "sha256": digest.hexdigest()}


def copy_corpus(request: Table) -> Table:
    """Without a `folder` or `reads_all`, it reads only the first document of each source."""
    sources, column, longest = request["sources"], request["column"], request["longest"]
    each_source = (filter(str.strip, documents(source, column, longest)) for source in sources)
    # A mistake in the last file must not wait for the conversion of all the others.
    if not [True for texts in each_source if next(texts, None)]:
        others = f", nor do the {len(sources) - 1} other files" if len(sources) > 1 else ""
        raise BadInput(f"The data is empty: {sources[0]['path']} holds no text{others}")
    texts = (text for source in sources for text in documents(source, column, longest) if text.strip())
    encoded = (text.encode(errors="replace") for text in texts)
    if "folder" in request:
        return measure(write_records(encoded, column, Path(request["folder"])))
    return measure(encoded) if "reads_all" in request else {}


def answer(request: Table) -> Table:
    if "sources" in request:
        return copy_corpus(request)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(request.get("folder", scratch))
        found = copy_tokenizer(request["tokenizer"], folder)
        # Of a Hugging Face tokenizer's files, the others may name the place that it came from.
        vocabulary = sorted(folder.glob("tokenizer.*")) or sorted(folder.glob("*vocab*"))
        return {**found, "digest": files.key_of(list(map(files.sha256_of, vocabulary)))}
