"""Kills an upgrade at random moments, many times over: benchmarks/run kills [--kills 200] [--seed 1]"""

import argparse
import tempfile
from pathlib import Path

from faults import kill_loop
from faults.trial import clean_fingerprint
from sites import Site
from standins import Server, World

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--kills", type=int, default=200)
parser.add_argument("--seed", type=int, default=1)
options = parser.parse_args()

with tempfile.TemporaryDirectory(prefix="rji-kills-") as name:
    folder = Path(name)
    world = World.build(folder / "world")
    expected = {
        release: clean_fingerprint(world, folder / release, ["all"], release, "gfx942")
        for release in kill_loop.RELEASES
    }
    with Server(world) as server, Site(world, server, folder / "site") as site:
        outcomes = kill_loop.run(
            site,
            expected,
            kills=options.kills,
            seed=options.seed,
            report=lambda so_far: print(dict(so_far), flush=True),
        )
print(
    f"{options.kills} kills: {outcomes['old']} left the old environment and {outcomes['new']} the new. "
    f"{outcomes['finished first']} more upgrades finished before their kill."
)
