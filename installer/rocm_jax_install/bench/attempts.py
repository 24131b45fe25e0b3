"""Runs one training of a bench through `train`'s launcher, and remembers one that finished."""

import contextlib
import functools
import time
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from rocm_jax_install.base import console, files
from rocm_jax_install.base.errors import Failure
from rocm_jax_install.base.redact import is_secret_name
from rocm_jax_install.bench.plan import Launch, Plan
from rocm_jax_install.bench.rules import ErrorPatterns
from rocm_jax_install.cluster import hosts
from rocm_jax_install.cluster.launchers import launcher_for
from rocm_jax_install.cluster.launchers.base import Launcher
from rocm_jax_install.cluster.session import Node
from rocm_jax_install.host import gpu_models
from rocm_jax_install.logs.steps import parse_step
from rocm_jax_install.manifests.record import Versioned, read_stored
from rocm_jax_install.state.prefix import Generation
from rocm_jax_install.training import launch as launcher

KEPT = ": kept from the earlier run"
_RECORD = "finished.json"
# Time for a crashing rank to finish its traceback before it is stopped.
_TRACEBACK_SECONDS = 1.0


class Attempt(Versioned):
    """What a training's log does not say. `log` is relative to the bench's folder."""

    fingerprint: str
    failure: str | None = None
    log: str | None = None
    failed_log: str | None = None
    seconds: float | None = None
    machine: str | None = None
    nodes: int | None = None
    devices: int | None = None
    gpu: str | None = None
    architecture: str | None = None
    # Below 1 for a partition of a GPU.
    share_of_gpu: float = 1.0


class _Watch:
    def __init__(self, patterns: ErrorPatterns) -> None:
        self._patterns = patterns
        self._objected = False
        self.stepped: set[int] = set()

    def take(self, node: Node, line: str) -> str | None:
        if parse_step(line):
            self.stepped.add(node.rank)
        if self._objected or not (error := self._patterns.search(line)):
            return None
        self._objected = True
        time.sleep(_TRACEBACK_SECONDS)
        return f"was stopped: {error}"


@dataclass(frozen=True)
class Trainer:
    plan: Plan
    generation: Generation
    user: Mapping[str, str]
    folder: Path
    # Closing it gives the nodes back.
    allocation: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)

    @functools.cached_property
    def held(self) -> Launcher:
        """The nodes, allocated at first use. A bench queues once, and measures one set of nodes."""
        return self.allocation.enter_context(launcher_for(self.plan.nodes, self.user).allocate())

    def _fingerprint(self, launch: Launch) -> str:
        """A hash of everything that would change the measurement, apart from secrets."""
        training, nodes = launch.training, self.plan.nodes
        tables = (training.overrides, training.variables, nodes.variables, nodes.file_variables)
        return files.key_of(
            [
                [
                    {key: str(value) for key, value in each.items() if not is_secret_name(key)}
                    for each in tables
                ],
                [training.model, training.precision, training.tiny, training.direct],
                [
                    str(self.generation.path),
                    nodes.count,
                    nodes.gpus_per_node,
                    [host.name for host in nodes.hosts],
                ],
            ]
        )

    def finished(self, launch: Launch) -> Attempt | None:
        """The record of an earlier, successful run with the same settings."""
        path = launch.within(self.folder).folder / _RECORD
        if not path.exists():
            return None
        attempt = read_stored(Attempt, path, hint="Delete it, and that run is repeated.")
        if attempt.fingerprint != self._fingerprint(launch):
            console.say(f"{launch.name}: its settings, nodes or generation have changed, so it runs again")
            return None
        return attempt if attempt.log and (self.folder / attempt.log).exists() else None

    def forget(self, launch: Launch) -> None:
        """Remove a run's record and its output, or MaxText would resume from an earlier checkpoint."""
        for stale in (_RECORD, "output"):
            files.remove(launch.within(self.folder).folder / stale)

    def train(self, launch: Launch, extra: Mapping[str, object] | None = None) -> Attempt:
        training, fingerprint = launch.within(self.folder), self._fingerprint(launch)
        training = replace(training, overrides={**training.overrides, **(extra or {})})
        self.forget(launch)
        watch = _Watch(ErrorPatterns(self.plan.suite.rules))
        try:
            outcome = launcher.train(self.generation, training, self.held.nodes, self.held.env, watch.take)
        except Failure as failure:
            return Attempt(fingerprint=fingerprint, failure=in_one_line(failure))
        gpus = outcome.nodes[0].facts.gpus or []
        model = gpu_models.by_name(outcome.recipe.gpu or "")
        units = gpus[0].compute_units if gpus else None
        attempt = Attempt(
            fingerprint=fingerprint,
            failure=_cause(outcome) if outcome.failure else _silent_node(outcome, watch),
            log=str(outcome.logs[0].relative_to(self.folder)),
            failed_log=_failed_log(outcome, self.folder),
            seconds=outcome.seconds,
            machine=hosts.fold(node.name for node in outcome.nodes),
            nodes=len(outcome.nodes),
            devices=len(outcome.nodes) * outcome.gpus_per_node or None,
            gpu=outcome.recipe.gpu,
            architecture=outcome.recipe.arch,
            share_of_gpu=units / model.compute_units if units and model and model.compute_units else 1.0,
        )
        if not attempt.failure:
            attempt.write(training.folder / _RECORD)
        return attempt


def in_one_line(failure: Failure) -> str:
    return console.plain("; ".join([failure.summary, *failure.details]))


def _cause(outcome: launcher.TrainingResult) -> str:
    """The launcher's verdict, with the title and the fix of `explain`'s first finding, or the last line."""
    assert outcome.failure
    details = outcome.failure.details
    for line in details:
        console.say(f"  {line}")
    titles = [line for line in details if not line.startswith((" ", "|"))]
    fixes = [line.strip() for line in details if line.strip().startswith("fix:")]
    evidence = [*titles[:1], *fixes[:1]] or [line.removeprefix("| ") for line in details[-1:]]
    summary = outcome.failure.summary
    return "; ".join(
        part.rstrip(".") for part in (summary, *(each for each in evidence if each not in summary))
    )


def _failed_log(outcome: launcher.TrainingResult, folder: Path) -> str | None:
    return str(outcome.failed_log.relative_to(folder)) if outcome.failed_log else None


def _silent_node(outcome: launcher.TrainingResult, watch: _Watch) -> str | None:
    """As in CVS, every node must log its steps. Primus need not show every rank's lines."""
    silent = [node for node in outcome.nodes if node.rank not in watch.stepped]
    return f"{silent[0]} logged no step" if silent and outcome.recipe.route == "direct" else None
