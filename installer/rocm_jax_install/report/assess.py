"""Turns one run into its metrics and checks, for `bench` and `report` alike."""

import math
import os
from dataclasses import dataclass, field, replace

from rocm_jax_install.base import console
from rocm_jax_install.host import gpu_models
from rocm_jax_install.host.gpu_models import GpuModel
from rocm_jax_install.logs.findings import describe
from rocm_jax_install.logs.steps import Evaluation, Step
from rocm_jax_install.report import attempts, metrics, sweeps, thresholds
from rocm_jax_install.report.log_text import LogText, shortened
from rocm_jax_install.report.metrics import Hardware
from rocm_jax_install.report.result import Check, RunResult, Status
from rocm_jax_install.report.rules import ErrorPatterns, LossCurve, Rules
from rocm_jax_install.report.thresholds import Thresholds
from rocm_jax_install.runs import stacks
from rocm_jax_install.runs.find import Run
from rocm_jax_install.runs.steps import History, Steps, read_history
from rocm_jax_install.runs.verdict import Verdict, judge

_CAUSES_SHOWN = 3
_STATUSES: dict[str, Status] = {"passed": "PASS", "failed": "FAIL", "unfinished": "INCOMPLETE"}


@dataclass(frozen=True)
class Criteria:
    """What a run must meet beyond its verdict. Unless it is `gated`, CVS's checks are only recorded."""

    rules: Rules = field(default_factory=Rules)
    thresholds: Thresholds | None = None
    gated: bool = False


@dataclass(frozen=True)
class Evidence:
    """All that one pass over a run's logs shows."""

    run: Run
    history: History
    text: LogText
    verdict: Verdict

    @property
    def gpu(self) -> GpuModel | None:
        record = self.run.latest.record
        return gpu_models.by_name(record.gpu) if record and record.gpu else None

    def precision(self, sweep: str) -> str | None:
        return self.text.shape.precision or sweeps.label(sweep).precision

    def hardware(self, gpu: GpuModel | None, precision: str | None) -> Hardware:
        """As far as the run's record and its logs tell."""
        record, logs = self.run.latest.record, self.run.latest.logs
        peak = None
        if gpu and precision:
            peak = {"bf16": gpu.peak_bf16_tflops, "fp8": gpu.peak_fp8_tflops}.get(precision)
        if not record:
            return Hardware(len(logs) if self.run.path.is_dir() else None, self.text.devices, peak)
        if peak and gpu and gpu.compute_units and record.compute_units:
            # A partition has only its share of the GPU.
            peak *= record.compute_units / gpu.compute_units
        return Hardware(len(record.nodes or logs) or None, self.text.devices or record.devices, peak)


def gather(run: Run, rules: Rules) -> Evidence:
    text, patterns = LogText(), ErrorPatterns(rules)
    history = read_history(
        run, lambda attempt, block: text.add(block, patterns if attempt is run.latest else None)
    )
    return Evidence(run, history, text, judge(run))


def health(name: str, evidence: Evidence, *, gated: bool) -> RunResult:
    """Whether the run went through, without its metrics."""
    history, verdict, record = evidence.history, evidence.verdict, evidence.run.latest.record
    hardware = evidence.hardware(None, None)
    result = RunResult(
        name=name,
        nodes=hardware.nodes,
        devices=hardware.devices,
        model=evidence.text.settings.get("model_name"),
        steps=len(history.steps),
        seconds=record.ended - record.started if record and record.ended else None,
        warnings=history.remarks,
        causes=["\n".join(describe(each)) for each in verdict.findings[:_CAUSES_SHOWN]],
        attempts=attempts.summarise(evidence.run, history),
        excerpt=_excerpt(evidence),
    )
    if record and record.stacks:
        result.causes.append(
            "\n".join(["Where the ranks were", *stacks.describe(record.stacks, record.nodes)])
        )
    if len(result.attempts) > 1:
        result.seconds = None
    for each in verdict.warnings:
        place = os.path.basename(f"{each.file}:{each.line}" if each.line else each.file)
        result.warnings.append(f"{each.title.rstrip('.')} ({place}). {each.fix.rstrip('.')}")

    steps = "1 step" if result.steps == 1 else f"{result.steps:,} steps"
    if not verdict.planned_steps:
        steps += "; the log does not say how many were planned"
    result.checks = [Check(name="training", status=_STATUSES[verdict.status], detail=verdict.reason or steps)]
    if history.not_finite:
        detail = _describe_not_finite(history.not_finite)
        result.checks.append(Check(name="finite loss", status="FAIL", detail=detail))
    elif len(metrics.with_loss(history.steps)):
        result.checks.append(Check(name="finite loss", status="PASS"))
    status: Status = "FAIL" if gated and verdict.status == "passed" else "RECORD"
    if evidence.text.error and verdict.status == "passed":
        result.checks.append(
            Check(name="error patterns", status=status, detail=console.plain(evidence.text.error))
        )
    logged = evidence.text.devices
    if record and record.devices and logged and logged != record.devices:
        detail = "JAX did not get the devices that the nodes were to give"
        expected = str(record.devices)
        result.checks.append(
            Check(name="devices", status=status, value=logged, expected=expected, detail=detail)
        )
    if record and record.predicted_gib:
        result.checks.append(_memory(record.predicted_gib, record.allowed_gib, evidence.text))
    return result


