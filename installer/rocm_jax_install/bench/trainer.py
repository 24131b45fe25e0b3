"""Runs the trainings of a bench through `train`'s launcher, and knows which need not run again."""

import contextlib
import functools
import itertools
import time
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from rocm_jax_install.base import console, files
from rocm_jax_install.base.redact import is_secret_name
from rocm_jax_install.bench.folder import FINISHED
from rocm_jax_install.bench.plan import Launch, Plan
from rocm_jax_install.cluster.launchers import launcher_for
from rocm_jax_install.cluster.launchers.base import Launcher
from rocm_jax_install.cluster.session import Node
from rocm_jax_install.cluster.variables import OF_THE_STACK
from rocm_jax_install.host import gpu_models
from rocm_jax_install.manifests.record import Versioned, read_stored
from rocm_jax_install.report.rules import ErrorPatterns
from rocm_jax_install.runs.find import SUPERSEDED, Run, is_train_folder, open_run
from rocm_jax_install.runs.records import Attempt
from rocm_jax_install.state.prefix import Generation
from rocm_jax_install.training import configs, launch, models, recipe

# Time for a crashing rank to finish its traceback before it is stopped.
_TRACEBACK_SECONDS = 1.0
# These differ from one shell or allocation to the next, and change no measurement.
_INCIDENTAL = ("MASTER_", "JAX_COORDINATOR_", "WANDB_", "HF_", "PRIMUS_JAX_BASE")


class Finished(Versioned):
    """What a run that went through was started with."""

    # A hash of what the command line and the config ask for.
    fingerprint: str
    # A hash of each variable of the shell, and of each config file. Earlier releases did not keep these.
    inherited: dict[str, str] | None = None
    # Earlier releases kept these here, and not in the attempt's record.
    seconds: float | None = None
    devices: int | None = None
    gpu: str | None = None
    architecture: str | None = None
    share_of_gpu: float | None = None


@dataclass(frozen=True)
class Trainer:
    plan: Plan
    generation: Generation
    environ: Mapping[str, str]
    folder: Path
    # Closing it gives the nodes back.
    allocation: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)

    @functools.cached_property
    def launcher(self) -> Launcher:
        """The nodes, allocated at first use. A bench queues once, and measures one set of nodes."""
        return self.allocation.enter_context(launcher_for(self.plan.nodes, self.environ).allocate())

    def train(self, planned: Launch, extra: Mapping[str, object] | None = None) -> Run:
        """One attempt, in a new folder. Raises `Failure` if the ranks could not be started."""
        training = planned.within(self.folder)
        training = replace(training, overrides={**training.overrides, **(extra or {})})
        self.set_aside(planned)
        patterns, has_objected = ErrorPatterns(self.plan.suite.rules), False

        def object_to_errors(_node: Node, line: str) -> str | None:
            nonlocal has_objected
            if has_objected or not (error := patterns.search(line.encode(errors="replace"))):
                return None
            has_objected = True
            time.sleep(_TRACEBACK_SECONDS)
            return f"was stopped: {error}"

        launch.train(self.generation, training, self.launcher.nodes, self.launcher.env, object_to_errors)
        return open_run(training.folder)

    def set_aside(self, planned: Launch) -> None:
        """Move an earlier run out of the way, or MaxText would resume it."""
        earlier = planned.within(self.folder).folder
        if earlier.exists():
            names = (self.folder / SUPERSEDED / f"{earlier.name}-{number}" for number in itertools.count(1))
            (self.folder / SUPERSEDED).mkdir(exist_ok=True)
            earlier.rename(next(name for name in names if not name.exists()))

    def settings(self, planned: Launch) -> Finished:
        return Finished(fingerprint=self._fingerprint(planned), inherited=self._inherited(planned))

    def kept(self, planned: Launch) -> Run | None:
        """An earlier run that went through, with the same settings."""
        folder = planned.within(self.folder).folder
        if not ((folder / FINISHED).exists() and is_train_folder(folder)):
            return None
        then = read_stored(Finished, folder / FINISHED, hint="Delete it, and that run is repeated.")
        if then.fingerprint != self._fingerprint(planned):
            console.say(f"{planned.name}: its settings, nodes or generation have changed, so it runs again")
            return None
        if then.inherited is None:
            return _with_old_facts(open_run(folder), then)
        if changed := sorted({name for name, _ in then.inherited.items() ^ self._inherited(planned).items()}):
            console.say(f"{planned.name}: {', '.join(changed)} changed, so it runs again")
            return None
        return open_run(folder)

    def _fingerprint(self, planned: Launch) -> str:
        training, nodes = planned.training, self.plan.nodes
        tables = [
            {key: str(value) for key, value in table.items() if not is_secret_name(key)}
            for table in (training.overrides, training.variables, nodes.variables, nodes.file_variables)
        ]
        subject = [training.model, training.precision, training.tiny, training.direct]
        place = [
            str(self.generation.path),
            nodes.count,
            nodes.gpus_per_node,
            [host.name for host in nodes.hosts],
        ]
        return files.key_of([tables, subject, place])

    def _inherited(self, planned: Launch) -> dict[str, str]:
        variables = {
            name: files.key_of(value)
            for name, value in self.environ.items()
            if name.startswith(OF_THE_STACK) and not name.startswith(_INCIDENTAL) and not is_secret_name(name)
        }
        model, config, _ = recipe.subject(self.generation, planned.training)
        paths = configs.lineage(config, models.maxtext_configs(self.generation))
        if model:
            paths += filter(None, [model.preset, *model.primus.values()])
        return variables | {str(path): files.sha256_of(path) for path in paths}


def _with_old_facts(run: Run, old: Finished) -> Run:
    gpu = gpu_models.by_name(old.gpu or "")
    facts = old.model_dump(include={"devices", "gpu", "architecture"})
    if gpu and gpu.compute_units and old.share_of_gpu:
        facts["compute_units"] = round(gpu.compute_units * old.share_of_gpu)
    record = run.latest.record or Attempt(number=1, started=0, ended=old.seconds, ending="finished")
    return Run(run.path, [replace(run.latest, record=record.model_copy(update=facts))])
