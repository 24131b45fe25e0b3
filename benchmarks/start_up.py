"""What a job asks of the prefix's file system, and its time to the first step.

Usage: benchmarks/run start_up PREFIX calls|times [OLDER_CHECKOUT]
"""

import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import cli

CALLS = "%file,read,pread64,getdents64,fstat,mmap,lseek,close"


def train(program, prefix, *options):
    return [program, "train", "llama2-7b", "--tiny", "--prefix", prefix, *options]


def calls(command, prefix, env, folder):
    """The system calls of all its processes that name a path in the prefix, or a file that is open there."""
    trace = ["strace", "--follow-forks", "--seccomp-bpf", "--decode-fds=path", "--string-limit=0"]
    trace += [f"--trace={CALLS}", f"--output={folder}/trace"]
    subprocess.run([*trace, *command], env=env, cwd=folder, check=True, capture_output=True)
    with open(f"{folder}/trace", errors="replace") as lines:
        return sum(f"{prefix}/" in line and "resumed>" not in line for line in lines)


def first_step(command, env, folder):
    started, seconds = time.monotonic(), None
    with subprocess.Popen(command, env=env, cwd=folder, stderr=subprocess.PIPE, text=True) as child:
        for line in child.stderr:
            if seconds is None and re.match(r"step +\d", line):
                seconds = time.monotonic() - started
    assert child.returncode == 0
    return seconds


def main(prefix, what, older=None):
    prefix, ours = Path(prefix).resolve(), cli.ROOT / "rocm-jax-install"
    commands = {"older": train(Path(older, "rocm-jax-install"), prefix)} if older else {}
    commands |= {
        "ours": train(ours, prefix),
        "ours, --no-validate": train(ours, prefix, "--no-validate"),
        "ours, --no-validate --node-local": train(ours, prefix, "--no-validate", "--node-local"),
    }
    with tempfile.TemporaryDirectory(prefix="rji-start-") as folder:
        env = cli.environment({"SRC_DIR": folder})
        # Fills the compilation cache, and makes the node's copy.
        first_step(train(ours, prefix, "--no-validate", "--node-local"), env, folder)
        for label, command in commands.items():
            if what == "calls":
                print(f"{label}: {calls(command, prefix, env, folder)} calls", flush=True)
            else:
                print(f"{label}: {first_step(command, env, folder):.1f} s", flush=True)


main(*sys.argv[1:])