def _memory(predicted: float, allowed: float | None, text: LogText) -> Check:
    """The step's size as XLA compiled it on the GPUs, beside the prediction that was made without them."""
    check = Check(name="memory", status="N/A", unit="GiB/GPU", detail=f"predicted {predicted:.1f}")
    if not text.step_gib:
        check.detail += "; the log has no figure"
        return check
    check.status, check.value = "RECORD", text.step_gib
    check.detail += f" ({predicted / text.step_gib - 1:+.1%})"
    if allowed and text.allowed_gib:
        check.detail += f"; JAX had {text.allowed_gib:.1f}, predicted {allowed:.1f}"
    return check


def add_metrics(result: RunResult, evidence: Evidence, hardware: Hardware, criteria: Criteria) -> None:
    result.nodes, result.devices = hardware.nodes, hardware.devices
    if not result.steps:
        return
    result.history = history = evidence.history
    result.metrics = metrics.compute(history, criteria.rules, hardware)
    result.time = attempts.time_spent(result.attempts, result.metrics[metrics.STEADY_SECONDS])
    result.warnings += metrics.warm_up_warnings(history.steps)
    result.checks.append(_loss_trend(result, history.steps, criteria.rules.loss_curve, gated=criteria.gated))
    apply_thresholds(result, criteria.thresholds)


def apply_thresholds(result: RunResult, limits: Thresholds | None) -> None:
    """Give each metric its check, in place of any that it has."""
    result.checks = [check for check in result.checks if not check.is_of_metric]
    if limits and not _went_through(result):
        limits = replace(limits, enforce=False)
    checks = thresholds.check_all(result.metrics, limits, result.name)
    result.checks += checks
    if limits and limits.enforce:
        result.warnings += [
            f"{check.name} has a threshold but no value, so it gates nothing"
            for check in checks
            if check.status == "N/A" and check.name in result.metrics and check.expected not in ("", "info")
        ]


def _went_through(result: RunResult) -> bool:
    """The figures of a run that broke or has not finished are shown, but they must not read as a pass."""
    checks = (check for check in result.checks if check.name != "loss trend")
    return all(check.status not in ("FAIL", "INCOMPLETE") for check in checks)


def _loss_trend(result: RunResult, steps: Steps, rule: LossCurve, *, gated: bool) -> Check:
    check = Check(name="loss trend", status="N/A", unit="per step", expected=f"< {rule.max_slope:g}")
    result.trend = trend = metrics.loss_trend(steps, rule)
    if trend is None:
        check.detail = "fewer than two points"
        return check
    check.value, check.status, check.detail = trend.slope, "PASS", f"fitted to {trend.points:,} points"
    if trend.slope >= rule.max_slope:
        check.status, check.detail = "FAIL", f"{check.detail}; the loss does not fall enough"
    if not (gated and rule.enforce and _went_through(result)):
        check.status = "RECORD"
    return check


def _excerpt(evidence: Evidence) -> str:
    """The first rank's log, after the end of any other that shows why the run failed."""
    logs, findings = evidence.run.latest.logs, evidence.verdict.findings
    for log in logs[1:]:
        if findings and findings[0].file == log.name:
            ending = "\n".join(shortened(line) for _, line in sorted(log.scan.ending.items()))
            return f"==> {log.name} <==\n{ending}\n\n==> {logs[0].name} <==\n{evidence.text.excerpt()}"
    return evidence.text.excerpt()


def _describe_not_finite(found: Step | Evaluation) -> str:
    if isinstance(found, Evaluation):
        what = f"the evaluation loss is {found.loss}"
    elif found.loss is None or math.isfinite(found.loss):
        what = "the throughput is not a finite number"
    else:
        what = f"the loss is {found.loss}"
    return what if found.step is None else f"{what} at step {found.step}"
