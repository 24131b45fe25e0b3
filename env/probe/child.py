"""Fresh interpreters, for the checks that can end in a signal rather than an exception."""

import os
import re
import signal
import subprocess
import sys
from dataclasses import dataclass

# The loader's own words, which a wrapper often buries under an exception of its own.
LOADER_ERROR = re.compile(
    r"\S+: cannot open shared object file|\S+ version `[^']+' not found|\S+ undefined symbol: \S+"
)
FATAL_LOG_LINE = re.compile(r"^F\d{4} [^\]]*\] (.*)", re.MULTILINE)
EXCEPTION_LINE = re.compile(r"^[\w.]*(?:Error|Exception)\b.*", re.MULTILINE)


@dataclass(frozen=True)
class Exit:
    code: int
    output: str

    @property
    def loader_error(self) -> str | None:
        # Before the traceback come harmless notes on optional libraries, such as TensorFlow's on CUDA.
        found = LOADER_ERROR.search(self.output, max(self.output.find("Traceback (most recent"), 0))
        return found[0] if found and self.code > 0 else None

    @property
    def cause(self) -> str:
        """Why the process failed, in one line."""
        lines = (
            FATAL_LOG_LINE.findall(self.output)[:1]
            or EXCEPTION_LINE.findall(self.output)
            or self.output.strip().splitlines()
        )
        last: str = lines[-1] if lines else "no message"
        if self.code < 0:
            return f"killed by signal {-self.code} ({signal.strsignal(-self.code)}): {last}"
        if self.loader_error and self.loader_error not in last:
            return f"{self.loader_error}; then {last}"
        return last


def run_python(*arguments: str, variables: dict[str, str], timeout: float | None = None) -> Exit:
    return run([sys.executable, *arguments], variables, timeout)


def run(command: list[str], variables: dict[str, str], timeout: float | None = None) -> Exit:
    """The output of a failure goes on to the probe's own log."""
    done = subprocess.run(
        command,
        env=os.environ | variables,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        timeout=timeout,
    )
    if done.returncode:
        print(done.stdout, file=sys.stderr, flush=True)
    return Exit(done.returncode, done.stdout)
