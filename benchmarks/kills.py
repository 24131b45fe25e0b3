"""Kills upgrades at random moments, many times over: benchmarks/run kills [--kills 200] [--seed 1]"""

import argparse
import collections
import multiprocessing
import tempfile
from pathlib import Path

from faults import kill_loop
from faults.trial import clean_fingerprint
from sites import Site
from standins import Server, World

WORKERS = 2


def loop(folder, expected, kills, seed):
    def report(so_far):
        print(f"seed {seed}: {dict(so_far)}", flush=True)

    world = World.open(folder / "world")
    with Server(world) as server, Site(world, server, folder / f"site-{seed}") as site:
        return kill_loop.run(site, expected, kills=kills, seed=seed, report=report)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="rji-kills-") as name, multiprocessing.Pool(WORKERS) as pool:
        folder, share = Path(name), -(-options.kills // WORKERS)
        world = World.build(folder / "world")
        expected = {
            release: clean_fingerprint(world, folder / release, ["all"], release, "gfx942")
            for release in kill_loop.RELEASES
        }
        loops = [(folder, expected, share, options.seed + number) for number in range(WORKERS)]
        outcomes = sum(pool.starmap(loop, loops, chunksize=1), collections.Counter())
    old, new = outcomes["old"], outcomes["new"]
    print(f"{old + new} kills: {old} left the old environment and {new} the new one, whole.")
    print(f"{outcomes['finished first']} more upgrades finished before their kill.")


if __name__ == "__main__":
    main()
