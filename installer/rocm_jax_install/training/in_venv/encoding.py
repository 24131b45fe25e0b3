"""Turns documents into marked token ids, in their order, on all cores."""

import multiprocessing
import os
from array import array
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from dataclasses import dataclass, field

from rocm_jax_install.base.errors import BadInput

from . import chat
from .batches import NOT_A_TARGET
from .conversations import Conversation
from .readers import Document, Ids, Text
from .tokenizer import Tokenizer

# What a worker is given at once, in characters, and what a row or a message counts for beside its text.
_CHUNK, _OVERHEAD = 1 << 18, 64
_IGNORED_LABEL = -100


@dataclass
class Chunk:
    ids: "array[int]" = field(default_factory=lambda: array("I"))
    # Of the documents that end in this chunk.
    ends: list[int] = field(default_factory=list)
    # The ids that are no targets, other than each document's first.
    masked: int = 0
    left_out: Counter[str] = field(default_factory=Counter)


@dataclass(frozen=True)
class Encoder:
    tokenizer: Tokenizer
    length: int
    add_bos: bool
    add_eos: bool

    def encode(self, documents: Iterable[Document]) -> Chunk:
        chunk = Chunk()
        for document in documents:
            if isinstance(document, Conversation):
                self._add_marked(chunk, *chat.encode(self.tokenizer, document))
            elif isinstance(document, Ids):
                self._add_marked(chunk, *self._ready_ids(document))
            elif document.begins and document.ends and not document.text.strip():
                chunk.left_out["empty"] += 1
            else:
                chunk.ids.extend(self._text(document))
                if document.ends:
                    chunk.ends.append(len(chunk.ids))
        return chunk

    def _text(self, part: Text) -> list[int]:
        tokenizer, text = self.tokenizer, part.text.encode(errors="replace").decode()
        if self.add_eos and not tokenizer.end:
            raise BadInput(
                f"The tokenizer {tokenizer.source} names no token for the end of a document",
                hint="Give --tokenizer the model's name, or its folder with tokenizer_config.json. "
                "With add_eos=false, the model does not learn to stop.",
            )
        if not part.begins and text.startswith(" "):
            # After a word, as in the whole text: some tokenizers put a space before whatever they are given.
            ids = tokenizer.encode(f"a{text}")[len(tokenizer.encode("a")) :]
        else:
            ids = tokenizer.encode(text)
        start, end = list(tokenizer.start), list(tokenizer.end)
        # The text may spell these out itself.
        if part.begins and self.add_bos and ids[: len(start)] != start:
            ids = start + ids
        if part.ends and self.add_eos and (ids[-len(end) :] != end or ids == start):
            ids += end
        return ids

    def _add_marked(self, chunk: Chunk, ids: list[int], is_target: list[bool]) -> None:
        masked = is_target[1:].count(False)
        if not any(is_target[1:]):
            chunk.left_out["with nothing to predict"] += 1
        elif masked and len(ids) > self.length + 1:
            # After a cut, an answer would be learned without its question.
            chunk.left_out[f"with a prompt and over {self.length:,} tokens (max_target_length)"] += 1
        else:
            marks = (0 if each else NOT_A_TARGET for each in is_target)
            chunk.ids.extend(each | mark for each, mark in zip(ids, marks, strict=True))
            chunk.ends.append(len(chunk.ids))
            chunk.masked += masked

    def _ready_ids(self, document: Ids) -> tuple[list[int], list[bool]]:
        """As transformers takes them: nothing is added, and a label of -100 is no target."""
        where, ids, size = document.where, document.items, self.tokenizer.size
        if set(map(type, ids)) != {int}:
            raise BadInput(f"{where}: this list holds neither token ids nor messages")
        if min(ids) < 0 or max(ids) >= size:
            raise BadInput(
                f"{where} has ids from {min(ids):,} to {max(ids):,}, and the tokenizer only {size:,} ids",
                hint="Give --tokenizer the one that made these ids.",
            )
        labels, attended = document.labels or ids, document.attention_mask or [1] * len(ids)
        if not len(ids) == len(labels) == len(attended):
            raise BadInput(f"{where}: input_ids, labels and attention_mask differ in length")
        kept = [(each, label) for each, label, seen in zip(ids, labels, attended, strict=True) if seen]
        if any(label not in (each, _IGNORED_LABEL) for each, label in kept):
            raise BadInput(f"{where}: each label must be its input id, not shifted, or {_IGNORED_LABEL}")
        return [each for each, _ in kept], [label != _IGNORED_LABEL for _, label in kept]


# The workers are forked, and so get the tokenizer without loading it.
_inherited: list[Encoder] = []


def _encode(documents: list[Document]) -> Chunk:
    return _inherited[0].encode(documents)


def _size(document: Document) -> int:
    if isinstance(document, Conversation):
        return sum(_OVERHEAD + len(each["content"]) for each in document.messages)
    return _OVERHEAD + len(document.text) if isinstance(document, Text) else _OVERHEAD * len(document.items)


def _chunks(documents: Iterable[Document]) -> Iterator[list[Document]]:
    chunk: list[Document] = []
    size = 0
    for each in documents:
        chunk.append(each)
        size += _size(each)
        if size >= _CHUNK:
            yield chunk
            chunk, size = [], 0
    yield chunk


def on_all_cores(encoder: Encoder, documents: Iterable[Document]) -> Iterator[Chunk]:
    """It reads only a little ahead of what has been taken, so its memory does not grow with the data."""
    _inherited[:], cores = [encoder], len(os.sched_getaffinity(0))
    pending: deque[Future[Chunk]] = deque()
    with ProcessPoolExecutor(cores, multiprocessing.get_context("fork")) as pool:
        # The first task forks them all, which is safest before a download has started its threads.
        pool.submit(int).result()
        for chunk in _chunks(documents):
            pending.append(pool.submit(_encode, chunk))
            if len(pending) > 3 * cores:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
