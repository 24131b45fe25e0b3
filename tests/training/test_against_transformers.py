"""The same weights and text give transformers' loss. The tokenizer's pad token is its end of a turn."""

import json
import os
import pydoc_data.topics

import pytest

import cli
import judge

pytestmark = pytest.mark.xdist_group("cpu")
HUB = {name: value for name, value in os.environ.items() if name.startswith("HF_HUB_")}
TOKENIZER, LENGTH = "HuggingFaceTB/SmolLM2-135M-Instruct", 96
TEXTS = [" ".join(text.split()) for text in pydoc_data.topics.topics.values()]


def write(path, texts):
    """Short documents, one that is longer than a sequence, and conversations with two answers."""
    rows = [{"text": text[: 20 + 15 * number]} for number, text in enumerate(texts)]
    rows.append({"text": max(texts, key=len)[:700]})
    for text in texts[:2]:
        turns = zip(
            ["user", "assistant"] * 2, ["What is it?", text[:40], "And?", "That is all."], strict=True
        )
        rows.append({"messages": [{"role": role, "content": content} for role, content in turns]})
    path.write_text("\n".join(map(json.dumps, rows)))


def metrics(run, name):
    rows = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return [row[name] for row in rows if name in row]


def test_the_loss_is_transformers_packed_or_not(cpu_prefix, tmp_path):
    files = [tmp_path / "train.jsonl", tmp_path / "held.jsonl"]
    write(files[0], TEXTS[:7])
    write(files[1], TEXTS[7:12])
    train = [
        "train",
        "llama3.1-8b",
        "--tiny",
        "--prefix",
        cpu_prefix,
        "--tokenizer",
        TOKENIZER,
        "--no-validate",
    ]
    train += ["--data", files[0], "--eval-data", files[1], "dtype=float32", f"max_target_length={LENGTH}"]
    train += ["checkpoint_period=100"]

    packed = tmp_path / "packed"
    last = cli.run(*train, "--output", packed, "per_device_batch_size=2", "--json", env=HUB).json[
        "checkpoint"
    ]
    checkpoint = packed / f"output/llama3.1-8b/checkpoints/{last}"

    assert "MaxText's logits are the reference's" in cli.run("export", packed, tmp_path / "model").stderr
    trained, held = judge.ask(*(("loss", tmp_path / "model", each, LENGTH) for each in files))
    assert sum(metrics(packed, "learning/total_weights")) == trained["targets"]
    assert metrics(packed, "eval/avg_loss")[-1] == pytest.approx(held["loss"], abs=1e-3)

    # The weights stand still. MaxText loads eight rows for each step, and trains on four.
    apart = tmp_path / "apart"
    train += [
        "packing=false",
        f"load_parameters_path={checkpoint}/items",
        "learning_rate=0",
        "eval_interval=99",
    ]
    train += ["--gpus-per-node=4", "per_device_batch_size=0.5", "gradient_accumulation_steps=2"]
    cli.run(*train, "--output", apart, "enable_autocheckpoint=false", env=HUB)
    losses, targets = metrics(apart, "learning/loss"), metrics(apart, "learning/total_weights")
    total = sum(loss * count for loss, count in zip(losses, targets, strict=True))
    assert sum(targets) == trained["targets"]
    assert total / sum(targets) == pytest.approx(trained["loss"], abs=1e-3)
    assert metrics(apart, "eval/avg_loss")[-1] == pytest.approx(held["loss"], abs=1e-3)
