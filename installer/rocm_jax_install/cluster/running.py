"""Runs the user's own command inside a generation."""

import os
import signal
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

from rocm_jax_install.base import console
from rocm_jax_install.base.errors import Failure
from rocm_jax_install.cluster import node_local, preview, variables
from rocm_jax_install.cluster.hosts import Nodes
from rocm_jax_install.cluster.session import Job, Node, connect
from rocm_jax_install.env.activation import inside
from rocm_jax_install.state.prefix import Generation

# Slurm's --signal uses these to ask for a checkpoint. They are passed on, and end nothing.
_PASSED_SIGNALS = (signal.SIGUSR1, signal.SIGUSR2)
# Any command may be silent for long, and has no steps whose rhythm could be followed.
_HANG_SECONDS = 1800


def describe(
    generation: Generation, request: Nodes, environ: Mapping[str, str], command: Sequence[str]
) -> str:
    nodes, record = preview.placeholder_nodes(request, environ, generation), generation.record()
    settings = variables.for_nodes(request, nodes, environ, record.platform)
    return preview.describe(request, environ, record, nodes, settings, command)


def become(
    generation: Generation, request: Nodes, environ: Mapping[str, str], command: Sequence[str]
) -> NoReturn:
    """Replace this process, so that the terminal, the signals and the exit code are the command's own."""
    nodes = preview.placeholder_nodes(request, environ, generation)
    (settings,) = variables.for_nodes(request, nodes, environ, generation.record().platform)
    # Python ignores these two, and the command would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    words = inside(generation.env_script, list(command))
    os.execve(words[0], words, {**environ, **variables.values(settings)})


def everywhere(
    generation: Generation,
    request: Nodes,
    environ: Mapping[str, str],
    command: Sequence[str],
    hang_timeout: int | None,
) -> None:
    """Raises a failure with the exit code of the first rank that failed."""

    def show(node: Node, stream: str, line: str) -> None:
        labelled = f"[{node.name}] {line}" if request.count > 1 else line
        (console.emit if stream == "stdout" else console.say)(labelled)

    platform = generation.record().platform
    with connect(request, environ, generation) as connected:
        # Only on request: any command may write into the environment, and a copy would lose that.
        copies = node_local.Copies(replace(request, node_local=bool(request.node_local)), generation)
        session, jobs = copies.use(connected, environ), {}
        for node, settings in zip(
            session.nodes, variables.for_nodes(request, session.nodes, environ, platform), strict=True
        ):
            # Output that waits in a buffer would look like a hang.
            env = {"PYTHONUNBUFFERED": "1", **variables.values(settings)}
            jobs[node.rank] = Job(inside(node.generation.env_script, list(command)), env, Path.cwd())
        for number in _PASSED_SIGNALS:
            signal.signal(number, lambda received, _: session.signal(received))
        results = session.run(
            jobs, show, hang_timeout=_HANG_SECONDS if hang_timeout is None else hang_timeout
        )
    if first := results.first_failure:
        others = ["It was the first to fail. Every rank has been stopped."] if request.count > 1 else []
        failure = Failure(first.summary, details=others)
        failure.exit_code = first.code
        raise failure
