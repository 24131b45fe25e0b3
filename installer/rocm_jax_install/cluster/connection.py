"""The launcher's side of the connections: turns their bytes into messages, and notices lost nodes."""

import contextlib
import json
import os
import re
import resource
import selectors
import time
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path

from rocm_jax_install.base import console, process
from rocm_jax_install.cluster import transport
from rocm_jax_install.cluster.agent import MARK, Message
from rocm_jax_install.cluster.hosts import Nodes
from rocm_jax_install.cluster.launchers import launcher_for
from rocm_jax_install.cluster.launchers.base import node_timeout

_PIECE = re.compile(rf"{MARK} (\d+) ([+.])(.*)")
_TICK = 0.1
# Slurm answers --cpu-bind=none with this where it binds nothing anyway.
_HARMLESS = "lacks support for cpu binding"


class Connection:
    """A node that fails or falls silent yields one last message, {"lost": reason}."""

    def __init__(self, nodes: Nodes, environ: Mapping[str, str]) -> None:
        self._launcher, self._timeout = launcher_for(nodes, environ), node_timeout(environ)
        self._selector = selectors.DefaultSelector()
        self._channels: list[transport.Channel] = []
        self._splitters: dict[int, process.LineSplitter] = defaultdict(process.LineSplitter)
        self._unfinished_messages: dict[int, str] = {}
        self._answered: set[int] = set()
        self._heard = dict.fromkeys(range(nodes.count), time.monotonic())
        self._polled = time.monotonic()
        self._closing = False
        self._variables_of_a_rank: Mapping[str, str] = {}
        self.lost: dict[int, str] = {}
        self.warned = False

    def open(self, python: Path | None) -> None:
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        # Three pipes and a log for each node.
        if 0 <= soft < (needed := 4 * self._launcher.nodes.count + 256):
            resource.setrlimit(resource.RLIMIT_NOFILE, (needed if hard < 0 else min(needed, hard), hard))
        archive = transport.agent_archive()
        for link in transport.links(self._launcher, python):
            channel = transport.Channel(link.command, link.env, link.ranks, archive)
            self._channels.append(channel)
            for pipe in (channel.child.stdout, channel.child.stderr):
                assert pipe
                self._selector.register(pipe, selectors.EVENT_READ, channel)

    def wait_for_backlog(self, most: int) -> None:
        """Wait until no live connection has more than this many messages still to send."""
        self.poll(0)
        while any(each.backlog > most and self._heard.keys() & each.ranks for each in self._channels):
            self.poll(0.002)

    def send(self, ranks: Iterable[int], order: Mapping[str, object], data: bytes = b"") -> None:
        wanted = self._heard.keys() & ranks
        for channel in self._channels:
            if own := sorted(wanted.intersection(channel.ranks)):
                channel.send({**order, "to": own}, data)

    def poll(self, seconds: float = _TICK) -> list[tuple[int, Message]]:
        now = time.monotonic()
        # Nobody is silent while the job waits in a scheduler's queue, or while we were not listening.
        if now - self._polled > self._timeout / 2 or (self._launcher.scheduler and not self._answered):
            self._heard = dict.fromkeys(self._heard, now)
        self._polled = now
        messages: list[tuple[int, Message]] = []
        for key, _ in self._selector.select(seconds):
            data = os.read(key.fd, 1 << 18)
            for line in self._splitters[key.fd].feed(data, last=not data):
                messages += self._understand(line, key.data)
            if not data:
                self._selector.unregister(key.fileobj)
                if all(other.data is not key.data for other in self._selector.get_map().values()):
                    reason = "; ".join(key.data.complaints) or "the connection closed"
                    messages += self._lose(key.data.ranks, reason)
        # A little longer than ssh takes to give up, as its own words are better.
        silent = [rank for rank, heard in self._heard.items() if now - heard > self._timeout + 1]
        return messages + self._lose(silent, f"no answer for {self._timeout} s")

    def _understand(self, line: str, channel: transport.Channel) -> list[tuple[int, Message]]:
        piece = _PIECE.search(line)
        if not piece:
            if re.search(r"\w", line) and _HARMLESS not in line:
                channel.complaints = [*channel.complaints[-2:], line.strip()[:300]]
                if self._launcher.scheduler and not self._closing:
                    console.say(line)
            return []
        rank = int(piece[1])
        if rank not in self._heard:
            return []
        self._heard[rank] = time.monotonic()
        if rank not in self._answered:
            self._answered.add(rank)
            channel.complaints = []
        text = self._unfinished_messages.pop(rank, "") + piece[3]
        if piece[2] == "+":
            self._unfinished_messages[rank] = text
            return []
        try:
            message = json.loads(text)
        except ValueError:
            return self._lose([rank], "its output broke off")
        self.warned |= "warned" in message
        if "facts" in message:
            self._variables_of_a_rank = message["facts"]["environment"]
        return self._lose([rank], message["fatal"]) if "fatal" in message else [(rank, message)]

    def _lose(self, ranks: Iterable[int], reason: str) -> list[tuple[int, Message]]:
        newly = [rank for rank in ranks if self._heard.pop(rank, None) is not None]
        self.lost |= dict.fromkeys(newly, reason)
        return [(rank, {"lost": reason}) for rank in newly]

    def close(self) -> None:
        """Each agent says that it has cleaned up, and that message takes it off our list."""
        self._closing = True
        try:
            for channel in self._channels:
                channel.hang_up()
            deadline = time.monotonic() + process.GRACE_SECONDS + 3
            while self._heard.keys() & self._answered and time.monotonic() < deadline:
                self.poll()
            # Ended too early, srun would mark a good job as cancelled.
            deadline = time.monotonic() + 2
            while self._answered and time.monotonic() < deadline:
                if all(channel.child.poll() is not None for channel in self._channels):
                    break
                self.poll(0.01)
        finally:
            if any(channel.child.poll() is None for channel in self._channels):
                self._launcher.cancel(self._variables_of_a_rank)
            for channel in self._channels:
                channel.end()
                for pipe in filter(None, (channel.child.stdout, channel.child.stderr)):
                    with contextlib.suppress(OSError):
                        pipe.close()
            self._selector.close()
