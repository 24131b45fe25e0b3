"""A resolution, as a pylock.toml with one file for each package."""

import functools
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tomli
from packaging import tags
from packaging.utils import InvalidWheelFilename, parse_wheel_filename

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
        import tomli_w

        def entry(package: Locked) -> dict[str, Any]:
            file = {"url": package.url, "hashes": {"sha256": package.sha256} if package.sha256 else {}}
            return {
                "name": package.name,
                "version": package.version,
                **({"index": package.index} if package.index else {}),
                **({"wheels": [file]} if package.is_wheel else {"sdist": file}),
                "tool": {_TOOL: {"digest-source": package.digest_source}},
            }

        head = {"lock-version": "1.0", "created-by": _TOOL, "tool": {_TOOL: {"format": 1, "key": self.key}}}
        return tomli_w.dumps({**head, "packages": [entry(package) for package in self.packages]})


def read(path: Path) -> Lock:
    def locked(entry: dict[str, Any]) -> Locked:
        file = entry.get("sdist") or entry["wheels"][0]
        source = entry["tool"][_TOOL]["digest-source"]
        return Locked(
            entry["name"],
            entry["version"],
            file["url"],
            file["hashes"].get("sha256"),
            source,
            entry.get("index"),
        )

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
