"""The one downloader. Whatever it returns has the digest that was pinned, or that was first seen."""

import contextlib
import functools
import hashlib
import threading
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from rocm_jax_install.base import files, process
from rocm_jax_install.base.console import Step
from rocm_jax_install.base.errors import Failure
from rocm_jax_install.base.redact import public_url
from rocm_jax_install.fetching import archive
from rocm_jax_install.fetching.cache import Cache, Note
from rocm_jax_install.fetching.network import ATTEMPTS, Gone, Network, file_name, local_path
from rocm_jax_install.fetching.transfer import Restart, Transfer
from rocm_jax_install.manifests.record import DigestSource
from rocm_jax_install.state.prefix import StateFile

# Reads the file as it arrives. It may be called again, and must then start from nothing.
Consumer = Callable[[Iterator[bytes]], None]


class WrongDigest(Failure):
    pass


@dataclass(frozen=True)
class Fetched:
    path: Path
    url: str
    sha256: str
    digest_source: DigestSource

    def facts(self) -> dict[str, str]:
        return {"url": self.url, "sha256": self.sha256, "digest_source": self.digest_source}


def _digest_while(blocks: Iterable[bytes], consume: Consumer | None) -> str:
    digest = hashlib.sha256()

    def hashed() -> Iterator[bytes]:
        for block in blocks:
            process.check_cancelled()
            digest.update(block)
            yield block

    stream = hashed()
    if consume:
        consume(stream)
    for _ in stream:
        pass
    return digest.hexdigest()


class Downloader:
    def __init__(self, network: Network, cache: Cache, memory: StateFile, accepted: Collection[str]) -> None:
        self.network, self.cache = network, cache
        self._memory, self._accepted = memory, accepted
        self._turns: dict[str, threading.Lock] = {}

    def known_digest(self, url: str, sha256: str | None = None) -> str | None:
        if known := sha256 or self._memory.state.digests.get(public_url(url)):
            return known
        note = self.cache.note("url", public_url(url))
        return note.facts.get("sha256") if note else None

    def is_cached(self, url: str, sha256: str | None = None) -> bool:
        return self.cache.has(self.known_digest(url, sha256))

    def fetch(
        self,
        url: str,
        sha256: str | None,
        step: Step,
        *,
        consume: Consumer | None = None,
        digest_source: DigestSource = "pinned",
    ) -> Fetched:
        """The file, from the cache if it is there. Without `sha256`, the first digest seen is enforced."""
        with self._turns.setdefault(public_url(url), threading.Lock()):
            path, actual = self._fetch(url, sha256, step, consume)
        return Fetched(path, public_url(url), actual, digest_source if sha256 else "first-use")

    def _fetch(self, url: str, sha256: str | None, step: Step, consume: Consumer | None) -> tuple[Path, str]:
        expected = self.known_digest(url, sha256)
        # A digest that the user accepts is a request for the file as the server has it now.
        refresh = not sha256 and bool(self._accepted) and expected not in self._accepted
        path = self._from_cache(expected, step, consume) if expected and not refresh else None
        if path and expected:
            actual = expected
        elif local := local_path(self.network.route(url)):
            if not local.is_file():
                raise Gone(f"{local} does not exist")
            path, actual = local, _digest_while(step.counting(local), consume)
            self._approve(url, path, actual, expected, bool(sha256), checked=consume is not None)
        else:
            path, actual = self._download(url, expected, bool(sha256), step, consume)
        if not sha256:
            self._memory.add("digests", public_url(url), actual)
            note = Note(facts={"url": public_url(url), "sha256": actual})
            if self.cache.note("url", public_url(url)) != note:
                self.cache.write_note("url", public_url(url), note)
        if path.parent.name != actual:
            self.cache.used[f"files/{actual}/{file_name(url)}"] = path
        return path, actual

    def unpack(self, url: str, sha256: str | None, target: Path, step: Step) -> Fetched:
        """Download, hash and unpack in one pass.

        Links are kept wherever they lead, as by tar. But stages write into the top folders, such as lib.
        """
        consume = functools.partial(
            archive.unpack,
            target=target,
            name=public_url(url),
            write_behind=True,
            nested_links_may_lead_out=True,
        )
        return self.fetch(url, sha256, step, consume=consume)

    def _from_cache(self, sha256: str, step: Step, consume: Consumer | None) -> Path | None:
        if consume is None:
            return self.cache.file(sha256)
        for path in self.cache.copies(sha256):
            try:
                if _digest_while(step.counting(path), consume) == sha256:
                    return self.cache.use(path)
            except archive.BadArchive:
                if files.sha256_of(path) == sha256:
                    raise
            self.cache.evict(path)
        return None

    def _download(
        self, url: str, expected: str | None, pinned: bool, step: Step, consume: Consumer | None
    ) -> tuple[Path, str]:
        self.network.require_online(url)
        # Named for the prefix too, so that prefixes that share a cache never wait for each other.
        partial = (
            self.cache.folder("partial") / f"{files.key_of([str(self.cache.own), public_url(url)])}.part"
        )
        step.log(f"downloading {public_url(self.network.route(url))}")
        for attempt in range(ATTEMPTS):
            transfer = Transfer(self.network, url, partial, step, use_ranges=attempt < 2)
            try:
                with contextlib.closing(transfer.blocks(read_once=consume is not None)) as blocks:
                    actual = _digest_while(blocks, consume)
                self._approve(url, partial, actual, expected, pinned, checked=consume is not None)
            except Restart as restart:
                step.note(f"starting {file_name(url)} again: {restart}")
                transfer.discard()
                continue
            except (archive.BadArchive, WrongDigest) as refusal:
                transfer.discard()
                refusal.hint = (
                    refusal.hint or "Nothing of it was kept. If it happens again, suspect the mirror."
                )
                raise
            path = self.cache.add(partial, actual, file_name(url))
            transfer.discard()
            return path, actual
        raise Failure(f"The download of {public_url(url)} broke off {ATTEMPTS} times and cannot be resumed")

    def _approve(
        self, url: str, path: Path, actual: str, expected: str | None, pinned: bool, *, checked: bool
    ) -> None:
        if actual == expected:
            return
        details = [f"expected sha256 {expected}", f"received sha256 {actual}"]
        if pinned:
            raise WrongDigest(f"{public_url(url)} does not match its pinned digest", details=details)
        if not checked:
            archive.check_whole(path, public_url(url))
        if expected and actual not in self._accepted:
            raise WrongDigest(
                f"{public_url(url)} has changed since it was first downloaded",
                details=details,
                hint=f"If you trust the new file, add: --accept-digest {actual}",
            )
