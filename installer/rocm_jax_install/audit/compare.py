"""Compares an environment with another: a generation, a prefix, an installed.json, or pip's listing."""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote

from packaging.utils import canonicalize_name, canonicalize_version

from rocm_jax_install.audit.inventory import Item, recorded_items
from rocm_jax_install.base.errors import BadInput
from rocm_jax_install.base.redact import public_url
from rocm_jax_install.base.text import MIB, read_text
from rocm_jax_install.manifests.record import Installed, read_stored
from rocm_jax_install.state.prefix import Generation, Prefix

_NAME = r"(?P<name>[A-Za-z0-9][\w.-]*)(?:\[[^\]]*\])?"
_VERSION = r"(?P<version>\d[\w.+!-]*)"
_PIP_LINES = (
    re.compile(rf"{_NAME}\s*===?\s*{_VERSION}\s*(?:[;#\\].*|--hash.*)?"),
    re.compile(rf"{_NAME}\s+{_VERSION}(?:\s.*)?"),
    re.compile(rf"{_NAME}\s*@\s*(?P<url>\S+).*"),
    re.compile(rf"-e\s+(?P<url>\S+)#egg={_NAME}.*"),
    re.compile(rf"# Editable .*\({_NAME}=={_VERSION}\)"),
)
_PIP_NOISE = re.compile(
    r"#|-|Package\s+Version|\[notice\]|WARNING:|DEPRECATION:|Using Python |.*[$#>] .*pip3? (list|freeze)"
)
_WHEEL_VERSION = re.compile(r"/[\w.]+-(\d[^-/]*)-[^/]*\.whl")


@dataclass(frozen=True)
class Difference:
    """`here` or `there` is None for what only the other side has."""

    kind: str
    name: str
    here: str | None
    there: str | None


@dataclass(frozen=True)
class Comparison:
    other: str
    differences: list[Difference]
    same: int


def other_generation(reference: str, prefix: Prefix) -> Generation | None:
    """The generation that a number or a folder names. None for anything else."""
    path = Path(reference).expanduser()
    if reference.isdecimal() and not path.is_file():
        if not (generation := prefix.generation(int(reference))).complete:
            numbers = ", ".join(str(each.number) for each in prefix.generations() if each.complete)
            raise BadInput(f"{prefix.path} has no generation {reference}", hint=f"It has {numbers}.")
        return generation
    if not path.is_dir():
        return None
    if not (path / "installed.json").exists():
        raise BadInput(f"{path} is neither a prefix with an install nor a generation")
    return Generation((path / "installed.json").resolve().parent)


def read_listing(path: Path) -> list[Item]:
    text = read_text(path, 16 * MIB)
    if text.lstrip().startswith("{"):
        return list(recorded_items(read_stored(Installed, path)))
    versions = _from_pip_json(text, path) if re.match(r"\s*\[\s*[{\]]", text) else _from_pip_text(text, path)
    if not versions:
        raise BadInput(f"{path} lists no packages", hint="Save the output of `pip list` or `pip freeze`.")
    return [
        Item("package", canonicalize_name(name), None, version, "user") for name, version in versions.items()
    ]


def _from_pip_json(text: str, path: Path) -> dict[str, str]:
    try:
        return {
            str(entry["name"]): str(entry["version"])
            for entry in json.JSONDecoder().raw_decode(text.lstrip())[0]
        }
    except (ValueError, KeyError, TypeError, RecursionError):
        raise BadInput(f"{path} is not what `pip list --format=json` prints") from None


def _from_pip_text(text: str, path: Path) -> dict[str, str]:
    versions = {}
    for number, line in enumerate(map(str.strip, text.split("\n")), start=1):
        if found := next(filter(None, (pattern.fullmatch(line) for pattern in _PIP_LINES)), None):
            url = public_url(found.groupdict().get("url", ""))
            wheel = _WHEEL_VERSION.search(unquote(url))
            versions[found["name"]] = wheel[1] if wheel else url or found["version"]
        elif line and not _PIP_NOISE.match(line):
            raise BadInput(
                f"{path}, line {number}: `{line[:60]}` is not a package and its version",
                hint="Give the output of `pip list` or `pip freeze`, an installed.json, or a prefix.",
            )
    return versions


def _labels(ours: Item, theirs: Item) -> tuple[str, str] | None:
    """What to show for two items that differ. A commit or a digest counts only if both sides know one."""
    here, there = ours.installed or "", theirs.installed or ""
    if canonicalize_version(here) != canonicalize_version(there):
        return here, there
    for what, a, b in (("commit", ours.commit, theirs.commit), ("sha256", ours.sha256, theirs.sha256)):
        if a and b and a != b:
            return f"{here} ({what} {a[:12]})", f"{there} ({what} {b[:12]})"
    return None


def compare(ours: Iterable[Item], theirs: Iterable[Item], other: str) -> Comparison:
    """pip knows nothing of components, so they are left out if the other side has none."""
    there = {(item.kind, item.name): item for item in theirs if item.installed}
    kinds = {"package", *(kind for kind, _ in there)}
    here = {(item.kind, item.name): item for item in ours if item.installed and item.kind in kinds}
    differences, names = [], sorted(here.keys() | there.keys())
    for key in names:
        a, b = here.get(key), there.get(key)
        if not (a and b):
            differences.append(Difference(*key, a.installed if a else None, b.installed if b else None))
        elif labels := _labels(a, b):
            differences.append(Difference(*key, *labels))
    return Comparison(other, differences, len(names) - len(differences))
