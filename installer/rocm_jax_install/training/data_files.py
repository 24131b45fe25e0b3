"""Tells from their names which files of a data set are read, and how: on disk and on the Hub alike."""

import fnmatch
import re
from collections.abc import Mapping, Sequence
from pathlib import PurePosixPath
from typing import Any, NamedTuple

import yaml

from rocm_jax_install.base.errors import BadInput

CARD = "README.md"
FORMATS = "Data is JSON, CSV, Parquet, Arrow, text, Markdown or source code, known by the file's ending."
_ENDINGS = {
    "json": "jsonl ndjson json",
    "csv": "csv tsv",
    "parquet": "parquet",
    "arrow": "arrow feather",
    "text": "txt text",
    "markup": "md markdown mdx rst tex",
    "code": "c cc cpp cs css cu cuh cxx f90 go h hip hpp hs html java jl js jsx kt lua php pl py r rb rs "
    "scala sh sql swift ts tsx",
}
_KINDS = {ending: kind for kind, endings in _ENDINGS.items() for ending in endings.split()}
_ENDING = re.compile(rf"\.({'|'.join(_KINDS)})(?:\.(?:gz|bz2|xz|zst))?$", re.IGNORECASE)
_ROWS = ("json", "csv", "parquet", "arrow")
# What the `datasets` library writes beside its data.
_METADATA = re.compile(r"(dataset_infos?|dataset_dict|state)\.json|cache-[0-9a-f]{16}\w*\.arrow")
_ABOUT = re.compile(r"(readme|licen[cs]e)\b", re.IGNORECASE)
_SPLITS = {
    "train": "train|training",
    "validation": "validation|valid|val|dev",
    "test": "test|testing|eval|evaluation",
}


class Part(NamedTuple):
    """What is wanted of a data set. Without a `split`, `train` or else one that is held out."""

    is_training: bool
    split: str | None = None
    config: str | None = None
    folder: str | None = None

    @property
    def splits(self) -> list[str]:
        if self.split:
            return [self.split]
        return ["train"] if self.is_training else ["validation", "test"]


def kind_of(name: str) -> str | None:
    found = _ENDING.search(name)
    return _KINDS[found[1].lower()] if found else None


def is_metadata(name: str) -> bool:
    return bool(_METADATA.fullmatch(PurePosixPath(name).name))


def by_kind(sizes: Mapping[str, int]) -> list[str]:
    """A data set has scripts and a README, and a source tree has JSON. What takes more bytes is the data."""
    kinds = {name: kind for name in sizes if (kind := kind_of(name)) and not is_metadata(name)}
    content = {name: kind for name, kind in kinds.items() if not _ABOUT.match(PurePosixPath(name).name)}

    def size(*wanted: str) -> int:
        return sum(sizes[name] for name, kind in content.items() if kind in wanted)

    if size("markup", "code") > size("text", *_ROWS):
        return [name for name, kind in kinds.items() if kind not in _ROWS]
    taken = ("text", *_ROWS) if size(*_ROWS) else ("text", "markup", *_ROWS)
    return [name for name, kind in content.items() if kind in taken] or list(kinds)


def choose(title: str, sizes: Mapping[str, int], card: str, part: Part, strict: bool) -> list[str]:
    """The files of that part, by the data set's card or else by their names, which are relative to it.

    Unless `strict`, a folder that has no such parts is taken whole: the options may be for another source.
    """
    if not strict:
        has_folder = any(name.startswith(f"{(part.folder or '').strip('/')}/") for name in sizes)
        part = Part(*part[:2], part.config if card else None, part.folder if has_folder else None)
    config = _config(title, card, part.config)
    folder = str(part.folder or config.get("data_dir") or "").strip("/")
    inside = {name: size for name, size in sizes.items() if not folder or name.startswith(f"{folder}/")}
    splits = {} if part.folder else _declared_splits(config, list(inside), folder)
    if not any(splits.values()):
        splits = _named_splits(by_kind(inside), part)
        if set(splits) == {"train"} and not strict:
            return splits["train"]
    found = next((splits[name] for name in part.splits if splits.get(name)), [])
    if splits and not found:
        option = "train_split" if part.is_training else "hf_eval_split"
        raise BadInput(
            f"{title} has no split `{part.splits[0]}`; it has: {', '.join(splits)}",
            hint=f"Choose one with {option}=NAME, or name its files.",
        )
    return found


def _config(title: str, card: str, wanted: str | None) -> Mapping[str, Any]:
    head = re.match(r"---\s*\n(.*?)\n---", card, re.DOTALL)
    try:
        listed = yaml.safe_load(head[1])["configs"] if head else []
        configs = {str(each["config_name"]): each for each in listed}
    except (yaml.YAMLError, KeyError, TypeError):
        configs = {}
    defaults = [name for name, each in configs.items() if each.get("default") or name == "default"]
    if not wanted and len(configs) <= 1:
        return next(iter(configs.values()), {})
    if (name := wanted or next(iter(defaults), None)) not in configs:
        problem = f"has no configuration `{wanted}`" if wanted else "has several configurations"
        names = ", ".join(list(configs)[:20]) or "it lists none"
        raise BadInput(f"{title} {problem}: {names}", hint="Choose with hf_name=NAME, or hf_data_dir=FOLDER.")
    return dict(configs[name])


def _declared_splits(config: Mapping[str, Any], names: Sequence[str], folder: str) -> dict[str, list[str]]:
    splits: dict[str, list[str]] = {}
    for entry in _listed(config.get("data_files")):
        split, paths = (
            (entry.get("split"), entry.get("path")) if isinstance(entry, dict) else ("train", entry)
        )
        patterns = [str(PurePosixPath(folder, str(each))) for each in _listed(paths)]
        found = (name for name in names if any(_matches(name, pattern) for pattern in patterns))
        splits.setdefault(str(split), []).extend(by_kind(dict.fromkeys(found, 1)))
    return splits


def _listed(value: object) -> list[Any]:
    if value is None:
        return []
    return value if isinstance(value, list) else [value]


def _matches(name: str, pattern: str) -> bool:
    if "**" in pattern:
        return fnmatch.fnmatchcase(name, pattern.replace("**/", "*"))
    return name.count("/") == pattern.count("/") and fnmatch.fnmatchcase(name, pattern)


def _named_splits(names: Sequence[str], part: Part) -> dict[str, list[str]]:
    """A file that names no split is for training. So is any text, unless other text is named `train`."""
    words = _SPLITS
    if part.split and part.split not in words:
        words = {part.split: re.escape(part.split), **words}
    patterns = {
        split: re.compile(rf"(?<![a-z])({each})(?![a-z])", re.IGNORECASE) for split, each in words.items()
    }

    def split_of(name: str) -> str | None:
        pieces = reversed(name.split("/")) if kind_of(name) in ("text", *_ROWS) else ()
        return next((split for piece in pieces for split in patterns if patterns[split].search(piece)), None)

    named = {name: split_of(name) for name in names}
    has_splits = bool({"train", part.split or "train"} & set(named.values()))
    splits: dict[str, list[str]] = {}
    for name, split in named.items():
        is_meant = has_splits or kind_of(name) in _ROWS
        splits.setdefault(split if split and is_meant else "train", []).append(name)
    return splits
