"""Runs jobs on a set of nodes, and ends them together."""

import base64
import contextlib
import re
import signal
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from rocm_jax_install.base import console, files, process
from rocm_jax_install.base.errors import Failure, Interrupted
from rocm_jax_install.base.redact import secret_values
from rocm_jax_install.cluster import hosts
from rocm_jax_install.cluster.agent import Message
from rocm_jax_install.cluster.connection import Connection
from rocm_jax_install.cluster.facts import Facts, fingerprint
from rocm_jax_install.cluster.hosts import Nodes
from rocm_jax_install.cluster.launchers import launcher_for
from rocm_jax_install.cluster.launchers.base import Launcher
from rocm_jax_install.host.gpus import Gpu
from rocm_jax_install.state.prefix import Generation

_STOP_SECONDS = process.GRACE_SECONDS + 3
_MEETING_SECONDS = 120
_BLOCKS_IN_FLIGHT = 8


@dataclass(frozen=True)
class Node:
    # Its place among the nodes that were asked for.
    rank: int
    name: str
    facts: Facts

    @property
    def scratch(self) -> Path:
        """A private folder on the node, which goes when the session ends."""
        return Path(self.facts.scratch)

    @property
    def generation(self) -> Generation:
        assert self.facts.generation
        return Generation(Path(self.facts.generation))

    def __str__(self) -> str:
        return f"rank {self.rank} ({self.name})"


@dataclass(frozen=True)
class Job:
    command: Sequence[str]
    variables: Mapping[str, str] = field(default_factory=dict)
    # The home folder serves on a node that lacks this one.
    cwd: Path = Path("/")
    # Whether to leave out the node's own variables.
    clean: bool = False
    # Made before it starts: folders, and files in the node's scratch folder.
    folders: Sequence[Path] = ()
    files: Mapping[str, bytes] = field(default_factory=dict)
    # Text files to bring back from the scratch folder.
    collect: Sequence[str] = ()
    # To the job, SIGTERM means "save your work". It starts with that signal ignored, and SIGKILL stops it.
    handles_sigterm: bool = False
    # Sends stderr with stdout. Read from two pipes, lines may change their order.
    one_stream: bool = False


@dataclass(frozen=True)
class Ending:
    node: Node
    # As a shell would give it. 1 if we ended the job, or lost the node.
    code: int
    how: str
    files: Mapping[str, str] = field(default_factory=dict)
    is_lost: bool = False

    @property
    def summary(self) -> str:
        return f"Rank {self.node.rank} ({self.node.name}) {self.how}"


@dataclass(frozen=True)
class Results:
    endings: dict[int, Ending]
    first_failure: Ending | None
    # The nodes that did not confirm the end of their job.
    silent: Sequence[Node] = ()


# Gets the node, "stdout", "stderr" or "stack", and the line without secrets. Returned text ends the job.
OnLine = Callable[[Node, str, str], str | None]


def _ending(node: Node, message: Message) -> Ending:
    if "lost" in message:
        return Ending(node, 1, f"was lost: {message['lost']}", is_lost=True)
    code = message["exit"]
    names = {each.value: each.name for each in signal.Signals}
    how = f"was ended by {names.get(-code, f'signal {-code}')}" if code < 0 else f"exited with status {code}"
    return Ending(node, 128 - code if code < 0 else code, how, message["files"])


