"""Loads and copies a tokenizer: Hugging Face's, SentencePiece or tiktoken."""

import functools
import importlib
import json
import os
import shutil
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rocm_jax_install.base.errors import BadInput

from .readers import one_line

# A tiktoken file holds neither its pattern nor its special tokens. As MaxText does, we take Llama 3's,
# of which the first two begin and end a text.
_LLAMA_3_SPECIAL_TOKENS = 256
_LLAMA_3_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_SAMPLE = "The 2,048 GPUs' all-reduce\n\tdidn't finish:  naïve 并行 x=f(y);"


@dataclass(frozen=True)
class Tokenizer:
    source: str
    # As MaxText's `tokenizer_type`.
    type: str
    size: int
    # Adds no special tokens.
    encode: Callable[[str], list[int]]
    # What goes before and after each document. `end` is empty if the tokenizer names nothing for it.
    start: Sequence[int]
    end: Sequence[int]
    huggingface: Any = None

    @property
    def has_template(self) -> bool:
        model = self.huggingface
        return bool(getattr(model, "chat_template", None)) and hasattr(model, "backend_tokenizer")

    def save(self, folder: Path) -> str:
        """Returns what MaxText's `tokenizer_path` names in `folder`. It wants the word tiktoken there."""
        if self.huggingface is not None:
            self.huggingface.save_pretrained(folder)
            return ""
        return Path(shutil.copyfile(self.source, folder / f"tokenizer.{self.type}")).name


@functools.cache
def load(source: str) -> Tokenizer:
    path = Path(source)
    if path.is_dir() and not any(path.glob("*.json")) and (path / "tokenizer.model").exists():
        path /= "tokenizer.model"
    if not path.is_file() or path.suffix == ".json":
        return _huggingface(source)
    # Llama 2's and Llama 3's are both called tokenizer.model, and only their contents differ.
    try:
        return _sentencepiece(str(path))
    except (RuntimeError, OSError):
        return _tiktoken(str(path))


def _sentencepiece(path: str) -> Tokenizer:
    model = importlib.import_module("sentencepiece").SentencePieceProcessor(path)
    start, end = ([each] if each >= 0 else [] for each in (model.bos_id(), model.eos_id()))
    return Tokenizer(path, "sentencepiece", len(model), model.encode_as_ids, start or end, end)


def _tiktoken(path: str) -> Tokenizer:
    os.environ["TIKTOKEN_CACHE_DIR"] = ""
    try:
        ranks = importlib.import_module("tiktoken.load").load_tiktoken_bpe(path)
    except ValueError:
        ranks = {}
    if not (count := len(ranks)):
        raise BadInput(f"{path} is neither a SentencePiece nor a tiktoken tokenizer")
    model = importlib.import_module("tiktoken").Encoding(
        "tokenizer", pat_str=_LLAMA_3_PATTERN, mergeable_ranks=ranks, special_tokens={}
    )
    size = count + _LLAMA_3_SPECIAL_TOKENS
    return Tokenizer(path, "tiktoken", size, model.encode_ordinary, [count], [count + 1])


def agree(first: Callable[[str], list[int]], second: Callable[[str], list[int]]) -> bool:
    return first(_SAMPLE) == second(_SAMPLE)


