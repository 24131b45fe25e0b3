"""Turns one run's log into its metrics and checks."""

import dataclasses
import os

from rocm_jax_install.base import console
from rocm_jax_install.bench import metrics, thresholds
from rocm_jax_install.bench.metrics import Hardware
from rocm_jax_install.bench.result import Check, Run, Status
from rocm_jax_install.bench.rules import LossCurve, Rules
from rocm_jax_install.bench.run_log import RunLog
from rocm_jax_install.bench.series import Series
from rocm_jax_install.host.gpu_models import GpuModel
from rocm_jax_install.logs import explain
from rocm_jax_install.manifests.record import Installed

_CAUSES_SHOWN = 3


def peak_tflops(gpu: GpuModel | None, precision: str | None) -> float | None:
    return {"bf16": gpu.peak_bf16_tflops, "fp8": gpu.peak_fp8_tflops}.get(precision or "") if gpu else None


def installed_versions(installed: Installed) -> dict[str, str]:
    versions = {
        "release": installed.release,
        "host kernel": installed.host.kernel,
        "host system": installed.host.distribution,
    }
    packages = {package.name: package.version for package in installed.packages}
    for name, part in installed.components.items():
        described = (part.version, part.commit and part.commit[:12], part.route == "source" and "from source")
        text = ", ".join(word for word in described if word) or part.route
        if text != packages.get(name):
            versions[f"component {name}"] = text
    return versions | packages


def health(log: RunLog, failure: str | None = None) -> list[Check]:
    """The checks that no threshold file can switch off. `failure` is what the launcher saw."""
    verdict = log.verdict
    failure = failure or (verdict.reason if verdict.status == "failed" else None)
    wants_gpu = log.settings.get("hardware", "").startswith("gpu")
    if wants_gpu and log.settings.get("Jax Backend") == "cpu":
        failure = failure or "the job asked for GPUs, but JAX ran on the CPU"
    failure = failure or log.error
    steps = f"{log.series.count:,} step{'s' * (log.series.count != 1)}"
    status: Status = "FAIL" if failure else "PASS" if verdict.status == "passed" else "INCOMPLETE"
    checks = [Check(name="training", status=status, detail=console.plain(failure or verdict.reason or steps))]
    if log.not_finite:
        checks.append(Check(name="finite loss", status="FAIL", detail=log.not_finite))
    elif log.series.last_loss:
        checks.append(Check(name="finite loss", status="PASS"))
    return checks


def add_findings(run: Run, log: RunLog) -> None:
    """What `explain` says of the run: why it failed, and how it trained wrongly or slowly."""
    verdict = log.verdict
    run.causes = ["\n".join(explain.describe(each)) for each in verdict.findings[:_CAUSES_SHOWN]]
    for each in verdict.warnings:
        place = os.path.basename(each.file) + f":{each.line}" * bool(each.line)
        run.warnings.append(f"{each.title.rstrip('.')} ({place}). {each.fix.rstrip('.')}")


def loss_trend(series: Series, rule: LossCurve, *, enforce: bool) -> Check:
    slope = series.trend.slope
    check = Check(
        name="loss trend", status="N/A", value=slope, unit="per step", expected=f"< {rule.max_slope:g}"
    )
    if slope is None:
        check.detail = "fewer than two points"
        return check
    falls = slope < rule.max_slope
    check.status = "RECORD" if not enforce else "PASS" if falls else "FAIL"
    check.detail = f"fitted to {series.trend.count:,} points" + (
        "" if falls else "; the loss does not fall enough"
    )
    return check


def assess(
    name: str,
    log: RunLog,
    rules: Rules,
    hardware: Hardware,
    limits: thresholds.Thresholds | None,
    *,
    failure: str | None = None,
    gate_trend: bool = True,
) -> Run:
    run = Run(
        name=name,
        model=log.settings.get("model_name"),
        precision=log.shape.precision,
        nodes=hardware.nodes,
        devices=hardware.devices,
        steps=log.series.count,
        checks=health(log, failure),
        warnings=log.remarks,
        excerpt=log.excerpt,
    )
    add_findings(run, log)
    if not log.series.count:
        return run
    # The figures of a run that broke or has not finished are shown, but they must not read as a pass.
    sound = run.status == "PASS"
    if limits and not sound:
        limits = dataclasses.replace(limits, enforce=False)
    run.metrics = metrics.compute(log.series, rules, hardware)
    run.checks.append(
        loss_trend(log.series, rules.loss_curve, enforce=sound and gate_trend and rules.loss_curve.enforce)
    )
    run.checks += thresholds.judge(run.metrics, limits, name)
    run.warnings += metrics.warm_up_warnings(log.series)
    if limits and limits.enforce:
        run.warnings += [
            f"{check.name} has a threshold but no value, so it gates nothing"
            for check in run.checks
            if check.status == "N/A" and check.name in run.metrics and check.expected not in ("", "info")
        ]
    run.curve = log.series.curve()
    return run
