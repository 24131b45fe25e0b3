"""CVS's test of checkpoints: save, resume, compare the losses, and time both."""

import os

import numpy as np

from rocm_jax_install.base import console, files
from rocm_jax_install.base.errors import Failure
from rocm_jax_install.bench.folder import RUNS
from rocm_jax_install.bench.trainer import Trainer
from rocm_jax_install.cluster.session import Job, connect
from rocm_jax_install.report import metrics, thresholds
from rocm_jax_install.report.assess import Evidence
from rocm_jax_install.report.result import Check
from rocm_jax_install.report.rules import CheckpointResume

_RUN_NAME = "resume-test"


class SharedOutput:
    """Where one run saves and the next restores. The name is new, so no other checkpoint can be there."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._output = trainer.folder / RUNS / f"checkpoints-{os.urandom(3).hex()}"
        self.options = {"base_output_directory": self._output, "run_name": _RUN_NAME}

    def clean_up(self, rule: CheckpointResume) -> None:
        if rule.delete_ckpt_dir:
            if not self._trainer.plan.nodes.is_local:
                self._remove_on_nodes()
            files.remove(self._output)
        elif self._output.exists():
            console.say(f"The checkpoints stay in {self._output}")

    def _remove_on_nodes(self) -> None:
        """They may keep it on a file system that we do not see."""
        try:
            with connect(self._trainer.launcher.nodes, self._trainer.launcher.env, None) as session:
                jobs = {node.rank: Job(["rm", "-rf", "--", str(self._output)]) for node in session.nodes}
                session.run(jobs, lambda _node, _stream, _line: None, together=False)
        except Failure as failure:
            console.warn("; ".join([f"Cannot reach the checkpoints: {failure.summary}", *failure.details]))


def _timing(name: str, seconds: float | None, limit: float) -> Check:
    spec = thresholds.Spec(kind="max", value=limit) if limit > 0 else None
    return thresholds.check_one(name, {name: seconds}, spec, unit="s")


def save_checks(saving: Evidence, rule: CheckpointResume) -> list[Check]:
    seconds = saving.history.steps["seconds"]
    times = sorted(seconds[np.isfinite(seconds)].tolist())
    estimate = times[-1] - times[len(times) // 2] if len(times) >= 3 else 0.0
    if saving.text.save_seconds is not None or not estimate:
        return [_timing(metrics.SAVE_SECONDS, saving.text.save_seconds, rule.max_save_seconds)]
    check = _timing(metrics.SAVE_SECONDS, estimate, rule.max_save_seconds)
    check.detail = "; ".join(filter(None, [check.detail, "not logged; the slowest step less the median"]))
    return [check]


def resume_checks(saving: Evidence, resuming: Evidence, rule: CheckpointResume) -> list[Check]:
    before, after = _losses(saving), _losses(resuming)
    if not before or not after:
        return [Check(name="loss across resume", status="FAIL", detail="a run logged no loss")]
    first = min(after)
    restored = Check(name="first resumed step", status="PASS", value=first, expected="> 0")
    if first == 0:
        restored.status, restored.detail = "FAIL", "it started again, and did not restore the checkpoint"
    compared = first if first in before else max(before)
    # Losses have three decimals, so a difference equal to the tolerance must not fail on a rounding error.
    gap = round(abs(after[first] - before[compared]), 9)
    continuity = Check(
        name="loss across resume",
        status="PASS" if gap <= rule.loss_tolerance else "FAIL",
        value=gap,
        expected=f"<= {rule.loss_tolerance:g}",
        detail=f"{before[compared]:g} at step {compared} before, {after[first]:g} at step {first} after",
    )
    if continuity.status == "FAIL" and compared != first:
        continuity.detail += "; the runs share no step, so this includes one step of learning"
    load = _timing(metrics.LOAD_SECONDS, resuming.text.load_seconds, rule.max_load_seconds)
    return [restored, continuity, load]


def _losses(evidence: Evidence) -> dict[int, float]:
    return {int(row["step"]): float(row["loss"]) for row in metrics.with_loss(evidence.history.steps)}
