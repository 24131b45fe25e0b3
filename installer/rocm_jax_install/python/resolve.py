"""Resolves all Python packages together: uv chooses the versions, and we each file and its digest."""

import fnmatch
import re
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

import tomli
import tomli_w
from packaging import pylock
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from rocm_jax_install.base import files, process, tasks
from rocm_jax_install.base.console import Step
from rocm_jax_install.base.errors import BadInput, Failure
from rocm_jax_install.base.redact import public_url
from rocm_jax_install.base.text import MIB, read_text
from rocm_jax_install.fetching.download import Downloader
from rocm_jax_install.host.interpreter import Interpreter
from rocm_jax_install.manifests.loader import Manifest
from rocm_jax_install.manifests.schema import ANY_VERSION, PinTable
from rocm_jax_install.python import index, lock
from rocm_jax_install.python.lock import Lock, Locked
from rocm_jax_install.python.requirements import Wanted, hashes_by_release
from rocm_jax_install.python.uv import Uv


@dataclass(frozen=True)
class Question:
    """Everything that decides a resolution, and nothing that depends on the host or the mirror."""

    python: str
    requirements: list[str]
    # Name to (index URL, version): packages that may come from that index only.
    tied: dict[str, tuple[str, str]]
    constraints: list[str]
    overrides: list[str]
    excludes: list[str]
    built: list[str]
    without_dependencies: dict[str, str]
    floors: dict[str, str]
    # Name to (version, digests), from the release's own lock.
    shipped: dict[str, tuple[str, list[str]]]

    @property
    def key(self) -> str:
        tied = {name: [public_url(url), version] for name, (url, version) in self.tied.items()}
        return files.key_of({**asdict(self), "tied": tied})


def _exact(name: str, pin: PinTable) -> str:
    return name if pin.version == ANY_VERSION else f"{name}=={pin.version}"


def ask(manifest: Manifest, pins: Mapping[str, PinTable], wanted: Wanted, python: Interpreter) -> Question:
    """`pins` are installed. The release's other pins only constrain, so that adding a stage moves nothing."""
    release = manifest.release
    every: dict[str, PinTable] = {
        canonicalize_name(name): pin for _, name, pin in release.pins() if pin.version != ANY_VERSION
    }
    every |= {name: pin for name, pin in pins.items() if pin.version != ANY_VERSION or name not in every}
    # A name that belongs to another index must never be looked for in the default one.
    foreign = {name for name, pin in every.items() if pin.index}
    foreign |= {name for name in release.python.reserved if "*" not in name and name not in every}
    foreign |= {canonicalize_name(name) for _, name, _ in release.source_pins()}
    excludes = {*release.python.excludes, *foreign - pins.keys()}
    shipped = hashes_by_release(read_text(manifest.lock_path, 16 * MIB)) if manifest.lock_path else {}
    return Question(
        python=python.abi,
        requirements=sorted(
            {_exact(name, every[name]) for name in pins if not every[name].index}
            | {
                line
                for line in wanted.requirements
                if canonicalize_name(Requirement(line).name) not in excludes
            }
        ),
        tied={
            name: (release.indexes[pin.index].url, pin.version) for name in pins if (pin := every[name]).index
        },
        constraints=sorted(_exact(name, pin) for name, pin in every.items() if not pin.index),
        overrides=sorted(_exact(name, every[name]) for name in release.python.overrides),
        excludes=sorted(excludes),
        built=sorted(wanted.built),
        without_dependencies={name: pin.version for name, pin in pins.items() if not pin.dependencies},
        floors=wanted.floors,
        shipped={name: (version, sorted(digests)) for name, (version, digests) in shipped.items()},
    )


