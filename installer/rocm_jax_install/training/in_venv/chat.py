"""A conversation as the tokenizer's chat template writes it. The answers and their ends are the targets."""

import os
from collections.abc import Iterator
from typing import Any

from rocm_jax_install.base.errors import BadInput

from .conversations import Conversation, Message
from .readers import one_line
from .tokenizer import Tokenizer


def encode(tokenizer: Tokenizer, conversation: Conversation) -> tuple[list[int], list[bool]]:
    """The ids, and whether each is a target."""
    model = tokenizer.huggingface
    if not tokenizer.has_template:
        return _without_template(tokenizer, conversation)
    text = render(model, conversation.messages, conversation.where, tools=conversation.tools)
    encoding = model.backend_tokenizer.encode(text, add_special_tokens=False)
    ids, offsets, special = list(encoding.ids), encoding.offsets, _special(model)
    is_target = [False] * len(ids)
    for start, end in _answers(model, conversation, text):
        for place, (first, last) in enumerate(offsets):
            if last > start and (end is None or first < end):
                is_target[place] = True
                if end is None and ids[place] in special:
                    break
    # Some templates leave the end of the last answer to whoever trains on it.
    if is_target[-1] and ids[-1] not in special:
        return [*ids, *tokenizer.end], is_target + [True] * len(tokenizer.end)
    return ids, is_target


def _without_template(tokenizer: Tokenizer, conversation: Conversation) -> tuple[list[int], list[bool]]:
    if not conversation.is_plain:
        raise BadInput(
            f"{conversation.where} holds messages, and the tokenizer has no chat template",
            hint="Give --tokenizer the name or the folder of a model that was tuned for chat.",
        )
    prompt, completion = (each["content"].encode(errors="replace").decode() for each in conversation.messages)
    asked, whole = tokenizer.encode(prompt), tokenizer.encode(prompt + completion)
    # A token that spans both is part of the completion.
    masked = len(tokenizer.start) + len(os.path.commonprefix([asked, whole]))  # noqa: RUF071
    ids = [*tokenizer.start, *whole, *tokenizer.end]
    return ids, [bool(conversation.answers) and place >= masked for place in range(len(ids))]


def _special(model: Any) -> set[int]:
    return {number for number, token in model.added_tokens_decoder.items() if token.special}


def end_of_turn(model: Any) -> int | None:
    """The special token with which the template ends an answer."""
    turns = [{"role": "user", "content": "?"}, {"role": "assistant", "content": "@@"}]
    try:
        after = render(model, turns, "").rpartition("@@")[2]
    except BadInput:
        return None
    ids: list[int] = model.encode(after, add_special_tokens=False)
    return next(filter(_special(model).__contains__, ids), None)


def render(model: Any, messages: list[Message], where: str, asks: bool = False, tools: object = None) -> str:
    try:
        text = model.apply_chat_template(messages, tools=tools, tokenize=False, add_generation_prompt=asks)
    except Exception as error:
        raise BadInput(f"{where}: the chat template refuses this: {one_line(error)}") from None
    return str(text).encode(errors="replace").decode()


def _answers(model: Any, conversation: Conversation, text: str) -> Iterator[tuple[int, int | None]]:
    """Where each starts and ends in `text`. Without an end, it reaches to the next special token.

    That is for a template which writes an answer differently once others follow it, as Qwen3's does.
    """

    def up_to(turn: int, asks: bool = False) -> str:
        return render(model, conversation.messages[:turn], conversation.where, asks, conversation.tools)

    for turn in conversation.answers:
        prompt = up_to(turn, asks=True)
        start = len(os.path.commonprefix([prompt, text]))  # noqa: RUF071
        if start < len(prompt) and start < len(up_to(turn)):
            raise BadInput(
                f"{conversation.where}: the chat template rewrites earlier turns, "
                f"so answer {turn + 1} cannot be found",
                hint="Give each answer a conversation of its own, or tokenise it into input_ids and labels.",
            )
        # The line break after the end of a turn is the template's: the model has stopped by then.
        answered = up_to(turn + 1).rstrip()
        yield start, len(answered) if text.startswith(answered) else None
