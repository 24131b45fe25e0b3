"""Copies a model or a tokenizer, and tokenises a corpus into the form that `batches` reads."""

import hashlib
import itertools
import os
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from rocm_jax_install.base import files
from rocm_jax_install.base.errors import BadInput
from rocm_jax_install.training.data_files import Part

from . import batches, encoding, importing, packing, readers, tokenizer
from .hub import DataSet

Table = dict[str, Any]
_CHUNKS_PER_LINE = 64


def warm_up() -> None:
    """Each worker has a core of its own."""
    os.environ["TOKENIZERS_PARALLELISM"] = "false"


def _documents(source: str | DataSet, columns: list[str]) -> Iterator[readers.Document]:
    if isinstance(source, str):
        yield from readers.documents(source, source, columns)
        return
    for name, path in zip(source.files, source.fetch_all(source.files), strict=True):
        yield from readers.documents(path, f"{source.name}/{name}", columns)


def _first_document(source: str | DataSet, columns: list[str]) -> Iterator[readers.Document]:
    path = title = source if isinstance(source, str) else ""
    if isinstance(source, DataSet):
        path, title = source.fetch(source.files[0]), f"{source.name}/{source.files[0]}"
    return itertools.islice(readers.documents(path, title, columns), 1)


def write(chunks: Iterable[encoding.Chunk], ids_path: Path, ends_path: Path) -> Table:
    documents = tokens = masked = 0
    left_out, digest = Counter[str](), hashlib.sha256()
    with ids_path.open("wb") as ids_file, ends_path.open("wb") as ends_file:
        for number, chunk in enumerate(chunks, 1):
            ids_file.write(chunk.ids)
            digest.update(chunk.ids)
            ends_file.write((np.array(chunk.ends, "<i8") + tokens).tobytes())
            documents, tokens = documents + len(chunk.ends), tokens + len(chunk.ids)
            masked += chunk.masked
            left_out += chunk.left_out
            if not number % _CHUNKS_PER_LINE:
                print(f"{documents:,} documents, {tokens:,} tokens", flush=True)
    counts = {"documents": documents, "tokens": tokens, "targets": tokens - documents - masked}
    return {**counts, "left_out": dict(left_out), "sha256": digest.hexdigest()}


def _copy_corpus(request: Table, folder: Path) -> Table:
    """Without a `folder` it only counts, and without `reads_all` it only tries the start of each source."""
    length, commits = request["length"], request["commits"]
    part, downloads = Part(*request["part"]), request["downloads"]
    on_the_hub = itertools.filterfalse(os.path.isabs, request["sources"])
    fetched = {name: DataSet(name, part, commits.get(name), downloads) for name in on_the_hub}
    sources: list[str | DataSet] = [fetched.get(name, name) for name in request["sources"]]
    warnings = [warning for each in fetched.values() for warning in each.warnings]
    encoder = encoding.Encoder(tokenizer.load(request["tokenizer"]), length, *request["adds"])
    columns = readers.columns(request["column"], encoder.tokenizer.has_template)
    # A mistake in the last file must not wait for all the others.
    for source in sources:
        for first in _first_document(source, columns):
            encoder.encode([readers.Text(first.text[:1]) if isinstance(first, readers.Text) else first])
    if "folder" not in request and not request.get("reads_all"):
        return {"warnings": warnings}

    chunks = encoding.on_all_cores(
        encoder, (each for source in sources for each in _documents(source, columns))
    )
    ids_path = folder / batches.IDS if "folder" in request else Path(os.devnull)
    counts = write(chunks, ids_path, folder / batches.DOCUMENTS)
    if counts["targets"] < 1:
        others = f" and {len(sources) - 1:,} more" if len(sources) > 1 else ""
        reasons = ", ".join(f"{count:,} {reason}" for reason, count in counts["left_out"].items())
        raise BadInput(
            f"The data is empty: nothing to train on in {request['sources'][0]}{others}"
            + (f". Left out: {reasons}" if reasons else "")
        )
    counts |= packing.pack(folder, length, request["most_segments"], request["shuffles"])
    counts["sha256"] = files.key_of([counts["sha256"], files.sha256_of(folder / batches.SEGMENTS)])
    return {**counts, "commits": {name: each.commit for name, each in fetched.items()}, "warnings": warnings}


def _copy_tokenizer(source: str, folder: Path) -> Table:
    loaded = tokenizer.load(source)
    file = loaded.save(folder)
    # Of a Hugging Face tokenizer's files, the others may name the place that it came from.
    vocabulary = sorted(folder.glob("tokenizer.*")) or sorted(folder.glob("*vocab*"))
    digest = files.key_of(list(map(files.sha256_of, vocabulary)))
    return {"type": loaded.type, "file": file, "size": loaded.size, "digest": digest}


def answer(request: Table) -> Table:
    if "model" in request:
        return importing.answer(request)
    if "compared" in request:
        first, second = map(tokenizer.load, request["compared"])
        return {"agree": tokenizer.agree(first.encode, second.encode)}
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(request.get("folder", scratch))
        if "sources" in request:
            return _copy_corpus(request, folder)
        return _copy_tokenizer(request["tokenizer"], folder)
