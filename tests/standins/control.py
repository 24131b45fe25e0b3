"""Watches and steers the stand-in builds that run anywhere below a folder."""

import json
import os
import signal
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

BUILDS = ("tensorflow", "te", "te_sdist", "rccl", "turbo", "ucx", "openmpi")


@dataclass(frozen=True)
class Build:
    name: str
    argv: list[str]
    environment: dict[str, str]
    cwd: str
    pid: int
    started: float
    found_partial_object: bool


def is_running(pid):
    """A zombie counts as ended: in a container, nothing may reap an orphan."""
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


class Control:
    """Creates `folder/standin-control`. As a context manager, it ends what the builds left running."""

    def __init__(self, folder):
        self.folder = Path(folder).resolve() / "standin-control"
        self.folder.mkdir(parents=True, exist_ok=True)
        self.log = self.folder / "builds.jsonl"
        self.log.touch()
        # Builds may run as another user.
        self.folder.chmod(0o777)
        self.log.chmod(0o666)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        for path in self.folder.glob("*.pid"):
            pid = int(path.read_text())
            with suppress(OSError):
                # The id may have gone to another process since.
                if Path(os.readlink(f"/proc/{pid}/cwd")).is_relative_to(self.folder.parent):
                    os.kill(pid, signal.SIGKILL)

    def set(self, name, action):
        """Make a build `fail`, `oom`, `sleep N`, `wait` or `hang`, until `clear`."""
        if name not in BUILDS or action.split()[0] not in ("fail", "oom", "sleep", "wait", "hang"):
            raise ValueError(f"cannot make {name!r} {action!r}")
        (self.folder / name).write_text(action)

    def clear(self, name):
        (self.folder / name).unlink(missing_ok=True)

    def builds(self, name=None):
        builds = [Build(**json.loads(line)) for line in self.log.read_text().splitlines()]
        return [build for build in builds if name in (None, build.name)]

    def names(self):
        return [build.name for build in self.builds()]

    def pid(self, name, timeout=60):
        """Wait for a hanging build's `NAME` or `NAME-child`, or for `bazel-server`."""
        path, deadline = self.folder / f"{name}.pid", time.monotonic() + timeout
        while not path.exists():
            if time.monotonic() > deadline:
                raise TimeoutError(f"{name} did not start within {timeout} s")
            time.sleep(0.02)
        return int(path.read_text())
