"""What is in a venv's site-packages, and safe ways to change it."""

import base64
import csv
import io
import json
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from packaging.utils import canonicalize_name

from rocm_jax_install.base import files
from rocm_jax_install.manifests.record import Installed, Status

if TYPE_CHECKING:
    from packaging.requirements import Requirement


@dataclass(frozen=True)
class Distribution:
    name: str
    version: str
    info: Path

    def _read(self, name: str) -> str:
        try:
            return (self.info / name).read_text(errors="replace")
        except OSError:
            return ""

    @property
    def installer(self) -> str:
        return self._read("INSTALLER").strip()

    @property
    def direct_url(self) -> dict[str, Any] | None:
        """Where it came from, unless that was an index."""
        try:
            found = json.loads(self._read("direct_url.json"))
        except ValueError:
            return None
        return found if isinstance(found, dict) and "url" in found else None

    def requirements(self, python: str) -> list["Requirement"]:
        """What it requires on this Python, without extras."""
        from importlib.metadata import PathDistribution

        from packaging.requirements import Requirement

        platform = {"extra": "", "python_version": python, "python_full_version": f"{python}.0"}
        listed = map(Requirement, PathDistribution(self.info).requires or ())
        return [each for each in listed if not each.marker or each.marker.evaluate(platform)]

    @property
    def record_time(self) -> float:
        """When its RECORD was written, which an installer does last."""
        try:
            return (self.info / "RECORD").stat().st_mtime
        except OSError:
            return 0

    def rows(self) -> list[list[str]]:
        """Its RECORD: path, hash and size of each file."""
        return [row for row in csv.reader(io.StringIO(self._read("RECORD"))) if row]


def distributions(site: Path) -> list[Distribution]:
    names = sorted(name for name in os.listdir(site) if name.endswith(".dist-info")) if site.is_dir() else []
    parts = ((name.removesuffix(".dist-info").rpartition("-"), name) for name in names)
    return [
        Distribution(canonicalize_name(project), version, site / name)
        for (project, _, version), name in parts
    ]


def drift(site: Path, record: Installed) -> Iterator[str]:
    """How the packages that we installed have since been changed, judged without reading their files."""
    present = distributions(site)
    ours = {package.name: package for package in record.packages}
    for name in sorted(ours.keys() - {each.name for each in present}):
        yield f"{name} was removed"
    for each in present:
        if each.name in record.excluded:
            yield f"{each.name} {each.version} was added, which this release excludes"
        elif (package := ours.get(each.name)) is None:
            continue
        elif each.version != package.version:
            yield f"{each.name} is {each.version}, not {package.version}"
        elif each.installer != "uv" or (package.origin == "built" and not each.direct_url):
            yield f"{each.name} was replaced by another build"


def verdict(record: Installed, changes: Sequence[str]) -> Status:
    """A pass holds only for the packages that were checked. `changes` is what `drift` finds now."""
    verification = record.verification
    is_outdated = verification.status == "passed" and list(changes) != verification.drift
    return "unverified" if is_outdated else verification.status


def added_by_user(site: Path, record: Installed) -> list[Distribution]:
    ours = {package.name for package in record.packages}
    return [each for each in distributions(site) if each.name not in ours]


def record_digest(sha256: str) -> str:
    """A digest as RECORD spells it."""
    return "sha256=" + base64.urlsafe_b64encode(bytes.fromhex(sha256)).rstrip(b"=").decode()


def _row(site: Path, relative: str) -> list[str]:
    if (site / relative).is_symlink():
        return [relative, "", ""]
    return [relative, record_digest(files.sha256_of(site / relative)), str((site / relative).stat().st_size)]


def note_changes(site: Path, changed: list[Path]) -> None:
    """Make each RECORD true again for the files or folders that we replaced or removed."""
    relative = [str(path.relative_to(site)) for path in changed]
    starts = tuple(f"{path}/" for path in relative)
    for distribution in distributions(site) if changed else []:
        rows = distribution.rows()
        touched = {row[0] for row in rows if row[0] in relative or row[0].startswith(starts)}
        if touched:
            kept = [row for row in rows if row[0] not in touched or os.path.lexists(site / row[0])]
            text = io.StringIO()
            csv.writer(text, lineterminator="\n").writerows(
                _row(site, row[0]) if row[0] in touched else row for row in kept
            )
            files.write_atomically(distribution.info / "RECORD", text.getvalue())
