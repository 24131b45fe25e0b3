"""The run folders and marks of the first release open whole, and the stopped run resumes."""

import json
import shutil
import subprocess

import pytest

import cli
from compat.run_samples import STOPPED
from compat.samples import PREFIX, SAMPLES, Sandbox


def unpack(folder):
    subprocess.run(["tar", "--extract", "--file", SAMPLES / "runs.tar.xz"], cwd=folder, check=True)


@pytest.mark.parametrize(
    ("name", "code", "status", "verdict"),
    [("finished", 0, "passed", "PASS"), ("stopped", 1, "unfinished", "INCOMPLETE")],
)
def test_explain_and_report_open_them(tmp_path, name, code, status, verdict):
    unpack(tmp_path)
    assert cli.run("explain", tmp_path / name, "--json", expect=code).json["status"] == status
    assert cli.run("report", tmp_path / name, "--json", expect=code).json["verdict"] == verdict


def test_the_marks_of_a_job_and_of_a_run_hold_their_generation(tmp_path):
    old = Sandbox(tmp_path).unpack()
    unpack(tmp_path)
    shutil.move(tmp_path / "in-use", old.outside(PREFIX))
    for mark in old.outside(PREFIX).glob("in-use/job-*"):
        # As its heartbeat would, from another node.
        mark.write_text(json.dumps(json.loads(mark.read_text()) | {"pid_namespace": "another"}))
    first, _ = old.run("status", "--prefix", PREFIX, "--json").json["generations"]
    held = {each["kind"]: each["description"] for each in first["in_use"]}
    assert "unfinished run in /mnt/stopped" in held["run"] and "`train` on localhost" in held["job"]


@pytest.mark.xdist_group("cpu")
def test_the_stopped_run_resumes_where_it_now_lies(cpu_prefix, tmp_path):
    unpack(tmp_path)
    run = tmp_path / "stopped"
    shipped = next(cpu_prefix.glob("venv/lib/*/site-packages/maxtext/assets/tokenizers/tokenizer.llama2"))
    shutil.copyfile(shipped, run / "tokenizer/tokenizer.sentencepiece")
    at = ["--prefix", cpu_prefix, "--output", run]
    own_command = cli.run("train", *STOPPED, *at, "--dry-run", cwd=tmp_path).stdout
    assert "Resuming from the checkpoint of step 22." in own_command and "Changed since" not in own_command

    done = cli.run("train", *at, "steps=26", "--json", cwd="/")
    assert (done.json["resumed_from"], done.json["checkpoint"]) == (22, 25)
    assert "max_num_checkpoints_to_keep=7 " in (run / "launch.txt").read_text()
    rows = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    losses = {int(row["step"]): row["learning/loss"] for row in rows}
    assert list(losses) == [*range(22), 23, 24, 25]
    # What the first release itself logs when it resumes this run.
    assert losses[23] == pytest.approx(10.869, abs=0.005)
    assert cli.run("report", run, "--json").json["verdict"] == "PASS"
