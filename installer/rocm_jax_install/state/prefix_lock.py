"""One writer for each prefix. Readers take no lock."""

import contextlib
import os
import threading
import time
import warnings
from collections.abc import Iterator
from pathlib import Path

from rocm_jax_install.base import console, files, process
from rocm_jax_install.state.prefix import Prefix

_REMINDER_SECONDS = 300
_HEARTBEAT_SECONDS = 5
_EXPIRY_SECONDS = 60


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


def _is_held_elsewhere(prefix: Prefix) -> bool:
    if not (text := holder(prefix)) or f" on {os.uname().nodename}, " in text:
        return False
    try:
        return time.time() - _holder_file(prefix).stat().st_mtime < _EXPIRY_SECONDS
    except FileNotFoundError:
        return False


def _become_holder(prefix: Prefix) -> None:
    """Under Lustre's `localflock` each node has locks of its own, so only this file keeps nodes apart."""
    path = _holder_file(prefix)
    while True:
        with contextlib.suppress(FileExistsError), path.open("x") as file:
            file.write(_ourselves() + "\n")
            return
        if _is_held_elsewhere(prefix):
            console.say(f"Waiting for another install in {prefix.path}: {holder(prefix)}")
            console.say(f"If it was killed, this goes on within {_EXPIRY_SECONDS} s.")
            while _is_held_elsewhere(prefix):
                time.sleep(0.5)
            continue
        # Another node may have just made it, and not yet written its name.
        if not holder(prefix):
            time.sleep(1)
        if not _is_held_elsewhere(prefix):
            path.unlink(missing_ok=True)


def _keep_fresh(path: Path, done: threading.Event) -> None:
    while not done.wait(_HEARTBEAT_SECONDS):
        with contextlib.suppress(OSError):
            os.utime(path)


@contextlib.contextmanager
def writing(prefix: Prefix) -> Iterator[None]:
    """Hold the prefix's lock. No process of this writer outlives it, and none of a killed one precedes it."""
    import filelock

    prefix.check_writable()
    prefix.path.mkdir(parents=True, exist_ok=True)
    # Where there is no flock, as on some Lustre mounts, the file's existence is the lock.
    lock = (filelock.FileLock if files.has_flock(prefix.path) else filelock.SoftFileLock)(
        prefix.path / ".lock"
    )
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
        _become_holder(prefix)
        done = threading.Event()
        threading.Thread(target=_keep_fresh, args=(_holder_file(prefix), done), daemon=True).start()
        try:
            yield
        finally:
            done.set()
            process.stop_strays(prefix.identity)
            _holder_file(prefix).unlink(missing_ok=True)
    finally:
        lock.release()
