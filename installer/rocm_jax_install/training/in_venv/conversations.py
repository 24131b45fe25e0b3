"""The layouts in which people keep conversations, as the messages that a chat template takes."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from rocm_jax_install.base.errors import BadInput

Message = dict[str, Any]
# Each layout by the column that marks it, with the others that it reads.
LAYOUTS = {
    "messages": ("system", "tools"),
    "conversations": ("system", "tools"),
    "completion": ("prompt", "tools"),
    "instruction": ("output", "input", "system", "history"),
}
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "observation": "tool"}
_ROLES = ("system", "developer", "user", "assistant", "tool", "ipython")
_HINT = 'A message is {"role": "user", "content": "..."}. Answers have the role `assistant`.'


class Conversation(NamedTuple):
    where: str
    messages: list[Message]
    # The numbers of the messages that are learned.
    answers: list[int]
    tools: object = None
    # Whether it is a prompt and a completion in text, which mean something without a template too.
    is_plain: bool = False


def _list(value: object, where: str, column: str) -> list[Any]:
    """In a CSV file, a list is a cell of JSON."""
    try:
        items = json.loads(value) if isinstance(value, str) and value else value or []
    except (ValueError, RecursionError):
        items = None
    if not isinstance(items, list):
        raise BadInput(f"{where}: `{column}` must be a list")
    return items


def _text(row: Mapping[str, Any], column: str, where: str) -> str:
    if column not in row:
        raise BadInput(f"{where} has no column `{column}`; it has: {', '.join(row)}")
    if not isinstance(value := row[column], str | int | float | None):
        raise BadInput(f"{where}: `{column}` holds {type(value).__name__}, not text")
    return "" if value is None else str(value)


def _message(given: object, where: str) -> Message:
    # Arrow gives each message every key that any has, as null.
    message = (
        {key: each for key, each in given.items() if each is not None} if isinstance(given, dict) else {}
    )
    role = str(message.pop("role", None) or message.pop("from", "")).lower()
    content = message.pop("content", message.pop("value", "" if "tool_calls" in message else None))
    if isinstance(content, list) and all(isinstance(each, dict) and each.get("text") for each in content):
        content = "".join(str(each["text"]) for each in content)
    if not role or not isinstance(content, str):
        raise BadInput(f"{where} needs a `role`, and text as its `content`", hint=_HINT)
    if (role := _SHAREGPT_ROLES.get(role, role)) not in _ROLES:
        raise BadInput(f"{where} has the role `{role}`, which is none of {', '.join(_ROLES)}", hint=_HINT)
    return {**message, "role": role, "content": content}


def _messages(row: Mapping[str, Any], column: str, where: str) -> list[Message]:
    items = enumerate(_list(row.get(column), where, column), 1)
    return [_message(each, f"{where}: message {number}") for number, each in items]


def _exchange(question: str, answer: str) -> list[Message]:
    return [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]


def _alpaca(row: Mapping[str, Any], where: str) -> tuple[list[Message], list[Message]]:
    history: list[Message] = []
    for pair in _list(row.get("history"), where, "history"):
        if not isinstance(pair, list) or list(map(type, pair)) != [str, str]:
            raise BadInput(f"{where}: `history` must hold pairs of a question and an answer")
        history += _exchange(*pair)
    parts = [_text(row, column, where) for column in ("instruction", "input") if row.get(column)]
    return history, _exchange("\n\n".join(parts), _text(row, "output", where))


def read(row: Mapping[str, Any], column: str, where: str) -> Conversation:
    """`column` marks the layout. Any other than those of `LAYOUTS` holds messages."""
    prompt: list[Message] = []
    is_plain = column == "completion" and not isinstance(row[column], list)
    if is_plain:
        learned = _exchange(_text(row, "prompt", where), _text(row, column, where))
    elif column == "completion":
        prompt, learned = _messages(row, "prompt", where), _messages(row, column, where)
    elif column == "instruction":
        history, last = _alpaca(row, where)
        learned = history + last
    else:
        learned = _messages(row, column, where)
    has_own = any(each["role"] == "system" for each in learned)
    if "system" in LAYOUTS.get(column, ()) and row.get("system") and not has_own:
        prompt = [{"role": "system", "content": _text(row, "system", where)}]
    messages = prompt + learned
    # An opening that nobody asked for is part of the prompt.
    answers = [
        turn
        for turn, message in enumerate(messages)
        if turn >= max(1, len(prompt)) and message["role"] == "assistant" and _is_taught(message)
    ]
    return Conversation(where, messages, answers, _list(row.get("tools"), where, "tools") or None, is_plain)


def _is_taught(answer: Message) -> bool:
    """An empty answer is a gap in the data. OpenAI's layout marks a bad one with a weight of 0."""
    return bool(answer["content"].strip() or answer.get("tool_calls")) and answer.get("weight") != 0
