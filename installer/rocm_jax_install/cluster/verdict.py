"""Judges the nodes' checks together: who is wrong, missing or slow. Equal results share a line."""

import re
import statistics
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from rocm_jax_install.base.text import format_table
from rocm_jax_install.cluster import hosts
from rocm_jax_install.cluster.session import grouped
from rocm_jax_install.host import gpu_models
from rocm_jax_install.host.gpus import Gpu
from rocm_jax_install.manifests.record import Check, Verification

# Healthy GPUs of one model differ by some percent.
SLOWEST_AMONG_PEERS = 0.7
# A CPU's speed follows whatever else runs on it, so only the screen looks at it, and for far more.
SLOWEST_AMONG_CPUS = 0.15
# The model's figure is PyTorch's best tuned shape, so JAX stays well below it.
SLOWEST_FOR_MODEL = 0.4
_UNITS = {"tflops": "TFLOP/s", "bus_gbps": "GB/s"}
_MOST_LINES = 12


@dataclass(frozen=True)
class NodeReport:
    devices: Sequence[Gpu]
    verification: Verification

    @property
    def kind(self) -> str:
        counts = Counter(gpu.model or gpu.arch for gpu in self.devices)
        return ", ".join(f"{count} × {name}" for name, count in counts.items()) or "no GPU"


@dataclass(frozen=True)
class _Speed:
    node: str
    device: int | None
    gpu: Gpu
    value: float


@dataclass(frozen=True)
class Verdict:
    reports: Mapping[str, NodeReport]
    missing: Mapping[str, str]
    # The slowest node's view of it.
    all_reduce: Check | None
    errors: list[str]
    warnings: list[str]

    def as_data(self) -> dict[str, Any]:
        return {
            "format": 1,
            "status": "failed" if self.errors else "passed",
            "devices": sum(len(report.devices) for report in self.reports.values()),
            "all_reduce": self.all_reduce and self.all_reduce.model_dump(),
            "errors": self.errors,
            "warnings": self.warnings,
            "missing": self.missing,
            "nodes": {name: report.verification.model_dump() for name, report in self.reports.items()},
        }

    def as_text(self) -> str:
        groups: dict[tuple[str, str], list[str]] = {}
        for name, report in self.reports.items():
            groups.setdefault((report.verification.status, report.kind), []).append(name)
        groups |= {("missing", ""): list(self.missing)} if self.missing else {}
        rows = [[*key, hosts.counted(names)] for key, names in groups.items()]
        parts = [format_table([["CHECKS", "DEVICES", "NODES"], *rows])]
        rows = []
        for (name, unit), speeds in _speeds(self.reports).items():
            values = [speed.value for speed in speeds]
            rows.append(
                [f"{name}, {unit}", *(_figure(pick(values)) for pick in (min, statistics.median, max))]
            )
        parts += [format_table([["SPEED", "LOWEST", "MEDIAN", "HIGHEST"], *rows])] if rows else []
        parts += [f"All-reduce across nodes: {self.all_reduce.detail}"] if self.all_reduce else []
        parts += ["\n".join(f"warning: {line}" for line in shortened(self.warnings))] if self.warnings else []
        return "\n\n".join(parts)


def _figure(value: float) -> str:
    return f"{value:.0f}" if value >= 100 else f"{value:.3g}"


def shortened(lines: list[str]) -> list[str]:
    more = len(lines) - _MOST_LINES
    return lines if more <= 1 else [*lines[:_MOST_LINES], f"and {more} more, which --json lists"]


def _speeds(reports: Mapping[str, NodeReport]) -> dict[tuple[str, str], list[_Speed]]:
    speeds: dict[tuple[str, str], list[_Speed]] = {}
    for name, report in reports.items():
        for check in report.verification.checks:
            for metric, unit in _UNITS.items():
                place = check.device or 0
                if check.status == "passed" and check.metrics.get(metric) and place < len(report.devices):
                    speed = _Speed(name, check.device, report.devices[place], check.metrics[metric])
                    speeds.setdefault((check.name, unit), []).append(speed)
    return speeds


# A finding: the node, the device if it concerns one, the check, and the words.
_Finding = tuple[str, int | None, str, str]


