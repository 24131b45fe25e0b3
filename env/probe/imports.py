"""Checks that need no device: the modules import, and jaxlib accepts XLA_FLAGS."""

import os
import re
import shlex
from concurrent.futures import ThreadPoolExecutor

from .child import Exit, run, run_python
from .report import GPU_TAKEN, CheckResult, Report
from .spec import Spec

# TransformerEngine asks HIP about device 0 while it is imported, and a module may ask JAX for its devices.
NO_GPU = re.compile(
    r"no (ROCm|CUDA)-capable device|hipErrorNoDevice|HIP_ERROR_NoDevice|hipErrorInvalidDevice\b"
    r"|no (visible |supported |HIP |AMD )*(GPU|device)s? (devices|are available|available|found)"
    r"|invalid (HIP |CUDA )?device (ID|ordinal)|Unable to initialize backend|Unknown backend:? '?(gpu|rocm)"
    r"|ROCk module is NOT loaded|/dev/kfd|HSA_STATUS_ERROR_OUT_OF_RESOURCES|driver version is insufficient",
    re.IGNORECASE,
)


def check_imports(spec: Spec, report: Report) -> list[str]:
    """Import each module in a process of its own, so that none hides or causes another's fault.

    Returns the modules that imported.
    """
    with ThreadPoolExecutor(spec.imports_at_once) as pool:
        started = {module: pool.submit(check_import, spec, module) for module in spec.imports}
        pair = {"jax", "tensorflow"}
        together = pool.submit(check_tensorflow_after_jax, spec) if pair <= started.keys() else None
        imported = [
            module
            for module, outcome in started.items()
            if report.check(f"import {module}", outcome.result).status == "passed"
        ]
        if together and pair <= set(imported):
            report.check("tensorflow after jax", together.result)
    return imported


def import_in_worker(spec: Spec, *modules: str) -> Exit:
    # Keras and Matplotlib write to the home folder when they are imported.
    variables = {"HOME": os.getcwd()} | ({} if spec.compute else {"JAX_PLATFORMS": "cpu"})
    # Imports make millions of objects and little garbage, so collecting only costs time.
    code = f"import gc, os; gc.disable(); import {', '.join(modules)}; os._exit(0)"
    return run_python("-c", code, variables=variables)


def check_import(spec: Spec, module: str) -> CheckResult:
    worker = import_in_worker(spec, module)
    if worker.code == 0:
        return CheckResult("passed", f"{module} imports")
    no_gpu = not spec.compute and NO_GPU.search(worker.cause)
    if not worker.loader_error and (no_gpu or (spec.on_gpu and GPU_TAKEN.search(worker.cause))):
        return CheckResult("warning", f"{module} needs a usable GPU to import: {worker.cause}")
    if module == "tensorflow_text" and spec.tensorflow_from_source:
        # AMD's own image has this fault, and trains on synthetic and Grain data all the same.
        return CheckResult("warning", f"tensorflow_text does not load beside this TensorFlow: {worker.cause}")
    return CheckResult("failed", worker.cause)


def check_tensorflow_after_jax(spec: Spec) -> CheckResult:
    """Import in the order of MaxText's data workers, where TensorFlow's LLVM can clash with ROCm's."""
    worker = import_in_worker(spec, "jax", "tensorflow")
    if worker.code == 0:
        return CheckResult("passed", "tensorflow imports after jax in a spawned worker")
    return CheckResult(
        "failed" if spec.tensorflow_from_source else "warning",
        f"a data worker that imports tensorflow after jax dies: {worker.cause}",
    )


def check_command(command: list[str]) -> CheckResult:
    done = run(command, {})
    if done.code == 0:
        return CheckResult("passed", f"`{shlex.join(command)}` succeeds")
    return CheckResult("failed", f"`{shlex.join(command)}` exited with status {done.code}: {done.cause}")


def check_xla_flags() -> CheckResult:
    """Starting any backend parses the flags of all, and an unknown flag aborts."""
    worker = run_python("-c", "import jax; jax.devices()", variables={"JAX_PLATFORMS": "cpu"})
    if worker.code == 0:
        return CheckResult("passed", "jaxlib accepts XLA_FLAGS")
    return CheckResult("failed", worker.cause)
