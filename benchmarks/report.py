"""Times `explain` and `report` on large logs of healthy jobs: benchmarks/run report [MEGABYTES [ROUNDS]]

The logs are written to the temporary folder, and read from the page cache. Needs GNU time.
"""

import gzip
import json
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

ROOT = Path(__file__).resolve().parent.parent
CONSOLE = ROOT / "tests" / "data" / "explain" / "primus-gpu-job-on-cpu.log.gz"


def write_log(path, size, between=b"", labels=("",)):
    """Each step's line once for each label, and then `between`. Gives the number of steps."""
    rng, step = random.Random(0), 0
    with path.open("wb") as file:
        while file.tell() < size:
            seconds, loss = 2 + rng.random() * 2, 2 + 500 / (50 + step) + rng.random() / 2
            line = (
                f"I0706 16:50:26.230209 140110937163584 metric_logger.py:214] completed step: {step}, "
                f"seconds: {seconds:.3f}, TFLOP/s/device: {3000 / seconds:.3f}, "
                f"Tokens/s/device: {32768 / seconds:.3f}, total_weights: 6965, "
                f"loss: {loss:.3f}, lm_loss: {loss:.3f}, perplexity: {2.718**loss:.3f}\n"
            )
            file.write("".join(label + line for label in rng.sample(labels, len(labels))).encode() + between)
            step += 1
    return step


def console(folder, size):
    lines = gzip.decompress(CONSOLE.read_bytes()).splitlines(keepends=True)
    chatter = b"".join(line for line in lines if b"completed step" not in line and b"Backend" not in line)
    return write_log(folder / "run.log", size, between=chatter)


def one_rank(folder, size):
    return write_log(folder / "run.log", size)


def labelled_ranks(folder, size):
    return write_log(folder / "run.log", size, labels=[f"{rank:3}: " for rank in range(256)])


def unlabelled_ranks(folder, size):
    return write_log(folder / "run.log", size, labels=[""] * 64)


def folder_of_ranks(folder, size):
    steps = write_log(folder / "rank-0.log", size // 256)
    for rank in range(1, 256):
        (folder / f"rank-{rank}.log").write_bytes((folder / "rank-0.log").read_bytes())
    return steps


KINDS = {
    "Primus's coloured console": console,
    "256 ranks in one log, labelled": labelled_ranks,
    "64 ranks in one log, unlabelled": unlabelled_ranks,
    "a folder of 256 ranks' logs": folder_of_ranks,
    "millions of steps of one rank": one_rank,
}


def timed(*arguments):
    """The command's JSON, its seconds on the clock and on the processor, and its peak memory in MB."""
    command = ["time", "--format=%e %U %S %M", sys.executable, "-m", "rocm_jax_install", *arguments, "--json"]
    env = os.environ | {"PYTHONPATH": str(ROOT / "installer")}
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    clock, user, system, kibibytes = map(float, done.stderr.split()[-4:])
    return json.loads(done.stdout), clock, user + system, kibibytes * 1024 / 1e6


def describe(rounds):
    _, clock, processor, megabytes = zip(*rounds, strict=True)
    return f"{median(clock):.1f} s ({median(processor):.1f} on the processor), {max(megabytes):.0f} MB"


def main(megabytes=1000, rounds=3):
    for name, write in KINDS.items():
        with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as out:
            steps = write(Path(folder), megabytes * 1_000_000)
            logs = sorted(Path(folder).iterdir())
            source = folder if len(logs) > 1 else logs[0]
            explained = [timed("explain", source) for _ in range(rounds)]
            reported = [timed("report", source, "--out", out) for _ in range(rounds)]
            assert explained[0][0]["last_step"] == steps - 1, explained[0][0]
            assert reported[0][0]["sweeps"][0]["steps"] == steps, reported[0][0]
            print(
                f"{name}, {steps:,} steps: explain {describe(explained)}; report {describe(reported)}",
                flush=True,
            )


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
