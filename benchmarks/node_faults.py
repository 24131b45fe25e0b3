"""Gives real MaxText on Slurm 20 faults, each at a random moment on a random node, and 10 healthy runs.

Usage: benchmarks/run node_faults PREFIX [SEED]

PREFIX holds the cpu release. It needs root, 16 GB, and the programs of the tests' cluster.
"""

import random
import re
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from clusters import Lab
from faulty_runs import FaultyRun

NODES = ("node1", "node2", "node4")
FAULTS = ["stopped"] * 5 + ["stuck"] * 3 + ["stuck-in-c"] * 2 + ["wrong"] * 5 + ["slow"] * 5
HEALTHY = ["none"] * 5 + ["slow-save"] * 5
SLOW_SAVE_SECONDS = 240
# Runs that only wait may overlap. One at a time gets the processors.
PROCESSORS = threading.Lock()


def screened(run, kind, node, count):
    """Without a spare, a slow node is named in a warning, and the training starts."""
    with PROCESSORS:
        started, running = time.monotonic(), run.start(f"{node}:{kind}", nodes=count)
        found = running.wait_for(lambda: re.search(r"(wait for r|error: R)ank \d \((\w+)\)", running.output))
        seconds = time.monotonic() - started
        running.kill9()
    return found[2], seconds, running.output


def trained(run, kind, node, count, chance):
    steps = 60 if kind in HEALTHY else 100_000
    words = [f"steps={steps}", "enable_checkpointing=true", "checkpoint_period=10"]
    words.append(f"async_checkpointing={chance.choice(['true', 'false'])}")
    with PROCESSORS:
        running = run.start(f"{node}:{kind}", *words, nodes=count, seconds=SLOW_SAVE_SECONDS)
        step = chance.randrange(5, 40)
        running.wait_for(lambda: run.steps >= step)
        time.sleep(chance.random() / 10)
        run.stop_rank(NODES.index(node)) if kind == "stopped" else run.trigger.touch()
        started = time.monotonic()
    code = running.wait()
    assert bool(code) == (run.attempts[0]["ending"] != "finished")
    named = run.named or ("an alarm" if code or "warning" in running.output else None)
    return named, time.monotonic() - started, running.output


def trial(prefix, seed, kind):
    chance = random.Random(seed)
    count = chance.choice([2, 3])
    # Only the first rank finishes a save.
    node = NODES[0] if kind == "slow-save" else chance.choice(NODES[:count])
    with tempfile.TemporaryDirectory(prefix="rji-faults-") as folder, Lab(Path(folder)) as lab:
        run = FaultyRun(lab, prefix)
        if kind in ("wrong", "slow"):
            named, seconds, output = screened(run, kind, node, count)
        else:
            named, seconds, output = trained(run, kind, node, count, chance)
    is_right = named == (None if kind in HEALTHY else node)
    screen = re.search(r"screen: .* done in (.*)", output)[1]
    print(f"| {kind} | {node} of {count} | {named} | {seconds:.0f} s | {screen} |", flush=True)
    if not is_right:
        print(output, file=sys.stderr)
    return is_right


def main(prefix, seed=0):
    kinds = FAULTS + HEALTHY
    random.Random(int(seed)).shuffle(kinds)
    print("| Fault | On | Named | After | The screen took |\n|---|---|---|---|---|")
    with ThreadPoolExecutor(5) as pool:
        trials = [
            pool.submit(trial, Path(prefix).resolve(), f"{seed} {n}", kind) for n, kind in enumerate(kinds)
        ]
    right = [kind for kind, each in zip(kinds, trials, strict=True) if each.result()]
    named, quiet = (sum(kind in group for kind in right) for group in (FAULTS, HEALTHY))
    print(
        f"\nThe right node in {named} of {len(FAULTS)}; no alarm in {quiet} of {len(HEALTHY)} healthy runs."
    )


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]) if sys.argv[1:] else __doc__)
