"""Finds the Python that the environment will run on."""

import ast
import os
import re
import shutil
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from packaging.version import Version

from rocm_jax_install.base import process
from rocm_jax_install.base.errors import BadInput, Failure

_DESCRIBE = Path(__file__).with_name("describe_python.py")


@dataclass(frozen=True)
class Interpreter:
    """The C and C++ libraries are those that this Python loads: conda's brings its own libstdc++."""

    # None until uv has downloaded it.
    path: Path | None
    version: str
    machine: str
    glibc: str
    glibcxx: str | None
    has_headers: bool
    # The entries of LD_LIBRARY_PATH that it took a library from, as a module's Python does.
    library_folders: tuple[str, ...] = ()
    # Debian leaves it out, and then `python -m venv` fails.
    has_ensurepip: bool = True

    @property
    def minor(self) -> str:
        return ".".join(self.version.split(".")[:2])

    @property
    def abi(self) -> str:
        return "cp" + self.minor.replace(".", "")


def newest_glibcxx(library: Path) -> str | None:
    versions = re.findall(rb"GLIBCXX_(3\.4\.\d+)\0", library.read_bytes())
    return max((version.decode() for version in versions), key=Version, default=None)


def describe(command: Path | str, env: Mapping[str, str]) -> Interpreter | None:
    """None if the command is not a working CPython."""
    try:
        facts = ast.literal_eval(process.output_of([command, "-I", "-B", _DESCRIBE], env=env, timeout=60)[-1])
    except (Failure, SyntaxError, TypeError, ValueError, IndexError):
        return None
    if not isinstance(facts, dict) or not facts.get("cpython"):
        return None
    libraries = [Path(library) for library in facts["libraries"]]
    libstdcxx = next((library for library in libraries if library.name.startswith("libstdc++.so")), None)
    sources = {library.parent for library in libraries if not library.name.startswith("libc.so")}
    sources -= {library.parent for library in libraries if library.name.startswith("libc.so")}
    searched = dict.fromkeys(filter(os.path.isabs, env.get("LD_LIBRARY_PATH", "").split(":")))
    return Interpreter(
        Path(facts["path"]),
        facts["version"],
        facts["machine"],
        facts["glibc"],
        newest_glibcxx(libstdcxx) if libstdcxx else None,
        facts["has_headers"],
        tuple(folder for folder in searched if Path(folder).resolve() in sources),
        facts["has_ensurepip"],
    )


def named(command: str, source: str, oldest: str, env: Mapping[str, str]) -> Interpreter:
    """The interpreter that the user chose."""
    path = shutil.which(os.path.expanduser(command))
    python = describe(path, env) if path else None
    if python is None:
        raise BadInput(f"{source}: `{command}` is not a working CPython")
    if Version(python.minor) < Version(oldest):
        raise BadInput(f"{source}: `{command}` is Python {python.version}; {oldest} or later is needed")
    return python


def ourselves(env: Mapping[str, str]) -> Interpreter:
    if python := describe(sys.executable, env):
        return python
    raise Failure(f"Cannot learn about this host from {sys.executable}")


def downloaded(folder: Path, minor: str) -> list[Path]:
    return sorted(folder.glob(f"cpython-{minor}.*/bin/python{minor}"), reverse=True)


def _candidates(minor: str, env: Mapping[str, str], environ: Mapping[str, str]) -> Iterator[Path]:
    program = f"python{minor}"
    home = Path(environ.get("HOME", "/nonexistent"))
    yield from (Path(folder, program) for folder in env.get("PATH", "").split(":"))
    yield from sorted(
        Path(environ.get("PYENV_ROOT", home / ".pyenv")).glob(f"versions/{minor}*/bin/{program}")
    )[::-1]
    conda_roots = [home / name for name in ("miniforge3", "miniconda3", "anaconda3", "micromamba", ".conda")]
    conda_roots += [
        Path(environ[name]) for name in ("MAMBA_ROOT_PREFIX", "CONDA_PREFIX") if environ.get(name)
    ]
    conda_roots += [Path(environ["CONDA_EXE"]).parent.parent] if environ.get("CONDA_EXE") else []
    for root in conda_roots:
        yield root / "bin" / program
        yield from sorted(root.glob(f"envs/*/bin/{program}"))
    data = Path(environ.get("XDG_DATA_HOME", home / ".local/share"))
    yield from downloaded(Path(environ.get("UV_PYTHON_INSTALL_DIR", data / "uv/python")), minor)


def find(
    minor: str, first: Sequence[Path], env: Mapping[str, str], environ: Mapping[str, str]
) -> Interpreter:
    """The first of `first` that works; else one from PATH, pyenv, conda or uv; else one to download."""
    for path in first:
        if (python := describe(path, env)) and Version(python.minor) >= Version(minor):
            return python
    without_headers = None
    for path in _candidates(minor, env, environ):
        if os.access(path, os.X_OK) and (python := describe(path, env)) and python.minor == minor:
            if python.has_headers:
                return python
            without_headers = without_headers or python
    if without_headers:
        return without_headers
    return replace(
        ourselves(env), path=None, version=minor, has_headers=True, has_ensurepip=True, library_folders=()
    )
