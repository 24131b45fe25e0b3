"""Bytecode for what a job imports, so that no rank compiles it at each start.

That is a quarter of the stack's modules. It comes from the last generation, else from a shared cache, else
from following the main modules' imports on every core.
"""

import hashlib
import os
import struct
import zipfile
from collections.abc import Mapping
from pathlib import Path

from rocm_jax_install.base import files, process
from rocm_jax_install.base.console import Step
from rocm_jax_install.state.prefix import Generation

_COMPILE_IMPORTS = Path(__file__).parent.parent / "env/compile_imports.py"
_TIMEOUT_SECONDS = 600
_MOST_JOBS = 32
# The stack imports these by name, or inside functions, where following import statements misses them.
_IMPORTED_LATE = (
    "httpcore",
    "huggingface_hub.hf_api",
    "jaxlib.mlir.dialects.cf",
    "jaxlib.mlir.dialects.chlo",
    "jaxlib.mlir.dialects.mhlo",
    "keras",
    "ml_goodput_measurement",
    "numpy.f2py",
    "numpy.fft",
    "numpy.testing",
    "scipy.constants",
    "transformers.processing_utils",
    "transformers.tokenization_utils_tokenizers",
)
# A .pyc starts with 4 bytes of magic number, then its flags and its source's time and size (PEP 552).
_STAMP = slice(4, 16)


def _same_file(first: str, second: str) -> bool:
    try:
        return os.path.samefile(first, second)
    except OSError:
        return False


def inherit(old: Generation, new: Generation, env: Mapping[str, str], step: Step) -> bool:
    """Returns whether the old generation had any bytecode to pass on."""
    old_site, new_site = str(old.site_packages), str(new.site_packages)
    if old.site_packages.parent.name != new.site_packages.parent.name:
        return False
    changed, linked = [], 0
    for folder, _, names in os.walk(old_site):
        if not folder.endswith("/__pycache__"):
            continue
        twin = new_site + folder[len(old_site) :]
        for name in names:
            source = f"{name.partition('.')[0]}.py"
            new_source = os.path.join(os.path.dirname(twin), source)
            if _same_file(os.path.join(os.path.dirname(folder), source), new_source):
                os.makedirs(twin, exist_ok=True)
                if not os.path.exists(f"{twin}/{name}"):
                    files.link_or_copy(f"{folder}/{name}", f"{twin}/{name}")
                linked += 1
            elif os.path.exists(new_source):
                changed.append(new_source)
    if changed:
        listing = Path(env["TMPDIR"], "changed-sources.txt")
        listing.write_text("\n".join(changed))
        process.run(
            [new.python, "-I", "-m", "compileall", "-q", "-i", listing], env=env, step=step, check=False
        )
    return bool(linked or changed)


def compile_imports(
    generation: Generation, modules: list[str], jobs: int, env: Mapping[str, str], step: Step
) -> None:
    command: list[str | Path] = [generation.python, "-I", _COMPILE_IMPORTS, str(min(jobs, _MOST_JOBS))]
    process.run(
        [*command, *modules, *_IMPORTED_LATE], env=env, step=step, timeout=_TIMEOUT_SECONDS, check=False
    )


def _source_of(compiled: Path) -> tuple[bytes, bytes]:
    """The sha256 of a .pyc's source, and the stamp that ties a .pyc to that file. Empty if it is missing."""
    try:
        with (compiled.parent.parent / f"{compiled.name.partition('.')[0]}.py").open("rb") as file:
            found = os.fstat(file.fileno())
            stamp = struct.pack("<III", 0, int(found.st_mtime) & 0xFFFFFFFF, found.st_size & 0xFFFFFFFF)
            return hashlib.sha256(file.read()).digest(), stamp
    except OSError:
        return b"", b""


def pack(generation: Generation, path: Path) -> None:
    """A zip of the venv's bytecode. Each member's comment is its source's digest."""
    with zipfile.ZipFile(path, "w") as archive:
        for compiled in sorted(generation.site_packages.rglob("__pycache__/*.pyc")):
            member = zipfile.ZipInfo(str(compiled.relative_to(generation.site_packages)))
            member.comment, stamp = _source_of(compiled)
            if (data := compiled.read_bytes())[_STAMP] == stamp:
                archive.writestr(member, data)


def unpack(path: Path, generation: Generation) -> None:
    """Stamp each member for this venv's copy of its source. One whose source differs here is left out."""
    with zipfile.ZipFile(path) as archive:
        for member in archive.infolist():
            compiled = Path(os.path.normpath(generation.site_packages / member.filename))
            digest, stamp = _source_of(compiled)
            if stamp and digest == member.comment and compiled.is_relative_to(generation.site_packages):
                data = bytearray(archive.read(member))
                data[_STAMP] = stamp
                compiled.parent.mkdir(exist_ok=True)
                # A wheel may have brought its own, as a hard link.
                compiled.unlink(missing_ok=True)
                compiled.write_bytes(data)
