"""Whole runs on the real MaxText: the cpu release's, and the newest, which AMD's later releases resemble."""

import json
import os
import pydoc_data.topics
import re
import signal
import subprocess

import pytest

import cli
import judge
from sites import Running, wait_for

pytestmark = pytest.mark.slow
TOKEN = "a-token-of-no-known-shape"
HUB = {name: value for name, value in os.environ.items() if name.startswith("HF_HUB_")}
TEXTS = [text[:600] for text in pydoc_data.topics.topics.values()]
OWN_DATA = ("--data=train.jsonl", "--eval-data=eval.jsonl", "--tokenizer=tokenizer.llama2")
READ_EVENTS = """
import json, struct, sys
from tensorboardX.proto.event_pb2 import Event
steps = {}
for path in sys.argv[1:]:
    with open(path, "rb") as file:
        while header := file.read(12):
            event = Event.FromString(file.read(struct.unpack("Q", header[:8])[0] + 4)[:-4])
            for value in event.summary.value:
                steps.setdefault(value.tag, []).append(event.step)
print(json.dumps(steps))
"""


@pytest.fixture
def folder(tmp_path):
    for name, texts in (("train", TEXTS[:60]), ("eval", TEXTS[60:63]), ("short", TEXTS[:5])):
        (tmp_path / f"{name}.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return tmp_path


def metrics(run, name):
    rows = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return {int(row["step"]): row[name] for row in rows if name in row}


def tensorboard(prefix, run):
    """The steps of each tag."""
    paths = sorted(run.glob("output/*/tensorboard/events.out.tfevents.*"))
    assert paths and not any(TOKEN.encode() in path.read_bytes() for path in paths)
    return json.loads(subprocess.check_output([prefix / "venv/bin/python", "-c", READ_EVENTS, *paths]))


def test_a_run_shows_its_progress_and_evaluates_at_both_ends(cpu_prefix, folder):
    words = [*OWN_DATA, "steps=7", "eval_interval=3", "checkpoint_period=4", "--output=run"]
    done = cli.run(
        "train", "mixtral-8x7b", "--tiny", *words, "--prefix", cpu_prefix, cwd=folder, env={"HF_TOKEN": TOKEN}
    )
    run, text = folder / "run", done.stderr
    assert "warning" not in text
    rates = metrics(run, "learning/current_learning_rate")
    shown = re.findall(r"^step +(\d) of 7 .* rate (\S+)", text, re.M)
    assert shown == [(str(step), f"{rates[step]:.2e}") for step in range(7)]
    assert f"Learning rate: {rates[0]:.2e}, then cosine to {rates[6]:.2e} at step 6" in text
    assert re.findall(r"^Saved the checkpoint of step (\d)", text, re.M) == ["0", "4", "6"]
    assert all(loss > 0 for loss in metrics(run, "learning/moe_lb_loss").values())

    evaluations = metrics(run, "eval/avg_loss")
    assert (
        re.findall(r"^step +(\d) of 7  evaluation", text, re.M)
        == list(map(str, evaluations))
        == ["2", "5", "6"]
    )
    last = r"was (\S+) before training, and is (\S+)\. The checkpoint of step 6 is saved in (.*)\n\Z"
    before, after, checkpoint = re.search(last, text).groups()
    # Random weights guess among 32,000 ids a little worse than evenly.
    assert 10.37 < float(before) < 11.2 and float(after) < float(before)
    assert (after, checkpoint) == (f"{evaluations[6]:.3f}", f"{run}/output/mixtral-8x7b/checkpoints/6")

    tags = tensorboard(cpu_prefix, run)
    assert (tags["learning/loss"], tags["eval/avg_loss"]) == (list(range(7)), [2, 5, 6])
    assert not [tag for tag in tags if "text_summary" in tag]

    # transformers drops no tokens, and computes in float32.
    cli.run("export", run, folder / "model")
    (held,) = judge.ask(("loss", folder / "model", folder / "eval.jsonl", 64))
    assert held["loss"] == pytest.approx(evaluations[6], abs=0.02)


def test_on_the_newest_a_run_saves_at_ctrl_c_and_goes_on(newest_prefix, folder):
    words = ["train", "llama2-7b", "--tiny", *OWN_DATA, "--prefix", str(newest_prefix), "--output=run"]
    words += ["steps=5000", "checkpoint_period=10000", "eval_interval=1", "eval_steps=2"]
    command, run = ["env", "--chdir", str(folder), *cli.PROGRAM, *words], folder / "run"
    running = Running(command, cli.environment({"HF_TOKEN": TOKEN}), folder / "log")
    wait_for(lambda: "step    2 " in running.output or running.poll() is not None, "the first steps", 600)
    running.send_signal(signal.SIGINT)
    assert running.wait(300) == 130, running.output
    saved = int(re.search(r"The last good checkpoint is of step (\d+)", running.output)[1])
    assert saved > 2 and cli.run("report", run, "--json", expect=1).json["verdict"] == "INCOMPLETE"

    # At a rate of 0, MaxText's own evaluation must give what ours gave for the restored weights.
    done = cli.run(
        "train", "--output", run, f"steps={saved + 4}", "learning_rate=0.0", f"eval_interval={saved + 2}"
    )
    assert "warning" not in running.output + done.stderr
    assert f"Resuming from the checkpoint of step {saved}." in done.stderr
    assert list(metrics(run, "learning/loss")) == [*range(saved), saved + 1, saved + 2, saved + 3]
    first, second = json.loads((run / "attempts.json").read_text())["attempts"]
    evaluations = metrics(run, "eval/avg_loss")
    assert list(evaluations) == [*range(saved), saved + 1, saved + 3]
    assert second["evaluation_loss_before"] == pytest.approx(evaluations[saved + 1], abs=1e-4)
    assert f"was {first['evaluation_loss_before']:.3f} before training" in done.stderr
    assert saved + 3 in tensorboard(newest_prefix, run)["learning/loss"]
    assert cli.run("report", run, "--json").json["verdict"] == "PASS"


def test_on_the_newest_maxtexts_own_pipeline_saves_at_its_end_and_keeps_its_place(newest_prefix, folder):
    words = ["dataset_type=hf", "hf_path=json", "hf_train_files=short.jsonl", "packing=false", "steps=100"]
    words += ["tokenizer_path=openai-community/gpt2", "--prefix", newest_prefix]
    common = ["--output", folder / "run", "--no-validate", "--json"]
    first = cli.run("train", "llama2-7b", "--tiny", *words, *common, cwd=folder, env=HUB, expect=1)
    assert (first.json["ending"], first.json["checkpoint"]) == ("out-of-data", 4)
    second = cli.run("train", "num_epoch=2", *common, env=HUB, expect=1)
    assert (second.json["resumed_from"], second.json["checkpoint"]) == (4, 9)
    assert "warning" not in first.stderr + second.stderr
