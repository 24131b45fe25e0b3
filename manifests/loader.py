"""Reads a manifest and the ones that it extends. Every complaint names the file and the key."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import tomli
from packaging.utils import canonicalize_name
from pydantic import ValidationError

from rocm_jax_install.base import validation
from rocm_jax_install.base.errors import BadInput, did_you_mean
from rocm_jax_install.base.redact import public_url
from rocm_jax_install.base.text import MIB, read_text
from rocm_jax_install.manifests.consistency import contradictions
from rocm_jax_install.manifests.release import Release, release_model
from rocm_jax_install.manifests.schema import FORMAT
from rocm_jax_install.manifests.stage_names import builder

SHIPPED = Path(__file__).resolve().parent
DEFAULT_RELEASE = "v26.5"
SYSTEM_RELEASE = "system"
OWN_COPY, OWN_LOCK = "release.toml", "release.lock"
LONGEST_CHAIN = 32

Data = dict[str, Any]


@dataclass(frozen=True)
class Manifest:
    release: Release
    path: Path
    origins: Mapping[str, Path]
    # The versions of a site's ROCm that it has a [for_rocm] table for.
    rocm_versions: list[str] = field(default_factory=list)

    def where(self, key: str) -> str:
        """`FILE: key`, for the file that last said something at or under this key."""
        return _where(key, self.origins, self.path)

    @property
    def lock_path(self) -> Path | None:
        lock = self.release.python.lock
        if lock is None:
            return None
        beside = self.origins["python.lock"].parent / lock
        return SHIPPED / lock if not beside.exists() and (SHIPPED / lock).exists() else beside

    def files(self) -> dict[str, str]:
        """A copy that stands on its own, as file names and their text."""
        lock = {OWN_LOCK: read_text(self.lock_path, 16 * MIB)} if self.lock_path else {}
        # Estimates say nothing of what was installed, and earlier installers refuse the table.
        bare = replace(self, release=self.release.model_copy(update={"estimates": {}}))
        return {**lock, OWN_COPY: bare.as_toml(OWN_LOCK)}

    def as_toml(self, lock_name: str | None = None) -> str:
        """The manifest with its inheritance resolved, and without credentials."""
        import tomli_w

        data = self.release.model_dump(exclude_defaults=True)
        if self.lock_path:
            data["python"]["lock"] = lock_name or self.release.python.lock
        return tomli_w.dumps(_shareable({"format": FORMAT, **data}))


def _shareable(data: Any, key: str = "") -> Any:
    if isinstance(data, dict):
        if key in ("packages", "build_packages"):
            return {name: pin["version"] if len(pin) == 1 else pin for name, pin in data.items()}
        return {name: _shareable(value, name) for name, value in data.items()}
    return public_url(data) if isinstance(data, str) and re.fullmatch(r"\w+://\S+", data) else data


def shipped_names() -> list[str]:
    names = sorted(path.stem for path in SHIPPED.glob("*.toml"))
    return sorted(names, key=lambda name: [int(number) for number in re.findall(r"\d+", name)])


def load(reference: str, rocm_version: str | None = None) -> Manifest:
    """Load a shipped release by its name, or a file by its path.

    Of its [for_rocm] tables, that of `rocm_version` applies, else the first.
    """
    path = _locate(reference, Path(), "--release")
    data: Data = {}
    origins: dict[str, Path] = {}
    chain = [(file, own, _rocm_tables(own, file)) for file, own in reversed(_chain(path))]
    rocm_versions = list(dict.fromkeys(version for _, _, tables in chain for version in tables))
    rocm_version = rocm_version or next(iter(rocm_versions), None)
    for file, own, tables in chain:
        _remove_keys(data, own.pop("remove", []), file)
        # These describe one release, so they are not handed down.
        _merge(
            data,
            {"name": re.sub(r"[^\w.-]", "-", file.stem, flags=re.ASCII), "description": ""},
            file,
            origins,
        )
        _merge(data, own, file, origins)
        if rocm_version in tables:
            _merge(data, {"rocm": {"version": rocm_version}}, file, origins)
            _merge(data, tables[rocm_version], file, origins)
    try:
        manifest = Manifest(release_model().model_validate(data), path, origins, rocm_versions)
    except ValidationError as error:
        _refuse([_describe(each, data, origins, path) for each in error.errors()])
        raise
    complaints = list(contradictions(manifest.release, manifest.where))
    if manifest.lock_path and not manifest.lock_path.is_file():
        complaints.append(("python.lock", f"{manifest.lock_path} does not exist"))
    _refuse([f"{manifest.where(key)}: {complaint}" for key, complaint in complaints])
    return manifest


def _rocm_tables(own: Data, file: Path) -> dict[str, Data]:
    """Takes the [for_rocm] tables out of one file's keys."""
    tables = own.pop("for_rocm", {})
    if isinstance(tables, dict) and all(
        re.fullmatch(r"\d+\.\d+", version) and isinstance(table, dict) for version, table in tables.items()
    ):
        return tables
    raise BadInput(f'{file}: for_rocm: name each table by two numbers in quotes, as in [for_rocm."7.2"]')


def _refuse(complaints: list[str]) -> None:
    if complaints:
        raise BadInput(complaints[0], details=complaints[1:20])


