"""JAX's compiled programs, shared between one user's runs in the same environment."""

import contextlib
import os
from collections.abc import Mapping
from pathlib import Path

from rocm_jax_install.base import files
from rocm_jax_install.base.validation import parse_size
from rocm_jax_install.cluster.facts import fingerprint
from rocm_jax_install.state.prefix import Generation

SIZE_VARIABLE = "ROCM_JAX_COMPILATION_CACHE_SIZE"
_DEFAULT_SIZE = "10GB"


def _limit(environ: Mapping[str, str]) -> int:
    return parse_size(environ.get(SIZE_VARIABLE) or _DEFAULT_SIZE, SIZE_VARIABLE, _DEFAULT_SIZE)


def kernels_folder(generation: Generation) -> Path:
    """This user's place in the prefix for whatever a run compiles."""
    return generation.prefix.cache / f"kernels-{os.getuid()}"


def folder_for(generation: Generation, environ: Mapping[str, str]) -> Path | None:
    """In the prefix if the user can write there, else in their home. None if it is off, or has no place."""
    home = environ.get("XDG_CACHE_HOME") or (environ.get("HOME") and f"{environ['HOME']}/.cache")
    places = [kernels_folder(generation)]
    if home:
        places.append(Path(home, "rocm-jax-install").absolute())
    place = next(filter(files.can_write, places), None)
    return place / "jax" / files.key_of(fingerprint(generation.path)) if place and _limit(environ) else None


def trim(folder: Path, environ: Mapping[str, str]) -> None:
    """Keep all environments' programs within the limit, deleting the least recently used.

    JAX's own limit would make every rank take one file lock for each program.
    """
    found = {}
    for path in folder.parent.glob("*/**/*"):
        with contextlib.suppress(OSError):
            if path.is_file():
                found[path] = path.stat()
    excess = sum(each.st_size for each in found.values()) - _limit(environ)
    for path in sorted(found, key=lambda path: max(found[path].st_atime, found[path].st_mtime)):
        if excess > 0:
            path.unlink(missing_ok=True)
            excess -= found[path].st_size
