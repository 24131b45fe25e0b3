"""A whole ROCm install, with a throttled server and slow stand-in builds, against its critical path."""

import shutil
import time

from measure import report

from sites import Site
from standins import TARBALL, Server

TARBALL_SECONDS = 25
BUILD_SECONDS = {"tensorflow": 25, "te": 15, "rccl": 10}
# TensorFlow builds while ROCm downloads. The other two need ROCm, and compiles take turns.
CRITICAL_PATH = (
    max(TARBALL_SECONDS, BUILD_SECONDS["tensorflow"]) + BUILD_SECONDS["te"] + BUILD_SECONDS["rccl"]
)


def one_round(world, folder):
    with Server(world) as server, Server(world) as slow, Site(world, server, folder) as site:
        slow.throttle(world.path(TARBALL.format(family="gfx94X-dcgpu")).stat().st_size / TARBALL_SECONDS)
        tarballs = TARBALL.rpartition("/")[0]
        for name, seconds in BUILD_SECONDS.items():
            site.control.set(name, f"sleep {seconds}")
        started = time.monotonic()
        site.install("all", "--force-source", "--mirror", f"{tarballs}={slow.local(tarballs)}")
        seconds = time.monotonic() - started
    shutil.rmtree(folder)
    return seconds


def compare(world, folder, payloads, rounds):
    times = [one_round(world, folder / "site") for _ in range(rounds)]
    report(
        "A whole ROCm install",
        ("ours", times),
        ("its critical path", [CRITICAL_PATH] * rounds),
        "1.15x or less",
    )
