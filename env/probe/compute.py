"""The checks that need devices."""

import os
from collections.abc import Callable
from functools import partial
from typing import Any

import jax

from . import attention, kernels
from .collectives import check_all_reduce
from .distributed import check_across_nodes
from .libraries import check_libraries
from .report import GPU_TAKEN, CheckResult, GpusUnavailable, Report, describe
from .spec import Spec
from .training import check_training

KFD = "/dev/kfd"


def check_compute(spec: Spec, report: Report) -> None:
    def check(name: str, run: Callable[[], CheckResult], device: int | None = None) -> CheckResult:
        return report.check(name, partial(unless_gpus_are_taken, spec, run), device)

    # A wrong count leaves devices worth checking. A wrong backend does not.
    if "devices" not in check("backend", partial(check_backend, spec)).metrics:
        return
    devices = list(enumerate(jax.local_devices())) if spec.kernels else []

    # Operands and references are costly, so each is made once and goes round all the devices.
    formats = [kernels.gemm_formats(spec, index, device) for index, device in devices]
    for name in kernels.GEMM_FORMATS:
        for index, device in devices:
            if name in formats[index]:
                check(f"gemm {name}", partial(kernels.check_gemm, name, device, spec.on_gpu), index)
    for index, device in devices:
        check("attention", partial(attention.check_jax_attention, device, spec.on_gpu), index)
        check("solver", partial(kernels.check_solver, device), index)
        check("random", partial(kernels.check_random, device), index)

    check("all-reduce", partial(check_all_reduce, jax.local_devices(), spec.on_gpu))
    check_libraries(spec, report, " after all-reduce")
    # Before TransformerEngine, whose first compile would keep the other nodes waiting for minutes.
    if spec.distributed:
        report.check("all-reduce across nodes", partial(check_across_nodes, spec, spec.distributed))
    if spec.transformer_engine:
        for index, device in devices:
            check("fused attention", partial(attention.check_fused_attention, device, spec.on_gpu), index)
    if spec.train:
        check("train", partial(check_training, spec))


def unless_gpus_are_taken(spec: Spec, run: Callable[[], CheckResult]) -> CheckResult:
    """Another job can fill the GPUs at any moment, and no check needs more than a few GB."""
    try:
        return run()
    except Exception as error:
        if spec.on_gpu and GPU_TAKEN.search(str(error)):
            raise GpusUnavailable(describe(error)) from error
        raise


def check_backend(spec: Spec) -> CheckResult:
    try:
        devices = jax.local_devices()
    except RuntimeError as error:
        if "not in the list of known backends" in str(error):
            return CheckResult("failed", f"JAX's {spec.platform} plugin is missing or did not load: {error}")
        if spec.platform == "rocm" and os.path.exists(KFD) and not os.access(KFD, os.R_OK | os.W_OK):
            raise GpusUnavailable(f"this user may not open {KFD}") from error
        raise
    kinds = ", ".join(sorted({device.device_kind for device in devices}))
    if devices != devices_of(spec.platform):
        return CheckResult("failed", f"JAX runs on {devices[0].platform} ({kinds}), not on {spec.platform}")
    for device in devices:
        jax.device_put(0.0, device).block_until_ready()
    found = f"{spec.platform} backend, {len(devices)} × {kinds}"
    if spec.devices not in (None, len(devices)):
        return CheckResult("failed", f"{found}, but {spec.devices} expected", {"devices": len(devices)})
    return CheckResult("passed", found, {"devices": len(devices)})


def devices_of(platform: str) -> Any:
    """A device calls its platform "gpu" whoever made it, so ask for the backend by name."""
    try:
        return jax.local_devices(backend=platform)
    except RuntimeError:
        return []
