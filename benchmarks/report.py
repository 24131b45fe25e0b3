"""Times `report` on large logs against `grep -c`, with its peak memory: benchmarks/run report [MEGABYTES]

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

ROUNDS = 5
ROOT = Path(__file__).resolve().parent.parent
CONSOLE = ROOT / "tests" / "data" / "explain" / "primus-gpu-job-on-cpu.log.gz"
GREP = ["grep", "-c", "-F", "-e", "Traceback", "-e", "RESOURCE_EXHAUSTED", "-e", "NCCL WARN"]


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


def folder_of_ranks(folder, size):
    steps = write_log(folder / "rank-0.log", size // 256)
    for rank in range(1, 256):
        (folder / f"rank-{rank}.log").write_bytes((folder / "rank-0.log").read_bytes())
    return steps


KINDS = {
    "Primus's coloured console": console,
    "step lines of one rank": one_rank,
    "step lines of 256 ranks in one log": labelled_ranks,
    "a folder of 256 ranks' logs": folder_of_ranks,
}


def timed(command):
    """The output, the seconds, and the peak memory in MB."""
    env = os.environ | {"PYTHONPATH": str(ROOT / "installer")}
    done = subprocess.run(["time", "--format=%e %M", *command], env=env, capture_output=True, text=True)
    seconds, kibibytes = map(float, done.stderr.split()[-2:])
    return done.stdout, seconds, kibibytes * 1024 / 1e6


def main():
    size = int(sys.argv[1] if sys.argv[1:] else 1000) * 1_000_000
    for name, write in KINDS.items():
        with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as out:
            steps = write(Path(folder), size)
            logs = sorted(Path(folder).iterdir())
            source = folder if len(logs) > 1 else logs[0]
            command = [sys.executable, "-m", "rocm_jax_install", "report", source, "--out", out, "--json"]
            rounds = []
            for _ in range(ROUNDS):
                _, floor, _ = timed([*GREP, *logs])
                output, seconds, megabytes = timed(command)
                assert json.loads(output)["sweeps"][0]["steps"] == steps, output
                rounds.append((seconds, floor, seconds / floor, megabytes))
            seconds, floors, ratios, megabytes = zip(*rounds, strict=True)
            print(
                f"{name}: {steps:,} steps, {median(seconds):.1f} s, {max(megabytes):.0f} MB; "
                f"grep {median(floors):.2f} s; "
                f"ratio {median(ratios):.1f} ({min(ratios):.1f} to {max(ratios):.1f})",
                flush=True,
            )


if __name__ == "__main__":
    main()