class Resolver:
    def __init__(self, manifest: Manifest, python: Interpreter, uv: Uv, downloader: Downloader) -> None:
        self._manifest, self._python, self._uv, self._downloader = manifest, python, uv, downloader

    def _usable(self, candidate: Lock | None, question: Question) -> bool:
        """A cached lock is reused only if all its files are cached, as its URLs may be an old mirror's."""
        return (
            candidate is not None
            and candidate.key == question.key
            and all(lock.best_file([each.url], self._python) for each in candidate.packages)
            and all(self._downloader.is_cached(each.url, each.sha256) for each in candidate.packages)
        )

    def _cached(self, question: Question) -> Lock | None:
        found = self._downloader.cache.find("lock", question.key)
        return lock.read(found[0]) if found else None

    def keep(self, resolved: Lock) -> None:
        """Other prefixes then get the same versions, without the network."""
        with self._downloader.cache.keeping("lock", resolved.key, "pylock.toml") as path:
            path.write_text(resolved.as_toml())

    def resolve(self, question: Question, step: Step, *, previous: Lock | None, afresh: bool = False) -> Lock:
        """The versions of `previous` are kept wherever they still fit."""
        if previous and self._usable(previous, question):
            return previous
        offline = self._downloader.network.offline
        cached = None if afresh else self._cached(question)
        if cached and self._usable(cached, question):
            before = previous.versions() if previous else {}
            if offline or all(
                before.get(name, version) == version for name, version in cached.versions().items()
            ):
                return cached
        preferred = {
            **(cached.versions() if cached else {}),
            **(previous.versions() if previous else {}),
            **question.floors,
            **{name: version for name, (version, _) in question.shipped.items()},
        }
        resolved = self._solve(question, preferred, step, afresh=afresh)
        self._refuse_impostors(resolved, question)
        pinned = {
            line.partition("==")[0]
            for line in (*question.constraints, *question.requirements)
            if "==" in line
        }
        moved = [
            f"{name} {version} (not {question.floors[name]})"
            for name, version in resolved.versions().items()
            if name in question.floors.keys() - pinned and Version(version) != Version(question.floors[name])
        ]
        if moved:
            step.note(f"the release's pins moved these off MaxText's floors: {', '.join(moved)}")
        unlocked = [
            each.name for each in resolved.packages if question.shipped and each.digest_source != "pinned"
        ]
        if unlocked:
            step.note(f"not in {self._manifest.lock_path}, so checked by the index: {', '.join(unlocked)}")
        return resolved

    def _solve(self, question: Question, preferred: Mapping[str, str], step: Step, *, afresh: bool) -> Lock:
        tied = tasks.each(
            lambda item: index.find(self._downloader, item[1][0], item[0], item[1][1], self._python),
            question.tied.items(),
        )
        folder = files.temporary_name(self._uv.folder / "resolve")
        folder.mkdir()
        credentials = self._write_question(question, tied, preferred, folder)
        # We know the tied files already, and uv would download each whole just to learn its digest.
        unlisted = [f"--no-emit-package={name}" for name in (*question.tied, *question.built)]
        # A project page that uv has cached may be older than a new pin.
        pins = (line.partition("==") for line in question.constraints)
        refresh = [f"--refresh-package={name}" for name, _, version in pins if preferred.get(name) != version]
        refresh = [] if self._downloader.network.offline else ["--refresh"] if afresh else refresh
        self._compile(folder, [*unlisted, *refresh], credentials, step)
        entries = tomli.loads((folder / "pylock.toml").read_text()).get("packages", [])
        packages = [*tied, *(self._choose(entry, question, folder) for entry in entries)]
        files.remove(folder)
        return Lock(question.key, sorted(packages, key=lambda package: package.name))

    def _compile(self, folder: Path, options: list[str], credentials: dict[str, str], step: Step) -> None:
        """A pre-release that nobody pinned is taken only if there is no solution without one.

        Left to itself, uv follows a typing stub's requirement to a release candidate of NumPy.
        """
        for policy in (["--prerelease=explicit"], []):
            try:
                self._uv.run(
                    *(
                        "pip",
                        "compile",
                        "pyproject.toml",
                        "--output-file=pylock.toml",
                        "--no-header",
                        "--quiet",
                    ),
                    *(
                        "--constraints=constraints.txt",
                        "--overrides=overrides.txt",
                        "--excludes=excludes.txt",
                    ),
                    *(f"--python={self._python.path}", *options, *policy),
                    step=step,
                    cwd=folder,
                    config=folder / "settings.toml",
                    env=credentials,
                )
            except process.CommandFailed as failure:
                problem = self._explain(failure)
                if not policy or problem is failure:
                    raise problem from None
            else:
                return

    def _write_question(
        self, question: Question, tied: list[Locked], preferred: Mapping[str, str], folder: Path
    ) -> dict[str, str]:
        """Write uv's inputs. Returns the variables that carry the indexes' credentials."""
        sources: dict[str, dict[str, str]] = {}
        indexes: dict[str, str] = {}
        for package in tied:
            cached = self._downloader.cache.copies(
                self._downloader.known_digest(package.url, package.sha256) or "-"
            )
            if path := next(cached, None):
                sources[package.name] = {"path": str(path)}
            else:
                url = self._downloader.network.route(question.tied[package.name][0])
                sources[package.name] = {"index": indexes.setdefault(url, f"index{len(indexes)}")}
        requirements = [*question.requirements, *(f"{each.name}=={each.version}" for each in tied)]
        explicit = [{"name": name, "url": public_url(url), "explicit": True} for url, name in indexes.items()]
        bare = [
            {"name": n, "version": v, "requires-dist": []} for n, v in question.without_dependencies.items()
        ]
        documents: dict[str, dict[str, Any]] = {
            "pyproject.toml": {
                "project": {"name": "rocm-jax-stack", "version": "0", "dependencies": requirements},
                "tool": {"uv": {"sources": sources, "index": explicit}},
            },
            "settings.toml": {"dependency-metadata": bare},
        }
        for name, document in documents.items():
            (folder / name).write_text(tomli_w.dumps(document))
        # uv takes the versions in its output file as its first choice.
        first = (
            pylock.Package(name=canonicalize_name(name), version=Version(each))
            for name, each in preferred.items()
        )
        (folder / "pylock.toml").write_text(lock.dumps(first))
        for name in ("constraints", "overrides", "excludes"):
            (folder / f"{name}.txt").write_text("\n".join(getattr(question, name)))
        return {
            f"UV_INDEX_{name.upper()}_{kind}": unquote(value)
            for url, name in indexes.items()
            for kind, value in (("USERNAME", urlsplit(url).username), ("PASSWORD", urlsplit(url).password))
            if value
        }

    def _choose(self, entry: dict[str, Any], question: Question, folder: Path) -> Locked:
        name, version = entry["name"], entry.get("version", "")
        offered = {
            public_url(file["url"])
            if "url" in file
            else (folder / file["path"]).resolve().as_uri(): file.get("hashes", {}).get("sha256")
            for file in (*entry.get("wheels", []), entry.get("sdist"))
            if file
        }
        listed_version, listed = question.shipped.get(name, (None, []))
        if pinned := listed_version == version:
            offered = {url: sha256 for url, sha256 in offered.items() if sha256 in listed}
        url = lock.best_file(offered, self._python)
        if url is None and pinned:
            raise Failure(
                f"The index offers no file of {name} {version} with a digest from {self._manifest.lock_path}"
            )
        if url is None:
            raise Failure(
                f"{name} {version} has no wheel or sdist for Python {self._python.minor} on this host"
            )
        found = Locked(name, version, url, offered[url], "pinned" if pinned else "index")
        return found if found.sha256 else replace(found, digest_source="first-use")

    def _refuse_impostors(self, resolved: Lock, question: Question) -> None:
        release = self._manifest.release
        named = {canonicalize_name(name) for _, name, _ in release.pins()}
        for name in resolved.versions().keys() - named - question.tied.keys():
            if any(fnmatch.fnmatch(name, pattern) for pattern in release.python.reserved):
                raise Failure(
                    f"Something requires {name}, one of AMD's names, and only the default index offers it",
                    hint="Pin it to AMD's index under [packages], or list it under [python.excludes].",
                )

    def _blamed(self, proof: str) -> Iterator[str]:
        for key, name, pin in self._manifest.release.pins():
            if re.search(
                rf"(?<![\w-]){re.escape(canonicalize_name(name))}(\[.*?\])?(==|\{{| was not found)", proof
            ):
                yield f"{self._manifest.where(key)}: {_exact(name, pin)}"

    def _explain(self, failure: process.CommandFailed) -> Failure | BadInput:
        proof = " ".join(" ".join(failure.finished.tail).split())
        if "No solution found" not in proof or self._downloader.network.offline:
            failure.summary = "uv could not resolve the Python packages"
            return failure
        return BadInput(
            "The pins cannot all be met; nothing large was fetched and nothing was built",
            details=[*self._blamed(proof), *failure.details[1:]],
            hint="Change one of these pins, or give it a reason under [python.overrides].",
        )
