"""The interface of a launcher."""

import abc
import contextlib
import shutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, Literal

from rocm_jax_install.base.errors import BadInput, UnfitHost
from rocm_jax_install.cluster.hosts import Nodes
from rocm_jax_install.host.gpu_models import GpuModel

TIMEOUT_VARIABLE = "ROCM_JAX_NODE_TIMEOUT"

# Gives the command that a node must run, from its rank or from the name of a variable that will hold it.
AgentCommand = Callable[[str], list[str]]

# Why a scheduler takes its nodes back. "stopped" means that a person cancelled the job.
Interruption = Literal["time-limit", "preempted", "node-lost", "stopped"]


def node_timeout(environ: Mapping[str, str]) -> int:
    """The seconds of silence after which either end gives the other up."""
    text = environ.get(TIMEOUT_VARIABLE) or "30"
    if not text.isdecimal() or int(text) < 3:
        raise BadInput(f"{TIMEOUT_VARIABLE} must be 3 seconds or more, not `{text}`")
    return int(text)


@dataclass(frozen=True)
class Link:
    """A local process whose standard input and output reach these ranks."""

    command: list[str]
    ranks: Sequence[int]
    env: Mapping[str, str]


@dataclass(frozen=True)
class Launcher(abc.ABC):
    nodes: Nodes
    env: Mapping[str, str]

    # Set for a scheduler. Its jobs may wait any time for their start, and its messages are shown.
    scheduler: ClassVar[str | None] = None
    # Whether the ranks get the caller's variables without our help.
    passes_variables: ClassVar[bool] = True
    # What to try when a node cannot be reached.
    hint: ClassVar[str | None] = None

    @abc.abstractmethod
    def links(self, agent: AgentCommand) -> list[Link]:
        """The processes that start the agent on every node. A scheduler's nodes are allocated by now."""

    @abc.abstractmethod
    def names(self, seen: Mapping[str, str]) -> list[str]:
        """The nodes' names by rank, as far as the request and these variables tell."""

    def allocate(self) -> contextlib.AbstractContextManager["Launcher"]:
        """Hold the nodes. Every launch through the result, or with its `nodes` and `env`, gets the same."""
        return contextlib.nullcontext(self)

    def preview(self) -> list[list[str]]:
        """The commands for a dry run."""
        return []

    def batch_directives(self, *, requeues: bool = False) -> list[str]:
        """The lines that head a batch script. With `requeues`, the job may be run several times."""
        raise BadInput("--sbatch needs --nodes N, and does not go with --hosts")

    def chose_gpus(self, seen: Mapping[str, str]) -> bool:
        """Whether the visibility variables among a rank's are the scheduler's, not the user's."""
        return False

    def cancel(self, seen: Mapping[str, str]) -> None:  # noqa: B027
        """End the launch to which a rank with these variables belongs, when its link will not end."""

    def expected_gpus(self) -> int | None:
        """How many GPUs each rank will get, if that is known before the nodes are reached."""
        return self.nodes.gpus_per_node

    def expected_gpu_model(self) -> GpuModel | None:
        """The model that every node will have, if that is known before they are reached."""
        return None

    @property
    def has_queue(self) -> bool:
        """Whether the nodes must be waited for."""
        return False

    @property
    def requeued(self) -> bool:
        """Whether the scheduler has run this very command before."""
        return False

    def seconds_left(self) -> float | None:
        """Until the allocation's time limit, if it has one."""
        return None

    def interruption(self) -> Interruption | None:
        """Why the scheduler has ended the allocation, or is about to."""
        return None

    def has_spare_for(self, node: str) -> bool:
        """Whether another allocation could have an equal node in this one's place."""
        return False

    def resubmit(self, suspect: str | None, *, exclude: bool) -> "Launcher | None":
        """The launcher for the next allocation, or None if the scheduler will run this command again.

        `suspect` is the node that was lost or that hung, and `exclude` keeps the job off it.
        """
        return self

    def require(self, program: str, hint: str | None = None) -> None:
        if not shutil.which(program, path=self.env.get("PATH")):
            raise UnfitHost(f"There is no `{program}` on PATH", hint=hint)
