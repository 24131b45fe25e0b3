"""Finds everything that would stop an install on this host, all at once and before any download."""

import os
import re
import shutil
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from packaging.version import Version

from rocm_jax_install.base import console, files, process
from rocm_jax_install.base.errors import UnfitHost
from rocm_jax_install.base.text import format_size
from rocm_jax_install.host import quota, resources, system
from rocm_jax_install.host.interpreter import Interpreter
from rocm_jax_install.manifests.schema import Host

GB = 10**9
# Less than this cannot hold any release's Python packages.
_LEAST_DISK = 2 * GB
_LEAST_MEMORY = 2 * GB
_OLDEST_GIT = "2.31"


@dataclass(frozen=True)
class Finding:
    severity: Literal["error", "warning", "note"]
    message: str
    fix: str | None = None
    # The tool, header or library that a distribution package would bring.
    missing: str | None = None
    evidence: tuple[str, ...] = ()
    # What only an administrator can do: commands, or comments that start with #.
    as_root: tuple[str, ...] = ()


@dataclass(frozen=True)
class Needs:
    """What one stage asks of the host. The sizes are estimates, so falling short of them only warns."""

    tools: tuple[str, ...] = ()
    headers: tuple[Literal["Python.h", "ensurepip", "C++ headers", "lzma.h"], ...] = ()
    # Libraries that are loaded only once a GPU is used, perhaps on another node.
    libraries: tuple[str, ...] = ()
    # A manifest's [estimates] take the place of these.
    disk_gb: float = 0
    scratch_gb: float = 0
    memory_gb: float = 0
    files: int = 0


def check_platform(wanted: Host, python: Interpreter) -> Iterator[Finding]:
    if python.machine != wanted.machine:
        yield Finding("error", f"This release is for {wanted.machine} processors, not {python.machine}")
    if Version(python.glibc) < Version(wanted.glibc):
        found = "a C library that is not glibc" if python.glibc == "0" else f"glibc {python.glibc}"
        yield Finding(
            "error", f"This host has {found}; {wanted.glibc} is needed", "Use a newer distribution."
        )
    if python.glibcxx is None:
        yield Finding("error", "libstdc++.so.6 cannot be loaded", missing="libstdc++.so.6")
    elif Version(python.glibcxx) < Version(wanted.glibcxx):
        yield Finding(
            "error",
            f"Python loads a libstdc++ with GLIBCXX_{python.glibcxx}; {wanted.glibcxx} is needed",
            "Put a newer libstdc++.so.6 on LD_LIBRARY_PATH.",
        )


def _by_item(needs: Mapping[str, Needs], kind: str) -> dict[str, str]:
    """Each needed item, with the stages that need it."""
    items = sorted({item for each in needs.values() for item in getattr(each, kind)})
    return {item: ", ".join(s for s, each in needs.items() if item in getattr(each, kind)) for item in items}


def _has_header(header: str, python: Interpreter, env: Mapping[str, str]) -> bool:
    def succeeds(*command: str) -> bool:
        return process.run(command, env=env, timeout=60, check=False).returncode == 0

    if header in ("Python.h", "ensurepip"):
        return python.has_headers if header == "Python.h" else python.has_ensurepip
    if header == "lzma.h":
        finder = shutil.which("pkg-config", path=env.get("PATH"))
        return succeeds(finder, "--exists", "liblzma") if finder else os.path.exists("/usr/include/lzma.h")
    if compiler := shutil.which("g++", path=env.get("PATH")):
        return succeeds(
            compiler, "-std=c++17", "-E", "-o", os.devnull, "-include", "cstdlib", "-xc++", os.devnull
        )
    # ROCm's compiler needs no g++, only its headers.
    return any(Path("/usr/include/c++").glob("*/cstdlib"))


def _check_git(git: str, env: Mapping[str, str]) -> Iterator[Finding]:
    """An older git would silently ignore the variables that carry the mirrors."""
    said = " ".join(process.run([git, "--version"], env=env, timeout=60, check=False).tail)
    found = re.search(r"\d+\.\d+", said)
    if not found or Version(found[0]) < Version(_OLDEST_GIT):
        yield Finding("error", f"git {_OLDEST_GIT} or later is needed, but {git} says: {said}", missing="git")


def _can_load(library: str) -> bool:
    import ctypes

    try:
        ctypes.CDLL(library)
    except OSError:
        return False
    return True