def for_transformers(loaded: Tokenizer) -> Any:
    """transformers' form of any tokenizer. One that it would read differently is refused."""
    if loaded.huggingface is not None:
        return loaded.huggingface
    transformers = importlib.import_module("transformers")
    if loaded.type == "sentencepiece":
        with tempfile.TemporaryDirectory() as folder:
            shutil.copyfile(loaded.source, Path(folder, "tokenizer.model"))
            model = transformers.LlamaTokenizerFast.from_pretrained(folder, legacy=False)
        _merge_by_score(model.backend_tokenizer, loaded.source)
    else:
        converters = importlib.import_module("transformers.convert_slow_tokenizer")
        backend = converters.TikTokenConverter(loaded.source, pattern=_LLAMA_3_PATTERN).tokenizer()
        model = transformers.PreTrainedTokenizerFast(tokenizer_object=_with_llama_3_parts(backend))
        model.add_special_tokens({"bos_token": "<|begin_of_text|>", "eos_token": "<|end_of_text|>"})
    model.backend_tokenizer.post_processor = importlib.import_module(
        "tokenizers.processors"
    ).TemplateProcessing(f"{model.bos_token} $A", special_tokens=[(model.bos_token, model.bos_token_id)])
    ends = ([model.bos_token_id], [model.eos_token_id])
    encode = functools.partial(model.encode, add_special_tokens=False)
    if ends != (loaded.start, loaded.end) or not agree(loaded.encode, encode):
        raise BadInput(f"transformers would give other ids than the tokenizer {loaded.source}")
    return model


def _merge_by_score(backend: Any, path: str) -> None:
    """transformers 5 ranks merges by their ids, and so joins spaces first that SentencePiece joins last."""
    pieces = importlib.import_module("sentencepiece").SentencePieceProcessor(path)
    table = json.loads(backend.to_str())["model"]
    if table["type"] != "BPE":
        return

    def rank(pair: tuple[str, str]) -> tuple[float, int, int]:
        return -pieces.get_score(pieces.piece_to_id("".join(pair))), -len(pair[0]), -len(pair[1])

    backend.model = importlib.import_module("tokenizers.models").BPE(
        table["vocab"], sorted(map(tuple, table["merges"]), key=rank), fuse_unk=True, byte_fallback=True
    )


def _with_llama_3_parts(backend: Any) -> Any:
    tokenizers = importlib.import_module("tokenizers")
    parts = tokenizers.pre_tokenizers
    words = parts.Split(tokenizers.Regex(_LLAMA_3_PATTERN), behavior="isolated")
    backend.pre_tokenizer = parts.Sequence([words, parts.ByteLevel(add_prefix_space=False, use_regex=False)])
    backend.decoder = tokenizers.decoders.ByteLevel()
    return backend


def _from_pretrained(source: str) -> Any:
    transformers, path = importlib.import_module("transformers"), Path(source)
    folder = path.parent if path.is_file() else path
    bare = path if path.is_file() else folder / "tokenizer.json"
    if bare.exists() and not any(
        (folder / name).exists() for name in ("tokenizer_config.json", "config.json")
    ):
        return transformers.PreTrainedTokenizerFast(tokenizer_file=str(bare))
    name, _, revision = (str(folder), "", "") if path.exists() else source.partition("@")
    return transformers.AutoTokenizer.from_pretrained(
        name, revision=revision or None, trust_remote_code=False
    )


def _huggingface(source: str) -> Tokenizer:
    try:
        model = _from_pretrained(source)
    except Exception as error:
        gated = "Check the name. A gated model needs HF_TOKEN, and its licence accepted."
        hint = None if Path(source).exists() else gated
        raise BadInput(f"Cannot load the tokenizer {source}: {one_line(error)}", hint=hint) from None
    # This call also turns off the truncation and padding that a tokenizer.json may ask for.
    plain, framed = model.encode("a", add_special_tokens=False), model.encode("a")
    # With a config and no vocabulary, transformers makes an empty tokenizer.
    if not plain:
        raise BadInput(f"The tokenizer {source} has no vocabulary")
    before = framed.index(plain[0])
    bos, eos = ([] if each is None else [each] for each in (model.bos_token_id, model.eos_token_id))
    end = framed[before + len(plain) :] or eos
    # A document's first token can be a target only if something stands before it.
    start = framed[:before] or bos or end[-1:]

    def encode(text: str) -> list[int]:
        if backend is None:
            return list(model.encode(text, add_special_tokens=False))
        return list(backend.encode_batch_fast([text], add_special_tokens=False)[0].ids)

    backend = getattr(model, "backend_tokenizer", None)
    return Tokenizer(source, "huggingface", max(model.get_vocab().values()) + 1, encode, start, end, model)
