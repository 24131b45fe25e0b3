"""Times `explain` on large logs of several kinds: benchmarks/run explain [MEGABYTES]

Each log ends with one real error, which must be found. The logs are written to the temporary folder.
"""

import gzip
import json
import os
import random
import string
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
SAMPLES = ROOT / "tests" / "data" / "explain"
ERROR = "\n3: ImportError: librccl.so.1: cannot open shared object file: No such file or directory\n"
STEP = (
    "{rank}: I1225 08:21:07.225082 140508309056384 metric_logger.py:207] completed step: {step}, "
    "seconds: 0.{step}, TFLOP/s/device: 512.3, Tokens/s/device: 5.707, total_weights: 256, loss: 6.131\n"
)
TRACEBACK = 'Traceback (most recent call last):\n  File "a.py", line 1, in f\n    g()\nKeyError: 1\n'


def random_words():
    """Twenty megabytes in which no line repeats: more than `explain` remembers."""
    rng = random.Random(0)
    words = ["".join(rng.choices(string.ascii_lowercase, k=rng.randint(2, 10))) for _ in range(50_000)]
    return "".join(" ".join(rng.choices(words, k=14)) + "\n" for _ in range(200_000))


def kinds():
    steps = "".join(STEP.format(rank=number % 64, step=number // 64) for number in range(10_000))
    primus = gzip.decompress((SAMPLES / "primus-gpu-job-on-cpu.log.gz").read_bytes()).decode()
    yield "step lines of 64 ranks", steps, "utf-8", open
    yield "the same, in UTF-16", steps, "utf-16-le", open
    yield "the same, in gzip", steps, "utf-8", partial(gzip.open, compresslevel=1)
    yield "Primus's coloured console", primus, "utf-8", open
    yield "nothing but errors", (ERROR + TRACEBACK) * 5000, "utf-8", open
    yield "one line", "x" * 1_000_000, "utf-8", open
    yield "random words", random_words(), "utf-8", open


def measure(log):
    """GNU time reports the memory: a child's own count starts from its parent's."""
    command = [sys.executable, "-m", "rocm_jax_install", "explain", "--json", log]
    env = os.environ | {"PYTHONPATH": str(ROOT / "installer")}
    started = time.monotonic()
    done = subprocess.run(["time", "--format=%M", *command], env=env, capture_output=True, text=True)
    seconds = time.monotonic() - started
    assert json.loads(done.stdout)["findings"][0]["id"] == "rocm-library-missing", done
    return seconds, int(done.stderr.split()[-1]) / 1000


def main():
    size = int(sys.argv[1] if sys.argv[1:] else 1000) * 1_000_000
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "log")
        for name, text, encoding, opener in kinds():
            data = text.encode(encoding)
            with opener(log, "wb") as file:
                for _ in range(-(-size // len(data))):
                    file.write(data)
                file.write(ERROR.encode(encoding))
            seconds, megabytes = measure(log)
            print(f"{name:28} {seconds:5.1f} s {megabytes:4.0f} MB", flush=True)


if __name__ == "__main__":
    main()
