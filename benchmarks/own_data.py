"""Times the checks before a training, and the copy of a corpus beside `datasets.map`, at two sizes.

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

TOPICS = pydoc_data.topics.topics.values()
ROWS = "".join(json.dumps({"text": text[at : at + 4000]}) + "\n" for text in TOPICS for at in (0, 2000))
# Each gives its number of tokens, without those that begin and end a document.
DATASETS_MAP = """
import os, datasets, pyarrow.compute, transformers
tokenizer = transformers.AutoTokenizer.from_pretrained("small/tokenizer")
rows = datasets.load_dataset("json", data_files="large.jsonl", split="train", cache_dir="datasets")
encode = lambda batch: tokenizer(batch["text"], return_attention_mask=False)
ids = rows.map(encode, batched=True, num_proc=len(os.sched_getaffinity(0)), remove_columns=["text"])
print(pyarrow.compute.sum(pyarrow.compute.list_value_length(ids.data["input_ids"])))
"""


def measure(name, command, expect=0, env=None):
    started = time.monotonic()
    with open("output", "w") as output:
        child = subprocess.Popen(command, stdout=output, stderr=subprocess.DEVNULL, env=env)
    _, status, usage = os.wait4(child.pid, 0)
    assert os.waitstatus_to_exitcode(status) == expect, command
    times = f"{time.monotonic() - started:.1f} s | {usage.ru_utime + usage.ru_stime:.1f} s"
    print(f"| {name} | {times} | {usage.ru_maxrss / 1000:.0f} MB |", flush=True)


def main(prefix, megabytes=10):
    prefix = Path(prefix).resolve()
    train = [*cli.PROGRAM, "train", "llama2-7b", "--tiny", f"--prefix={prefix}"]
    # --sbatch makes the copies, and starts nothing.
    copy = [*train, "max_target_length=4096", "--nodes=1", "--sbatch"]
    print("| Command | Time | Processor time | Memory |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        Path("small.jsonl").write_text(ROWS)
        measure("Refusing `stepz=3`", [*train, "stepz=3"], expect=2)
        small = ["--data=small.jsonl", "--tokenizer=openai-community/gpt2", "--output=small"]
        measure("All checks, a small copy and a tokenizer from the Hub", [*copy, *small])
        for size in (int(megabytes), 10 * int(megabytes)):
            with Path("large.jsonl").open("w") as file:
                file.writelines([ROWS] * round(size * 10**6 / len(ROWS)))
            # Without MaxText's validation, whose memory would hide the copy's.
            large = ["--data=large.jsonl", "--tokenizer=small/tokenizer", "--no-validate", f"--output={size}"]
            measure(f"`train`, {size} MB", [*copy, *large])
            env = cli.environment({"HF_HOME": folder, "HF_HUB_OFFLINE": 1, "JAX_PLATFORMS": "cpu"})
            measure(f"`datasets.map`, {size} MB", [prefix / "venv/bin/python", "-Bc", DATASETS_MAP], env=env)
            ours = json.loads(Path(f"{size}/corpus/train/copy.json").read_text())["answer"]
            assert ours["tokens"] - 2 * ours["documents"] == int(Path("output").read_text())
    print(f"\n{len(os.sched_getaffinity(0))} cores, load average {os.getloadavg()[0]:.1f}.")


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]) if sys.argv[1:] else __doc__)
