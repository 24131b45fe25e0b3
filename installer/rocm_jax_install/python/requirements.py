"""The Python requirements of the stages, and parsers for upstream's requirements files."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from rocm_jax_install.base.errors import Failure


@dataclass
class Wanted:
    requirements: list[str] = field(default_factory=list)
    # Versions that the resolver tries first, and leaves only where a pin forces it to.
    floors: dict[str, str] = field(default_factory=dict)
    # Names to the URLs of source archives, which are installed without their dependencies.
    archives: dict[str, str] = field(default_factory=dict)
    # Names whose dependencies are resolved, but whose own wheel is built here.
    built: list[str] = field(default_factory=list)

    def add(self, other: "Wanted") -> None:
        self.requirements += other.requirements
        self.built += other.built
        self.floors |= other.floors
        self.archives |= other.archives


def parse(text: str, where: str) -> Iterator[Requirement]:
    """The requirements of a pip file. Its options, which could name other indexes, are refused."""
    lines = text.lstrip("\ufeff").replace("\r\n", "\n").replace("\\\n", " ").split("\n")
    for line in (re.sub(r"(^|\s)#.*|\s--hash[= ]\S+", "", line).strip() for line in lines):
        try:
            yield from [Requirement(line)] if line else []
        except InvalidRequirement:
            raise Failure(f"{where}: `{line}` is not a plain requirement") from None


def _floor(requirement: Requirement) -> str | None:
    bounds = [each.version for each in requirement.specifier if each.operator in (">=", "==", "~=")]
    try:
        return max(bounds, key=Version, default=None)
    except InvalidVersion:  # ==1.*
        return None


def as_written(text: str, where: str) -> Wanted:
    wanted = Wanted()
    for requirement in parse(text, where):
        if requirement.url:
            wanted.archives[canonicalize_name(requirement.name)] = requirement.url
        else:
            wanted.requirements.append(str(requirement))
    return wanted


def as_floors(text: str, where: str, python: str) -> Wanted:
    """MaxText installs its file with `--resolution lowest`, so the lower bounds are its lock."""
    wanted = Wanted()
    platform = {"python_version": python, "python_full_version": f"{python}.0"}
    for requirement in parse(text, where):
        name = canonicalize_name(requirement.name)
        if requirement.marker and not requirement.marker.evaluate(platform):
            continue
        if requirement.url:
            wanted.archives[name] = requirement.url
        elif floor := _floor(requirement):
            wanted.floors[name] = floor
            extras = ",".join(sorted(requirement.extras))
            wanted.requirements.append(f"{name}[{extras}]" if extras else name)
        else:
            wanted.requirements.append(str(requirement))
    return wanted


def hashes_by_release(text: str) -> dict[str, tuple[str, set[str]]]:
    """A hashed requirements file: each name to its version and the digests of its files."""
    entries = re.findall(r"^([\w.-]+)==([^\s;\\]+)(.*)", text.replace("\\\n", " "), re.M)
    return {
        canonicalize_name(name): (version, set(re.findall(r"sha256:(\w+)", rest)))
        for name, version, rest in entries
    }