def _locate(reference: str, folder: Path, asked_by: str) -> Path:
    if reference in shipped_names():
        return SHIPPED / f"{reference}.toml"
    path = folder / os.path.expanduser(reference)
    if not path.exists():
        looks_like_file = "/" in reference or reference.endswith(".toml")
        raise BadInput(
            f"{asked_by}: there is no release or file `{reference}`",
            hint=None if looks_like_file else did_you_mean(reference, shipped_names()),
        )
    if path.is_dir():
        raise BadInput(f"{asked_by}: `{reference}` is a folder", hint="Name a manifest file, or a release.")
    return path.resolve()


def _chain(path: Path) -> list[tuple[Path, Data]]:
    """The file, then each file that it extends."""
    chain: list[tuple[Path, Data]] = []
    while True:
        data = _parse(path)
        chain.append((path, data))
        parent = data.pop("extends", None)
        if parent is None:
            return chain
        if not isinstance(parent, str):
            raise BadInput(f"{path}: extends: must be the name of a release or a file, in quotes")
        if not parent.strip():
            raise BadInput(
                f"{path}: extends: is empty",
                hint=f'Name a release or a file, as in extends = "{DEFAULT_RELEASE}", or delete the line.',
            )
        following = _locate(parent, path.parent, f"{path}: extends")
        files = [file for file, _ in chain]
        if following in files:
            cycle = " -> ".join(file.name for file in (*files, following))
            raise BadInput(f"{path}: extends: this makes a cycle: {cycle}")
        if len(chain) >= LONGEST_CHAIN:
            raise BadInput(f"{path}: extends: more than {LONGEST_CHAIN} manifests extend each other")
        path = following


def _parse(path: Path) -> Data:
    try:
        data = tomli.loads(read_text(path))
    except (tomli.TOMLDecodeError, RecursionError) as error:
        raise BadInput(f"{path}: this is not valid TOML: {error}") from None
    if isinstance(data.get("format"), int) and data["format"] > FORMAT:
        raise BadInput(f"{path}: format: {data['format']} needs a newer rocm-jax-install")
    return data


def _remove_keys(data: Data, keys: object, file: Path) -> None:
    if not (isinstance(keys, list) and all(isinstance(key, str) for key in keys)):
        raise BadInput(f"{file}: remove: must be a list of dotted keys")
    for key in keys:
        *parents, last = key.split(".")
        table: Any = data
        for parent in parents:
            table = table.get(parent) if isinstance(table, dict) else None
        last = canonicalize_name(last) if parents[-1:] == ["packages"] else last
        if not isinstance(table, dict) or last not in table:
            raise BadInput(f"{file}: remove: `{key}` is not among the inherited keys")
        del table[last]


def _merge(base: Data, changes: Data, file: Path, origins: dict[str, Path], at: str = "") -> None:
    names_packages = at.endswith(("packages.", "overrides.", "excludes."))
    for name, value in changes.items():
        name = canonicalize_name(name) if names_packages else name
        key = at + name
        origins[key] = file
        if not isinstance(value, dict):
            base[name] = value
            continue
        # A digest belongs to its URL and a source to its figure, and neither is inherited by another.
        if "url" in value or re.fullmatch(r"estimates\.[^.]+\.", at):
            base.pop(name, None)
            for replaced in [each for each in origins if each.startswith(f"{key}.")]:
                del origins[replaced]
        if not isinstance(base.get(name), dict):
            base[name] = {}
        _merge(base[name], value, file, origins, f"{key}.")


def _where(key: str, origins: Mapping[str, Path], default: Path) -> str:
    known = key
    while known and known not in origins:
        known = known.rpartition(".")[0]
    return f"{origins.get(known, default)}: {key}"


def _describe(error: Mapping[str, Any], data: Data, origins: Mapping[str, Path], path: Path) -> str:
    parts = [part for part in error["loc"] if isinstance(part, str) and part != "[key]"]
    complaint = validation.complaint(error)
    if error["type"] == "extra_forbidden":
        complaint += f". {did_you_mean(parts[-1], _keys_beside(parts, data))}"
    elif error["type"] == "missing" and len(parts) == 1:
        complaint += " (or set `extends`)"
    elif error["type"] == "string_type":
        complaint += "; put it in quotes"
    return f"{_where('.'.join(parts), origins, path)}: {complaint}"


def _keys_beside(parts: list[str], data: Data) -> list[str]:
    table = schema = json_schema()
    if parts[0] == "site" and len(parts) > 2:
        build = data["site"][parts[1]].get("build")
        table = schema = builder(build if isinstance(build, str) else "wheel").schema.model_json_schema()
        parts = parts[2:]
    for part in parts[:-1]:
        table = table.get("properties", {}).get(part) or table.get("additionalProperties") or {}
        table = table.get("anyOf", [table])[0]
        if "$ref" in table:
            table = schema["$defs"][table["$ref"].rpartition("/")[2]]
    return list(table.get("properties", []))


def json_schema() -> Data:
    """The schema of one manifest file. No key is required there, since any may be inherited."""
    schema = release_model().model_json_schema()
    for table in (schema, *schema["$defs"].values()):
        table.pop("required", None)
    schema["properties"] |= {
        "extends": {"type": "string", "description": "A shipped release, or a file relative to this one"},
        "remove": {"type": "array", "items": {"type": "string"}, "description": "Inherited keys to drop"},
        "for_rocm": {
            "type": "object",
            "additionalProperties": {"$ref": "#"},
            "description": 'Keys that apply on one version of the site\'s ROCm, such as "7.2"',
        },
    }
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema}