class _Supervisor:
    """Follows one job on several nodes, from start to end."""

    def __init__(self, connection: Connection, nodes: Mapping[int, Node], secrets: Sequence[str]) -> None:
        self.connection, self.running, self.secrets = connection, dict(nodes), secrets
        self.endings: dict[int, Ending] = {}
        self.first_failure: Ending | None = None
        self.progress = dict.fromkeys(nodes, time.monotonic())

    def take(self, on_line: OnLine) -> None:
        earlier = [(rank, {"lost": reason}) for rank, reason in self.connection.lost.items()]
        messages: list[tuple[int, Message]] = [*earlier, *self.connection.poll()]
        for rank, message in messages:
            if not (node := self.running.get(rank)):
                continue
            for line in message.get("lines", ()):
                self.progress[rank] = time.monotonic()
                if reason := on_line(node, message["stream"], console.plain(line, self.secrets)):
                    self.blame(Ending(node, 1, reason))
            if "exit" in message or "lost" in message:
                self.endings[rank] = _ending(self.running.pop(rank), message)
                if self.endings[rank].code:
                    self.blame(self.endings[rank])

    def blame(self, ending: Ending) -> None:
        self.first_failure = self.first_failure or ending

    def overdue(self, how: str) -> Ending:
        """Blames the node whose progress stopped first: the others are probably waiting for it."""
        return Ending(self.running[min(self.running, key=self.progress.__getitem__)], 1, how)

    def stop(self, number: int, on_line: OnLine, how: str) -> None:
        self.connection.send(self.running, {"do": "stop", "number": number})
        stopped, deadline = dict(self.running), time.monotonic() + _STOP_SECONDS
        while self.running and time.monotonic() < deadline:
            self.take(on_line)
        for rank, node in stopped.items():
            self.endings[rank] = Ending(node, 1, how, self.endings.get(rank, Ending(node, 1, how)).files)


@dataclass(frozen=True)
class Session:
    """Open connections. `missing` holds the nodes that cannot take part, each with the reason."""

    request: Nodes
    nodes: list[Node]
    missing: dict[str, str]
    _connection: Connection

    def run(
        self,
        jobs: Mapping[int, Job],
        on_line: OnLine = lambda *_: None,
        *,
        together: bool = True,
        timeout: float | None = None,
        hang_timeout: float | None = None,
        should_end: Callable[[], str | None] = lambda: None,
    ) -> Results:
        """Run each rank's job. If they are `together`, the first failure ends them all.

        `should_end` is asked several times a second. Text that it returns ends the job.
        """
        nodes = {node.rank: node for node in self.nodes if node.rank in jobs}
        own = (node.facts.environment for node in nodes.values())
        secrets = secret_values(*own, *(job.variables for job in jobs.values()))
        supervisor = _Supervisor(self._connection, nodes, secrets)
        how, started = "was stopped", time.monotonic()
        try:
            for rank, job in jobs.items():
                self._connection.send([rank], _order(job))
            while supervisor.running and not (together and supervisor.first_failure):
                if timeout and time.monotonic() - started > timeout:
                    how = f"did not finish within {timeout:g} s"
                    supervisor.blame(supervisor.overdue(how))
                    break
                if hang_timeout and time.monotonic() - max(supervisor.progress.values()) > hang_timeout:
                    first = ", and this one stopped first" if len(supervisor.running) > 1 else ""
                    hung = f"hung: no progress for {hang_timeout:g} s (--hang-timeout){first}"
                    supervisor.blame(supervisor.overdue(hung))
                    break
                if reason := should_end():
                    supervisor.blame(supervisor.overdue(reason))
                    break
                supervisor.take(on_line)
        except Interrupted as stop:
            supervisor.stop(stop.signal_number, on_line, how)
            raise
        supervisor.stop(signal.SIGTERM, on_line, how)
        return Results(supervisor.endings, supervisor.first_failure, list(supervisor.running.values()))

    @property
    def warned(self) -> bool:
        """Whether a node got SIGTERM while it ran a job that handles it."""
        return self._connection.warned

    def signal(self, number: int) -> None:
        self._connection.send((node.rank for node in self.nodes), {"do": "signal", "number": number})

    def ask_for_stacks(self, *, force: bool) -> None:
        """Each comes as one line of JSON, from `stack_reader.read`."""
        self._connection.send((node.rank for node in self.nodes), {"do": "stack", "force": force})

    def upload(self, path: Path, name: str, nodes: Sequence[Node], step: console.Step | None = None) -> None:
        """Copy a file into these nodes' scratch folders."""
        ranks = [node.rank for node in nodes]
        if not ranks:
            return
        blocks = step.counting(path) if step else files.read_blocks(path)
        for block in blocks:
            self._connection.send(ranks, {"do": "append", "name": name}, block)
            self._connection.wait_for_backlog(_BLOCKS_IN_FLIGHT)


