"""Times `explain` beside `grep -c` on large logs of several kinds: benchmarks/run explain [MEGABYTES]

Each log ends with one real error, which must be found. The logs are written to the temporary folder.
"""

import gzip
import json
import os
import random
import shutil
import string
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
SAMPLES = ROOT / "tests" / "data" / "explain"
ERROR = "\n3: ImportError: librccl.so.1: cannot open shared object file: No such file or directory\n"
STEP = (
    "{rank}: I1225 08:21:07.225082 140508309056384 metric_logger.py:207] completed step: {step}, "
    "seconds: 0.{step}, TFLOP/s/device: 512.3, Tokens/s/device: 5.707, total_weights: 256, loss: 6.131\n"
)
TRACEBACK = 'Traceback (most recent call last):\n  File "a.py", line 1, in f\n    g()\nKeyError: 1\n'
GREP = [
    "--count",
    "--fixed-strings",
    "-e",
    "Traceback",
    "-e",
    "RESOURCE_EXHAUSTED",
    "-e",
    "cannot open shared",
]


def random_words():
    rng = random.Random(0)
    words = ["".join(rng.choices(string.ascii_lowercase, k=rng.randint(2, 10))) for _ in range(50_000)]
    return "".join(" ".join(rng.choices(words, k=14)) + "\n" for _ in range(200_000))


def sample(name):
    return gzip.decompress((SAMPLES / f"{name}.log.gz").read_bytes()).decode()


def kinds():
    """The name, the text that opens each file, the text that repeats, the encoding and the file names."""
    steps = "".join(STEP.format(rank=number % 64, step=number // 64) for number in range(10_000))
    ranks = [f"rank-{rank}.log" for rank in range(256)]
    yield "step lines of 64 ranks", "", steps, "utf-8", ["a.log"]
    yield "the same, in UTF-16", "", steps, "utf-16-le", ["a.log"]
    yield "the same, in gzip", "", steps, "utf-8", ["a.log.gz"]
    yield "a folder of 256 ranks' logs", sample("maxtext-healthy"), steps, "utf-8", ranks
    yield "Primus's coloured console", "", sample("primus-gpu-job-on-cpu"), "utf-8", ["a.log"]
    yield "nothing but errors", "", (ERROR + TRACEBACK) * 5000, "utf-8", ["a.log"]
    yield "one line", "", "x" * 1_000_000, "utf-8", ["a.log"]
    yield "random words", "", random_words(), "utf-8", ["a.log"]


def timed(command, **options):
    """Seconds on the clock and on the processor, and megabytes, of a whole command; and what it printed."""
    done = subprocess.run(
        ["time", "--format=%e %U %S %M", *command], capture_output=True, text=True, **options
    )
    clock, user, system, kilobytes = map(float, done.stderr.split()[-4:])
    return clock, user + system, kilobytes / 1000, done.stdout


def measure(folder):
    logs = sorted(folder.iterdir())
    grep_clock, grep_processor, _, _ = timed(["zgrep" if logs[0].suffix == ".gz" else "grep", *GREP, *logs])
    command = [sys.executable, "-m", "rocm_jax_install", "explain", "--json", folder]
    clock, processor, megabytes, printed = timed(
        command, env=os.environ | {"PYTHONPATH": str(ROOT / "installer")}
    )
    assert json.loads(printed)["findings"][0]["id"] == "rocm-library-missing", printed
    return f"{clock:7.1f} {grep_clock:5.1f} {processor:11.1f} {grep_processor:5.1f} {megabytes:6.0f}"


def main():
    size = int(sys.argv[1] if sys.argv[1:] else 1000) * 1_000_000
    print(f"{'':28}    clock, s     processor, s\n{'':28} explain  grep     explain  grep     MB")
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "logs")
        for kind, opening, text, encoding, names in kinds():
            folder.mkdir()
            data = text.encode(encoding)
            for name in names:
                path = folder / name
                with gzip.open(path, "wb", 1) if name.endswith(".gz") else path.open("wb") as file:
                    file.write(opening.encode(encoding))
                    for _ in range(max(1, round(size / len(names) / len(data)))):
                        file.write(data)
                    file.write(ERROR.encode(encoding))
            print(f"{kind:28} {measure(folder)}", flush=True)
            shutil.rmtree(folder)


if __name__ == "__main__":
    main()
