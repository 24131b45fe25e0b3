"""Runs the real command line, in a shell with nothing of the developer's in it."""

import json
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
DATA = ROOT / "tests" / "data"
PROGRAM = [
    sys.executable,
    "-I",
    "-c",
    "import sys; sys.path.insert(0, sys.argv.pop(1)); from rocm_jax_install.cli import main; main()",
    str(ROOT / "installer"),
]
_KEPT = ("PATH", "HOME", "LANG", "SSL_CERT_FILE", "PYENV_ROOT", "PIP_INDEX_URL", "UV_DEFAULT_INDEX")
_KEPT += ("http_proxy", "https_proxy", "no_proxy", "HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY")


def environment(extra=None):
    """A value of None removes the variable."""
    env = {name: os.environ[name] for name in _KEPT if name in os.environ}
    env |= {"DECOUPLE_GCLOUD": "TRUE", **(extra or {})}
    return {name: str(value) for name, value in env.items() if value is not None}


class Result(subprocess.CompletedProcess):
    @property
    def json(self):
        return json.loads(self.stdout)


def run(*arguments, expect=0, env=None, wrapper=(), program=PROGRAM, **options):
    """Run the program, and assert its exit code (unless `expect` is None) and that it did not crash."""
    command = [*map(str, wrapper), *map(str, program), *map(str, arguments)]
    done = subprocess.run(command, env=environment(env), capture_output=True, text=True, **options)
    report = f"exit {done.returncode}\n{done.stdout}\n{done.stderr}"
    assert expect is None or done.returncode == expect, report
    assert "rocm_jax_install/cli.py" not in done.stderr, report
    return Result(command, done.returncode, done.stdout, done.stderr)
