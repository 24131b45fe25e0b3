"""Our end of the connection on a node. It arrives over stdin, and needs the standard library alone.

It obeys one JSON order a line. When the launcher leaves or falls silent, it ends all that it started.
"""

import base64
import contextlib
import json
import os
import queue
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import IO, Any

from rocm_jax_install.base import process
from rocm_jax_install.base.errors import Interrupted
from rocm_jax_install.cluster import facts, stack_reader

MARK = "@rocm-jax"
HEARTBEAT_SECONDS = 1.0
# Slurm keeps a line of output whole only up to 1024 bytes.
_PIECE = 900

Message = dict[str, Any]


class Agent:
    def __init__(self, rank: int, timeout: float, scratch: str) -> None:
        self._rank, self._timeout, self._scratch = rank, timeout, scratch
        self._sending, self._reading_stack = threading.Lock(), threading.Lock()
        self._orders: queue.SimpleQueue[Message] = queue.SimpleQueue()
        self._handles_sigterm = False
        self._heard = time.monotonic()
        self._child: subprocess.Popen[bytes] | None = None
        self._watcher: threading.Thread | None = None

    def send(self, **message: object) -> None:
        text = json.dumps(message)
        with self._sending, contextlib.suppress(OSError):
            for start in range(0, len(text), _PIECE):
                more = "+" if start + _PIECE < len(text) else "."
                os.write(1, f"{MARK} {self._rank} {more}{text[start : start + _PIECE]}\n".encode())

    def _background(self, work: Callable[..., None], *arguments: object) -> threading.Thread:
        """Whatever may block runs in a thread, so that the main one can always stop the job."""

        def reporting() -> None:
            try:
                work(*arguments)
            except Exception as error:
                self.send(fatal=str(error))
                self._orders.put({"do": "quit"})

        thread = threading.Thread(target=reporting, daemon=True)
        thread.start()
        return thread

    def serve(self) -> None:
        self._background(self._listen)
        self._background(self._beat)
        try:
            while time.monotonic() - self._heard < self._timeout:
                with contextlib.suppress(queue.Empty):
                    order = self._orders.get(timeout=HEARTBEAT_SECONDS)
                    if order["do"] == "quit":
                        return
                    self._obey(order)
        finally:
            self._stop(signal.SIGTERM)

    def _beat(self) -> None:
        while True:
            self.send()
            time.sleep(HEARTBEAT_SECONDS)

    def _listen(self) -> None:
        # Under Slurm every node hears every order.
        while (line := sys.stdin.buffer.readline()).endswith(b"\n"):
            self._heard = time.monotonic()
            order = json.loads(line)
            data = sys.stdin.buffer.read(order.get("size", 0))
            if self._rank not in order.get("to", ()):
                continue
            if order["do"] == "append":
                with Path(self._scratch, order["name"]).open("ab") as file:
                    file.write(data)
            else:
                self._orders.put(order)
        self._orders.put({"do": "quit"})

    def _obey(self, order: Message) -> None:
        if order["do"] == "look":
            self._background(self._look, order["arguments"])
        elif order["do"] == "start":
            self._start(order)
        elif order["do"] == "signal":
            self._signal(order["number"])
        elif order["do"] == "stop":
            self._stop(order["number"])
        elif order["do"] == "warn":
            self.send(warned=True)
        elif order["do"] == "stack":
            self._background(self._show_stack, order["force"])

    def _show_stack(self, force: bool) -> None:
        with self._reading_stack:
            self.send(stream="stack", lines=[json.dumps(stack_reader.read(self._scratch, force))])

    def _look(self, arguments: Message) -> None:
        self.send(facts=asdict(facts.gather(os.environ, self._scratch, **arguments)))

    def _start(self, order: Message) -> None:
        env = {**({} if order["clean"] else os.environ), **order["variables"]}
        command, self._handles_sigterm = order["command"], order["handles_sigterm"]
        if self._handles_sigterm:
            # A scheduler sends SIGTERM to every process. We and the job's wrappers must outlast its save.
            signal.signal(signal.SIGTERM, lambda *_: self._orders.put({"do": "warn"}))
            command = ["/bin/sh", "-c", 'trap "" TERM; exec "$@"', "sh", *command]
        try:
            for name, content in order["files"].items():
                Path(self._scratch, name).parent.mkdir(parents=True, exist_ok=True)
                Path(self._scratch, name).write_bytes(base64.b64decode(content))
            for folder in order["folders"]:
                os.makedirs(folder, exist_ok=True)
            self._child = subprocess.Popen(
                command,
                env={**env, process.OWNER_VARIABLE: self._scratch},
                cwd=order["cwd"] if os.path.isdir(order["cwd"]) else os.path.expanduser("~"),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT if order["one_stream"] else subprocess.PIPE,
                start_new_session=True,
            )
        except OSError as error:
            self.send(stream="stderr", lines=[str(error)])
            self.send(exit=127, files={})
            return
        self._watcher = self._background(self._watch, self._child, order["collect"])

    def _watch(self, child: "subprocess.Popen[bytes]", collect: list[str]) -> None:
        streams = {"stdout": child.stdout, "stderr": child.stderr}
        relays = [self._background(self._relay, name, pipe) for name, pipe in streams.items() if pipe]
        code = child.wait()
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(child.pid, signal.SIGKILL)
        process.stop_strays(self._scratch)
        for relay in relays:
            relay.join(process.GRACE_SECONDS)
        paths = {name: Path(self._scratch, name) for name in collect}
        self.send(exit=code, files={name: path.read_text() for name, path in paths.items() if path.exists()})

    def _relay(self, stream: str, pipe: IO[bytes]) -> None:
        splitter, data = process.LineSplitter(), b"start"
        while data:
            data = os.read(pipe.fileno(), 1 << 16)
            if lines := splitter.feed(data, last=not data):
                self.send(stream=stream, lines=lines)

    def _signal(self, number: int) -> None:
        if self._child and self._child.returncode is None:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._child.pid, number)

    def _stop(self, number: int) -> None:
        if self._watcher:
            self._signal(signal.SIGKILL if self._handles_sigterm else number)
            self._watcher.join(process.GRACE_SECONDS)
            self._signal(signal.SIGKILL)
            self._watcher.join(1)


def _guard(agent: Agent, scratch: str, lifeline: int) -> None:
    """Clean up after the agent, even after `kill -9`."""
    os.setsid()
    for number in process.STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    farewell = os.read(lifeline, 100).decode()
    process.stop_strays(scratch)
    shutil.rmtree(scratch, ignore_errors=True)
    # Writing may block for ever on a dead connection.
    signal.alarm(2)
    agent.send(fatal=farewell or "our process there was killed")


def scratch_parent() -> str:
    return next(filter(os.path.isdir, (os.environ.get("SRC_DIR", ""), tempfile.gettempdir())))


def main() -> None:
    rank = int(sys.argv[1] if sys.argv[1].isdecimal() else os.environ[sys.argv[1]])
    scratch = tempfile.mkdtemp(prefix="rocm-jax-node-", dir=scratch_parent())
    agent = Agent(rank, float(sys.argv[2]), scratch)
    lifeline, writing_end = os.pipe()
    if not os.fork():
        try:
            os.close(writing_end)
            _guard(agent, scratch, lifeline)
        finally:
            os._exit(0)
    farewell = "our process there ended"
    try:
        process.raise_on_signals()
        agent.serve()
    except Interrupted as stop:
        farewell = f"our process there got {signal.Signals(stop.signal_number).name}"
    finally:
        os.write(writing_end, farewell.encode())
        os.wait()
        os._exit(0)
