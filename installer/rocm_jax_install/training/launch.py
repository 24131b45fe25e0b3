"""Runs one attempt of a training."""

import contextlib
import time
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from rocm_jax_install.base import console
from rocm_jax_install.base.errors import Failure, Interrupted
from rocm_jax_install.cluster import hosts, preview
from rocm_jax_install.cluster.hosts import Nodes
from rocm_jax_install.cluster.launchers import launcher_for
from rocm_jax_install.cluster.launchers.base import Launcher
from rocm_jax_install.cluster.session import Results, Session, connect
from rocm_jax_install.logs import findings
from rocm_jax_install.logs.steps import Step
from rocm_jax_install.runs import stacks
from rocm_jax_install.runs.find import open_run
from rocm_jax_install.runs.records import Attempt
from rocm_jax_install.runs.verdict import Verdict, judge
from rocm_jax_install.state.prefix import Generation
from rocm_jax_install.training import checks, description, endings, preparation, ranks, screening, validation
from rocm_jax_install.training.hangs import HangWatch
from rocm_jax_install.training.mllog import ResultLog
from rocm_jax_install.training.preparation import Preparation
from rocm_jax_install.training.recipe import Training
from rocm_jax_install.training.recorder import Recorder
from rocm_jax_install.training.watch import OnLine, Stopper, Watch

_FINDINGS_SHOWN = 2
_TAIL_LINES = 12


@dataclass(frozen=True)
class Outcome:
    attempt: Attempt
    verdict: Verdict
    first_step: Step | None
    last_step: Step | None
    # Whether we ended it ourselves, for something that a rank said.
    was_objected_to: bool


def describe(
    generation: Generation,
    training: Training,
    request: Nodes,
    environ: Mapping[str, str],
    *,
    is_shown: bool = True,
) -> str:
    """What `train` would run, or its refusal. It reaches no node, and writes only to caches."""
    run = Preparation(generation, replace(training, folder=training.folder.absolute()), request, environ)
    run.folder.refuse_strangers()
    run.prepare(writes=False)
    if not is_shown:
        if training.benchmark and run.fit.lines:
            console.say(f"{training.folder.name}:")
        run.fit.tell()
    return description.in_full(run, preview.placeholder_nodes(request, environ, generation), run.settings)


def train(
    generation: Generation,
    training: Training,
    request: Nodes,
    environ: Mapping[str, str],
    on_line: OnLine | None = None,
) -> Outcome:
    """One attempt. A run that fails is an outcome. Bad input, and nodes that cannot be reached, raise."""
    with (
        preparation.prepared(generation, training, request, environ) as run,
        launcher_for(request, environ).allocate() as launcher,
    ):
        return attempt(run, launcher, on_line)


def attempt(run: Preparation, launcher: Launcher, on_line: OnLine | None = None, restart: int = 0) -> Outcome:
    """Start the ranks once, on nodes that are allocated. Raises `Interrupted` if a signal told us to stop."""
    started = time.time()
    with connect(launcher.nodes, launcher.env, run.generation) as connected:
        session = run.node_copies.use(connected, run.environ)
        _plan_for_the_real_nodes(run, session, launcher)
        recorder = Recorder(run, session.nodes)
        record = recorder.begin(started, restart)
        where = hosts.fold(record.nodes)
        console.say(f"Training {run.recipe.name} on {where}, {description.route(run.recipe)}.")
        console.say("\n".join([*description.summary(run), f"Logs: {run.folder.path}"]))

        if unfit := screening.obstacle(run, session, launcher, restart):
            record = recorder.end(None, **asdict(unfit))
            return Outcome(record, judge(open_run(run.folder.path)), None, None, unfit.ending == "failed")

        mllog = ResultLog(run.training.mllog, run, record) if run.training.mllog else None
        hangs = HangWatch(session, run.training.hang_timeout)
        watch = Watch(run.recipe, run.folder.logs(record), recorder, on_line, mllog, hangs)
        with contextlib.closing(watch):
            stopper = Stopper(session, launcher, watch, run.recipe)
            results = _run_ranks(run, session, watch, stopper)

        if watch.reached_target_at is not None:
            run.folder.update(reached_target=True, planned_steps=watch.reached_target_at + 1)
        record = recorder.end(
            watch.last.step if watch.last else None,
            diverged_at=watch.diverged_at,
            stacks=hangs.groups,
            **watch.progress.evaluation_losses(),
            bad_checkpoint=record.resumed_from if watch.found_bad_checkpoint else None,
        )
        end = endings.conclude(run.recipe, record, results, watch, stopper, launcher.interruption())
        record = run.folder.update(**asdict(end))
    verdict = judge(open_run(run.folder.path))
    if mllog and verdict.ending in ("finished", "nan"):
        mllog.stop("aborted")
    for finding in verdict.warnings:
        console.warn("\n".join(findings.describe(finding)))
    if stopper.signal and record.ending not in ("time-limit", "preempted", "node-lost"):
        raise Interrupted(stopper.signal)
    return Outcome(record, verdict, watch.first, watch.last, watch.objected_to is not None)


def _plan_for_the_real_nodes(run: Preparation, session: Session, launcher: Launcher) -> None:
    run.plan(launcher.nodes, session.nodes, launcher.env)
    if run.recipe.on_gpus:
        checks.refuse_unequal_gpus(session.nodes, run.settings)
    shown = len(run.warnings)
    try:
        run.check(session.nodes[0])
    finally:
        validation.close()
    for warning in run.warnings[shown:]:
        console.warn(warning)
    if not launcher.nodes.is_local:
        checks.prove_shared(session, run.recipe.checkpoints, run.copies)


def _run_ranks(run: Preparation, session: Session, watch: Watch, stopper: Stopper) -> Results:
    jobs = {
        node.rank: ranks.job(run.recipe, run.generation, run.training, node, run.settings[node.rank])
        for node in session.nodes
    }
    with stopper.taking_signals():
        try:
            return session.run(jobs, watch.take, should_end=stopper.should_end)
        except Interrupted as stop:
            stopper.signal = stop.signal_number
            return Results({}, None)


def failure_of(outcome: Outcome, folder: Path) -> Failure:
    """The verdict on an attempt that did not pass, with its evidence."""
    verdict = outcome.verdict
    summary = verdict.reason or "The training failed"
    if verdict.ending == "out-of-data":
        return Failure(
            summary, hint="Raise num_epoch, the number of times that the data is read, or lower steps."
        )
    if verdict.status == "unfinished":
        return Failure(summary)
    log = folder / outcome.attempt.logs[outcome.attempt.failed_rank or 0]
    details = [line for finding in verdict.findings[:_FINDINGS_SHOWN] for line in findings.describe(finding)]
    details += stacks.describe(outcome.attempt.stacks, outcome.attempt.nodes)
    if not details and verdict.ending not in ("node-lost", "nan", "save-failed"):
        with log.open("rb") as file:
            file.seek(max(0, log.stat().st_size - (1 << 14)))
            tail = file.read().decode(errors="replace").splitlines()[-_TAIL_LINES:]
        details = [f"| {line[:300]}" for line in tail]
    return Failure(summary, details=details, hint=f"Its whole log is {log}")
