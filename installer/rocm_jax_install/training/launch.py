"""Runs one attempt of a training, keeps its logs, and judges it."""

import contextlib
import json
import shutil
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from rocm_jax_install.base import console, files
from rocm_jax_install.base.errors import Failure, Interrupted
from rocm_jax_install.base.redact import MASK, is_secret_name
from rocm_jax_install.cluster import hosts, node_local, preview, variables
from rocm_jax_install.cluster.hosts import Nodes
from rocm_jax_install.cluster.launchers import launcher_for
from rocm_jax_install.cluster.launchers.base import Launcher
from rocm_jax_install.cluster.session import Node, Results, Session, connect, grouped
from rocm_jax_install.cluster.variables import Setting, Settings
from rocm_jax_install.logs.findings import describe as describe_finding
from rocm_jax_install.logs.steps import Step
from rocm_jax_install.manifests.record import Installed
from rocm_jax_install.runs.find import AttemptLogs, open_run
from rocm_jax_install.runs.folder import RunFolder
from rocm_jax_install.runs.records import Attempt, Ending
from rocm_jax_install.runs.verdict import judge_attempt
from rocm_jax_install.state.prefix import Generation
from rocm_jax_install.training import checks, endings, preparation, ranks, run_folder, validation
from rocm_jax_install.training.preparation import Preparation
from rocm_jax_install.training.recipe import Recipe, Training, devices_per_node
from rocm_jax_install.training.watch import OnLine as OnLine
from rocm_jax_install.training.watch import Stopper, Watch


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
    ending: Ending = "finished"
    # The node that was lost, or that hung.
    blamed: str | None = None
    retry_helps: bool = False
    resumed_from: int | None = None
    # The step of the last whole checkpoint.
    checkpoint: int | None = None


def describe(generation: Generation, training: Training, choice: Nodes, user: Mapping[str, str]) -> str:
    """What `train` would run, or its refusal. It reaches no node, and writes nothing."""
    run = Preparation(generation, replace(training, folder=training.folder.absolute()), choice, user)
    run.prepare(writes=False)
    nodes = preview.placeholder_nodes(choice, user, generation)
    return run.describe(run.recipe, nodes, run.plan(choice, nodes, user)[1], choice, user)


def train(
    generation: Generation,
    training: Training,
    choice: Nodes,
    user: Mapping[str, str],
    on_line: OnLine | None = None,
    *,
    quiet: bool = False,
) -> TrainingResult:
    """One attempt. A run that fails is a result. Bad input, and nodes that cannot be reached, raise."""
    with (
        preparation.prepared(generation, training, choice, user) as run,
        launcher_for(choice, user).allocate() as held,
    ):
        return attempt(run, held, on_line, quiet=quiet)


def _with_sources(real: Mapping[str, str], planned: Settings, record: Installed, recipe: Recipe) -> Settings:
    """The variables that the training process had, each with the place that its value came from."""
    setter = "Primus or MaxText" if recipe.route == "primus" else "MaxText"
    sources = {name: "env.sh" for name, value in record.variables.items() if real.get(name) == value}
    sources |= dict.fromkeys(record.activation.paths, "env.sh and your shell")
    sources |= {name: each.source for name, each in planned.items() if real.get(name) in (each.value, MASK)}
    return {name: Setting(value, sources.get(name, setter)) for name, value in real.items()}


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


def _plan_for(run: Preparation, session: Session, held: Launcher) -> tuple[Recipe, list[Settings]]:
    """The recipe for the nodes as they really are, with the checks that need them."""
    recipe, settings = run.plan(held.nodes, session.nodes, held.env)
    if recipe.on_gpus:
        _check_gpus(session.nodes, settings)
    shown = len(run.warnings)
    try:
        run.check(recipe, session.nodes[0], settings[0])
    finally:
        validation.close()
    for warning in run.warnings[shown:]:
        console.warn(warning)
    if not held.nodes.is_local:
        checks.prove_shared(session, recipe.checkpoints, run.copies)
    return recipe, settings


