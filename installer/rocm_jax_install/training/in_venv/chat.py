"""A conversation as the tokenizer's chat template writes it. The answers and their ends are the targets."""

import os
from collections.abc import Iterator
from typing import Any

from rocm_jax_install.base.errors import BadInput

from .readers import Listed, one_line
from .tokenizer import Tokenizer


def encode(tokenizer: Tokenizer, conversation: Listed) -> tuple[list[int], list[bool]]:
    """The ids, and whether each is a target."""
    model, messages = tokenizer.huggingface, _messages(conversation)
    if not getattr(model, "chat_template", None) or not hasattr(model, "backend_tokenizer"):
        raise BadInput(
            f"{conversation.where} holds messages, and the tokenizer has no chat template",
            hint="Give --tokenizer the name or the folder of a model that was tuned for chat.",
        )
    text = _render(model, messages, conversation.where)
    encoding = model.backend_tokenizer.encode(text, add_special_tokens=False)
    ids, offsets = list(encoding.ids), encoding.offsets
    special = {number for number, token in model.added_tokens_decoder.items() if token.special}
    is_target = [False] * len(ids)
    for start, end in _answers(model, messages, text, conversation.where):
        for place, (first, last) in enumerate(offsets):
            if last > start and (end is None or first < end):
                is_target[place] = True
                if end is None and ids[place] in special:
                    break
    # Some templates leave the end of the last answer to whoever trains on it.
    if is_target[-1] and ids[-1] not in special:
        return [*ids, *tokenizer.end], is_target + [True] * len(tokenizer.end)
    return ids, is_target


def _messages(conversation: Listed) -> list[dict[str, Any]]:
    """Arrow gives each message every key that any has, as null."""
    messages = []
    for number, each in enumerate(conversation.items, 1):
        message = {key: value for key, value in each.items() if value is not None}
        if "role" not in message or not (isinstance(message.get("content"), str) or "tool_calls" in message):
            raise BadInput(
                f"{conversation.where}: message {number} needs a `role`, and text as its `content`",
                hint='A message is {"role": "user", "content": "..."}. Answers have the role `assistant`.',
            )
        messages.append({"content": "", **message})
    return messages


def _render(model: Any, messages: list[dict[str, Any]], where: str, asks: bool = False) -> str:
    try:
        text = model.apply_chat_template(messages, tokenize=False, add_generation_prompt=asks)
    except Exception as error:
        raise BadInput(f"{where}: the chat template refuses this: {one_line(error)}") from None
    return str(text).encode(errors="replace").decode()


def _answers(
    model: Any, messages: list[dict[str, Any]], text: str, where: str
) -> Iterator[tuple[int, int | None]]:
    """Where each starts and ends in `text`. Without an end, it reaches to the next special token.

    That is for a template which writes an answer differently once others follow it, as Qwen3's does.
    """
    for turn, message in enumerate(messages):
        # An opening that nobody asked for is part of the prompt.
        if message["role"] != "assistant" or turn == 0:
            continue
        prompt = _render(model, messages[:turn], where, asks=True)
        start = len(os.path.commonprefix([prompt, text]))  # noqa: RUF071
        if start < len(prompt) and start < len(_render(model, messages[:turn], where)):
            raise BadInput(
                f"{where}: the chat template rewrites earlier turns, so answer {turn + 1} cannot be found",
                hint="Give each answer a conversation of its own, or tokenise it into input_ids and labels.",
            )
        # The line break after the end of a turn is the template's: the model has stopped by then.
        answered = _render(model, messages[: turn + 1], where).rstrip()
        yield start, len(answered) if text.startswith(answered) else None
