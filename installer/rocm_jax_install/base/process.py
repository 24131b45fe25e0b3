"""Starts and stops the processes of an install. Ranks on other nodes have their own way, in cluster/."""

import collections
import contextlib
import functools
import os
import pwd
import re
import select
import shlex
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rocm_jax_install.base.console import Step, plain
from rocm_jax_install.base.errors import Cancelled, Failure, Interrupted

# Inherited by every descendant of an install, so that one can be found after its parent is gone.
OWNER_VARIABLE = "ROCM_JAX_INSTALL_WRITER"
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
GRACE_SECONDS = 5.0
_TAIL_LINES = 200
_SHOWN_LINES = 15
_LONGEST_LINE = 1 << 16

Argument = str | Path

# Set when the run is ending. Worker threads notice it within a fraction of a second.
cancelled = threading.Event()


def check_cancelled() -> None:
    if cancelled.is_set():
        raise Cancelled


def raise_on_signals() -> None:
    """Turn the first stop signal into an exception, so that `finally` blocks run undisturbed."""

    def interrupt(number: int, _frame: object) -> None:
        for each in STOP_SIGNALS:
            signal.signal(each, lambda *_: None)
        raise Interrupted(number)

    for number in STOP_SIGNALS:
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
            signal.signal(number, interrupt)


@dataclass(frozen=True)
class Finished:
    command: str
    returncode: int
    tail: list[str]
    timed_out: bool = False

    @property
    def outcome(self) -> str:
        if self.timed_out:
            return "ran out of time"
        if self.returncode < 0:
            return f"was ended by {signal.Signals(-self.returncode).name}"
        return f"exited with status {self.returncode}"


class CommandFailed(Failure):
    def __init__(self, finished: Finished) -> None:
        program = Path(shlex.split(finished.command)[0]).name
        lines = [line for line in finished.tail if line.strip()][-_SHOWN_LINES:]
        details = [f"$ {plain(finished.command)}", *(f"| {line[:400]}" for line in lines)]
        super().__init__(f"{program} {finished.outcome}", details=details)
        self.finished = finished


def run(
    command: Sequence[Argument],
    *,
    env: Mapping[str, str],
    step: Step | None = None,
    cwd: Path | None = None,
    timeout: float | None = None,
    check: bool = True,
    on_line: Callable[[str], None] | None = None,
) -> Finished:
    """Run a command in its own session, streaming its output to the step's log and to `on_line`.

    The command and its process group are gone when this returns or raises.
    """
    check_cancelled()
    words = [str(word) for word in command]
    if step:
        step.log(f"$ {f'cd {shlex.quote(str(cwd))} && ' if cwd else ''}{shlex.join(words)}")
        step.latest = ""
    try:
        child = subprocess.Popen(
            words,
            env=env,
            cwd=cwd,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
    except OSError as error:
        raise Failure(f"Cannot run {words[0]}: {error.strerror}") from None
    tail: collections.deque[str] = collections.deque(maxlen=_TAIL_LINES)
    timed_out = False
    try:
        for line in _lines(child, None if timeout is None else time.monotonic() + timeout):
            if on_line:
                on_line(line)
            tail.append(step.log(line) if step else plain(line))
    except TimeoutError:
        timed_out = True
    finally:
        stop_group(child)
    finished = Finished(shlex.join(words), child.returncode, list(tail), timed_out)
    if check and (finished.returncode or timed_out):
        raise CommandFailed(finished)
    return finished


def output_of(
    command: Sequence[Argument],
    *,
    env: Mapping[str, str],
    step: Step | None = None,
    cwd: Path | None = None,
    timeout: float | None = None,
) -> list[str]:
    """The lines that a command prints, on either stream. Fails if the command does."""
    lines: list[str] = []
    run(command, env=env, step=step, cwd=cwd, timeout=timeout, on_line=lines.append)
    return lines


class LineSplitter:
    """Turns a pipe's bytes into lines. A progress bar's \\r ends one, and so does a length of 64 KiB."""

    def __init__(self) -> None:
        self._pending = b""

    def feed(self, data: bytes, *, last: bool = False) -> list[str]:
        *lines, self._pending = re.split(rb"\r\n?|\n", self._pending + data)
        if self._pending and (last or len(self._pending) > _LONGEST_LINE):
            lines, self._pending = [*lines, self._pending], b""
        return [line.decode(errors="replace") for line in lines]


def _lines(child: "subprocess.Popen[bytes]", deadline: float | None) -> Iterator[str]:
    """Output until the child exits. End of file may never come: a daemon can inherit the pipe."""
    assert child.stdout is not None
    pipe = child.stdout.fileno()
    readable = select.poll()
    readable.register(pipe, select.POLLIN)
    splitter = LineSplitter()
    while True:
        check_cancelled()
        if deadline is not None and time.monotonic() > deadline:
            raise TimeoutError
        exited = child.poll() is not None
        ready = readable.poll(0 if exited else 100)
        data = os.read(pipe, 1 << 20) if ready else b""
        yield from splitter.feed(data, last=exited)
        if exited:
            return
        if ready and not data:
            with contextlib.suppress(subprocess.TimeoutExpired):
                child.wait(0.1)


def stop_group(child: "subprocess.Popen[Any]") -> None:
    """End a child that leads a process group, and that group: by SIGTERM, then by SIGKILL."""
    try:
        if child.poll() is None:
            with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
                os.killpg(child.pid, signal.SIGTERM)
                child.wait(GRACE_SECONDS)
    finally:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(child.pid, signal.SIGKILL)
        child.wait()
        if child.stdout:
            child.stdout.close()


def user_name(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return f"user {uid}"


@functools.cache
def pid_namespace() -> str:
    """Equal for two processes if a process id means the same to both."""
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip() + os.readlink("/proc/self/ns/pid")


def _owned_by(owner: str) -> set[int]:
    """Live processes that carry the owner's mark, and their descendants, which may have dropped it."""
    mark = f"{OWNER_VARIABLE}={owner}".encode()
    marked, parents = set(), {}
    for name in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError):
            state, parent = Path(f"/proc/{name}/stat").read_bytes().rpartition(b")")[2].split()[:2]
            if state != b"Z":
                parents[int(name)] = int(parent)
                if mark in Path(f"/proc/{name}/environ").read_bytes().split(b"\0"):
                    marked.add(int(name))
    while children := {pid for pid, parent in parents.items() if parent in marked} - marked:
        marked |= children
    return marked - {os.getpid()}


def stop_strays(owner: str) -> int:
    """Kill what this owner left running: a Bazel server, or compilers that outlived `kill -9`."""
    stopped: set[int] = set()
    deadline = time.monotonic() + 4 * GRACE_SECONDS
    while (strays := _owned_by(owner)) and time.monotonic() < deadline:
        for pid in strays:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.kill(pid, signal.SIGKILL)
        stopped |= strays
        time.sleep(0.02)
    return len(stopped)
