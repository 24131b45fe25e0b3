"""CVS's test of checkpoints: save, resume, compare the losses, and time both."""

import os
from collections.abc import Callable
from pathlib import Path

from rocm_jax_install.base import console, files
from rocm_jax_install.base.errors import Failure
from rocm_jax_install.bench import metrics, thresholds
from rocm_jax_install.bench.attempts import KEPT, Attempt, Trainer, in_one_line
from rocm_jax_install.bench.plan import RUNS, Launch
from rocm_jax_install.bench.result import Check
from rocm_jax_install.bench.rules import CheckpointResume
from rocm_jax_install.bench.run_log import RunLog
from rocm_jax_install.cluster.session import Job, connect
from rocm_jax_install.logs.reading import read_lines
from rocm_jax_install.logs.steps import parse_step

_RUN_NAME = "resume-test"


def save_and_resume(
    trainer: Trainer, save: Launch, resume: Launch, announce: Callable[[str, str], None]
) -> tuple[Attempt, Attempt | None]:
    """There is no second attempt if the first failed."""
    saved, resumed = trainer.finished(save), trainer.finished(resume)
    if saved and resumed:
        for launch in (save, resume):
            announce(launch.name, KEPT)
        return saved, resumed
    rule = trainer.plan.suite.rules.checkpoint_resume
    # A fresh name, so that only this test's checkpoint can be restored, on any node.
    output = trainer.folder / RUNS / f"checkpoints-{os.urandom(3).hex()}"
    place = {"base_output_directory": output, "run_name": _RUN_NAME}
    trainer.forget(resume)
    try:
        announce(save.name, "")
        saved = trainer.train(save, place)
        if not saved.failure and not _has_checkpoint(trainer, output / _RUN_NAME / "checkpoints"):
            problem = f"no checkpoint was written under {output / _RUN_NAME / 'checkpoints'}"
            saved = saved.model_copy(update={"failure": problem})
        if saved.failure:
            return saved, None
        announce(resume.name, "")
        return saved, trainer.train(resume, place)
    finally:
        if rule.delete_ckpt_dir:
            _remove(trainer, output)
        elif output.exists():
            console.say(f"The checkpoints stay in {output}")


def _elsewhere(trainer: Trainer, folder: Path) -> bool:
    """Whether the nodes keep this folder on a file system that we do not see."""
    return not trainer.plan.nodes.is_local and not folder.exists()


def _on_nodes(trainer: Trainer, command: list[str]) -> list[str]:
    lines: list[str] = []
    try:
        with connect(trainer.held.nodes, trainer.held.env, None) as session:
            jobs = {node.rank: Job(command) for node in session.nodes}
            session.run(jobs, lambda _node, _stream, line: lines.append(line), together=False)
    except Failure as failure:
        console.warn(f"Cannot reach the checkpoints: {in_one_line(failure)}")
    return lines


def _has_checkpoint(trainer: Trainer, folder: Path) -> bool:
    if _elsewhere(trainer, folder):
        return any(map(str.isdecimal, _on_nodes(trainer, ["ls", "-1", str(folder)])))
    return any(path.name.isdecimal() for path in folder.glob("*"))


def _remove(trainer: Trainer, output: Path) -> None:
    if not trainer.plan.nodes.is_local:
        _on_nodes(trainer, ["rm", "-rf", "--", str(output)])
    files.remove(output)


def _timing(name: str, seconds: float | None, limit: float) -> Check:
    spec = thresholds.Spec(kind="max", value=limit) if limit > 0 else None
    return thresholds.judge_one(name, {name: seconds}, spec, unit="s")


def save_checks(log: RunLog, rule: CheckpointResume) -> list[Check]:
    times = sorted(step.seconds for step in log.series.steps if step.seconds is not None)
    estimate = times[-1] - times[len(times) // 2] if len(times) >= 3 else 0.0
    if log.save_seconds is not None or not estimate:
        return [_timing(metrics.SAVE_SECONDS, log.save_seconds, rule.max_save_seconds)]
    check = _timing(metrics.SAVE_SECONDS, estimate, rule.max_save_seconds)
    check.detail = "; ".join(filter(None, [check.detail, "not logged; the slowest step less the median"]))
    return [check]


def resume_checks(save_log: Path, log: RunLog, rule: CheckpointResume) -> list[Check]:
    first = log.series.first_loss
    losses = {
        step.step: step.loss
        for step in map(parse_step, read_lines(save_log))
        if step and step.loss is not None
    }
    if not first or first.loss is None or not losses:
        return [Check(name="loss across resume", status="FAIL", detail="a run logged no loss")]
    restored = Check(name="first resumed step", status="PASS", value=first.step, expected="> 0")
    if first.step == 0:
        restored.status, restored.detail = "FAIL", "it started again, and did not restore the checkpoint"
    before = first.step if first.step in losses else max(losses)
    # Losses have three decimals, so a difference equal to the tolerance must not fail on a rounding error.
    gap = round(abs(first.loss - losses[before]), 9)
    continuity = Check(
        name="loss across resume",
        status="PASS" if gap <= rule.loss_tolerance else "FAIL",
        value=gap,
        expected=f"<= {rule.loss_tolerance:g}",
        detail=f"{losses[before]:g} at step {before} before, {first.loss:g} at step {first.step} after",
    )
    if continuity.status == "FAIL" and before != first.step:
        continuity.detail += "; the runs share no step, so this includes one step of learning"
    return [restored, continuity, _timing(metrics.LOAD_SECONDS, log.load_seconds, rule.max_load_seconds)]
