"""Timing a kernel, and judging its result."""

import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from .report import CheckResult

Array = Any
Device = Any


def timed(kernel: Callable[..., Any], *operands: Array, on_gpu: bool) -> tuple[Any, float]:
    """The kernel's result, and its seconds per call in the best of several rounds, after compiling.

    The number of calls is fixed, as the processes of a collective must all make the same.
    """
    # On a CPU that is shared, one of many short rounds will be undisturbed.
    calls, count = (10, 3) if on_gpu else (1, 20)
    result = jax.block_until_ready(kernel(*operands))
    rounds = []
    for _ in range(count):
        start = time.perf_counter()
        for _ in range(calls):
            result = kernel(*operands)
        jax.block_until_ready(result)
        rounds.append((time.perf_counter() - start) / calls)
    return result, min(rounds)


def worst_error(result: Array, reference: Array, axis: int | tuple[int, int]) -> float:
    """The largest relative error of any slice, so that the good ones cannot average a bad one away."""
    difference = np.asarray(result).astype(np.float64) - reference
    return float(np.max(np.linalg.norm(difference, axis=axis) / np.linalg.norm(reference, axis=axis)))


def judge(what: str, error: float, tolerance: float, tflops: float | None = None) -> CheckResult:
    metrics = {"error": error, "tolerance": tolerance}
    speed = ""
    if tflops is not None:
        metrics["tflops"] = tflops
        speed = f", {tflops:.3g} TFLOP/s" if tflops < 100 else f", {tflops:.0f} TFLOP/s"
    if not np.isfinite(error):
        return CheckResult("failed", f"{what}: the result holds NaN or infinity", metrics)
    if error > tolerance:
        return CheckResult(
            "failed", f"{what}: error {error:.1e} is above the tolerance {tolerance:.0e}", metrics
        )
    return CheckResult("passed", f"{what}: error {error:.1e}{speed}", metrics)
