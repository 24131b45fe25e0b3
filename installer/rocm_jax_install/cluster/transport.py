"""Starts the agent on each node, through srun or ssh, and carries messages to and from it."""

import contextlib
import io
import json
import os
import queue
import signal
import subprocess
import sys
import threading
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from rocm_jax_install.cluster.agent import HEARTBEAT_SECONDS
from rocm_jax_install.cluster.launchers.base import Launcher, Link, node_timeout

PACKAGE = Path(__file__).parent.parent
_AGENT_MODULES = (
    *("__init__", "base/__init__"),
    *(f"base/{name}" for name in ("console", "errors", "files", "process", "redact", "text")),
    *(f"host/{name}" for name in ("__init__", "gpu_models", "gpus", "resources", "slingshot")),
    *(f"cluster/{name}" for name in ("__init__", "agent", "facts", "stack_reader")),
)
# These two pass through the user's login shell, which may be csh or fish: no newline, ! or single quote.
_FIND_PYTHON = (
    'r=$1 t=$2; shift 2; for p do command -v "$p" >/dev/null && exec "$p" -ISB -c "$0" "$r" "$t"; done; '
    'echo "there is no Python 3.10 or later" >&2; exit 127'
)
_LOAD_AGENT = (
    "import sys,tempfile;f=tempfile.TemporaryFile();i=sys.stdin.buffer;f.write(i.read(int(i.readline())));"
    'f.flush();sys.path.insert(0,"/proc/self/fd/%d"%f.fileno());'
    "from rocm_jax_install.cluster.agent import main;main()"
)


def links(launcher: Launcher, python: Path | None) -> list[Link]:
    """`python` is the generation's, which the nodes have even if they cannot see ours."""
    pythons = [os.path.realpath(sys.executable), "python3.12", "python3.11", "python3.10", "python3"]
    if python and not launcher.nodes.is_local:
        pythons.insert(0, str(python))
    timeout = str(node_timeout(launcher.env))
    return launcher.links(lambda rank: ["/bin/sh", "-c", _FIND_PYTHON, _LOAD_AGENT, rank, timeout, *pythons])


def agent_archive() -> bytes:
    """What `_LOAD_AGENT` reads."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for module in _AGENT_MODULES:
            archive.writestr(f"{PACKAGE.name}/{module}.py", (PACKAGE / f"{module}.py").read_bytes())
    return b"%d\n%b" % (buffer.tell(), buffer.getvalue())


class Channel:
    """One srun or ssh, and the ranks behind it. Sending never blocks."""

    def __init__(
        self, command: list[str], env: Mapping[str, str], ranks: Sequence[int], first: bytes
    ) -> None:
        self.ranks = ranks
        # What srun or ssh itself has said lately.
        self.complaints: list[str] = []
        pipe = subprocess.PIPE
        # In a session of its own, so that Ctrl-C reaches only us and we can stop the ranks in good order.
        self.child = subprocess.Popen(
            command, env=env, stdin=pipe, stdout=pipe, stderr=pipe, bufsize=0, start_new_session=True
        )
        self._outbox: queue.Queue[bytes | None] = queue.Queue()
        self._outbox.put(first)
        threading.Thread(target=self._write, daemon=True).start()

    @property
    def backlog(self) -> int:
        return self._outbox.qsize()

    def send(self, order: Mapping[str, object], data: bytes = b"") -> None:
        self._outbox.put(json.dumps({**order, "size": len(data)}).encode() + b"\n" + data)

    def hang_up(self) -> None:
        self._outbox.put(None)

    def end(self) -> None:
        """SIGTERM first, so that srun can end its step."""
        for number in (signal.SIGTERM, signal.SIGKILL):
            if self.child.poll() is None:
                with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
                    os.killpg(self.child.pid, number)
                    self.child.wait(2)

    def _write(self) -> None:
        assert self.child.stdin
        with contextlib.suppress(OSError), self.child.stdin as pipe:
            while True:
                try:
                    data = self._outbox.get(timeout=HEARTBEAT_SECONDS)
                except queue.Empty:
                    data = b"{}\n"
                if data is None:
                    return
                rest = memoryview(data)
                while rest:
                    rest = rest[os.write(pipe.fileno(), rest) :]
