"""`train --from`, `export` and `sample` on the real MaxText. transformers and PEFT judge what comes out."""

import json
import os
import shutil
import subprocess
import sys

import pytest

import cli
import judge
from clusters import Lab
from judge import style
from rocm_jax_install.mlperf.result_log import read_result_log

pytestmark = pytest.mark.slow
HUB = {name: value for name, value in os.environ.items() if name.startswith("HF_HUB_")}
DATA = ("--data=chat.jsonl", "--eval-data=held.jsonl", "max_target_length=320")
# One step of this is what the judge can repeat: it has all the data, and no state.
PLAIN_SGD = ("opt_type=sgd", "gradient_clipping_threshold=0", "learning_rate=0.1", "warmup_steps_fraction=0")
PLAIN_SGD += (
    "learning_rate_final_fraction=1",
    "checkpoint_period=1",
    "per_device_batch_size=2",
    "--epochs=2",
)
PARSE = """
import sys
from mlperf_logging.compliance_checker.mlp_parser import parse_file
events, errors = parse_file(sys.argv[1], "5.0.0")
assert not errors
print(*(each.key for each in events))
"""


@pytest.fixture
def command(cpu_prefix, tmp_path):
    style.write(tmp_path, 24)

    def command(*words, prefix=cpu_prefix, env=None, **options):
        return cli.run(*words, "--prefix", prefix, cwd=tmp_path, env=HUB | (env or {}), **options)

    return command


def metrics(run, name):
    rows = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return {int(row["step"]): row[name] for row in rows if name in row}


def stored_arrays(run):
    newest = max(run.glob("output/*/checkpoints/*"), key=lambda path: int(path.name))
    return list(json.loads((newest / "items/_METADATA").read_text())["tree_metadata"])


def test_lora_resumes_exactly_and_transformers_agrees(command, tiny_models, tmp_path):
    source, run = shutil.copytree(tiny_models / "llama-3.2", tmp_path / "source"), tmp_path / "run"
    words = ["--lora=4", "--lora-dropout=0.2", "learning_rate=0.01", "steps=6", "checkpoint_period=2"]
    done = command("train", "--from=source", *DATA, *words, "--output=run")
    assert "MaxText's logits are the reference's within" in done.stderr and "warning" not in done.stderr
    losses, held = metrics(run, "learning/loss"), metrics(run, "eval/avg_loss")
    assert held[5] < held[2] - 0.02
    weights = [each for each in stored_arrays(run) if "decoder" in each or "embed" in each]
    assert len(weights) == 3 * 2 * 7 and all("lora_" in each for each in weights)

    second = command("train", "--from", source, "--sbatch", "--nodes=1", "--output=second")
    assert "proof" not in second.stderr and "from: copying" not in second.stderr
    assert (tmp_path / "second/base-model/config.json").samefile(run / "base-model/config.json")

    # The run needs neither its source nor its place.
    shutil.rmtree(source)
    moved = run.rename(tmp_path / "moved")
    shutil.rmtree(moved / "output/source/checkpoints/5")
    assert (
        "--lora: 4 then, 8 now"
        in command("train", "--output=moved", "--lora=8", "--no-validate", expect=2).stderr
    )
    (moved / "metrics.jsonl").write_text("")
    assert "step 4" in command("train", "--output=moved", "--no-validate").stderr
    assert metrics(moved, "learning/loss") == {5: losses[5]}
    assert metrics(moved, "eval/avg_loss") == {5: pytest.approx(held[5], abs=1e-6)}

    command("export", "moved", "merged")
    command("export", "moved", "earlier", "--step=2")
    command("export", "moved", "adapter", "--adapter")
    shutil.copytree(tiny_models / "llama-3.2", source)
    questions = [
        ("loss", tmp_path / name, tmp_path / "held.jsonl") for name in ("merged", "adapter", "earlier")
    ]
    *found, answer = judge.ask(*questions, ("greedy", tmp_path / "merged", "What is RCCL?", 12))
    assert [each["loss"] for each in found] == pytest.approx([held[5], held[5], held[2]], abs=1e-3)
    assert json.loads((tmp_path / "merged/generation_config.json").read_text())["eos_token_id"] == [257, 259]
    shown = command("sample", "moved", "What is RCCL?", "--max-tokens=12").stdout
    assert [each for each in shown if each.isprintable()] == [
        each for each in answer["text"] if each.isprintable()
    ]

    before = sorted((tmp_path / "merged").iterdir())
    assert "is not an empty folder" in command("export", "moved", "merged", expect=2).stderr
    assert sorted((tmp_path / "merged").iterdir()) == before
    assert "--step takes 2, 4, 5" in command("export", "moved", "other", "--step=3", expect=2).stderr
    assert not (tmp_path / "other").exists()


