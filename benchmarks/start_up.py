"""What a job asks of the prefix's file system, and its time to the first step.

Usage: benchmarks/run start_up PREFIX calls|times [OLDER_CHECKOUT]
       benchmarks/run start_up PREFIX slow      (as root, with bindfs)
"""

import contextlib
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import cli
from sites import wait_for

ROUNDS = 3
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


@contextlib.contextmanager
def slow_mount(prefix, folder):
    """Lay a FUSE file system over the prefix, which passes for NFS and takes 1 ms for each request."""
    source, delay = Path(__file__).with_name("slow_replies.c"), f"{folder}/delay.so"
    subprocess.run(["gcc", "-shared", "-fPIC", source, "-o", delay], check=True)
    command = ["bindfs", "-f", "--multithreaded", "-o", "nonempty,subtype=nfs", prefix, prefix]
    server = subprocess.Popen(command, env=os.environ | {"LD_PRELOAD": delay})
    try:
        wait_for(lambda: os.path.ismount(prefix), "the mount")
        started = time.monotonic()
        for number in range(1000):
            os.path.exists(f"{prefix}/absent-{number}")
        print(f"One operation takes {time.monotonic() - started:.2f} ms", flush=True)
        yield
    finally:
        subprocess.run(["umount", "--lazy", prefix])
        server.wait()


def show_times(commands, env, folder):
    seconds = {label: [] for label in commands}
    for _ in range(ROUNDS):
        for label, command in commands.items():
            seconds[label].append(first_step(command, env, folder))
    for label, each in seconds.items():
        print(f"{label}: {statistics.median(each):.1f} s ({min(each):.1f} to {max(each):.1f})", flush=True)


def main(prefix, what, older=None):
    prefix, ours = Path(prefix).resolve(), cli.ROOT / "rocm-jax-install"
    commands = {"older": train(Path(older, "rocm-jax-install"), prefix)} if older else {}
    commands |= {"ours": train(ours, prefix), "ours, --node-local": train(ours, prefix, "--node-local")}
    with tempfile.TemporaryDirectory(prefix="rji-start-") as folder:
        env = cli.environment({"SRC_DIR": folder})
        # Fills the compilation cache, and makes the node's copy.
        first_step(commands["ours, --node-local"], env, folder)
        if what == "calls":
            for label, command in commands.items():
                print(f"{label}: {calls(command, prefix, env, folder)} calls", flush=True)
        elif what == "times":
            show_times(commands, env, folder)
        else:
            show_times({"on the local disk": commands["ours"]}, env, folder)
            with slow_mount(prefix, folder):
                show_times({"slow": commands["ours"]}, env, folder)
                seconds = first_step(train(ours, prefix, "--no-node-local"), env, folder)
                print(f"slow, --no-node-local, once: {seconds:.1f} s")


main(*sys.argv[1:])
