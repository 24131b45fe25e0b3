"""Times `report` on large logs, and shows its peak memory: benchmarks/run report [MEGABYTES]

The logs are written to the temporary folder. Needs GNU time.
"""

import gzip
import json
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
CONSOLE = ROOT / "tests" / "data" / "explain" / "primus-gpu-job-on-cpu.log.gz"


def write_log(path, size, between):
    """Step lines with `between` after each. Gives the number of steps."""
    rng, step = random.Random(0), 0
    with path.open("wb") as file:
        while file.tell() < size:
            seconds = 2 + rng.random() / 10
            line = (
                f"I0706 16:50:26.230209 140110937163584 metric_logger.py:214] completed step: {step}, "
                f"seconds: {seconds:.3f}, TFLOP/s/device: {1000 / seconds:.3f}, "
                f"Tokens/s/device: {32768 / seconds:.3f}, total_weights: 6965, "
                f"loss: {2 + 500 / (50 + step):.3f}, lm_loss: 0.000, perplexity: 2.000\n"
            )
            file.write(line.encode() + between)
            step += 1
    return step


def main():
    size = int(sys.argv[1] if sys.argv[1:] else 1000) * 1_000_000
    lines = gzip.decompress(CONSOLE.read_bytes()).splitlines(keepends=True)
    chatter = b"".join(line for line in lines if b"completed step" not in line and b"Backend" not in line)
    env = os.environ | {"PYTHONPATH": str(ROOT / "installer")}
    for name, between in (("Primus's coloured console", chatter), ("nothing but step lines", b"")):
        with tempfile.TemporaryDirectory() as folder:
            log = Path(folder, "run.log")
            steps = write_log(log, size, between)
            command = [sys.executable, "-m", "rocm_jax_install", "report", log, "--out", folder, "--json"]
            done = subprocess.run(
                ["time", "--format=%U %M", *command], env=env, capture_output=True, text=True
            )
            assert json.loads(done.stdout)["sweeps"][0]["steps"] == steps, done
            seconds, kibibytes = done.stderr.split()[-2:]
            print(f"{name}: {steps} steps, {seconds} s of CPU, {int(kibibytes) * 1024 / 1e6:.0f} MB")


if __name__ == "__main__":
    main()
