"""Reads the JSON files that people write by hand, with errors that name the file and the place."""

import json
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, TypeAdapter, ValidationError

from rocm_jax_install.base import console
from rocm_jax_install.base.errors import BadInput
from rocm_jax_install.base.text import MIB, read_text

T = TypeVar("T")
_SHOWN_ERRORS = 8


class Block(BaseModel):
    """Part of another tool's file. Keys that we have no use for are allowed."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True)


def read_object(path: Path, *, limit: int = MIB, comments: bool = True) -> dict[str, Any]:
    """A JSON object. With `comments`, keys that start with `_` are dropped at every depth, as in CVS."""

    def build(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for key, value in pairs:
            if comments and key.startswith("_"):
                continue
            if key in found and found[key] != value:
                console.warn(f"{path} gives `{key}` twice; the last one counts")
            found[key] = value
        return found

    text = read_text(path, limit)
    if not text.strip():
        raise BadInput(f"{path} is empty")
    try:
        data = json.loads(text, object_pairs_hook=build)
    except json.JSONDecodeError as error:
        raise BadInput(
            f"{path}, line {error.lineno}, column {error.colno}: this is not JSON ({error.msg})"
        ) from None
    except (ValueError, RecursionError) as error:
        raise BadInput(f"{path} cannot be read as JSON: {error}") from None
    if not isinstance(data, dict):
        raise BadInput(f"{path} must hold a JSON object, {{...}}")
    return data


def validate(shape: type[T], data: object, path: Path, within: str = "") -> T:
    """`data` as `shape`. `within` is the key under which it stands in the file."""
    try:
        return TypeAdapter(shape).validate_python(data)
    except ValidationError as error:
        details = []
        for problem in error.errors()[:_SHOWN_ERRORS]:
            place = ".".join(str(part) for part in (within, *problem["loc"]) if part != "")
            given = "" if problem["type"] == "missing" else f" (found {problem['input']!r:.60})"
            details.append(f"{place}: {problem['msg'].removeprefix('Value error, ')}{given}")
        raise BadInput(f"{path} has missing or wrong values", details=details) from None
