"""CVS threshold files: reading one, judging metrics by it, and recording one from a good run."""

import decimal
import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import NonNegativeFloat, field_validator, model_validator

from rocm_jax_install.base import console, files
from rocm_jax_install.base.errors import BadInput, Failure, did_you_mean
from rocm_jax_install.base.json_files import Block, read_object, validate, warn_of_unknown_keys
from rocm_jax_install.report import metrics as names
from rocm_jax_install.report.metrics import UNITS, Metrics, format_number
from rocm_jax_install.report.result import Check, Result
from rocm_jax_install.report.sweeps import canonical

# On synthetic data the loss ends near 0, where a few percent are less than its noise.
_LOSS_SLACK = 0.1
_KINDS = ("min", "min_tok_s", "max", "max_ms", "within", "min_ratio", "info")


def _metric_name(name: str) -> str:
    name = name.strip().lower()
    return name if "." in name else f"training.{name}"


class Spec(Block):
    kind: str
    value: float = 0.0
    tolerance_pct: NonNegativeFloat = 0.0
    reference: str = ""

    @field_validator("kind")
    @classmethod
    def _plain_kind(cls, kind: str) -> str:
        return kind.strip().lower()

    @model_validator(mode="after")
    def _complete(self) -> "Spec":
        extra = {"within": {"tolerance_pct"}, "min_ratio": {"reference"}}.get(self.kind, set())
        if self.kind != "info" and (missing := {"value", *extra} - self.model_fields_set):
            raise ValueError(f"the kind `{self.kind}` needs {' and '.join(sorted(missing))}")
        return self

    @property
    def expected(self) -> str:
        value = f"{self.value:,.10g}"
        return {
            **dict.fromkeys(("min", "min_tok_s"), f">= {value}"),
            **dict.fromkeys(("max", "max_ms"), f"<= {value}"),
            "within": f"{value} +/- {self.tolerance_pct:g}%",
            "min_ratio": f">= {value} x {self.reference}",
        }.get(self.kind, self.kind)

    def violation(self, actual: float, metrics: Metrics) -> str | None:
        if self.kind in ("min", "min_tok_s"):
            return None if actual >= self.value else _missed_by(actual, self.value)
        if self.kind in ("max", "max_ms"):
            return None if actual <= self.value else _missed_by(actual, self.value)
        if self.kind == "within":
            low, high = sorted(self.value * (1 + sign * self.tolerance_pct / 100) for sign in (-1, 1))
            return None if low <= actual <= high else _missed_by(actual, self.value)
        if self.kind == "min_ratio":
            reference = metrics.get(_metric_name(self.reference))
            if not reference:
                return f"the reference {self.reference} is missing or zero"
            return None if actual / reference >= self.value else f"the ratio is {actual / reference:.4g}"
        return None if self.kind == "info" else f"`{self.kind}` is not a kind of threshold"


def _missed_by(actual: float, limit: float) -> str:
    side = "below" if actual < limit else "above"
    return f"{format_number(abs(actual / limit - 1) * 100)}% {side}" if limit else f"{side} 0"


Cell = dict[str, Spec]


@dataclass(frozen=True)
class Thresholds:
    path: Path
    cells: dict[str, Cell]
    enforce: bool = True
    # The sweeps of the config that goes with it.
    declared: Sequence[str] | None = None

    @property
    def label(self) -> str:
        return str(self.path).encode(errors="replace").decode() + ("" if self.enforce else " (not enforced)")

    def name_of(self, sweep: str) -> str | None:
        """This file's spelling of a sweep's name."""
        return next((name for name in self.cells if canonical(name) == canonical(sweep)), None)

    def require(self, selected: Sequence[str]) -> None:
        """Each selected sweep has a cell, and each cell a declared sweep, where a config declares them."""
        declared = self.declared
        known = {canonical(name) for name in declared or selected}
        strays = [name for name in self.cells if canonical(name) not in known]
        unused = [f"has thresholds for `{name}`, a sweep that does not exist" for name in strays]
        problems = [
            f"has no thresholds for the sweep `{name}`" for name in selected if not self.name_of(name)
        ]
        if self.enforce and (problems or (unused and declared)):
            first, *others = (f"{self.path} {problem}" for problem in unused + problems)
            raise BadInput(first, details=others, hint=f"The sweeps are: {'; '.join(declared or selected)}")
        for problem in problems + (unused if declared else []):
            console.warn(f"{self.path} {problem}")
        if strays and not declared:
            console.warn(f"{self.path} also has thresholds for sweeps that are not here: {'; '.join(strays)}")


