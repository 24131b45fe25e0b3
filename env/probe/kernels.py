"""GEMMs, a solver and random numbers on one device, each against NumPy."""

from functools import lru_cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .measure import Array, Device, judge, timed, worst_error
from .report import CheckResult
from .spec import Spec

# Name: input type, output type (as in training), tolerance. docs/verification.md gives the reasons.
GEMM_FORMATS = {
    "f32": ("float32", "float32", 1e-4),
    "bf16": ("bfloat16", "bfloat16", 1e-2),
    "fp8 e4m3fnuz": ("float8_e4m3fnuz", "bfloat16", 1e-2),
    "fp8 e4m3fn": ("float8_e4m3fn", "bfloat16", 1e-2),
}
GPU_GEMM_SIZE = 8192
SOLVER_TOLERANCE = 1e-4
RANDOM_TOLERANCE = 1e-2


def gemm_formats(spec: Spec, index: int, device: Device) -> list[str]:
    if not spec.on_gpu:
        return list(GEMM_FORMATS)
    arch = spec.arch[index] if index < len(spec.arch) else str(getattr(device, "compute_capability", ""))
    return formats_for(spec, arch)


def formats_for(spec: Spec, arch: str) -> list[str]:
    if arch in spec.without_fp8:
        return ["f32", "bf16"]
    return ["f32", "bf16", "fp8 e4m3fnuz" if arch.startswith("gfx94") else "fp8 e4m3fn"]


def gemm(name: str) -> Any:
    def multiply(a: Array, b: Array) -> Array:
        # By default a GPU may round f32 inputs to 10 bits.
        precision = "highest" if name == "f32" else None
        return jnp.matmul(a, b.T, precision=precision, preferred_element_type=GEMM_FORMATS[name][1])

    return jax.jit(multiply)


@lru_cache(maxsize=1)
def gemm_problem(input_type: str, size: int) -> tuple[Array, Array, Array, Array]:
    """A, B, a thin random X, and A Bᵀ X in float64 from the rounded A and B.

    Comparing C X with that covers every element of C = A Bᵀ, for a sliver of the cost of a full reference.
    """
    random = np.random.default_rng(0)
    a, b = random.standard_normal((2, size, size), np.float32).astype(getattr(jnp, input_type))
    x = random.standard_normal((size, 64))
    return a, b, x, a.astype(np.float64) @ (b.astype(np.float64).T @ x)


def check_gemm(name: str, device: Device, on_gpu: bool) -> CheckResult:
    input_type, _, tolerance = GEMM_FORMATS[name]
    size = GPU_GEMM_SIZE if on_gpu else 256
    a, b, x, reference = gemm_problem(input_type, size)
    product, seconds = timed(gemm(name), *jax.device_put((a, b), device), on_gpu=on_gpu)
    error = worst_error(np.asarray(product).astype(np.float64) @ x, reference, axis=1)
    return judge(f"{size}³", error, tolerance, tflops=2 * size**3 / seconds / 1e12)


def check_solver(device: Device) -> CheckResult:
    """LU goes through the plugin's own handlers, which jaxlib finds only if it knows the plugin's name."""
    size = 256
    random = np.random.default_rng(0)
    # Well conditioned, with its rows shuffled so that the solver has to pivot.
    matrix = random.permutation(random.standard_normal((size, size)) + 64 * np.eye(size)).astype(np.float32)
    right = random.standard_normal((size, 4), np.float32)
    with jax.default_matmul_precision("highest"):
        solution = jnp.linalg.solve(*jax.device_put((matrix, right), device))
    reference = np.linalg.solve(matrix.astype(np.float64), right.astype(np.float64))
    return judge(f"{size} equations", worst_error(solution, reference, axis=0), SOLVER_TOLERANCE)


def check_random(device: Device) -> CheckResult:
    """The error is the Kolmogorov–Smirnov distance, which holds for whichever generator the user has set."""
    count = 2**17
    with jax.default_device(device):
        sample = np.asarray(jax.random.uniform(jax.random.key(0), (count,)))
    distance: Array = np.max(np.abs(np.sort(sample) - (np.arange(count) + 0.5) / count))
    return judge(f"{count} uniform numbers", float(distance), RANDOM_TOLERANCE)
