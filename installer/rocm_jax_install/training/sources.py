"""Finds what --data and --eval-data name: files on this machine, and data sets on the Hub."""

import glob
import os
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from rocm_jax_install.base.errors import BadInput
from rocm_jax_install.base.text import read_text
from rocm_jax_install.runs.folder import RunFolder
from rocm_jax_install.training import data_files
from rocm_jax_install.training.data_files import Part
from rocm_jax_install.training.paths import absolute, is_on_the_hub


@dataclass
class Sources:
    # Paths, and names on the Hub, in the order in which they are read.
    names: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    @property
    def files(self) -> list[str]:
        return [name for name in self.names if os.path.isabs(name)]


def find(flag: str, given: Sequence[str], part: Part, run: RunFolder, held_out: Collection[str]) -> Sources:
    """Each file once, however many links lead to it, and none of those `held_out`."""
    found, unique = Sources(), dict[str, str]()
    for text in given:
        for name in [text] if is_on_the_hub(text) else _files(flag, text, part, run, found.warnings):
            unique.setdefault(os.path.realpath(name), name)
    shared = unique.keys() & set(map(os.path.realpath, held_out))
    if shared and shared == unique.keys():
        found.warnings.append("--eval-data is the same as --data, so it shows only what was memorised.")
    elif shared:
        names = _some([unique.pop(each) for each in sorted(shared)])
        found.warnings.append(f"{flag} leaves out what is in --eval-data: {names}.")
    found.names = list(unique.values())
    return found


def _some(paths: Sequence[str], within: str | None = None) -> str:
    more = f" and {len(paths) - 3:,} more" if len(paths) > 3 else ""
    return ", ".join(os.path.relpath(each, within or os.path.dirname(each)) for each in paths[:3]) + more


def _files(flag: str, text: str, part: Part, run: RunFolder, warnings: list[str]) -> list[str]:
    path = absolute(text)
    try:
        sizes = {name: os.stat(name).st_size for name in _expand(flag, path, text, run)}
    except OSError as error:
        raise BadInput(f"{flag}: cannot read {error.filename}: {error.strerror}") from None
    taken = data_files.by_kind(sizes)
    of_other_kinds = [name for name in sorted(sizes.keys() - taken) if not data_files.is_metadata(name)]
    if os.path.isdir(path):
        card = Path(path, data_files.CARD)
        inside = {os.path.relpath(name, path): size for name, size in sizes.items()}
        front = _front_matter(card) if str(card) in sizes else ""
        chosen = [
            os.path.join(path, name) for name in data_files.choose(path, inside, front, part, strict=False)
        ]
        if part.is_training and (others := sorted(set(taken) - set(chosen))):
            names = _some(others, path)
            warnings.append(f"{flag} takes only the split `{part.splits[0]}`, and leaves out {names}.")
        taken = chosen
    if not taken:
        raise BadInput(f"{flag}: {path} has no data in a format that we read", hint=data_files.FORMATS)
    if others := sorted(set(of_other_kinds) - set(taken)):
        warnings.append(f"{flag} leaves out {_some(others)}, as another kind of file than the rest.")
    return sorted(taken)


def _front_matter(card: Path) -> str:
    with card.open("rb") as file:
        has_any = b"---" in file.read(8)
    return read_text(card, limit=1 << 24) if has_any else ""


def _expand(flag: str, path: str, text: str, run: RunFolder) -> Iterator[str]:
    matches = [path] if os.path.exists(path) else _glob(os.path.expanduser(text))
    if not matches:
        hint = "A data set on the Hugging Face Hub is OWNER/NAME."
        raise BadInput(f"{flag}: there is no {path}", hint=hint)
    seen: set[str] = set()
    for match in map(os.path.abspath, matches):
        names = _walk(match, run, seen) if os.path.isdir(match) else [match]
        yield from (name for name in names if not run.is_own_file(Path(name)))


def _glob(pattern: str) -> list[str]:
    """As in a shell, `**` follows no links. Python's own would go round a loop of them."""
    before, stars, after = pattern.partition("**")
    if not stars or (before and not before.endswith("/")):
        return sorted(glob.glob(pattern))
    found = []
    for top in glob.glob(before or "."):
        for folder, subfolders, _ in os.walk(top, onerror=_raise):
            subfolders[:] = [name for name in subfolders if not name.startswith(".")]
            rest = after.lstrip("/") if after.startswith("/") else f"*{after}"
            found += _glob(os.path.join(glob.escape(folder), rest))
    return sorted(found)


def _raise(error: OSError) -> None:
    raise error


def _walk(top: str, run: RunFolder, seen: set[str]) -> Iterator[str]:
    """Follows links, but not back up. Hidden files and other runs are no data."""
    above = set(map(str, Path(top).resolve().parents))
    for folder, subfolders, names in os.walk(top, onerror=_raise, followlinks=True):
        real, other = os.path.realpath(folder), RunFolder(Path(folder))
        is_another_run = other != run and other.is_run and other.launch.exists()
        if real in seen or real in above or is_another_run:
            subfolders.clear()
            continue
        seen.add(real)
        subfolders[:] = sorted(name for name in subfolders if not name.startswith("."))
        for path in (os.path.join(folder, name) for name in sorted(names) if not name.startswith(".")):
            # A link to nothing is a mistake only if it stands for data.
            if os.path.isfile(path) or (data_files.kind_of(path) and not os.path.exists(path)):
                yield path