def load(path: Path) -> Thresholds:
    data = read_object(path)
    if not data:
        raise BadInput(f"{path} holds no thresholds")
    if "train_params" in data or "training" in data:
        raise BadInput(f"{path} is a CVS config, not its thresholds file")
    if any(isinstance(cell, dict) and "kind" in cell for cell in data.values()):
        raise BadInput(
            f"{path} lists metrics without a sweep's name around them",
            hint='The shape is {"default": {"training.final_loss": {"kind": "max", "value": 15}}}.',
        )
    cells: dict[str, Cell] = {}
    for sweep, specs in validate(dict[str, Cell], data, path).items():
        if twin := next((name for name in cells if canonical(name) == canonical(sweep)), None):
            raise BadInput(f"{path} has the same sweep twice: `{twin}` and `{sweep}`")
        cells[sweep] = {_metric_name(name): spec for name, spec in specs.items()}
        if len(cells[sweep]) < len(specs):
            raise BadInput(f"{path} has a metric twice in `{sweep}`, spelt in two ways")
        for name, given in data[sweep].items():
            warn_of_unknown_keys(given, Spec.model_fields, path, f"{sweep}.{name}")
        for name, spec in cells[sweep].items():
            if name not in UNITS:
                console.warn(
                    f"{path}: `{name}` is not a metric, so it gates nothing. {did_you_mean(name, [*UNITS])}"
                )
            if spec.kind not in _KINDS:
                console.warn(
                    f"{path}: the kind `{spec.kind}` never passes. {did_you_mean(spec.kind, _KINDS)}"
                )
    return Thresholds(path, cells)


def check_one(name: str, metrics: Metrics, spec: Spec | None, *, unit: str, enforce: bool = True) -> Check:
    """CVS's order: no value is N/A, even when gated; no threshold, or none enforced, is RECORD."""
    value = metrics.get(name)
    check = Check(name=name, status="RECORD", value=value, unit=unit, expected=spec.expected if spec else "")
    if value is None:
        check.status = "N/A"
    elif spec and (violation := spec.violation(value, metrics)):
        check.status, check.detail = (
            ("FAIL", violation) if enforce else ("RECORD", f"{violation}; not enforced")
        )
    elif spec and enforce:
        check.status = "PASS"
    return check


def check_all(metrics: Metrics, thresholds: Thresholds | None, sweep: str) -> list[Check]:
    cell = thresholds.cells.get(thresholds.name_of(sweep) or "", {}) if thresholds else {}
    enforce = thresholds is not None and thresholds.enforce
    return [
        check_one(name, metrics, cell.get(name), unit=UNITS.get(name, ""), enforce=enforce)
        for name in {**metrics, **cell}
    ]


def record(path: Path, result: Result, margin_percent: float) -> None:
    """Write thresholds that this result meets with a margin. CVS can read them too."""

    def limit(kind: str, value: float, least: float) -> dict[str, Any]:
        sign, rounding = (-1, decimal.ROUND_FLOOR) if kind == "min" else (1, decimal.ROUND_CEILING)
        loosened = value + sign * max(abs(value) * margin_percent / 100, least)
        return {"kind": kind, "value": float(decimal.Context(4, rounding).create_decimal(repr(loosened)))}

    gates = {names.TFLOPS: "min", names.TOKENS: "min", names.STEADY_TOKENS: "min", names.FINAL_LOSS: "max"}
    data: dict[str, Any] = {
        "_format": 1,
        "_comment": f"Recorded from {result.title} at {result.created}, margin {margin_percent:g}%.",
    }
    for run in result.sweeps:
        cell = data[run.name] = {}
        for name, value in run.metrics.items():
            if value is not None and name in gates:
                cell[name] = limit(gates[name], value, _LOSS_SLACK if name == names.FINAL_LOSS else 0)
            elif value is not None:
                cell[name] = {
                    "kind": "min" if name == names.LOSS_DECREASED else "info",
                    "value": round(value, 6),
                }
    if path.exists():
        raise Failure(f"{path} has appeared since this command began, so no thresholds were recorded")
    path.parent.mkdir(parents=True, exist_ok=True)
    files.write_atomically(path, json.dumps(data, indent=2) + "\n")