def _lines(findings: Iterator[_Finding]) -> list[str]:
    """One line for each device list and kind of finding, with the words of its first case."""
    cases: dict[tuple[str, str], dict[str, list[int | None]]] = {}
    words: dict[tuple[str, str], list[str]] = {}
    for node, device, check, text in findings:
        key = (check, re.sub(r"\d[\d.e+-]*", "", text))
        cases.setdefault(key, {}).setdefault(node, []).append(device)
        words.setdefault((check + key[1], node), []).append(text)
    lines = []
    for (check, shape), nodes in cases.items():
        by_devices: dict[str, list[str]] = {}
        for node, devices in nodes.items():
            numbers = ",".join(str(device) for device in devices if device is not None)
            by_devices.setdefault(f", device {numbers}" if numbers else "", []).append(node)
        for where, names in by_devices.items():
            texts = [text for name in names for text in words[check + shape, name]]
            example = "for example, " if len(set(texts)) > 1 else ""
            lines.append(f"{hosts.abridged(names)}{where}: {check}: {example}{texts[0]}")
    return lines


def _with_status(reports: Mapping[str, NodeReport], status: str) -> Iterator[_Finding]:
    for name, report in reports.items():
        checks = (check for check in report.verification.checks if check.status == status)
        yield from ((name, check.device, check.name, check.detail) for check in checks)


def _short_of_devices(reports: Mapping[str, NodeReport]) -> Iterator[_Finding]:
    kinds = Counter(report.kind for report in reports.values() if report.devices)
    sizes = {report.kind: len(report.devices) for report in reports.values()}
    usual = max(kinds, key=lambda kind: (kinds[kind], sizes[kind]), default="")
    for name, report in reports.items():
        if report.verification.status == "unverified":
            yield name, None, "no kernel ran", report.verification.reason or ""
        elif report.devices and report.kind != usual:
            yield name, None, "devices", f"it has {report.kind}, where others have {usual}"


def _slower_than_peers(reports: Mapping[str, NodeReport], slowest: float) -> Iterator[_Finding]:
    """A device is named once, for the first check in which it is slow."""
    named = set()
    for (check, unit), speeds in _speeds(reports).items():
        peers: dict[object, list[_Speed]] = {}
        for speed in speeds:
            peers.setdefault((speed.gpu.model, speed.gpu.compute_units), []).append(speed)
        for group in peers.values():
            usual = statistics.median_high(speed.value for speed in group)
            for speed in group:
                if speed.value < usual * slowest and (speed.node, speed.device) not in named:
                    named.add((speed.node, speed.device))
                    text = f"slow: {_figure(speed.value)} {unit}, where its peers reach {_figure(usual)}"
                    yield speed.node, speed.device, check, text


def far_slower(reports: Mapping[str, NodeReport]) -> dict[str, str]:
    """The nodes that would hold back a training, each with one of its slow devices."""
    on_cpus = any(report.verification.platform == "cpu" for report in reports.values())
    found = _slower_than_peers(reports, SLOWEST_AMONG_CPUS if on_cpus else SLOWEST_AMONG_PEERS)
    return {node: f"{check} on device {device}: {text}" for node, device, check, text in found}


def _slower_than_model(reports: Mapping[str, NodeReport]) -> Iterator[_Finding]:
    for speed in _speeds(reports).get(("gemm bf16", "TFLOP/s"), []):
        model = gpu_models.by_name(speed.gpu.model or "")
        whole = model and speed.gpu.compute_units in (None, model.compute_units)
        if model and whole and speed.value < (best := model.best_bf16_gemm_tflops or 0) * SLOWEST_FOR_MODEL:
            text = f"slow: {_figure(speed.value)} TFLOP/s, where a tuned {model.name} reaches {best:.0f}"
            yield speed.node, speed.device, "gemm bf16", text


def judge(
    reports: Mapping[str, NodeReport], across: Mapping[str, Check], missing: Mapping[str, str]
) -> Verdict:
    """`across` holds each node's view of the all-reduce across nodes."""
    errors = [
        *grouped(missing),
        *_lines(_with_status(reports, "failed")),
        *_lines(_short_of_devices(reports)),
    ]
    broken = {name: check for name, check in across.items() if check.status != "passed"}
    errors += _lines((name, None, check.name, check.detail) for name, check in broken.items())
    warnings = [*_lines(_with_status(reports, "warning")), *_lines(_slower_than_model(reports))]
    on_gpus = {name: report for name, report in reports.items() if report.verification.platform != "cpu"}
    errors += _lines(_slower_than_peers(on_gpus, SLOWEST_AMONG_PEERS))
    slowest = min(across.values(), key=lambda check: check.metrics.get("bus_gbps", 0), default=None)
    return Verdict(reports, missing, None if broken else slowest, errors, warnings)
