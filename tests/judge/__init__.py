"""transformers on torch, as the independent judge of what a run computes. It has a venv of its own."""

import hashlib
import json
import os
import subprocess
import sys
from pathlib import Path

import filelock

import cli

HERE = Path(__file__).parent
REQUIREMENTS = HERE / "requirements.txt"


def python():
    """Made once for each version of the requirements. pip's own settings can offer it torch's CPU build."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "rocm-jax-install"
    venv = cache / f"judge-{hashlib.sha256(REQUIREMENTS.read_bytes()).hexdigest()[:12]}"
    cache.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(f"{venv}.lock"):
        if not (venv / "done").exists():
            subprocess.run([sys.executable, "-m", "venv", "--clear", "--without-pip", venv], check=True)
            pip = [sys.executable, "-m", "pip", "--python", venv / "bin/python", "install", "--quiet"]
            subprocess.run([*pip, "--no-compile", "--no-cache-dir", "-r", REQUIREMENTS], check=True)
            (venv / "done").touch()
    return venv / "bin/python"


def run(interpreter, script, *arguments):
    """What a script of this folder prints as its last line, in JSON."""
    env = cli.environment({"JAX_PLATFORMS": "cpu", "HF_HUB_OFFLINE": "1"})
    command = [interpreter, HERE / script, *map(str, arguments)]
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    return json.loads(done.stdout.splitlines()[-1])


def ask(*questions):
    """The answer of `verdicts.py` to each (function, argument...)."""
    return run(python(), "verdicts.py", json.dumps(questions, default=str))
