"""One writer for each prefix. Readers take no lock."""

import contextlib
import os
import time
import warnings
from collections.abc import Iterator
from pathlib import Path

from rocm_jax_install.base import console, files, process
from rocm_jax_install.state.prefix import Prefix

_REMINDER_SECONDS = 300


def _holder_file(prefix: Prefix) -> Path:
    return prefix.path / ".lock-holder"


def holder(prefix: Prefix) -> str | None:
    """The process that holds the lock, or held it when it was killed."""
    try:
        return _holder_file(prefix).read_text(errors="replace").strip()
    except OSError:
        return None


def _ourselves() -> str:
    user = process.user_name(os.getuid())
    return (
        f"{user} on {os.uname().nodename}, process {os.getpid()}, since {time.strftime('%Y-%m-%d %H:%M:%S')}"
    )


@contextlib.contextmanager
def writing(prefix: Prefix) -> Iterator[None]:
    """Hold the prefix's lock. No process of this writer outlives it, and none of a killed one precedes it."""
    import filelock

    prefix.check_writable()
    prefix.path.mkdir(parents=True, exist_ok=True)
    # Where there is no flock, as on some Lustre mounts, filelock falls back to the file's existence.
    lock = filelock.FileLock(prefix.path / ".lock")
    timeout = 0.3
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        while not lock.is_locked:
            try:
                lock.acquire(timeout=timeout)
            except filelock.Timeout:
                console.say(
                    f"Waiting for another install in {prefix.path}: {holder(prefix) or 'starting up'}"
                )
                if isinstance(lock, filelock.SoftFileLock):
                    console.say(f"If that process is gone, delete {lock.lock_file}.")
                timeout = _REMINDER_SECONDS
    try:
        if holder(prefix) and (count := process.stop_strays(prefix.identity)):
            console.say(f"Stopped {count} processes that a killed install left running.")
        files.write_atomically(_holder_file(prefix), _ourselves() + "\n")
        try:
            yield
        finally:
            process.stop_strays(prefix.identity)
            _holder_file(prefix).unlink(missing_ok=True)
    finally:
        lock.release()
