"""Starts the agent on each node, through srun or ssh, and carries messages to and from it."""

import contextlib
import io
import json
import os
import queue
import shlex
import shutil
import signal
import subprocess
import sys
import threading
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from rocm_jax_install.cluster.agent import HEARTBEAT_SECONDS
from rocm_jax_install.cluster.hosts import Nodes
from rocm_jax_install.errors import BadInput, UnfitHost

PACKAGE = Path(__file__).parent.parent
PATIENCE_VARIABLE = "ROCM_JAX_NODE_TIMEOUT"
_AGENT_MODULES = (
    *("__init__", "console", "errors", "files", "process", "redact", "text"),
    *("host/__init__", "host/gpu_models", "host/gpus", "cluster/__init__", "cluster/agent", "cluster/facts"),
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


def patience(user: Mapping[str, str]) -> int:
    """The seconds of silence after which either end gives the other up."""
    text = user.get(PATIENCE_VARIABLE) or "30"
    if not text.isdecimal() or int(text) < 3:
        raise BadInput(f"{PATIENCE_VARIABLE} must be 3 seconds or more, not `{text}`")
    return int(text)


def in_allocation(user: Mapping[str, str]) -> bool:
    return bool(user.get("SLURM_JOB_ID"))


def own_job(on_node: Mapping[str, str], user: Mapping[str, str]) -> str | None:
    """What is ours to cancel: the job that we asked for, or just our step of the user's."""
    job, step = on_node.get("SLURM_JOB_ID"), on_node.get("SLURM_STEP_ID")
    return (job and step and f"{job}.{step}") if in_allocation(user) else job


def allocation_options(nodes: Nodes) -> list[str]:
    """Whole nodes, unless the user's own options ask for CPUs or memory. Slurm's default is one CPU."""
    sized = any(option.startswith(("-c", "--cpus", "--mem", "--oversubscribe")) for option in nodes.options)
    gpus = [f"--gpus-per-node={nodes.gpus_per_node}"] if nodes.gpus_per_node else []
    shape = [f"--nodes={nodes.count}", "--ntasks-per-node=1", *([] if sized else ["--exclusive", "--mem=0"])]
    return ["--job-name=rocm-jax", *shape, *gpus, *nodes.options]


def launchers(nodes: Nodes, user: Mapping[str, str]) -> list[list[str]]:
    """What goes before the agent's command: one srun for all nodes, or one ssh for each."""
    if nodes.engine == "local":
        return [[]]
    if nodes.engine == "ssh":
        # Nobody could answer the prompts of many hosts, so an unknown host key is an error.
        ssh = ["ssh", "-T", "-o", "BatchMode=yes", "-o", f"ConnectTimeout={patience(user)}", *nodes.options]
        return [[*ssh, "--", host.name] for host in nodes.hosts]
    granted = user.get("SLURM_JOB_NUM_NODES", "")
    if in_allocation(user) and granted.isdecimal() and int(granted) < nodes.count:
        raise BadInput(f"--nodes asks for {nodes.count} nodes, and this Slurm allocation has {granted}")
    shape = [f"--nodes={nodes.count}", f"--ntasks={nodes.count}", "--ntasks-per-node=1"]
    # Without --whole, the step would get one of the allocation's CPUs.
    srun = ["srun", *shape, "--overlap", "--whole", "--cpu-bind=none"]
    srun += ["--export=ALL", "--input=all", "--kill-on-bad-exit=0", "--wait=0"]
    if in_allocation(user):
        return [[*srun, *nodes.options]]
    # srun could ask by itself, but its --exclusive rules out --whole.
    return [["salloc", *allocation_options(nodes), *srun]]


def commands(nodes: Nodes, user: Mapping[str, str], python: Path | None) -> list[list[str]]:
    program = {"slurm": "srun", "ssh": "ssh"}.get(nodes.engine)
    if program and not shutil.which(program, path=user.get("PATH")):
        hint = "--nodes N uses Slurm. Without it, name the nodes with --hosts." if program == "srun" else None
        raise UnfitHost(f"There is no `{program}` on PATH", hint=hint)
    own = os.path.realpath(sys.executable)
    pythons = [own] if nodes.engine == "local" else [*([str(python)] if python else []), own]
    pythons += ["python3.12", "python3.11", "python3.10", "python3"]
    whole = []
    for rank, launcher in enumerate(launchers(nodes, user)):
        who = "slurm" if nodes.engine == "slurm" else str(rank)
        agent = ["/bin/sh", "-c", _FIND_PYTHON, _LOAD_AGENT, who, str(patience(user)), *pythons]
        whole.append([*launcher, *(["exec " + shlex.join(agent)] if nodes.engine == "ssh" else agent)])
    return whole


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
        """SIGTERM first: it makes salloc give up its allocation, or its place in the queue."""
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
