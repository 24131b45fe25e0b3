"""Reads the JSON files that people write by hand, with errors that name the file and the place."""

import json
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, TypeAdapter, ValidationError

from rocm_jax_install.base import console, validation
from rocm_jax_install.base.errors import BadInput, did_you_mean
from rocm_jax_install.base.text import MIB, read_text

T = TypeVar("T")
_SHOWN_ERRORS = 8
_DEEPEST = 64


class Block(BaseModel):
    """Part of another tool's file. Keys that we have no use for are allowed."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True)


def read_object(path: Path, *, limit: int = MIB, comments: bool = True) -> dict[str, Any]:
    """A JSON object. With `comments`, keys that start with `_` are dropped at every depth, as in CVS."""
    return parse_object(read_text(path, limit), path, comments=comments)


def parse_object(
    text: str, path: Path, *, comments: bool = True, on_repeat: Callable[[str], None] | None = None
) -> dict[str, Any]:
    """The object in the text of `path`. `on_repeat` is called with each key that an object has twice."""

    def build(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for key, value in pairs:
            if comments and key.startswith("_"):
                continue
            if key in found and on_repeat:
                on_repeat(key)
            elif key in found and found[key] != value:
                console.warn(f"{path} gives `{key}` twice; the last one counts")
            found[key] = value
        return found

    if not text.strip():
        raise BadInput(f"{path} is empty")
    too_deep = BadInput(f"{path} is nested deeper than the limit of {_DEEPEST} levels")
    try:
        data = json.loads(text, object_pairs_hook=build)
    except json.JSONDecodeError as error:
        raise BadInput(
            f"{path}, line {error.lineno}, column {error.colno}: this is not JSON ({error.msg})"
        ) from None
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise BadInput(f"{path} cannot be read as JSON: {error}") from None
    if not isinstance(data, dict):
        raise BadInput(f"{path} must hold a JSON object, {{...}}")
    level: list[Any] = [data]
    for _ in range(_DEEPEST):
        inner = (item for each in level for item in (each.values() if isinstance(each, dict) else each))
        level = [item for item in inner if isinstance(item, dict | list)]
    if level:
        raise too_deep
    return data


def validate(shape: type[T], data: object, path: Path, within: str = "") -> T:
    """`data` as `shape`. `within` is the key under which it stands in the file."""
    try:
        return TypeAdapter(shape).validate_python(data)
    except ValidationError as error:
        problems = error.errors()[:_SHOWN_ERRORS]
        outer = (within,) if within else ()
        details = [validation.describe({**each, "loc": (*outer, *each["loc"])}) for each in problems]
        raise BadInput(f"{path} has missing or wrong values", details=details) from None


def warn_of_unknown_keys(data: Collection[str], known: Collection[str], path: Path, within: str = "") -> None:
    """Other tools' files may have keys that we do not know, but a misspelt one must not vanish."""
    for key in data:
        if key not in known:
            place = f"{within}.{key}" if within else key
            console.warn(
                f"{path}: `{place}` is not a known key, and is ignored. {did_you_mean(key, [*known])}"
            )


def variable_value(value: object) -> str:
    """A JSON value as an environment variable. RCCL and HIP read switches and counts as whole numbers."""
    if isinstance(value, bool) or (isinstance(value, float) and value.is_integer()):
        return str(int(value))
    if isinstance(value, str | int | float):
        return str(value)
    if value is None:
        raise ValueError('null is no value: leave the variable out, or write "" for an empty one')
    example = json.dumps(",".join(map(str, value))[:80] if isinstance(value, list) else "...")
    raise ValueError(f"a variable is one piece of text, such as {example}")
