"""The guide's steps and ours, on the same inputs, interleaved: benchmarks/run install [PART...]"""

import argparse
import os
import platform
import tempfile
from pathlib import Path

import critical_path
import python_stack
import system_stack
import tarball

from standins import World

PARTS = {
    "tarball": tarball.compare,
    "scale": tarball.scale,
    "python": python_stack.compare,
    "verified": python_stack.against_first_release,
    "system": system_stack.compare,
    "path": critical_path.compare,
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}; all by default")
parser.add_argument("--rounds", type=int, default=3)
parser.add_argument(
    "--payloads", type=Path, default=Path(tempfile.gettempdir(), "rji-payloads"), help="kept between runs"
)
options = parser.parse_args()
if unknown := set(options.parts) - PARTS.keys():
    parser.error(f"unknown part: {', '.join(unknown)}")

print(f"{len(os.sched_getaffinity(0))} cores, {platform.platform()}; median (range) of {options.rounds}")
options.payloads.mkdir(exist_ok=True)
with tempfile.TemporaryDirectory(prefix="rji-bench-") as name:
    world = World.build(Path(name, "world"))
    for part in options.parts or PARTS:
        Path(name, part).mkdir()
        PARTS[part](world, Path(name, part), options.payloads, options.rounds)
