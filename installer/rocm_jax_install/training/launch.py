"""Runs one training, keeps its logs, and judges it."""

import contextlib
import itertools
import json
import re
import shutil
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TextIO

from rocm_jax_install.base import console, files
from rocm_jax_install.base.errors import Failure
from rocm_jax_install.base.redact import MASK, is_secret_name
from rocm_jax_install.cluster import hosts, preview, variables
from rocm_jax_install.cluster.hosts import Nodes
from rocm_jax_install.cluster.session import Ending, Node, connect, grouped
from rocm_jax_install.cluster.variables import Setting, Settings
from rocm_jax_install.logs import explain
from rocm_jax_install.logs.steps import Step, parse_evaluation, parse_step
from rocm_jax_install.manifests.record import Installed
from rocm_jax_install.state.prefix import Generation
from rocm_jax_install.training import recipe as recipes
from rocm_jax_install.training.recipe import Recipe, Training

_CPU_BACKEND = re.compile(r"Jax Backend: cpu\b")
_PLANNED_STEPS = re.compile(r"Config param steps: (\d+)")
_FINDINGS_SHOWN = 2
_TAIL_LINES = 12

# Gets each line of each node, without colours and secrets. Text that it returns ends the run as a failure.
OnLine = Callable[[Node, str], str | None]


@dataclass(frozen=True)
class TrainingResult:
    """`failure` is None if it trained. The lists have one entry for each rank."""

    recipe: Recipe
    failure: Failure | None
    nodes: list[Node]
    logs: list[Path]
    gpus_per_node: int
    first_step: Step | None
    last_step: Step | None
    seconds: float
    # That of the rank that failed first.
    failed_log: Path | None = None


def _prepare(
    generation: Generation,
    record: Installed,
    training: Training,
    choice: Nodes,
    nodes: Sequence[Node],
    user: Mapping[str, str],
) -> tuple[Recipe, list[Settings]]:
    settings = variables.for_nodes(choice, nodes, user, record.platform, training.variables)
    recipe = recipes.decide(generation, record, training, nodes[0], settings[0])
    for each in settings:
        recipes.add_variables(each, generation, record, training, recipe)
    return recipe, settings


def _route(recipe: Recipe) -> str:
    if recipe.route == "primus":
        return f"through `primus-cli direct`, with {recipe.config.parent.name}/{recipe.config.name}"
    return f"straight with MaxText ({recipe.reason})"


def _describe(
    generation: Generation,
    record: Installed,
    choice: Nodes,
    user: Mapping[str, str],
    nodes: Sequence[Node],
    recipe: Recipe,
    settings: Sequence[Settings],
) -> str:
    command = recipes.command(recipe, generation, nodes[0], settings[0])
    launch = preview.describe(choice, user, record, nodes, settings, command)
    lines = [f"Model: {recipe.name}, {_route(recipe)}", *recipe.notes]
    if recipe.route == "primus":
        lines += ["In a copy of that config:", *(f"  {key}={value}" for key, value in recipe.options.items())]
    return console.plain("\n".join([*lines, launch]))


def describe(generation: Generation, training: Training, choice: Nodes, user: Mapping[str, str]) -> str:
    """What `train` would run. It reaches no node, and writes nothing."""
    record, nodes = generation.record(), preview.placeholder_nodes(choice, user, generation)
    training = replace(training, folder=training.folder.absolute())
    recipe, settings = _prepare(generation, record, training, choice, nodes, user)
    return _describe(generation, record, choice, user, nodes, recipe, settings)


def _with_sources(real: Mapping[str, str], planned: Settings, record: Installed, recipe: Recipe) -> Settings:
    """The variables that the training process had, each with the place that its value came from."""
    setter = "Primus or MaxText" if recipe.route == "primus" else "MaxText"
    sources = {name: "env.sh" for name, value in record.variables.items() if real.get(name) == value}
    sources |= dict.fromkeys(record.activation.paths, "env.sh and your shell")
    sources |= {name: each.source for name, each in planned.items() if real.get(name) in (each.value, MASK)}
    return {name: Setting(value, sources.get(name, setter)) for name, value in real.items()}


class _Watch:
    """Reads the ranks' lines as they come."""

    def __init__(
        self,
        recipe: Recipe,
        logs: Sequence[TextIO],
        on_line: OnLine | None,
        on_variables: Callable[[Node, Mapping[str, str]], None],
        quiet: bool,
    ) -> None:
        self._on_variables = on_variables
        self._variables: dict[int, dict[str, str]] = {}
        self._recipe, self._logs, self._on_line, self._quiet = recipe, logs, on_line, quiet
        self.first: Step | None = None
        self.last: Step | None = None
        self.planned: int | None = None

    def is_progress(self, line: str) -> bool:
        """Once steps have begun, a stuck job's warnings must not count."""
        return not self.last or bool(parse_step(line) or parse_evaluation(line))

    def take(self, node: Node, _stream: str, line: str) -> str | None:
        before, mark, entry = line.partition(recipes.VARIABLE_MARK)
        if mark:
            self._take_variable(node, entry)
            if not (line := before):
                return None
        self._logs[node.rank].write(line + "\n")
        objection = self._on_line(node, line) if self._on_line else None
        if not self.planned and (planned := _PLANNED_STEPS.search(line)):
            self.planned = int(planned[1])
        if self._recipe.on_gpus and _CPU_BACKEND.search(line):
            return "is running on the CPU, not on its GPUs"
        if step := parse_step(line):
            if not self.last or step.step > self.last.step:
                self.first, self.last = self.first or step, step
                self._show(step)
            if not step.finite:
                return f"reported a loss or a speed that is not a number, at step {step.step}"
        return objection

    def _take_variable(self, node: Node, entry: str) -> None:
        if entry == "null":
            self._on_variables(node, self._variables.pop(node.rank, {}))
        else:
            with contextlib.suppress(ValueError):
                self._variables.setdefault(node.rank, {}).update([json.loads(entry)])

    def _show(self, step: Step) -> None:
        parts = [f"step {step.step:>4}"]
        parts += [f"loss {step.loss:7.3f}"] if step.loss is not None else []
        parts += [f"{step.tokens_per_device:9,.0f} tokens/s/device"] if step.tokens_per_device else []
        parts += [f"{step.seconds:8.3f} s"] if step.seconds is not None else []
        if not self._quiet:
            console.say("  ".join(parts))