def test_on_the_newest_a_resumed_lora_step_is_pefts(command, newest_prefix, tiny_models, tmp_path):
    style.write(tmp_path, 3)
    words = ["--from", tiny_models / "llama-3.1", DATA[0], DATA[2], "--lora=4", "--lora-alpha=6", *PLAIN_SGD]
    command("train", *words, "--epochs=1", "--output=run", "--no-validate", prefix=newest_prefix)
    command("train", "--epochs=2", "--output=run", "--no-validate", prefix=newest_prefix)
    for step in (0, 1):
        command("export", "run", f"step-{step}", f"--step={step}", "--adapter", prefix=newest_prefix)
    question = ("step_error", tmp_path / "step-0", tmp_path / "step-1", tmp_path / "chat.jsonl", 0.1)
    assert judge.ask(question)[0] < 2e-3


def test_untrained_weights_come_back_bit_for_bit(command, tiny_models, tmp_path):
    """Its head size has no exact root, and its weights are float32."""
    source = tiny_models / "llama-3.1"
    words = [DATA[0], DATA[2], "learning_rate=0", "steps=1", "--gpus-per-node=2", "--no-validate"]
    command("train", "--from", source, *words, "--output=run")
    command("export", "run", "same")
    assert "has no adapter" in command("export", "run", "adapter", "--adapter", expect=2).stderr
    command("train", "--from=run", "--lora=2", "--sbatch", "--nodes=1", "--no-validate", "--output=next")
    folders = (tmp_path / "same", tmp_path / "next/base-model")
    assert judge.ask(*(("differences", source, each) for each in folders)) == [[], []]


def test_two_nodes_stop_at_the_target_and_write_mllog(cpu_prefix, command, tiny_models, tmp_path):
    source, run, log = tiny_models / "deepseek-v2-lite", tmp_path / "run", tmp_path / "results/result_0.txt"
    (start,) = judge.ask(("loss", source, tmp_path / "held.jsonl"))
    target = round(start["loss"] - 0.15, 3)
    words = [
        "--from",
        source,
        "--data",
        tmp_path / "chat.jsonl",
        "--eval-data",
        tmp_path / "held.jsonl",
        DATA[2],
    ]
    words += ["--lora=4", "learning_rate=0.02", "steps=60", "eval_interval=2", f"target_eval_loss={target}"]
    words += ["--mllog", log, "--output", run, "--prefix", cpu_prefix, "--no-validate", "--json"]
    with Lab(tmp_path) as lab:
        done = lab.run("train", *words, *lab.engines["slurm"])
    assert f"evaluation loss was {start['loss']:.3f} before training" in done.stderr
    held = metrics(run, "eval/avg_loss")
    *earlier, last = held
    assert done.json["checkpoint"] == last < 59 and held[last] <= target < min(held[each] for each in earlier)
    assert cli.run("report", run, "--json").json["verdict"] == "PASS"
    assert "Lower target_eval_loss" in command("train", "--output=run", "--no-validate").stderr
    command("export", "run", "model")
    assert judge.ask(("loss", tmp_path / "model", tmp_path / "held.jsonl"))[0]["loss"] == pytest.approx(
        held[last], abs=1e-3
    )

    result = read_result_log(log)
    assert (result.converged, result.samples, result.batch_size) == (True, 2 * (last + 1), 2)
    if checkout := os.environ.get("RJI_TEST_MLPERF_LOGGING"):
        keys = subprocess.check_output([sys.executable, "-Bc", PARSE, log], cwd=checkout, text=True).split()
        assert keys[-2:] == ["eval_accuracy", "run_stop"] and "run_start" in keys
    again = command("train", *words[:-8], "--mllog", log, "--output=other", "--no-validate", expect=2)
    assert "which this run did not make" in again.stderr


