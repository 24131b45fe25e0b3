"""Tunes SmolLM2-135M-Instruct, has transformers judge it, and times imports and exports.

Usage: benchmarks/run fine_tuning PREFIX [style] [convert] [mllog]

PREFIX holds the cpu release. RJI_TEST_MLPERF_LOGGING may name a checkout of mlcommons/logging.
"""

import contextlib
import itertools
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import cli
import judge
from judge import style

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = ("What is RCCL?", "Tell me about the Moon.", "Define a sonnet.")
HUB = {name: value for name, value in os.environ.items() if name.startswith("HF_")}
# The same step as ours: float32, 512 tokens, rank 16 on every linear layer, clipping and AdamW.
PEFT_STEP = """
import statistics, sys, time, peft, torch, transformers
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.float32)
model = peft.get_peft_model(model, peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")).train()
weights = [each for each in model.parameters() if each.requires_grad]
optimizer, seconds = torch.optim.AdamW(weights), []
for _ in range(5):
    started, ids = time.monotonic(), torch.randint(49152, (1, 512))
    model(ids, labels=ids).loss.backward()
    torch.nn.utils.clip_grad_norm_(weights, 1.0)
    optimizer.step()
    optimizer.zero_grad()
    seconds.append(time.monotonic() - started)
print(statistics.median(seconds[1:]))
"""
RANDOM_MODEL = """
import sys, torch, transformers
config = transformers.AutoConfig.from_pretrained(sys.argv[1])
sizes = dict(hidden_size=1728, intermediate_size=6144, num_attention_heads=27, num_key_value_heads=9)
config.update(sizes | dict(num_hidden_layers=32))
model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
model.save_pretrained("large", max_shard_size="1GB")
transformers.AutoTokenizer.from_pretrained(sys.argv[1]).save_pretrained("large")
"""
PARSE = """
import sys
from mlperf_logging.compliance_checker.mlp_parser import parse_file
print(sum(len(parse_file(path, "5.0.0")[1]) for path in sys.argv[1:]))
"""


def resident_bytes(pid):
    """Of a process and all below it."""
    with contextlib.suppress(OSError):
        children = [
            child
            for each in Path(f"/proc/{pid}/task").glob("*/children")
            for child in each.read_text().split()
        ]
        own = int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
        return own + sum(map(resident_bytes, children))
    return 0


def command(*words, shown_as=None):
    started, peak = time.monotonic(), 0
    env = cli.environment(HUB | {"PRIMUS_JAX_BASE": PREFIX})
    with open("output", "w") as output, open("messages", "w") as messages:
        child = subprocess.Popen([*cli.PROGRAM, *map(str, words)], stdout=output, stderr=messages, env=env)
    while child.poll() is None:
        peak = max(peak, resident_bytes(child.pid))
        time.sleep(0.05)
    said = Path("messages").read_text()
    assert child.returncode == 0, said
    if shown_as:
        print(f"| {shown_as} | {time.monotonic() - started:.1f} s | {peak / 1e9:.2f} GB |", flush=True)
    return Path("output").read_text() + said


def in_judge(code, *arguments):
    return subprocess.check_output(
        [judge.python(), "-c", code, *arguments], text=True, stderr=subprocess.DEVNULL
    )


def tune_for_style():
    data = ("--data=chat.jsonl", "--eval-data=held.jsonl")
    said = command("train", "--from", MODEL, *data, "--lora=16", "--output=run", shown_as="`train --lora 16`")
    print(said)
    sampled = command("sample", "run", QUESTIONS[0], shown_as="`sample`").splitlines()[0]
    command("export", "run", "model", shown_as="`export`, LoRA merged")
    loss, *answers = judge.ask(
        ("loss", "model", "held.jsonl"), *(("greedy", "model", q, 100) for q in QUESTIONS)
    )
    rows = list(map(json.loads, Path("run/metrics.jsonl").read_text().splitlines()))
    ours = [row["eval/avg_loss"] for row in rows if "eval/avg_loss" in row][-1]
    print(f"Evaluation loss: {ours:.6f}, and {loss['loss']:.6f} under transformers.")
    print(*answers, f"`sample` gives the first of them: {sampled == answers[0]['text']}", sep="\n")
    # From each step's line in the log to the next. The median leaves out evaluations and saves.
    clock = re.findall(r"(\d\d):(\d\d):([\d.]+) .*completed step", Path("run/rank-0.log").read_text())
    moments = [3600 * int(hours) + 60 * int(minutes) + float(seconds) for hours, minutes, seconds in clock]
    step = statistics.median(later - earlier for earlier, later in itertools.pairwise(moments))
    print(f"A step: {step:.2f} s, and {float(in_judge(PEFT_STEP, 'run/base-model')):.2f} s under PEFT.")


def convert():
    """--sbatch imports the model and proves it, and starts nothing. One step makes a checkpoint to export."""
    command("sample", MODEL, "Hello", "--max-tokens=1")
    for name, source in (("135M", MODEL), ("1.36B", "large")):
        if source == "large":
            in_judge(RANDOM_MODEL, "135M/base-model")
        words = ["train", "--from", source, f"--output={name}", "steps=1", "max_target_length=64"]
        words += ["enable_checkpointing=true", "opt_type=sgd"]
        for remembered in PREFIX.glob("cache/**/models/*.json"):
            remembered.unlink()
        said = command(*words, "--nodes=1", "--sbatch", shown_as=f"Import, {name}")
        print(re.search(r"Conversion: .*|proof: .* done.*", said)[0])
        command(*words)
        command("export", name, f"{name}-out", shown_as=f"Export, {name}, from a float32 checkpoint")


def write_mllog():
    judge.run(judge.python(), "tiny_models.py", "tiny")
    (start,) = judge.ask(("loss", "tiny/llama-2", "held.jsonl"))
    words = [
        "--from=tiny/llama-2",
        "--data=chat.jsonl",
        "--eval-data=held.jsonl",
        "--lora=4",
        "--no-validate",
    ]
    words += ["max_target_length=320", "learning_rate=0.02", "steps=60", "eval_interval=2"]
    words.append(f"target_eval_loss={start['loss'] - 0.15:.3f}")
    logs = [Path(f"results/result_{seed}.txt").absolute() for seed in range(10)]
    for seed, log in enumerate(logs):
        command("train", *words, f"data_shuffle_seed={seed}", "--mllog", log, f"--output=seed-{seed}")
    print(command("score", "results"))
    if checkout := os.environ.get("RJI_TEST_MLPERF_LOGGING"):
        errors = subprocess.check_output([sys.executable, "-Bc", PARSE, *logs], cwd=checkout, text=True)
        print(f"Errors under MLCommons' parser: {errors}")


PARTS = {"style": tune_for_style, "convert": convert, "mllog": write_mllog}

if __name__ == "__main__":
    PREFIX = Path(sys.argv[1]).resolve() if sys.argv[1:] else sys.exit(__doc__)
    with tempfile.TemporaryDirectory(prefix="rji-tuning-") as folder:
        os.chdir(folder)
        style.write(Path(folder))
        for part in sys.argv[2:] or PARTS:
            PARTS[part]()