def attempt(
    run: Preparation, held: Launcher, on_line: OnLine | None = None, *, quiet: bool = False, restart: int = 0
) -> TrainingResult:
    """Start the ranks once, on nodes that are allocated. Raises `Interrupted` if a signal told us to stop."""
    generation, training, folder, started = run.generation, run.training, run.training.folder, time.time()
    with connect(held.nodes, held.env, generation) as connected, contextlib.ExitStack() as stack:
        session = node_local.use_copies(connected, generation, run.user)
        nodes = session.nodes
        recipe, settings = _plan_for(run, session, held)
        run_folder.remove_unfinished_checkpoints(folder, recipe.checkpoints)
        account, gpus = RunFolder(folder), nodes[0].facts.gpus or []
        entry = Attempt(
            number=len(account.attempts()) + 1,
            restart=restart,
            started=started,
            nodes=[node.name for node in nodes],
            devices=len(nodes) * (devices_per_node(settings[0]) or 0) or None,
            gpu=recipe.gpu,
            architecture=recipe.arch,
            compute_units=gpus[0].compute_units if gpus else None,
            logs=[account.log(node.rank).name for node in nodes],
            resumed_from=run_folder.latest_step(recipe.checkpoints),
        )
        account.begin(entry)
        shutil.copyfile(generation.record_path, folder / "installed.json")

        def write_launch(rank_settings: Sequence[Settings]) -> None:
            text = run.describe(recipe, nodes, rank_settings, run.choice, run.user)
            files.write_atomically(folder / "launch.txt", (text + "\n").encode(errors="replace"))

        def keep_variables(node: Node, real: Mapping[str, str]) -> None:
            shown = {name: MASK if is_secret_name(name) else value for name, value in real.items()}
            text = json.dumps({"format": 1, "node": node.name, "variables": shown}, indent=2)
            files.write_atomically(folder / f"variables-{node.rank}.json", text + "\n")
            if node.rank == 0:
                write_launch([_with_sources(shown, settings[0], generation.record(), recipe)])

        def note_first_step() -> None:
            assert watch.first
            account.update(
                first_step=watch.first.step, first_step_at=time.time(), resumed_from=watch.restored
            )

        write_launch(settings)
        logs = account.logs(entry)
        opened = [stack.enter_context(log.open("w", encoding="utf-8", buffering=1)) for log in logs]
        if not quiet:
            where = hosts.fold(node.name for node in nodes)
            console.say(f"Training {recipe.name} on {where}, {preparation.route(recipe)}.")
            console.say("\n".join([*run.summary(recipe), f"Logs: {folder}"]))
        watch = Watch(recipe, opened, on_line, keep_variables, note_first_step, quiet)
        stopper = Stopper(session, held, watch, recipe)
        jobs = {
            node.rank: ranks.job(recipe, generation, training, node, settings[node.rank]) for node in nodes
        }
        stack.enter_context(stopper.taking_signals())
        try:
            results = session.run(
                jobs,
                watch.take,
                timeout=training.timeout,
                hang_timeout=training.hang_timeout,
                is_progress=watch.is_progress,
                should_end=stopper.should_end,
            )
        except Interrupted as stop:
            results, stopper.signal = Results({}, None), stop.signal_number
        ended, verdict = time.time(), judge_attempt(AttemptLogs(open_run(folder).latest.logs))
        end = endings.conclude(results, verdict, watch, stopper, held, nodes, logs)
        last_step = watch.last and watch.last.step
        entry = account.update(ended=ended, last_step=last_step, ending=end.kind, reason=end.reason)
    for finding in verdict.warnings:
        console.warn("\n".join(describe_finding(finding)))
    if end.kind == "stopped" and stopper.signal:
        raise Interrupted(stopper.signal)
    return TrainingResult(
        recipe,
        end.failure,
        nodes,
        logs,
        devices_per_node(settings[0]) or 0,
        watch.first,
        watch.last,
        time.time() - started,
        logs[end.node.rank] if end.node else None,
        end.kind,
        end.node.name if end.node and end.kind in ("node-lost", "hang") else None,
        end.retry_helps,
        entry.resumed_from,
        run_folder.latest_step(recipe.checkpoints),
    )
