"""What will be learned, and how, in the first lines of a launch."""

import contextlib
from collections.abc import Mapping
from functools import partial
from typing import Any

from rocm_jax_install.base.text import format_count, plural
from rocm_jax_install.training import defaults, learning, sizes


def lines(values: Mapping[str, Any], devices: int | None, resumes: bool, source: str | None) -> list[str]:
    """Leaves out a line whose options this MaxText lacks, or that it has yet to refuse."""
    found = []
    for line in (
        partial(_weights, resumes=resumes, source=source),
        _precision,
        partial(_steps, devices=devices),
        _rate,
    ):
        with contextlib.suppress(KeyError, TypeError, ValueError):
            found.append(line(values))
    return found


def _weights(values: Mapping[str, Any], resumes: bool, source: str | None) -> str:
    origin = "from this run's checkpoint" if resumes else "random at the start"
    if not resumes and (path := source or learning.starting_weights(values)):
        origin = f"from {path}"
    if values["global_parameter_scale"] != 1:
        return f"Weights: {origin}"
    return f"Weights: {origin}; about {format_count(sizes.parameters(values))} parameters"


def _precision(values: Mapping[str, Any]) -> str:
    weights, moments = values["weight_dtype"], values["mu_dtype"] or values["weight_dtype"]
    kept = f"{weights} weights and {'' if moments == weights else f'{moments} '}moments"
    products = f", with {values['quantization']} products" if values["quantization"] else ""
    return f"Precision: {kept}; computed in {values['dtype']}{products}"


def _steps(values: Mapping[str, Any], devices: int | None) -> str:
    length, steps = values["max_target_length"], defaults.planned_steps(values)
    rows = float(values["per_device_batch_size"]) * values["gradient_accumulation_steps"] * (devices or 1)
    batch = f"{rows * length:,.0f} tokens ({rows:,g} × {length:,})"
    return f"Steps: {steps:,}, each of {batch}{'' if devices else ' on each device'}"


def _rate(values: Mapping[str, Any]) -> str:
    peak, length = values["learning_rate"], values["learning_rate_schedule_steps"]
    length = values["steps"] if length == -1 else length
    warm_up = int(length * values["warmup_steps_fraction"])
    start = f"{peak:.2e} after {plural(warm_up, 'step')} of warm-up" if warm_up else f"{peak:.2e}"
    final = peak * values["learning_rate_final_fraction"]
    return f"Learning rate: {start}, then {values['lr_schedule_type']} to {final:.2e} at step {length - 1}"
