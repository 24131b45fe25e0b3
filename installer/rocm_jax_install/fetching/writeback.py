"""Keeps the disk working while much is written, so that the flush at the end has little to wait for."""

import os
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from rocm_jax_install.base import files
from rocm_jax_install.base.text import MIB

_STRETCH = 8 * MIB
_FLUSH_AFTER = 32 * MIB


def send_on(descriptor: int, before: int, now: int) -> None:
    """For a growing file: start writing its full chunks to disk, and drop written ones from the page cache.

    Tens of GB would otherwise push everyone's files out of memory.
    """
    if before // _STRETCH != now // _STRETCH:
        os.posix_fadvise(descriptor, 0, now, os.POSIX_FADV_DONTNEED)


class Writeback:
    """For a tree. What is too small for `send_on` is flushed in the background, once there is enough."""

    def __init__(self, root: Path) -> None:
        self._root, self._left_over = root, 0
        self._pool = ThreadPoolExecutor(1)
        self._flush: Future[None] | None = None

    def grew(self, descriptor: int, before: int, now: int) -> None:
        send_on(descriptor, before, now)
        self._left_over += now % _STRETCH - before % _STRETCH
        if self._left_over >= _FLUSH_AFTER and (self._flush is None or self._flush.done()):
            self.wait()
            self._flush, self._left_over = self._pool.submit(files.flush_file_system, self._root), 0

    def wait(self) -> None:
        """Raises a flush's error, which the kernel does not report a second time."""
        if self._flush:
            self._flush.result()
