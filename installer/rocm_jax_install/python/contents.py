"""The files of a venv, against the RECORD of each distribution."""

import base64
import collections
import os
from collections.abc import Collection, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from rocm_jax_install import files
from rocm_jax_install.host import resources
from rocm_jax_install.python.site import Distribution

_SHA256 = "sha256="
# Bytecode is rewritten freely, and `rocm-sdk init` deletes its archive once it has unpacked it.
_NOT_KEPT = (".pyc", "rocm_sdk_devel/_devel.tar", "rocm_sdk_devel/_devel.tar.xz")
# Small files go to the threads in batches. There are more threads than cores, as many wait for the disk.
_SMALL, _BATCH, _THREADS_PER_CORE, _MOST_THREADS = 1 << 18, 500, 4, 16


@dataclass(frozen=True)
class Claim:
    owner: str
    digest: str
    size: str


Claims = dict[str, list[Claim]]


def claims_of(distributions: Collection[Distribution]) -> Claims:
    return claims_in((each.name, each.rows()) for each in distributions)


def claims_in(records: Iterable[tuple[str, Iterable[list[str]]]]) -> Claims:
    """Who lists each file. Files without a hash, such as the RECORDs themselves, are left out."""
    claims: Claims = collections.defaultdict(list)
    for owner, rows in records:
        for row in rows:
            if len(row) == 3 and row[1] and not row[0].endswith(_NOT_KEPT):
                claims[row[0]].append(Claim(owner, row[1].rstrip("="), row[2]))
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
        raw = bytes.fromhex(files.sha256_of(path))
    except OSError:
        return False
    # Some build tools write the digest in hex, against the wheel specification.
    spellings = (_SHA256 + base64.urlsafe_b64encode(raw).decode().rstrip("="), _SHA256 + raw.hex())
    return any(claim.digest in spellings or not claim.digest.startswith(_SHA256) for claim in claims)


def damage(site: Path, claims: Claims, *, deep: bool) -> Iterator[tuple[str, str, str]]:
    """Each (owner, path, what is wrong). Without `deep`, only presence and size are checked.

    Where a release's own packages share a file, the contents that any of them lists are right.
    """
    small: list[str] = []
    large: dict[str, int] = {}
    for path, listed in claims.items():
        try:
            size = os.stat(f"{site}/{path}").st_size
        except OSError:
            yield listed[0].owner, path, "is missing"
            continue
        if not any(claim.size in ("", str(size)) for claim in listed):
            yield listed[0].owner, path, "was modified"
        elif deep and size > _SMALL:
            large[path] = size
        elif deep:
            small.append(path)

    def modified(batch: list[str]) -> list[str]:
        return [path for path in batch if not _has_digest(f"{site}/{path}", claims[path])]

    batches = [[path] for path in sorted(large, key=large.__getitem__, reverse=True)]
    batches += [small[start : start + _BATCH] for start in range(0, len(small), _BATCH)]
    pool = ThreadPoolExecutor(min(_MOST_THREADS, _THREADS_PER_CORE * resources.processors()))
    try:
        found = [path for paths in pool.map(modified, batches) for path in paths]
    finally:
        pool.shutdown(cancel_futures=True)
    for path in found:
        yield claims[path][0].owner, path, "was modified"
