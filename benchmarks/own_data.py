"""Times the checks before a training, and the copy of a corpus and of one ten times its size.

Usage: benchmarks/run own_data PREFIX [MEGABYTES]

PREFIX holds the cpu release. Times are of whole commands. Memory is the peak of the largest process.
"""

import json
import os
import pydoc_data.topics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import cli

ROWS = "".join(json.dumps({"text": text}) + "\n" for text in pydoc_data.topics.topics.values())


def measure(name, *arguments, expect=0):
    started = time.monotonic()
    child = subprocess.Popen([*cli.PROGRAM, *arguments], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(child.pid, 0)
    assert os.waitstatus_to_exitcode(status) == expect, arguments
    # A dry run does not wait for MaxText's process, so that one's memory would be missing.
    memory = "" if "--dry-run" in arguments else f"{usage.ru_maxrss / 1000:.0f} MB"
    print(f"| {name} | {time.monotonic() - started:.1f} s | {memory} |", flush=True)


def main(prefix, megabytes=50):
    train = ["train", "llama2-7b", "--tiny", f"--prefix={Path(prefix).resolve()}"]
    print("| Command | Time | Memory |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        Path("small.jsonl").write_text(ROWS)
        measure("Refusing `stepz=3`", *train, "stepz=3", expect=2)
        own = ["--data=small.jsonl", "--tokenizer=openai-community/gpt2", "--dry-run"]
        measure("All checks, with data and a tokenizer from the Hub", *train, *own)
        for size in (int(megabytes), 10 * int(megabytes)):
            with Path("large.jsonl").open("w") as file:
                file.writelines([ROWS] * (size * 10**6 // len(ROWS)))
            # Without MaxText's validation, whose memory would hide the copy's.
            copy = [
                "--data=large.jsonl",
                "--tokenizer=tokenizer.llama2",
                "--no-validate",
                "--nodes=1",
                "--sbatch",
            ]
            measure(f"Copying {size} MB of JSON Lines", *train, *copy, f"--output={size}")


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]) if sys.argv[1:] else __doc__)
