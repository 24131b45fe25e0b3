"""How a generation differs from its record: what must be repaired, and what is simply the user's."""

import collections
import os
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from rocm_jax_install.base import console, files, process
from rocm_jax_install.base.errors import Failure
from rocm_jax_install.env import child_env
from rocm_jax_install.fetching import git
from rocm_jax_install.fetching.cache import Cache
from rocm_jax_install.host import site_rocm
from rocm_jax_install.manifests.record import Installed
from rocm_jax_install.python import contents, site
from rocm_jax_install.state.prefix import Generation, Prefix
from rocm_jax_install.state.store import Entry, Store

Kind = Literal["package", "component", "file"]

_SHOWN_FILES = 5
# Each checkout's link in a generation, and its component.
_CHECKOUTS = {"maxtext": "maxtext", "Primus": "primus"}
# File servers and their clients disagree about the time.
_CLOCK_SLACK_SECONDS = 2


@dataclass(frozen=True)
class Drift:
    """One difference from the record. The user's own additions and edits have no `repair`."""

    kind: Kind
    name: str
    message: str
    evidence: Sequence[str] = ()
    repair: str | None = None


def _some(lines: Sequence[str]) -> list[str]:
    more = len(lines) - _SHOWN_FILES
    return [*lines[:_SHOWN_FILES], *([f"and {more} more"] if more > 0 else [])]


