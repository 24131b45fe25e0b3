"""Trains each model of AMD's benchmarking guide once with --tiny, and prints a Markdown table.

Usage: benchmarks/run tiny_models PREFIX [TRAIN-OPTION...]
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

INSTALLER = Path(__file__).resolve().parent.parent / "installer"


def train(*arguments: str) -> dict:
    command = [sys.executable, "-m", "rocm_jax_install", "train", *arguments, "--json"]
    done = subprocess.run(command, cwd=INSTALLER, stdout=subprocess.PIPE, text=True)
    return json.loads(done.stdout) if done.stdout else sys.exit(done.returncode)


def main(prefix: str, *options: str) -> int:
    where = f"--prefix={Path(prefix).resolve()}"
    failures = 0
    print("| Model | First loss | Last loss |\n|---|---|---|")
    for model in (each["name"] for each in train(where, "--list")["models"] if each["in_amd_guide"]):
        with tempfile.TemporaryDirectory() as folder:
            result = train(where, model, "--tiny", f"--output={folder}", "steps=4", *options)
        if result["status"] == "passed":
            first, last = result["first_step"]["loss"], result["last_step"]["loss"]
            failures += last >= first
            print(f"| `{model}` | {first:.3f} | {last:.3f} |", flush=True)
        else:
            failures += 1
            print(f"| `{model}` | failed | {result['reason']} |", flush=True)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]) if sys.argv[1:] else __doc__)
