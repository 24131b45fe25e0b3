"""Turns pydantic's validation errors into messages that name the key and the fault."""

import re
from collections.abc import Mapping
from typing import Any

from pydantic import ByteSize, TypeAdapter, ValidationError

from rocm_jax_install.base.errors import BadInput


def key_of(error: Mapping[str, Any]) -> str:
    """The dotted key of one of `ValidationError.errors()`."""
    return ".".join(str(part) for part in error["loc"] if part != "[key]")


def complaint(error: Mapping[str, Any]) -> str:
    if error["type"] == "missing":
        return "this key is required"
    if error["type"] == "extra_forbidden":
        return "unknown key"
    if error["type"] == "value_error":
        return str(error["ctx"]["error"])
    message = re.sub(r"a valid dictionary.*", "a table", error["msg"].replace("Input should", "must"))
    return f"{message}, not {str(error['input'])[:60]!r}"


def describe(error: Mapping[str, Any]) -> str:
    return f"{key_of(error)}: {complaint(error)}"


def parse_size(size: str, setting: str, example: str) -> int:
    """The bytes of a size such as 200GB, which the user gave as `setting`."""
    try:
        return int(TypeAdapter(ByteSize).validate_python(size))
    except ValidationError:
        raise BadInput(f"{setting}: {size!r} is not a size, such as {example}") from None
