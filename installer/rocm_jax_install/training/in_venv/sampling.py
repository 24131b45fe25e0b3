"""Continues a prompt with the reference model. One request starts it, and each later one gets a piece."""

import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from rocm_jax_install.base.errors import BadInput
from rocm_jax_install.base.text import format_size

from . import chat, exporting, reference, tokenizer, weights
from .model_config import Table

_pieces: list[Iterator[Table]] = []


def _prompt_ids(words: Any, request: Table) -> list[int]:
    prompt, system = request["prompt"].encode(errors="replace").decode(), request["system"]
    if words.chat_template and not request["raw"]:
        messages = [{"role": "user", "content": prompt}]
        if system is not None:
            messages.insert(0, {"role": "system", "content": system})
        text = chat.render(words, messages, "The prompt", asks=True)
        return list(words.encode(text, add_special_tokens=False))
    if system is not None:
        raise BadInput("--system needs a chat template, and does not go with --raw")
    return list(words.encode(prompt))


def _choose(logits: Any, seen: list[int], penalty: float, temperature: float) -> int:
    logits[seen] = np.where(logits[seen] > 0, logits[seen] / penalty, logits[seen] * penalty)
    if not temperature:
        return int(logits.argmax())
    chances = reference.softmax(logits.astype(np.float64) / temperature)
    return int(np.random.default_rng().choice(len(chances), p=chances))


def _generate(model: reference.Model, words: Any, ids: list[int], settings: Table) -> Iterator[Table]:
    cache: reference.Cache = {}
    start, done, shown, has_ended = len(ids), 0, 0, False
    # Some tokenizers drop the space before a text's first word.
    context = ids[-1:] if settings["continues"] else []
    skipped = len(words.decode(context, skip_special_tokens=True))
    text = ""
    while not has_ended and len(ids) - start < settings["max_tokens"]:
        hidden, done = model.hidden(ids[done:], np.arange(done, len(ids)), cache), len(ids)
        chosen = _choose(model.logits(hidden[-1]), ids, settings["penalty"], settings["temperature"])
        if not (has_ended := chosen in settings["ends"]):
            ids.append(chosen)
            text = words.decode(context + ids[start:], skip_special_tokens=True)[skipped:]
        # A character may take several tokens.
        if not text.endswith("\ufffd"):
            yield {"text": text[shown:]}
            shown = len(text)
    yield {"text": text[shown:], "has_ended": has_ended}


def _start(request: Table) -> Iterator[Table]:
    model = weights.open_model(request["source"])
    if not model.tokenizer:
        raise BadInput(f"{model.title} has no tokenizer")
    words = tokenizer.for_transformers(tokenizer.load(model.tokenizer))
    ids, context = _prompt_ids(words, request), model.config.max_position_embeddings
    if not 0 < len(ids) < context:
        raise BadInput(f"The prompt has {len(ids):,} tokens, and this model takes 1 to {context - 1:,}")
    if max(ids) >= model.config.vocab_size:
        raise BadInput(
            f"The prompt has the id {max(ids):,}, and {model.title} only {model.config.vocab_size:,}"
        )
    if (size := 4 * weights.describe(model)["parameters"]) > (request["memory"] or size):
        raise BadInput(
            f"{model.title} needs {format_size(size)} of memory; {format_size(request['memory'])} are free",
            hint="Run this on a compute node, for example under srun.",
        )
    with tempfile.TemporaryDirectory() as scratch:
        loaded = {name: np.ascontiguousarray(each, np.float32) for name, each in model.tensors(Path(scratch))}
    published = model if isinstance(model, weights.Published) else model.base
    own = exporting.generation_settings(published.folder if published else None, model.config, words)
    settings = {
        "ends": np.ravel(own["eos_token_id"]).tolist(),
        "penalty": own.get("repetition_penalty") or 1.0,
        "temperature": request["temperature"],
        "max_tokens": min(request["max_tokens"], context - len(ids)),
        "continues": request["raw"] or not words.chat_template,
    }
    return _generate(reference.Model(model.config, loaded.__getitem__), words, ids, settings)


def answer(request: Table) -> Table:
    if "source" not in request:
        return next(_pieces[0])
    _pieces[:] = [_start(request)]
    return {}
