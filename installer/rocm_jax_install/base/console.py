"""Messages and progress, on stderr: bars on a terminal, plain lines and a heartbeat elsewhere."""

import contextlib
import errno
import json
import os
import re
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn, TextIO

from rocm_jax_install.base.errors import Failure
from rocm_jax_install.base.files import read_blocks
from rocm_jax_install.base.redact import redact
from rocm_jax_install.base.text import format_duration, format_size

if TYPE_CHECKING:
    from tqdm import tqdm

_CONTROL_CODES = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]|[\x00-\x08\x0b-\x1f\x7f]")
_FIRST_HEARTBEAT, _LONGEST_SILENCE = 10.0, 60.0
_writing = threading.RLock()
_output_errors: list[OSError] = []


def plain(text: str, secrets: Sequence[str] = ()) -> str:
    """The text without colours, other control codes and secrets."""
    return redact(without_control_codes(text), secrets)


def without_control_codes(text: str) -> str:
    return _CONTROL_CODES.sub("", text)


def on_terminal() -> bool:
    return sys.stderr is not None and sys.stderr.isatty() and os.environ.get("TERM") != "dumb"


def _write(stream: TextIO | None, text: str, end: str = "\n") -> OSError | None:
    """Return the error instead of raising it: a stream that fails must not end hours of work."""
    if stream is None:
        return OSError(errno.EBADF, "it is closed")
    with _writing:
        try:
            if "tqdm" in sys.modules and on_terminal():
                sys.modules["tqdm"].tqdm.write(text, file=stream, end=end)
            else:
                stream.write(text + end)
            stream.flush()
        except OSError as error:
            _discard(stream)
            return error
    return None


def _discard(stream: TextIO) -> None:
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def say(message: str = "") -> None:
    _write(sys.stderr, plain(message))


def warn(message: str) -> None:
    say(f"warning: {message}")


def emit(data: str, end: str = "\n") -> None:
    """Print data, on stdout. If that fails, `check_output` says so when the command ends."""
    if (error := _write(sys.stdout, data, end)) and not _output_errors:
        _output_errors.append(error)


def check_output() -> None:
    """Fail if data was lost on stdout. A reader that went away, like `head`, wanted no more."""
    if sys.stdout is not None:
        try:
            sys.stdout.flush()
            # NFS reports a full disk or quota only when a descriptor is closed.
            os.close(os.dup(sys.stdout.fileno()))
        except OSError as error:
            _discard(sys.stdout)
            _output_errors.append(error)
    if _output_errors and not isinstance(_output_errors[0], ConnectionError):
        raise Failure(
            f"Cannot write to standard output: {_output_errors[0].strerror}",
            hint="What arrived there is incomplete. Send it somewhere else, or free some space.",
        )


def emit_json(data: object) -> None:
    emit(json.dumps(data, indent=2))


class Step:
    """One piece of work in progress, and the log that it writes."""

    def __init__(self, name: str, action: str, log_path: Path | None) -> None:
        self.name, self.action, self.log_path = name, action, log_path
        self.started = time.monotonic()
        self.latest = ""
        self._done = self._total = 0
        self._counting = threading.Lock()
        self._bar: tqdm[NoReturn] | None = None
        self._log = log_path.open("a", errors="replace", buffering=1) if log_path else None

    def log(self, line: str) -> str:
        """Append a line to the log, and return it as it was written."""
        line = plain(line)
        if line.strip():
            self.latest = line.strip()
        if self._log and not self._log.closed:
            self._log.write(line + "\n")
        return line

    def note(self, message: str) -> None:
        """Tell the user, and the log."""
        say(f"{self.name}: {self.log(message)}")

    def count(self, *, done: int = 0, total: int = 0) -> None:
        """Add to the bytes done and to the bytes expected."""
        with self._counting:
            self._done += done
            self._total += total

    def counting(self, path: Path) -> Iterator[bytes]:
        """A file's blocks, shown as progress."""
        self.count(total=path.stat().st_size)
        for block in read_blocks(path):
            self.count(done=len(block))
            yield block

    def _heartbeat(self) -> str:
        elapsed = format_duration(time.monotonic() - self.started)
        moving = self._done < self._total
        state = f"{format_size(self._done)} of {format_size(self._total)}" if moving else self.latest[:160]
        return f"{self.name}: {self.action}, {elapsed} so far" + (f": {state}" if state else "")

    def _draw(self) -> None:
        from tqdm import tqdm

        with _writing, contextlib.suppress(OSError):
            if self._bar is None:
                self._bar = tqdm(unit="B", unit_scale=True, leave=False, dynamic_ncols=True, delay=1e-9)
            if self._done < self._total:
                self._bar.bar_format, self._bar.desc = None, f"{self.name}: {self.action}"
                self._bar.total, self._bar.n = self._total, self._done
            else:
                self._bar.bar_format, self._bar.desc = "{desc}", self._heartbeat()
            self._bar.delay = 0
            self._bar.refresh()

    def show_until(self, finished: threading.Event) -> None:
        if on_terminal():
            while not finished.wait(0.2):
                self._draw()
            return
        pause = _FIRST_HEARTBEAT
        while not finished.wait(pause):
            say(self._heartbeat())
            pause = min(pause * 2, _LONGEST_SILENCE)

    def close(self) -> None:
        with _writing, contextlib.suppress(OSError):
            if self._bar is not None:
                self._bar.close()
        with contextlib.suppress(OSError):
            if self._log:
                self._log.close()


@contextlib.contextmanager
def step(name: str, action: str, log_path: Path | None = None) -> Iterator[Step]:
    """Announce a piece of work, show that it lives, and say how long it took."""
    current = Step(name, action, log_path)
    finished = threading.Event()
    display = threading.Thread(target=current.show_until, args=(finished,), daemon=True)
    if not on_terminal():
        say(f"{name}: {action}")
    display.start()
    try:
        current.log(f"== {action}")
        yield current
    finally:
        finished.set()
        display.join()
        current.close()
    if (seconds := time.monotonic() - current.started) >= 1:
        say(f"{name}: {action}: done in {format_duration(seconds)}")
