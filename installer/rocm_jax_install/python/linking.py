"""--link-packages: one unpacked copy of each wheel serves all of a user's prefixes, through hard links."""

import csv
import os
import re
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path

from rocm_jax_install.base import console, files
from rocm_jax_install.fetching.cache import Cache, mark_used
from rocm_jax_install.python import contents

_RECORD = re.compile(r"[^/]+\.dist-info/RECORD")
_MOVED = re.compile(r"[^/]+\.data/(\w+)/(.+)")
# Scripts are rewritten as they are installed, and no run reads C headers.
_PLACES = {"purelib": "", "platlib": "", "data": "../../../"}


def _obstacle(cache: Cache, folder: Path, prefix: Path) -> str | None:
    if not cache.shares:
        return "it needs a --cache that you can write"
    cache.folder()
    if not files.claim_folder(folder):
        return f"{folder} is not yours"
    if not files.has_flock(folder):
        return f"{cache.writable} has no file locks"
    if not files.can_link(folder, prefix):
        return f"no hard link can lead from {cache.writable} to the prefix"
    return None


def shared_folder(cache: Cache, prefix: Path) -> Path | None:
    """Where the unpacked wheels lie. Each user has their own, as Linux refuses links to others' files."""
    folder = cache.writable / f"unpacked-{os.getuid()}"
    if reason := _obstacle(cache, folder, prefix):
        console.warn(f"--link-packages has no effect: {reason}")
        return None
    mark_used(folder)
    return folder


def _record(wheel: Path) -> Iterator[list[str]]:
    """A wheel's RECORD, with each path as seen from site-packages."""
    with zipfile.ZipFile(wheel) as archive:
        name = next(name for name in archive.namelist() if _RECORD.fullmatch(name))
        rows = csv.reader(archive.read(name).decode(errors="replace").splitlines())
    for path, *facts in filter(None, rows):
        if not (moved := _MOVED.fullmatch(path)):
            yield [path, *facts]
        elif moved[1] in _PLACES:
            yield [_PLACES[moved[1]] + moved[2], *facts]


def altered(site_packages: Path, wheels: Mapping[str, Path]) -> set[str]:
    """The packages whose files differ from their wheels': another prefix may have edited them."""
    claims = contents.claims_in((name, _record(wheel), 0) for name, wheel in wheels.items())
    return {owner for owner, _, _ in contents.damage(site_packages, claims, deep=True)}