def _order(job: Job) -> Message:
    return {
        "do": "start",
        "command": list(job.command),
        "variables": dict(job.variables),
        "cwd": str(job.cwd),
        "clean": job.clean,
        "folders": list(map(str, job.folders)),
        "files": {name: base64.b64encode(content).decode() for name, content in job.files.items()},
        "collect": list(job.collect),
        "handles_sigterm": job.handles_sigterm,
        "one_stream": job.one_stream,
    }


def without_name(text: str, name: str) -> str:
    return re.sub(rf"(?<![\w.-]){re.escape(name.rpartition('@')[2])}(?![\w-])", "HOST", text)


def grouped(reasons: Mapping[str, str]) -> list[str]:
    """One line for each distinct reason, with the nodes that gave it."""
    names: dict[str, list[str]] = {}
    for name, reason in reasons.items():
        names.setdefault(without_name(reason, name), []).append(name)
    return [
        f"{hosts.fold(each)}: {reasons[each[0]] if len(each) == 1 else reason}"
        for reason, each in names.items()
    ]


def _meet(
    connection: Connection, launcher: Launcher, generation: Generation | None, need_all: bool
) -> Session:
    request = launcher.nodes
    wanted = fingerprint(generation.path) if generation else None
    arguments = {
        "engine": request.engine,
        "generation": generation and str(generation.path),
        "wanted": wanted,
    }
    for rank in range(request.count):
        address = request.hosts[rank].address if request.hosts else None
        connection.send([rank], {"do": "look", "arguments": {**arguments, "address": address}})
    found: dict[int, Facts] = {}
    lost: dict[int, str] = {}
    deadline = float("inf")
    while len(found) + len(lost) < request.count and time.monotonic() < deadline:
        for rank, message in connection.poll():
            deadline = min(deadline, time.monotonic() + _MEETING_SECONDS)
            if "facts" in message:
                gpus = [Gpu(**each) for each in message["facts"]["gpus"]]
                found[rank] = Facts(**{**message["facts"], "gpus": gpus})
            elif "lost" in message:
                found.pop(rank, None)
                lost[rank] = message["lost"]
        if lost and need_all:
            # A moment more, so that one message can name every node that fails at once.
            deadline = min(deadline, time.monotonic() + 1)
    if not (lost and need_all):
        stuck = f"it did not describe itself in {_MEETING_SECONDS} s; a file system or a GPU may be stuck"
        lost |= dict.fromkeys(set(range(request.count)) - found.keys() - lost.keys(), stuck)
    if launcher.scheduler and not found:
        raise Failure(f"{launcher.scheduler} did not start the job", details=sorted(set(lost.values())))
    names = dict(enumerate(launcher.names(next((each.environment for each in found.values()), {}))))
    if not request.hosts:
        names |= {rank: facts.hostname for rank, facts in found.items()}
    lacking = {rank: facts for rank, facts in found.items() if generation and not facts.generation}
    for rank, facts in lacking.items():
        assert generation
        lost[rank] = f"{generation.prefix.path} holds {facts.instead or 'nothing'} there, not {wanted}"
    missing = {names.get(rank, f"rank-{rank}"): reason for rank, reason in sorted(lost.items())}
    if missing and need_all:
        hint = launcher.hint
        if lacking:
            hint = (
                "Share the prefix, or install it there: `bundle`, then `all --bundle FILE` with these nodes."
            )
        summary = f"Nothing was started: rank {min(lost)} ({next(iter(missing))}) cannot take part"
        raise Failure(summary, details=grouped(missing), hint=hint)
    nodes = [Node(rank, names[rank], facts) for rank, facts in sorted(found.items()) if rank not in lost]
    return Session(request, nodes, missing, connection)


@contextlib.contextmanager
def connect(
    request: Nodes, environ: Mapping[str, str], generation: Generation | None, *, need_all: bool = True
) -> Iterator[Session]:
    """Reach every node, and check that it has this generation. No process of ours outlives the block."""
    with launcher_for(request, environ).allocate() as launcher:
        connection = Connection(launcher.nodes, launcher.env)
        try:
            connection.open(generation.python if generation else None)
            yield _meet(connection, launcher, generation, need_all)
        finally:
            connection.close()
