"""The order of the checks."""

import importlib
import importlib.util
import os
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from .compiling import compile_in_child, report_outcomes
from .imports import check_command, check_imports, check_xla_flags
from .libraries import check_libraries, check_plugin, plugin_compilers
from .report import CheckResult, GpusUnavailable, Report
from .spec import Spec, read_spec

# These bring TensorFlow, whose clash with ROCm has a check of its own and must not end the probe.
KEPT_OUT_OF_PROCESS = ("tensorflow", "maxtext")


def main(arguments: list[str]) -> None:
    match arguments:
        case ["--rank", spec_path, result] if (spec := read_spec(Path(spec_path))).distributed:
            set_variables(spec)
            from .distributed import run_rank

            run_rank(spec, spec.distributed, Path(result))
        case ["--screen", spec_path, results]:
            set_variables(spec := read_spec(Path(spec_path)))
            from .screening import screen

            write_report(screen, spec, Path(results))
        case ["--compile", spec_path, results]:
            from .compile_programs import compile_all

            with open(results, "w", encoding="utf-8") as file:
                compile_all(read_spec(Path(spec_path)), Report(file))
        case [spec_path, results]:
            set_variables(spec := read_spec(Path(spec_path)))
            write_report(run_checks, spec, Path(results))
        case _:
            sys.exit("usage: python FOLDER SPEC.json RESULTS.jsonl")


def set_variables(spec: Spec) -> None:
    # The node may be shared, and a kernel from a cache would not show that the compiler works.
    os.environ.update(XLA_PYTHON_CLIENT_PREALLOCATE="false", JAX_ENABLE_COMPILATION_CACHE="false")
    # Without these, JAX and MaxText look for a cloud's metadata server.
    os.environ["DECOUPLE_GCLOUD"] = "TRUE"
    os.environ["JAX_PLATFORMS"] = os.environ.get("JAX_PLATFORMS") or spec.jax_platforms


def write_report(check: Callable[[Spec, Report], None], spec: Spec, results: Path) -> None:
    with results.open("w", encoding="utf-8") as file:
        report = Report(file)
        check(spec, report)
        report.finish()


def run_checks(spec: Spec, report: Report) -> None:
    with ThreadPoolExecutor() as pool:
        # The imports end with one long one, which leaves a processor free for this.
        compiled = pool.submit(compile_in_child, spec) if spec.compile_for else None
        imported = check_imports(spec, report)
    for stage, command in spec.commands.items():
        report.check(f"check {stage}", partial(check_command, command))
    jax_starts = "jax" in imported or "jax" not in spec.imports
    if jax_starts and os.environ.get("XLA_FLAGS") and importlib.util.find_spec("jax"):
        jax_starts = report.check("xla flags", check_xla_flags).status == "passed"

    if not spec.compute:
        os.environ["JAX_PLATFORMS"] = "cpu"
    if jax_starts and (spec.rocm_roots or spec.rccl):
        load_together(imported, report)
    if jax_starts and spec.rocm_roots and plugin_compilers():
        report.check("plugin libraries", partial(check_plugin, spec))
    check_libraries(spec, report)
    if compiled:
        report_outcomes(compiled.result(), report)

    if not spec.compute:
        report.skip("compute", "no kernel ran: there is no usable GPU here, or jax is not installed")
    elif not jax_starts:
        report.skip("compute", "no kernel ran: jax does not start")
    else:
        # Imported here because it needs jax and numpy.
        from .compute import check_compute

        try:
            check_compute(spec, report)
        except GpusUnavailable as error:
            report.skip("compute", f"the GPUs are busy or not ours to open: {error}")


def load_together(modules: list[str], report: Report) -> None:
    """Load the stack's libraries into this process, as a training job has them."""

    def load() -> CheckResult:
        wanted = [module for module in modules if not module.startswith(KEPT_OUT_OF_PROCESS)]
        for module in wanted:
            importlib.import_module(module)
        return CheckResult("passed", f"imported into one process: {', '.join(wanted) or 'nothing'}")

    report.check("imports together", load)
