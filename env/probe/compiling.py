"""With no GPU, the plugin still compiles. A failure only warns, as the missing device may be its cause."""

import json
import subprocess
import tempfile
from functools import partial
from pathlib import Path

from .child import run_python
from .report import CheckResult, Report
from .spec import Spec

PROGRAMS = ("gemm", "attention", "sharded step")
LONGEST_SECONDS = 300


def check_name(program: str, arch: str) -> str:
    return f"compile {program} for {arch}"


def compile_in_child(spec: Spec) -> dict[str, CheckResult]:
    """Each check's outcome. LLVM ends its process on an error, so this one must not be the probe's."""
    with tempfile.NamedTemporaryFile("r", encoding="utf-8", dir=Path.cwd()) as results:
        arguments = (str(Path(__file__).with_name("__main__.py")), "--compile", str(spec.path), results.name)
        try:
            cause = run_python(*arguments, variables={"JAX_PLATFORMS": "cpu"}, timeout=LONGEST_SECONDS).cause
        except subprocess.TimeoutExpired:
            cause = f"it took more than {LONGEST_SECONDS} s"
        lines = [json.loads(line) for line in results if line.endswith("\n")]
    finished = {line["name"]: line for line in lines if "status" in line}
    outcomes = {}
    for name in (check_name(program, target.arch) for target in spec.compile_for for program in PROGRAMS):
        line = finished.get(name, {"status": "failed", "detail": cause})
        if line["status"] == "passed":
            outcomes[name] = CheckResult("passed", line["detail"])
        else:
            outcomes[name] = CheckResult("warning", f"it did not compile without a GPU: {line['detail']}")
    return outcomes


def report_outcomes(outcomes: dict[str, CheckResult], report: Report) -> None:
    for name in outcomes:
        report.check(name, partial(outcomes.__getitem__, name))