def _fresh(path: Path) -> Path:
    """An earlier run's file in the same folder moves aside."""
    if path.exists():
        names = (path.with_name(f"{path.name}.{number}") for number in itertools.count(1))
        path.rename(next(name for name in names if not name.exists()))
    return path


def _failure(ending: Ending, log: Path) -> Failure:
    # We know better than the log why a run that we ended has no step.
    findings = [each for each in explain.explain([log]) if each.id != "no-step" or not ending.code]
    details = [line for finding in findings[:_FINDINGS_SHOWN] for line in explain.describe(finding)]
    if not findings:
        with log.open("rb") as file:
            file.seek(max(0, log.stat().st_size - (1 << 14)))
            tail = file.read().decode(errors="replace").splitlines()[-_TAIL_LINES:]
        details = [f"| {line[:300]}" for line in tail]
    return Failure(ending.summary, details=details, hint=f"Its whole log is {log}")


def _check_gpus(nodes: Sequence[Node], settings: Sequence[Settings]) -> None:
    counts = {
        node.name: len(variables.gpus_of(node, each)) for node, each in zip(nodes, settings, strict=True)
    }
    if len(set(counts.values())) > 1:
        raise Failure(
            "Nothing was started: the nodes have different numbers of GPUs",
            details=grouped({name: f"{count} GPUs" for name, count in counts.items()}),
            hint="`doctor` with these nodes says why. --gpus-per-node N uses fewer on each.",
        )
    if not any(counts.values()):
        obstacle = nodes[0].facts.gpu_obstacle or "the visibility variables hide every GPU"
        console.warn(f"{nodes[0].name}: {obstacle}")


def train(
    generation: Generation,
    training: Training,
    choice: Nodes,
    user: Mapping[str, str],
    on_line: OnLine | None = None,
    *,
    quiet: bool = False,
) -> TrainingResult:
    """A run that fails is an outcome. Bad input, and nodes that cannot be reached, raise."""
    record, training = generation.record(), replace(training, folder=training.folder.absolute())
    # What can be refused is refused now, before any wait for nodes.
    _prepare(generation, record, training, choice, preview.placeholder_nodes(choice, user, generation), user)
    folder = training.folder
    with connect(choice, user, generation) as session, contextlib.ExitStack() as stack:
        nodes, started = session.nodes, time.monotonic()
        recipe, settings = _prepare(generation, record, training, choice, nodes, user)
        if recipe.on_gpus:
            _check_gpus(nodes, settings)
        folder.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(generation.record_path, _fresh(folder / "installed.json"))

        def write_launch(rank_settings: Sequence[Settings]) -> None:
            text = _describe(generation, record, choice, user, nodes, recipe, rank_settings)
            files.write_atomically(folder / "launch.txt", (text + "\n").encode(errors="replace"))

        def keep_variables(node: Node, real: Mapping[str, str]) -> None:
            shown = {name: MASK if is_secret_name(name) else value for name, value in real.items()}
            text = json.dumps({"format": 1, "node": node.name, "variables": shown}, indent=2)
            files.write_atomically(folder / f"variables-{node.rank}.json", text + "\n")
            if node.rank == 0:
                write_launch([_with_sources(shown, settings[0], record, recipe)])

        _fresh(folder / "launch.txt")
        write_launch(settings)
        logs = [_fresh(folder / f"rank-{node.rank}.log") for node in nodes]
        opened = [stack.enter_context(log.open("w", encoding="utf-8", buffering=1)) for log in logs]
        if not quiet:
            where = hosts.fold(node.name for node in nodes)
            console.say(f"Training {recipe.name} on {where}, {_route(recipe)}.")
            console.say("\n".join([*recipe.notes, f"Logs: {folder}"]))
        watch = _Watch(recipe, opened, on_line, keep_variables, quiet)
        results = session.run(
            {
                node.rank: recipes.job(recipe, generation, training, node, settings[node.rank])
                for node in nodes
            },
            watch.take,
            timeout=training.timeout,
            hang_timeout=training.hang_timeout,
            is_progress=watch.is_progress,
        )
    failed = results.first_failure
    if not failed and not watch.last:
        failed = Ending(nodes[0], 0, "exited with status 0, but without a single training step")
    elif not failed and watch.last and watch.planned and watch.last.step + 1 < watch.planned:
        console.warn(f"Training ended at step {watch.last.step} of {watch.planned}; {logs[0]} may say why")
    devices = variables.values(settings[0]).get("GPUS_PER_NODE", "0")
    return TrainingResult(
        recipe,
        _failure(failed, logs[failed.node.rank]) if failed else None,
        nodes,
        logs,
        int(devices),
        watch.first,
        watch.last,
        time.monotonic() - started,
        logs[failed.node.rank] if failed else None,
    )
