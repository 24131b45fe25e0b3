"""Checks that need no device: the modules import, and jaxlib accepts XLA_FLAGS."""

import os
import re
import shlex
from concurrent.futures import ThreadPoolExecutor, wait
from functools import partial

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
# The order in MaxText's data workers, where TensorFlow's LLVM can clash with ROCm's.
DATA_WORKER = ("jax", "tensorflow")
LONGEST_WAIT_SECONDS = 60


def check_imports(spec: Spec, report: Report) -> list[str]:
    """Import each module first in a fresh process, so that none hides or causes another's fault.

    Returns the modules that imported.
    """
    lines: list[tuple[str, ...]] = [(module,) for module in spec.imports]
    if set(DATA_WORKER) <= set(spec.imports):
        lines.append(DATA_WORKER)
    with ThreadPoolExecutor(spec.imports_at_once) as pool:
        started = {
            line: pool.submit(import_in_worker, spec, *line)
            for line in lines
            if not any(begins_with(other, line) for other in lines)
        }

        def outcome(module: str) -> CheckResult:
            if own := started.get((module,)):
                return judge_import(spec, module, own.result())
            longer = next(future for line, future in started.items() if begins_with(line, (module,)))
            # If that one fails or hangs, only a process of its own shows whether this module is to blame.
            proven = wait([longer], LONGEST_WAIT_SECONDS).done and longer.result().code == 0
            return judge_import(spec, module, longer.result() if proven else import_in_worker(spec, module))

        imported = [
            module
            for module in spec.imports
            if report.check(f"import {module}", partial(outcome, module)).status == "passed"
        ]
        if set(DATA_WORKER) <= set(imported):
            worker = started[DATA_WORKER]
            report.check("tensorflow after jax", lambda: judge_data_worker(spec, worker.result()))
    return imported


def begins_with(line: tuple[str, ...], other: tuple[str, ...]) -> bool:
    """Whether Python runs `import OTHER` as the first part of `import LINE`: a.b begins with a."""
    return line != other and len(other) == 1 and f"{line[0]}.".startswith(f"{other[0]}.")


def import_in_worker(spec: Spec, *modules: str) -> Exit:
    # Keras and Matplotlib write to the home folder when they are imported.
    variables = {"HOME": os.getcwd()} | ({} if spec.compute else {"JAX_PLATFORMS": "cpu"})
    # Imports make millions of objects and little garbage, so collecting only costs time.
    code = f"import gc, os; gc.disable(); import {', '.join(modules)}; os._exit(0)"
    return run_python("-c", code, variables=variables)


def judge_import(spec: Spec, module: str, worker: Exit) -> CheckResult:
    if worker.code == 0:
        return CheckResult("passed", f"{module} imports")
    no_gpu = not spec.compute and NO_GPU.search(worker.cause)
    if not worker.loader_error and (no_gpu or (spec.on_gpu and GPU_TAKEN.search(worker.cause))):
        return CheckResult("warning", f"{module} needs a usable GPU to import: {worker.cause}")
    if module == "tensorflow_text" and spec.tensorflow_from_source:
        # AMD's own image has this fault, and trains on synthetic and Grain data all the same.
        return CheckResult("warning", f"tensorflow_text does not load beside this TensorFlow: {worker.cause}")
    return CheckResult("failed", worker.cause)


def judge_data_worker(spec: Spec, worker: Exit) -> CheckResult:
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
