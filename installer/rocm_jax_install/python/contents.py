"""The files of a venv, against the RECORD of each distribution."""

import collections
import itertools
import os
from collections.abc import Collection, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from rocm_jax_install.base import files
from rocm_jax_install.host import resources
from rocm_jax_install.python.site import Distribution, record_digest

_SHA256 = "sha256="
# Bytecode is rewritten freely, and `rocm-sdk init` deletes its archive once it has unpacked it.
_NOT_KEPT = (".pyc", "rocm_sdk_devel/_devel.tar", "rocm_sdk_devel/_devel.tar.xz")
_SMALL, _BATCH = 1 << 18, 500
_SMALL_THREADS, _MOST_THREADS = 4, 16


@dataclass(frozen=True)
class Claim:
    owner: str
    digest: str
    size: str
    # When the file was last known to be right. A later write is a reason to read it.
    checked: float


Claims = dict[str, list[Claim]]


def claims_of(distributions: Collection[Distribution]) -> Claims:
    return claims_in((each.name, each.rows(), each.record_time) for each in distributions)


def claims_in(records: Iterable[tuple[str, Iterable[list[str]], float]]) -> Claims:
    """The distributions that list each file. Files without a hash, such as RECORDs, are left out."""
    claims: Claims = collections.defaultdict(list)
    for owner, rows, checked in records:
        for row in rows:
            if len(row) == 3 and row[1] and not row[0].endswith(_NOT_KEPT):
                claims[row[0]].append(Claim(owner, row[1].rstrip("="), row[2], checked))
    return claims


def overlaps(claims: Claims, ours: Collection[str]) -> dict[tuple[str, str], list[str]]:
    """The files that each (intruder, distribution of ours) pair both list, with different contents."""
    shared = collections.defaultdict(list)
    for path, listed in claims.items():
        for intruder in (claim for claim in listed if len(listed) > 1 and claim.owner not in ours):
            for own in (claim for claim in listed if claim.owner in ours and claim.digest != intruder.digest):
                shared[intruder.owner, own.owner].append(path)
    return shared


def _has_digest(path: str, claims: list[Claim]) -> bool:
    try:
        sha256 = files.sha256_of(path)
    except OSError:
        return False
    # Some build tools write the digest in hex, against the wheel specification.
    spellings = (record_digest(sha256), _SHA256 + sha256)
    return any(claim.digest in spellings or not claim.digest.startswith(_SHA256) for claim in claims)


def damage(site: Path, claims: Claims, *, deep: bool) -> Iterator[tuple[str, str, str]]:
    """Each (owner, path, what is wrong). Without `deep`, only a file that was written to is read.

    Where a release's own packages share a file, the contents that any of them lists are right.
    """
    small: list[str] = []
    large: dict[str, int] = {}
    for path, listed in claims.items():
        try:
            found = os.stat(f"{site}/{path}")
        except OSError:
            yield listed[0].owner, path, "is missing"
            continue
        size = found.st_size
        is_suspect = deep or all(found.st_mtime > claim.checked for claim in listed)
        if not any(claim.size in ("", str(size)) for claim in listed):
            yield listed[0].owner, path, "was modified"
        elif is_suspect and size > _SMALL:
            large[path] = size
        elif is_suspect:
            small.append(path)

    def modified(batch: list[str]) -> list[str]:
        return [path for path in batch if not _has_digest(f"{site}/{path}", claims[path])]

    # Small files wait for the disk and the interpreter's lock, large ones for a core: so both go at once.
    for_small = ThreadPoolExecutor(_SMALL_THREADS)
    for_large = ThreadPoolExecutor(min(_MOST_THREADS, resources.processors()))
    try:
        results = itertools.chain(
            for_large.map(modified, ([path] for path in sorted(large, key=large.__getitem__, reverse=True))),
            for_small.map(modified, (small[at : at + _BATCH] for at in range(0, len(small), _BATCH))),
        )
        differing = [path for paths in results for path in paths]
    finally:
        for_small.shutdown(cancel_futures=True)
        for_large.shutdown(cancel_futures=True)
    for path in differing:
        yield claims[path][0].owner, path, "was modified"
