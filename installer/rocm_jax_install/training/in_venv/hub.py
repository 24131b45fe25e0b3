"""Fetches from the Hugging Face Hub whole files of one commit, or finds them in the user's cache.

A stream that breaks inside a compressed file can lose text in silence, so nothing is read as it arrives.
"""

import contextlib
import errno
import functools
import importlib
import re
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

from rocm_jax_install.base.errors import BadInput, Failure
from rocm_jax_install.training import data_files

from .readers import one_line

T = TypeVar("T")
_PAUSES = (1, 3, 9)
_DOWNLOADS_AT_ONCE = 8
_SHARD = re.compile(r"(.*)-\d+-of-(\d+)")


class Repository:
    def __init__(self, text: str, kind: str, commit: str | None, downloads: str | None) -> None:
        """`text` is OWNER/NAME[@REVISION]. Without `downloads`, files go to the Hub library's own cache."""
        self._hub = importlib.import_module("huggingface_hub")
        self.name, _, revision = text.partition("@")
        self._kind, self._downloads = kind, downloads
        self._snapshot: Path | None = None
        constants = importlib.import_module("huggingface_hub.constants")
        self._caches = [constants.HF_HUB_CACHE, constants.default_cache_path]
        self.warnings: list[str] = []
        self._revision = commit or revision or "main"
        self.commit, sizes = self._list(self._revision)
        self.sizes = {name: size for name, size in sizes.items() if "/." not in f"/{name}"}

    def _list(self, revision: str) -> tuple[str, dict[str, int]]:
        info_of = self._hub.dataset_info if self._kind == "dataset" else self._hub.model_info
        ask = functools.partial(info_of, self.name, revision=revision, files_metadata=True)
        self._snapshot = self._cached_snapshot(revision)
        try:
            info = self._retried(functools.partial(ask, timeout=60), pauses=() if self._snapshot else _PAUSES)
        except Failure:
            if not self._snapshot:
                raise
            self.warnings.append(f"The Hub is out of reach, so {self.name} is what lies in {self._snapshot}.")
            found = (path for path in self._snapshot.rglob("*") if path.is_file())
            sizes = {str(path.relative_to(self._snapshot)): path.stat().st_size for path in found}
            return self._snapshot.name, sizes
        self._snapshot = None
        return info.sha, {each.rfilename: each.size or 1 for each in info.siblings}

    def _cached_snapshot(self, revision: str) -> Path | None:
        for cache in self._caches:
            with contextlib.suppress(FileNotFoundError):
                where = {"repo_type": self._kind, "revision": revision, "cache_dir": cache}
                return Path(self._hub.snapshot_download(self.name, local_files_only=True, **where))
        return None

    def fetch(self, name: str) -> str:
        where = {"repo_type": self._kind, "revision": self.commit}
        for cache in self._caches:
            if isinstance(path := self._hub.try_to_load_from_cache(self.name, name, cache, **where), str):
                return path
        download = functools.partial(self._hub.hf_hub_download, self.name, name, cache_dir=self._downloads)
        return str(self._retried(functools.partial(download, **where), _PAUSES))

    def fetch_all(self, names: Sequence[str]) -> Iterator[str]:
        pool = ThreadPoolExecutor(_DOWNLOADS_AT_ONCE)
        try:
            yield from pool.map(self.fetch, names)
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def keep_for_offline_use(self, name: str) -> None:
        """The cache learns a branch's commit only when one of its files is asked for by the branch."""
        if not self._snapshot and self._revision != self.commit:
            where = {"repo_type": self._kind, "revision": self._revision, "cache_dir": self._downloads}
            self._retried(functools.partial(self._hub.hf_hub_download, self.name, name, **where), _PAUSES)

    def _retried(self, call: Callable[[], T], pauses: tuple[int, ...]) -> T:
        try:
            return call()
        except Exception as error:
            if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT):
                raise
            self._refuse(error)
            if not pauses or type(error).__name__ == "OfflineModeIsEnabled":
                raise Failure(
                    f"Cannot fetch {self.name} from the Hugging Face Hub: {one_line(error)}",
                    hint="Run this again: whole files are kept. For a machine with no network, fetch it "
                    f"first with `hf download --repo-type {self._kind} {self.name}`.",
                ) from None
        time.sleep(pauses[0])
        return self._retried(call, pauses[1:])

    def _refuse(self, error: Any) -> None:
        """If the Hub has answered, and said no."""
        if type(error).__name__ == "RevisionNotFoundError":
            raise BadInput(f"{self.name} has no such branch, tag or commit") from None
        if getattr(getattr(error, "response", None), "status_code", None) in (401, 403, 404):
            what = "data set" if self._kind == "dataset" else "model"
            raise BadInput(
                f"Cannot read {self.name}: there is no such file here, and the Hub shows no such {what}",
                hint=f"Check the name. A private or gated {what} needs HF_TOKEN, and its licence accepted.",
            ) from None


class DataSet(Repository):
    def __init__(self, text: str, part: data_files.Part, commit: str | None, downloads: str | None) -> None:
        super().__init__(text, "dataset", commit, downloads)
        card = ""
        if data_files.CARD in self.sizes:
            card = Path(self.fetch(data_files.CARD)).read_text("utf-8-sig", errors="replace")
        self.files = sorted(data_files.choose(self.name, self.sizes, card, part, strict=True))
        # Code there is a script for loading the data, which we do not run.
        if all(data_files.kind_of(name) == "code" or name == data_files.CARD for name in self.files):
            raise BadInput(f"{self.name} has no data in a format that we read", hint=data_files.FORMATS)
        if self._snapshot:
            self._refuse_missing_shards()

    def _refuse_missing_shards(self) -> None:
        shards = Counter(found.groups() for name in self.files if (found := _SHARD.match(name)))
        for (stem, total), count in shards.items():
            if count < int(total):
                raise BadInput(
                    f"The cache has only {count} of the {int(total)} files {stem}-* of {self.name}",
                    hint=f"With a network, run: hf download --repo-type dataset {self.name}",
                )
