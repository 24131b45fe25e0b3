"""The table of endings: real MaxText is brought to each, and all four commands must say the same of it."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
from dataclasses import dataclass
from pathlib import Path

import pytest

import cli
from clusters import Lab, launcher_of
from sites import Running

VERDICTS = {"passed": "PASS", "failed": "FAIL", "unfinished": "INCOMPLETE"}
ENDLESS = ("steps=1000000",)
SAVING = ("enable_checkpointing=true", "enable_autocheckpoint=true", "checkpoint_period=500000")
PARQUET = """
import pyarrow, pyarrow.parquet
pyarrow.parquet.write_table(pyarrow.table({"text": ["word " * 99] * 12}), "few.parquet")
"""
FEW_ROWS = ("dataset_type=grain", "grain_file_type=parquet", "grain_train_files={folder}/few.parquet")
FEW_ROWS += ("tokenizer_path={tokenizer}", "vocab_size=32000", "grain_worker_count=0", "steps=100")


@dataclass(frozen=True)
class Ending:
    """Once steps have begun, `signal` goes to the launcher or to the rank."""

    status: str
    recorded: str
    options: tuple
    signal: int | None = None
    to: str = "launcher"
    # The status of its log alone, where that cannot show what the launcher saw.
    log_alone: str | None = None


ENDINGS = {
    "finished": Ending("passed", "finished", ("steps=14",)),
    "stopped with a save": Ending("unfinished", "stopped", (*ENDLESS, *SAVING), signal.SIGINT),
    "stopped without a save": Ending(
        "unfinished", "stopped", (*ENDLESS, "enable_checkpointing=false"), signal.SIGINT
    ),
    "time limit": Ending("unfinished", "time-limit", (*ENDLESS, *SAVING, "--nodes=1"), signal.SIGUSR1),
    "hang": Ending("failed", "hang", ENDLESS, signal.SIGSTOP, "rank", "unfinished"),
    "killed": Ending("failed", "killed", ENDLESS, signal.SIGKILL, "rank", "unfinished"),
    "NaN": Ending("failed", "nan", ("steps=14", "learning_rate=1e38")),
    "out of data": Ending("failed", "out-of-data", FEW_ROWS),
    "failed save": Ending(
        "failed", "save-failed", ("steps=14", *SAVING, "base_output_directory={folder}/full")
    ),
}


def pid_of_rank(run):
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            words = (process / "cmdline").read_bytes().split(b"\0")
            if any(word.startswith(b"metrics_file=" + os.fsencode(run)) for word in words):
                return int(process.name)
    raise AssertionError(f"no rank of {run} is running")


def with_full_disk(folder):
    folder.mkdir(exist_ok=True)
    script = 'mount -t tmpfs -o size=64k none "$0" && exec "$@"'
    wrapper = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, folder]
    if subprocess.run([*wrapper, "true"]).returncode:
        pytest.skip("needs a mount namespace")
    return wrapper


def bring_to(ending, words, run, lab=None, wrapper=()):
    """Run a command until it ends in this way, and give its exit code."""
    if lab:
        running = lab.start(*words)
    else:
        command = [*wrapper, *cli.PROGRAM, *words]
        running = Running(list(map(str, command)), cli.environment(), Path(f"{words[-1]}.txt"))
    with running:
        try:
            if ending.signal:
                log = run / "rank-0.log"
                running.wait_for(lambda: log.exists() and "completed step: 5," in log.read_text())
                launcher = launcher_of(running) if lab else running.pid
                os.kill(pid_of_rank(run) if ending.to == "rank" else launcher, ending.signal)
            return running.wait(300)
        finally:
            running.terminate()


def said_of(path):
    """The status that `explain` gives, once `report` is seen to agree."""
    explained = cli.run("explain", path, "--json", expect=None)
    reported = cli.run("report", path, "--json", expect=None)
    status = explained.json["status"]
    assert reported.json["verdict"] == VERDICTS[status], (explained.json["reason"], reported.stdout)
    assert explained.returncode == reported.returncode == (0 if status == "passed" else 1)
    if status != "passed":
        assert reported.json["sweeps"][0]["checks"][0]["detail"] == explained.json["reason"]
    return status


def as_rotated_by_primus(log, experiment):
    folder = experiment / "logs/pre_trainer/rank-0"
    folder.mkdir(parents=True)
    lines = log.read_text().splitlines(keepends=True)
    cut = next(number for number, line in enumerate(lines) if "completed step: 1," in line)
    (folder / "debug.2026-01-05_10-00-00_000001.log").write_text("".join(lines[:cut]))
    (folder / "debug.log").write_text("".join(lines[cut:]))
    return experiment


@pytest.mark.parametrize("name", ENDINGS)
def test_all_four_commands_agree(name, cpu_prefix, cpu_python, tmp_path):
    ending = ENDINGS[name]
    tokenizer = next(cpu_python.parent.parent.glob("lib/*/site-packages/maxtext/**/tokenizer.llama2"))
    options = [each.format(folder=tmp_path, tokenizer=tokenizer) for each in ending.options]
    options += ["--tiny", "--prefix", cpu_prefix]
    train, bench = tmp_path / "train", tmp_path / "bench"
    with contextlib.ExitStack() as stack:
        setting = {}
        if name == "time limit":
            setting["lab"] = stack.enter_context(Lab(tmp_path))
        elif name == "failed save":
            setting["wrapper"] = with_full_disk(tmp_path / "full")
        elif name == "out of data":
            subprocess.run([cpu_python, "-Bc", PARQUET], cwd=tmp_path, check=True)
        words = ["train", "llama2-7b", "--no-validate", *options, "--output", train]
        train_code = bring_to(ending, words, train, **setting)
        words = ["bench", "--model=llama2-7b", "--no-smoke", *options, "--out", bench]
        bench_code = bring_to(ending, words, bench / "runs/sweep-default", **setting)

    code = 0 if ending.status == "passed" else 130 if ending.signal == signal.SIGINT else 1
    assert (train_code, bench_code) == (code, code)
    assert json.loads((bench / "result.json").read_text())["verdict"] == VERDICTS[ending.status]
    assert cli.run("explain", train, "--json", expect=None).json["ending"] == ending.recorded
    moved = train.rename(tmp_path / "moved")
    assert [said_of(path) for path in (moved, moved / "rank-0.log", bench / "runs/sweep-default")] == [
        ending.status
    ] * 3
    assert cli.run("explain", bench, "--json", expect=None).json["status"] == ending.status
    assert cli.run("report", bench, "--json", expect=None).json["verdict"] == VERDICTS[ending.status]

    alone = shutil.copy(moved / "rank-0.log", tmp_path / "slurm-1.out")
    rotated = as_rotated_by_primus(alone, tmp_path / "experiment")
    assert said_of(alone) == said_of(rotated) == (ending.log_alone or ending.status)