@dataclass(frozen=True)
class Audit:
    generation: Generation
    record: Installed
    deep: bool

    @property
    def prefix(self) -> Prefix:
        return self.generation.prefix

    def drift(self) -> list[Drift]:
        packages = list(self._packages())
        changed = {finding.name for finding in packages}
        return [*self._place(), *packages, *self._contents(changed), *self._own_files(), *self._rocm()]

    def users_own(self, drift: Sequence[Drift]) -> list[Drift]:
        blamed = {finding.name for finding in drift}
        added = [
            Drift("package", each.name, f"{each.name} {each.version} was added")
            for each in site.added_by_user(self.generation.site_packages, self.record)
            if each.name not in blamed
        ]
        return [*added, *self._checkouts()]

    def _command(self, stage: str | None = None) -> str:
        """The command that repairs drift: a plain `all`, or --force on the named stage."""
        plain = "manifest" if self.record.partial else "all"
        words = f"{stage} --force" if stage else plain
        return f"rocm-jax-install {words} --prefix {shlex.quote(str(self.prefix.path))}"

    def _place(self) -> Iterator[Drift]:
        if Path(self.record.prefix).resolve() != self.prefix.path.resolve():
            message = f"The prefix was moved from {self.record.prefix}"
            yield Drift("file", "prefix", message, repair=self._command())
        elif not self.generation.python.exists():
            message = f"Its Python, {self.generation.python.resolve()}, is gone"
            yield Drift("component", "python", message, repair=self._command())

    def _packages(self) -> Iterator[Drift]:
        for change in site.drift(self.generation.site_packages, self.record):
            yield Drift("package", change.split()[0], change, repair=self._command())

    def _contents(self, changed: set[str]) -> Iterator[Drift]:
        folder, ours = self.generation.site_packages, {package.name for package in self.record.packages}
        claims = contents.claims_of(site.distributions(folder))
        explained = set()
        for (intruder, owner), paths in contents.overlaps(claims, ours).items():
            explained |= {*paths}
            # Without the removal, the next generation would carry the intruder over.
            removal = (
                f"{shlex.quote(str(self.generation.python))} -m pip uninstall --yes {shlex.quote(intruder)}"
            )
            repair = self._command() if intruder in changed else f"{removal} && {self._command('venv')}"
            yield Drift("package", intruder, f"{intruder} overwrote files of {owner}", _some(paths), repair)
        intact = ours - changed
        owned = {path: [c for c in listed if c.owner in intact] for path, listed in claims.items()}
        owned = {path: listed for path, listed in owned.items() if listed and path not in explained}
        damaged = collections.defaultdict(list)
        for owner, path, what in contents.damage(folder, owned, deep=self.deep):
            damaged[owner].append(f"{path} {what}")
        for each in site.distributions(folder):
            if each.name in intact and not (each.info / "RECORD").exists():
                damaged[each.name].append(f"{each.info.name}/RECORD is missing")
        for owner, lines in damaged.items():
            message = f"Files of {owner} are not as they were installed"
            yield Drift("package", owner, message, _some(lines), self._command("venv"))

    def _own_files(self) -> Iterator[Drift]:
        changed: dict[str, list[str]] = {}
        for name, digest in self.record.files.items():
            path = self.generation.path / name
            if not path.is_file():
                what = "is missing"
            elif (found := files.sha256_of(path)) != digest:
                what = f"has the sha256 {found[:12]}, not {digest[:12]}"
            else:
                continue
            if (stage := name.partition("/")[0]) != "rocm" and stage in self.record.stages:
                changed.setdefault(stage, []).append(f"{name} {what}")
            elif "librccl" in name:
                yield Drift("component", "rccl", "RCCL was replaced", [f"{name} {what}"], self._command())
            else:
                yield Drift("file", name, f"{name} was changed", [f"it {what}"], self._command())
        for stage, lines in changed.items():
            yield Drift(
                "component", stage, f"Files of {stage} were changed", _some(lines), self._command(stage)
            )
        link = self.prefix.path / "env.sh"
        is_active = self.prefix.current.resolve() == self.generation.path.resolve()
        if is_active and link.resolve() != self.generation.env_script.resolve():
            # `sed -i` and some editors put a file in the link's place.
            quoted = shlex.quote(str(link))
            message = f"{link} no longer leads to the active generation's env.sh"
            yield Drift("file", "env.sh", message, repair=f"ln -sT --backup=numbered current/env.sh {quoted}")

    def _rocm(self) -> Iterator[Drift]:
        if change := site_rocm.change_since(self.record):
            yield Drift("component", "rocm", change.message, repair=self._command())
        state = self.record.stages.get("rocm")
        if not (state and state.entry):
            return
        entry = Store(self.prefix.store).entry(state.entry)
        if not (entry and self.generation.rocm.is_dir()):
            yield Drift("component", "rocm", "ROCm is gone from the store", repair=self._command())
        elif self.deep and (touched := list(self._rocm_changes(entry))):
            yield Drift(
                "component", "rocm", "Files of ROCm were changed", _some(touched), self._command("rocm")
            )

    def _is_overlaid(self, name: str) -> bool:
        return "rccl" in self.record.stages and os.path.basename(name).startswith("librccl")

    def _rocm_changes(self, entry: Entry) -> Iterator[str]:
        """Against the tarball itself while a cache has it, which saves hashing each file at install time."""
        shared = self.prefix.state().cache
        copies = Cache(self.prefix.cache, Path(shared) if shared else None).copies(entry.facts["sha256"])
        tarball = next((path for path in copies if files.sha256_of(path) == entry.facts["sha256"]), None)
        if tarball is None:
            console.warn("ROCm's tarball is in no cache, so its files are judged by their modification times")
            yield from self._touched(entry.tree, entry.path / "entry.json")
            return
        from rocm_jax_install.fetching import archive

        for name, digest in archive.digests(tarball).items():
            path = self.generation.rocm / name
            if self._is_overlaid(name) or name.endswith(".pyc"):
                continue
            if not path.is_file():
                yield f"rocm/{name} is missing"
            elif files.sha256_of(path) != digest:
                yield f"rocm/{name} was modified"

    def _touched(self, original: Path, stamp: Path) -> Iterator[str]:
        sealed = stamp.stat().st_mtime + _CLOCK_SLACK_SECONDS
        for folder, _, names in os.walk(original):
            for path in (Path(folder, name) for name in names if not name.endswith(".pyc")):
                name = Path("rocm", path.relative_to(original))
                in_use = self.generation.path / name
                if path.is_symlink() or self._is_overlaid(path.name):
                    continue
                if not in_use.exists():
                    yield f"{name} is missing"
                elif not in_use.is_symlink() and in_use.stat().st_mtime > sealed:
                    yield f"{name} was written after the install"

    def _checkouts(self) -> Iterator[Drift]:
        env = child_env.clean(child_env.user_variables()) | git.configuration({}, timeout=1)
        for link, name in _CHECKOUTS.items():
            checkout, component = self.generation.path / link, self.record.components.get(name)
            if not (component and component.commit and checkout.is_dir()):
                continue
            try:
                (head,), edits = (
                    process.output_of(["git", "--no-optional-locks", *words], env=env, cwd=checkout)
                    for words in (["rev-parse", "HEAD"], ["status", "--porcelain"])
                )
            except (Failure, ValueError):
                yield Drift("component", name, f"git cannot tell whether {checkout.resolve()} was edited")
                continue
            if head != component.commit:
                edits.insert(0, f"it is at commit {head[:12]}, not {component.commit[:12]}")
            if edits:
                yield Drift("component", name, f"The checkout {checkout.resolve()} was edited", _some(edits))
