"""The few checks that come before each start of a training on several nodes."""

from functools import partial

import jax
import jax.numpy as jnp

from . import kernels
from .compute import check_backend
from .measure import Array, Device
from .report import GPU_TAKEN, CheckResult, Report
from .spec import Spec

GIB = 1 << 30
# Of what JAX may take. Its allocator rounds up, and the GEMM has left holes.
NEEDED_SHARE = 0.8


def check_memory(device: Device) -> CheckResult:
    """Only taking the memory shows that no other process has it."""
    limit = (device.memory_stats() or {}).get("bytes_limit")
    if not limit:
        return CheckResult("skipped", "this device has no memory of its own")
    held: list[Array] = []
    try:
        while (len(held) + 1) * GIB <= limit * NEEDED_SHARE:
            held.append(jnp.zeros(GIB // 4, jnp.float32, device=device).block_until_ready())
    except Exception as error:
        if not GPU_TAKEN.search(str(error)):
            raise
        detail = f"only {len(held)} of {limit / GIB:.0f} GiB are free; another process may hold the rest"
        return CheckResult("failed", detail, {"free_gib": len(held)})
    return CheckResult("passed", f"{len(held)} GiB or more are free", {"free_gib": len(held)})


def screen(spec: Spec, report: Report) -> None:
    if "devices" not in report.check("backend", partial(check_backend, spec)).metrics:
        return
    name = "bf16" if spec.on_gpu else "f32"
    for index, device in enumerate(jax.local_devices()):
        report.check(f"gemm {name}", partial(kernels.check_gemm, name, device, spec.on_gpu), index)
        report.check("free memory", partial(check_memory, device), index)
