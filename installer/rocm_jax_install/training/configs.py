"""Reads MaxText's and Primus's YAML configs as their own loaders do."""

import functools
import re
from pathlib import Path
from typing import Any

import yaml

from rocm_jax_install.base.errors import BadInput
from rocm_jax_install.base.text import read_text

Table = dict[str, Any]
_LONGEST_CHAIN = 32


class _Loader(yaml.SafeLoader):
    """MaxText reads 1e-4 as a number, where YAML 1.1 wants a point in it."""


_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), list("-+.0123456789")
)


@functools.cache
def read(path: Path) -> Table:
    """One file, without what it inherits. The result is shared, so it must not be changed."""
    try:
        table = yaml.load(read_text(path), _Loader) or {}
    except yaml.MarkedYAMLError as error:
        mark = error.context_mark or error.problem_mark
        raise BadInput(
            f"{path}, line {mark.line + 1 if mark else 1}: not valid YAML: {error.problem}"
        ) from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise BadInput(f"{path} is not valid YAML: {error}") from None
    if not isinstance(table, dict):
        raise BadInput(f"{path} is not a config: it must hold lines of `key: value`")
    return table


def lineage(path: Path, shipped: Path) -> list[Path]:
    """A MaxText config, then each `base_config` in turn: beside its child, else among those `shipped`."""
    chain = [path]
    while name := read(chain[-1]).get("base_config"):
        parent = next(filter(Path.is_file, (chain[-1].parent / str(name), shipped / str(name))), None)
        if parent is None:
            raise BadInput(f"{chain[-1]}: base_config: there is no {name}, beside it or in {shipped}")
        if len(chain) >= _LONGEST_CHAIN or any(parent.samefile(each) for each in chain):
            raise BadInput(f"{chain[-1]}: base_config: {name} makes a cycle, or a chain of over 32 files")
        chain.append(parent)
    return chain


def merged(chain: list[Path]) -> Table:
    return {key: value for path in reversed(chain) for key, value in read(path).items()}


def parse_value(text: str) -> object:
    """As MaxText reads the value in KEY=VALUE."""
    try:
        return yaml.load(text, _Loader) if text else ""
    except (yaml.YAMLError, ValueError, RecursionError):
        return text
