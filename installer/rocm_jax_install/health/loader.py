"""Resolves shared libraries as glibc's loader would, without running any of them."""

import collections
import functools
import os
import re
import shutil
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from rocm_jax_install.base import process
from rocm_jax_install.host.elf import Library, read_library

_DEFAULT_FOLDERS = ("/lib64", "/usr/lib64", "/lib/{}-linux-gnu", "/usr/lib/{}-linux-gnu", "/lib", "/usr/lib")


@functools.cache
def system_cache() -> dict[str, list[Path]]:
    """What ld.so.cache offers, by library name."""
    ldconfig = shutil.which("ldconfig", path="/sbin:/usr/sbin:/usr/bin")
    lines: list[str] = []
    if ldconfig:
        process.run([ldconfig, "-p"], env={}, timeout=10, check=False, on_line=lines.append)
    cache: dict[str, list[Path]] = {}
    for name, path in re.findall(r"^\s+(\S+) \(.*\) => (.+)$", "\n".join(lines), re.M):
        cache.setdefault(name, []).append(Path(path))
    return cache


class Process:
    """The libraries of one process. As in the real one, the first library to answer to a name keeps it."""

    def __init__(self, program: Path, env: Mapping[str, str]) -> None:
        self.loaded: dict[str, Library] = {}
        # How each library was found, and who wanted each one that was not.
        self.found_by: dict[str, str] = {}
        self.missing: dict[str, Library] = {}
        self._search_path = [entry for entry in re.split("[:;]", env.get("LD_LIBRARY_PATH", "")) if entry]
        self._program = read_library(program.resolve())
        if self._program:
            for name in env.get("LD_PRELOAD", "").replace(":", " ").split():
                if found := self._find(name, [self._program]):
                    self._add(found[0], "LD_PRELOAD")
            self._load([self._program])

    def open(self, path: Path) -> bool:
        """As `dlopen` by path. False if the file is not a library."""
        library = read_library(path)
        if library:
            self._add(library, "its path")
            self._load([library, self._program] if self._program else [library])
        return library is not None

    def open_by_name(self, name: str) -> None:
        """As `dlopen` by the program itself, whose own RPATH then counts."""
        if self._program and name not in self.loaded and (found := self._find(name, [self._program])):
            self._add(*found, name)
            self._load([found[0], self._program])

    def too_old(self) -> Iterator[tuple[Library, str, Library]]:
        """Each (user, version, provider) where the provider lacks a symbol version that the user requires."""
        for user in {library.path: library for library in self.loaded.values()}.values():
            for name, version in user.requires:
                provider = self.loaded.get(name)
                if provider and provider.defines and version not in provider.defines:
                    yield user, version, provider

    def _add(self, library: Library, how: str, name: str | None = None) -> None:
        for each in (name or library.soname, library.soname):
            self.loaded.setdefault(each, library)
            self.found_by.setdefault(each, how)

    def _load(self, first: list[Library]) -> None:
        """Breadth first. Each entry is a library, followed by the chain of those that led to it."""
        queue = collections.deque([first])
        while queue:
            chain = queue.popleft()
            for name in chain[0].needed:
                if name in self.loaded or name in self.missing:
                    continue
                if found := self._find(name, chain):
                    self._add(*found, name)
                    queue.append([found[0], *chain])
                else:
                    self.missing[name] = chain[0]

    def _find(self, name: str, chain: list[Library]) -> tuple[Library, str] | None:
        for path, how in self._candidates(name, chain):
            library = read_library(path)
            if library and library.machine == chain[0].machine:
                return library, how
        return None

    def _candidates(self, name: str, chain: list[Library]) -> Iterable[tuple[Path, str]]:
        if "/" in name:
            return [(Path(name), "its path")]
        user = chain[0]
        folders = [] if user.runpath else [(f, f"the RPATH of {x.path.name}") for x in chain for f in x.rpath]
        folders += [(folder, "LD_LIBRARY_PATH") for folder in self._search_path]
        folders += [(folder, f"the RUNPATH of {user.path.name}") for folder in user.runpath]
        folders += [(str(path.parent), "ld.so.cache") for path in system_cache().get(name, ())]
        folders += [(folder.format(os.uname().machine), "the default path") for folder in _DEFAULT_FOLDERS]
        return [(Path(folder, name), how) for folder, how in folders]
