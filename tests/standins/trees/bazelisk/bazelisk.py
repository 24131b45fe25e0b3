#!/usr/bin/env python3
"""Bazelisk @VERSION@ and the Bazel that it would fetch, as far as TensorFlow's wheel needs them."""

import argparse
import fcntl
import hashlib
import os
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

TARGET = "//tensorflow/tools/pip_package:wheel"
IDLE_SECONDS = 300


def parse_arguments():
    parser = argparse.ArgumentParser(prog="bazel", allow_abbrev=False)
    parser.add_argument("--output_user_root", type=Path, required=True)
    parser.add_argument("--max_idle_secs", type=int)
    for flag in "--batch", "--nohome_rc", "--nosystem_rc":
        parser.add_argument(flag, action="store_true")
    parser.add_argument("--host_jvm_args", action="append")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("shutdown")
    build = commands.add_parser("build", allow_abbrev=False)
    build.add_argument("target", choices=[TARGET])
    build.add_argument("--distdir", type=Path, action="append", default=[])
    build.add_argument("--jobs", type=int)
    build.add_argument("--verbose_failures", action="store_true")
    for flag in "--repo_env", "--local_resources", "--repository_cache", "--color", "--curses":
        build.add_argument(flag, action="append", default=[])
    return parser.parse_args()


def serve(base):
    """Hold the server's lock until the pid file says to stop."""
    pid_file = base / "server.pid.txt"
    deadline = time.monotonic() + IDLE_SECONDS
    with open(pid_file) as file:
        while time.monotonic() < deadline and os.pread(file.fileno(), 4, 0) != b"stop":
            time.sleep(0.05)


def start_server(base):
    with open(base / "server.pid.txt", "a") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return None
        lock.truncate(0)
        server = subprocess.Popen(
            [sys.executable, __file__, "--standin-server", base],
            start_new_session=True,
            stdin=lock,  # The server inherits the lock, and holds it until it dies.
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
        lock.write(str(server.pid))
    return server.pid


def stop_server(base):
    if (base / "server.pid.txt").exists():
        with open(base / "server.pid.txt", "w") as lock:
            print("stop", file=lock, flush=True)
            fcntl.flock(lock, fcntl.LOCK_EX)


def check_llvm(distdirs):
    pins = Path("third_party/xla/third_party/llvm/workspace.bzl").read_text()
    commit, wanted = (re.search(f'{name} = "(.*)"', pins)[1] for name in ("LLVM_COMMIT", "LLVM_SHA256"))
    archives = [path for folder in distdirs if (path := folder / f"{commit}.tar.gz").exists()]
    found = [hashlib.sha256(path.read_bytes()).hexdigest() for path in archives]
    if wanted not in found:
        reason = f"Checksum was {found[0]} but wanted {wanted}" if found else "GET returned 404 Not Found"
        sys.exit(f"ERROR: An error occurred during the fetch of repository 'llvm-raw': {reason}")


def build(options, base):
    sys.dont_write_bytecode = True
    sys.path.insert(0, os.getcwd())
    from standin_build import begin, require, write_pid

    external = base / "external/llvm-raw"
    if not external.exists():
        external.mkdir(parents=True)
        (external / "BUILD").touch(0o444)
        external.chmod(0o555)
    if not options.batch and (pid := start_server(base)):
        write_pid("bazel-server", pid)
    for setting in "WHEEL_NAME=tensorflow_cpu", "HERMETIC_PYTHON_VERSION=3.12":
        require(setting in options.repo_env, f"the stand-in builds only with --repo_env={setting}")
    for resource in options.local_resources:
        require(re.fullmatch(r"(memory|cpu)=(\d+|HOST_.*)", resource), f"bad --local_resources={resource}")
    check_llvm(options.distdir)
    (wheel,) = Path("tensorflow/tools/pip_package").glob("*.whl")
    output = base / "bin/tensorflow/tools/pip_package/wheel_house" / wheel.name
    output.parent.mkdir(parents=True, exist_ok=True)
    output.parent.chmod(0o755)
    output.unlink(missing_ok=True)
    Path("bazel-bin").unlink(missing_ok=True)
    Path("bazel-bin").symlink_to(base / "bin")
    begin("tensorflow", base, output, sys.argv)
    shutil.copy(wheel, output)
    output.chmod(0o555)
    output.parent.chmod(0o555)
    print("INFO: Build completed successfully, 2 total actions", file=sys.stderr)


def main():
    options = parse_arguments()
    if not os.environ.get("BAZELISK_HOME"):
        sys.exit("bazelisk: BAZELISK_HOME is not set, so Bazel would be downloaded into ~/.cache")
    Path(os.environ["BAZELISK_HOME"], "downloads").mkdir(parents=True, exist_ok=True)
    if not Path(".bazelversion").exists():
        sys.exit(f"ERROR: The '{options.command}' command is only supported from within a workspace")
    # As in Bazel, each workspace has its own server.
    base = options.output_user_root.absolute() / hashlib.md5(os.getcwdb()).hexdigest()
    if options.command == "shutdown":
        stop_server(base)
    else:
        build(options, base)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--standin-server"]:
        serve(Path(sys.argv[2]))
    else:
        main()
