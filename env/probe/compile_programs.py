"""Compiles the probe's programs for GPUs that are not there. It runs in a process of its own."""

import re
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec, SingleDeviceSharding

from . import absent_gpus, attention, kernels
from .compiling import check_name
from .measure import Array, Device
from .report import CheckResult, Report
from .spec import Spec

COLLECTIVES = re.compile(r"\b(all-gather|all-reduce|reduce-scatter)(?:-start)?\(")


def compile_gemms(spec: Spec, arch: str, devices: list[Device]) -> CheckResult:
    formats = kernels.formats_for(spec, arch)
    for name in formats:
        input_type = getattr(jnp, kernels.GEMM_FORMATS[name][0])
        shape = (kernels.GPU_GEMM_SIZE, kernels.GPU_GEMM_SIZE)
        operand = jax.ShapeDtypeStruct(shape, input_type, sharding=SingleDeviceSharding(devices[0]))
        kernels.gemm(name).lower(operand, operand).compile()
    return CheckResult("passed", f"compiled, not run: {', '.join(formats)}")


def compile_attention(devices: list[Device]) -> CheckResult:
    shape = (1, *attention.GPU_SHAPE)
    operand = jax.ShapeDtypeStruct(shape, jnp.bfloat16, sharding=SingleDeviceSharding(devices[0]))
    attention.jax_attention().lower(*[operand] * 4).compile()
    return CheckResult("passed", "compiled, not run: forward and backward")


def train_step(weights: list[Array], batch: Array) -> list[Array]:
    def loss(weights: list[Array]) -> Array:
        logits = jax.nn.silu(batch @ weights[0]) @ weights[1]
        return -jax.nn.log_softmax(logits.astype(jnp.float32))[:, 0].mean()

    return [each - 0.01 * slope for each, slope in zip(weights, jax.grad(loss)(weights), strict=True)]


def compile_sharded_step(devices: list[Device]) -> CheckResult:
    """The weights and the batch are both split over the devices, as in MaxText's default."""
    split = NamedSharding(Mesh(np.array(devices), ("fsdp",)), PartitionSpec("fsdp"))
    weight, batch = (
        jax.ShapeDtypeStruct((rows, 1024), jnp.bfloat16, sharding=split) for rows in (1024, 8192)
    )
    compiled = jax.jit(train_step, out_shardings=split).lower([weight, weight], batch).compile()
    collectives = sorted(set(COLLECTIVES.findall(compiled.as_text())))
    if not collectives:
        return CheckResult("failed", f"the step for {len(devices)} devices holds no collective")
    return CheckResult("passed", f"compiled, not run: {len(devices)} devices, with {', '.join(collectives)}")


def compile_all(spec: Spec, report: Report) -> None:
    for target in spec.compile_for:
        devices = absent_gpus.devices(target)
        programs: dict[str, Callable[[], CheckResult]] = {
            "gemm": partial(compile_gemms, spec, target.arch, devices),
            "attention": partial(compile_attention, devices),
            "sharded step": partial(compile_sharded_step, devices),
        }
        for program, run in programs.items():
            report.check(check_name(program, target.arch), run)