def check_tools(needs: Mapping[str, Needs], python: Interpreter, env: Mapping[str, str]) -> Iterator[Finding]:
    for tool, stages in _by_item(needs, "tools").items():
        if not (path := shutil.which(tool, path=env.get("PATH"))):
            yield Finding("error", f"{tool} is not on PATH (needed by {stages})", missing=tool)
        elif tool == "git":
            yield from _check_git(path, env)
    for header, stages in _by_item(needs, "headers").items():
        if not _has_header(header, python, env):
            yield Finding("error", f"{header} cannot be found (needed by {stages})", missing=header)
    for library, stages in _by_item(needs, "libraries").items():
        if not _can_load(library):
            yield Finding(
                "warning", f"{library} is not on the system's path (used by {stages})", missing=library
            )


@dataclass(frozen=True)
class Space:
    """The bytes that an install needs, and those that the host has. The plan shows what is checked here."""

    disk: int
    disk_free: int
    scratch: int
    scratch_free: int
    # Whether the prefix and scratch take from the same free space.
    same_disk: bool
    memory: int
    memory_free: int | None
    memory_limit: int | None
    # In the prefix. Folders count too.
    files: int
    files_free: int | None


def measure_space(needs: Mapping[str, Needs], prefix: Path, scratch: Path, env: Mapping[str, str]) -> Space:
    return Space(
        disk=round(sum(each.disk_gb for each in needs.values()) * GB),
        disk_free=files.free_bytes(prefix),
        # Builds run one at a time, and each clears up after itself.
        scratch=round(max((each.scratch_gb for each in needs.values()), default=0) * GB),
        scratch_free=files.free_bytes(scratch),
        same_disk=len({files.nearest_existing(each).stat().st_dev for each in (prefix, scratch)}) == 1,
        memory=round(max((each.memory_gb for each in needs.values()), default=0) * GB),
        memory_free=resources.available_memory_bytes(),
        memory_limit=resources.memory_bytes(),
        files=sum(each.files for each in needs.values()),
        files_free=quota.free_files(prefix, env),
    )


def check_space(
    needs: Mapping[str, Needs], prefix: Path, scratch: Path, env: Mapping[str, str]
) -> Iterator[Finding]:
    space = measure_space(needs, prefix, scratch, env)
    # While a build runs, what is installed already takes its part of a disk that they share.
    building = space.scratch + space.disk * (space.same_disk and space.disk <= space.disk_free)
    for folder, wanted, free, fix in (
        (prefix, space.disk, space.disk_free, "Free some space, or choose another --prefix."),
        (scratch, building, space.scratch_free, "Set SRC_DIR to a folder on a larger local disk."),
    ):
        if free < wanted:
            message = (
                f"{folder} has {format_size(free)} of disk space free; this may take {format_size(wanted)}"
            )
            yield Finding("error" if folder == prefix and free < _LEAST_DISK else "warning", message, fix)
    if space.files_free is not None and space.files_free < space.files:
        message = f"{prefix} has room for {space.files_free:,} more files; this may make {space.files:,}"
        fix = "Run `rocm-jax-install clean`, ask for a larger quota of files, or choose another --prefix."
        yield Finding("warning", message, fix)
    if space.scratch and (kind := resources.file_system_type(scratch)) in resources.NETWORK_FILE_SYSTEMS:
        yield Finding("warning", f"{scratch} is on {kind}, where builds trip", "Set SRC_DIR to a local disk.")
    if (limit := space.memory_limit) and limit < space.memory:
        message = (
            f"{format_size(limit)} of memory is ours to use; a build may take {format_size(space.memory)}"
        )
        yield Finding("error" if limit < _LEAST_MEMORY else "warning", message, "Ask the scheduler for more.")


def check_install(
    wanted: Host,
    python: Interpreter,
    needs: Mapping[str, Needs],
    env: Mapping[str, str],
    prefix: Path,
    scratch: Path,
) -> list[Finding]:
    """Everything that an install asks of the host. `doctor` shows these; an install enforces them."""
    return [
        *check_platform(wanted, python),
        *check_tools(needs, python, env),
        *check_space(needs, prefix, scratch, env),
    ]


def enforce(findings: Iterable[Finding]) -> None:
    """Warn, or refuse with every error and one install line."""
    found = list(findings)
    errors = [finding for finding in found if finding.severity == "error"]
    missing = [finding.missing for finding in found if finding.missing]
    install_line = system.distribution().install_line(missing) if missing else None
    for finding in found:
        if finding.severity == "warning":
            console.warn(f"{finding.message}. {finding.fix or f'Ask for: {install_line}'}")
    if errors:
        raise UnfitHost(
            f"This host ({system.distribution().name}) is not ready; nothing was downloaded",
            details=[f"- {finding.message}. {finding.fix or ''}".rstrip() for finding in errors],
            hint=f"Ask your administrator to run: {install_line}" if install_line else None,
        )
