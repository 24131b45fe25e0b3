"""transformers on torch, as the independent judge of what a run computes. It has a venv of its own."""

import hashlib
import os
import subprocess
import sys
from pathlib import Path

import filelock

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