def test_a_published_model_answers_as_under_transformers_also_offline(command, tmp_path):
    name, home = "HuggingFaceTB/SmolLM2-135M-Instruct", {"HF_HOME": tmp_path / "hub"}
    done = command("sample", name, "What is the capital of France?", env=home)
    (folder,) = tmp_path.glob("hub/hub/*/snapshots/*")
    (answer,) = judge.ask(("greedy", folder, "What is the capital of France?", 256))
    assert answer["stopped"] and "Paris" in done.stdout and done.stdout == answer["text"] + "\n"
    short = command(
        "sample",
        name,
        "The capital of France is",
        "--raw",
        "--max-tokens=1",
        env=home | {"HF_HUB_OFFLINE": 1},
    )
    assert short.stdout == " Paris\n" and "had not stopped" in short.stderr


def edit(**values):
    def change(folder):
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(config | values))

    return change


def pickled(folder):
    for path in folder.glob("model*"):
        path.unlink()
    (folder / "pytorch_model.bin").write_bytes(b"\x80\x04.")


def cut_short(folder):
    path = min(folder.glob("*.safetensors"))
    path.write_bytes(path.read_bytes()[:-10])


def with_code(folder):
    (folder / "own.py").write_text(f"open({str(folder / 'ran')!r}, 'w')")
    edit(model_type="own", auto_map={"AutoConfig": "own.Config"})(folder)


@pytest.mark.parametrize(
    ("change", "words", "message"),
    [
        (with_code, [], "has the architecture `own`"),
        (edit(quantization_config={"quant_method": "awq"}), [], "has quantised weights"),
        (edit(hidden_act="gelu"), [], "has hidden_act=gelu, which MaxText cannot reproduce"),
        (
            edit(rope_parameters={"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}),
            [],
            "rope_type=dynamic",
        ),
        (
            edit(head_dim=4),
            [],
            "calls for model.layers.0.self_attn.q_proj.weight of [16, 32], and it is [32, 32]",
        ),
        (edit(num_hidden_layers=2), [], "has model.layers.2."),
        (pickled, [], "only as a pickle"),
        (cut_short, [], "Cannot read"),
        (edit(), ["max_target_length=512"], "sees only the last 256 tokens"),
        (edit(), ["rope_max_timescale=5"], "does not go with --from"),
        (edit(), ["--lora=2", "--lora-targets=q_prj"], "Did you mean `q_proj`?"),
        (edit(), ["--tokenizer=tokenizer.llama2"], "gives other ids"),
    ],
)
def test_what_cannot_be_reproduced_is_refused(command, tiny_models, tmp_path, change, words, message):
    change(shutil.copytree(tiny_models / "mistral", tmp_path / "source"))
    done = command("train", "--from=source", *words, "--output=run", "--no-validate", expect=2)
    assert message in done.stderr
    assert not (tmp_path / "run").exists() and not (tmp_path / "source/ran").exists()


def test_weights_that_maxtext_does_not_reproduce_leave_no_copy(command, tiny_models, tmp_path):
    source = shutil.copytree(tiny_models / "qwen3-moe", tmp_path / "source")
    index = json.loads((source / "model.safetensors.index.json").read_text())["weight_map"]
    shard = source / index["model.norm.weight"]
    content = shard.read_bytes()
    start = 8 + int.from_bytes(content[:8], "little")
    shard.write_bytes(content[:start].ljust(len(content), b"\xff"))
    done = command("train", "--from=source", "--output=run", expect=1)
    assert "MaxText does not compute this model" in done.stderr and not (tmp_path / "run").exists()
