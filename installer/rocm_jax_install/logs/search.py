"""Finds hundreds of fixed strings in one pass, about as fast as grep finds a few."""

import threading
from collections.abc import Iterable

import hyperscan


class TextSearch:
    def __init__(self, texts: Iterable[bytes]) -> None:
        self._texts = sorted(set(texts))
        self._database = hyperscan.Database()
        self._database.compile(
            expressions=self._texts,
            ids=list(range(len(self._texts))),
            flags=hyperscan.HS_FLAG_SINGLEMATCH,
            literal=True,
        )
        # A database has one scratch space, and an install explains failures from several threads.
        self._lock = threading.Lock()

    def first_offsets(self, data: bytes) -> dict[bytes, int]:
        """Where each text that the data holds first starts."""
        offsets: dict[bytes, int] = {}

        def found(index: int, _start: int, end: int, _flags: int, _context: object) -> None:
            offsets[self._texts[index]] = end - len(self._texts[index])

        with self._lock:
            self._database.scan(data, match_event_handler=found)
        return offsets
