"""A resolution, as a pylock.toml with one file for each package."""

import functools
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tomli
import tomli_w
from packaging import pylock, tags
from packaging.utils import InvalidWheelFilename, canonicalize_name, parse_wheel_filename
from packaging.version import Version

from rocm_jax_install.base.errors import BadInput
from rocm_jax_install.fetching.network import file_name
from rocm_jax_install.host.interpreter import Interpreter
from rocm_jax_install.manifests.record import DigestSource

_TOOL = "rocm-jax-install"


@dataclass(frozen=True)
class Locked:
    name: str
    version: str
    url: str
    # None until the first download, where the index gives no digest.
    sha256: str | None
    digest_source: DigestSource
    # The manifest's index that it is tied to; None for the default index.
    index: str | None = None

    @property
    def is_wheel(self) -> bool:
        return file_name(self.url).endswith(".whl")


@dataclass(frozen=True)
class Lock:
    # A hash of the question that this answers.
    key: str
    packages: list[Locked]

    def versions(self) -> dict[str, str]:
        return {package.name: package.version for package in self.packages}

    def as_toml(self) -> str:
        def entry(package: Locked) -> pylock.Package:
            hashes = {"sha256": package.sha256} if package.sha256 else {}
            return pylock.Package(
                name=canonicalize_name(package.name),
                version=Version(package.version),
                index=package.index,
                wheels=[pylock.PackageWheel(url=package.url, hashes=hashes)] if package.is_wheel else None,
                sdist=None if package.is_wheel else pylock.PackageSdist(url=package.url, hashes=hashes),
                tool={_TOOL: {"digest-source": package.digest_source}},
            )

        return dumps(map(entry, self.packages), {_TOOL: {"format": 1, "key": self.key}})


def dumps(packages: Iterable[pylock.Package], tool: dict[str, Any] | None = None) -> str:
    whole = pylock.Pylock(lock_version=Version("1.0"), created_by=_TOOL, packages=list(packages), tool=tool)
    return tomli_w.dumps(whole.to_dict())


def read(path: Path) -> Lock:
    """Not through `Pylock.from_dict`, which refuses a stored file whose digest was not known yet."""

    def locked(entry: dict[str, Any]) -> Locked:
        file, source = entry.get("sdist") or entry["wheels"][0], entry["tool"][_TOOL]["digest-source"]
        sha256 = file["hashes"].get("sha256")
        return Locked(entry["name"], entry["version"], file["url"], sha256, source, entry.get("index"))

    try:
        data = tomli.loads(path.read_text())
        return Lock(data["tool"][_TOOL]["key"], [locked(entry) for entry in data["packages"]])
    except (ValueError, LookupError, TypeError) as error:
        raise BadInput(
            f"{path} is damaged: {error}", hint="Delete it; the versions are then resolved afresh."
        ) from None


@functools.cache
def _ranks(python: Interpreter) -> dict[tags.Tag, int]:
    version = tuple(map(int, python.minor.split(".")))
    newest = int(python.glibc.split(".")[1])
    platforms = [f"manylinux_2_{minor}" for minor in range(newest, 4, -1)]
    platforms = [
        f"{name}_{python.machine}"
        for name in (*platforms, "manylinux2014", "manylinux2010", "manylinux1", "linux")
    ]
    supported = [
        *tags.cpython_tags(version, [python.abi], platforms),
        *tags.compatible_tags(version, python.abi, platforms),
    ]
    return {tag: rank for rank, tag in enumerate(supported)}


def best_file(urls: Iterable[str], python: Interpreter) -> str | None:
    """The wheel that suits this Python best, else an sdist."""
    ranks = _ranks(python)
    usable = {}
    for url in urls:
        name = file_name(url)
        if name.endswith((".tar.gz", ".zip")):
            usable[url] = len(ranks)
        elif name.endswith(".whl"):
            try:
                fitting = [ranks[tag] for tag in parse_wheel_filename(name)[3] if tag in ranks]
            except InvalidWheelFilename:
                continue
            usable |= {url: min(fitting)} if fitting else {}
    return min(usable, key=usable.__getitem__, default=None)
