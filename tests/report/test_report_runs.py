"""`report` on runs that broke, stopped short, were restarted or are still going."""

import csv
import gzip
import json
import os
import re
from xml.etree import ElementTree

import pytest

from cli import DATA, run
from rocm_jax_install.report import metrics

HEALTHY = gzip.decompress((DATA / "explain/maxtext-healthy.log.gz").read_bytes()).decode()
TO_STEP_4 = HEALTHY[: HEALTHY.index("\n", HEALTHY.index("completed step: 4,")) + 1]
GPU_FAULT = "Memory access fault by GPU node-2 (Agent handle: 0x55d0) on address 0x7f3a. Reason: Unknown.\n"
TIME_LIMIT = "slurmstepd: error: *** JOB 71 ON n1 CANCELLED AT 2026-01-05T10:00:00 DUE TO TIME LIMIT ***\n"
TRACEBACK = 'Traceback (most recent call last):\n  File "train.py", line 9, in main\n    go()\nKeyError: 7\n'
START = 1_780_000_000


def steps(first, last, planned=100):
    """Steps of 2 s. As in MaxText, the first compiles and the second is timed far too short."""
    lines = [f"Config param steps: {planned}\n"]
    for step in range(first, last + 1):
        seconds = {first: 50, first + 1: 0.1}.get(step, 2)
        lines.append(
            f"completed step: {step}, seconds: {seconds:.3f}, TFLOP/s/device: {1000 / seconds:.3f}, "
            f"Tokens/s/device: {2000 / seconds:.3f}, loss: {max(11 - step / 10, 7.8):.3f}\n"
        )
    return "".join(lines)


def folder_of(path, files):
    for name, text in files.items():
        (path / name).parent.mkdir(parents=True, exist_ok=True)
        (path / name).write_text(text)
    return path


def record(folder, *attempts):
    entries = [{"number": number, **each} for number, each in enumerate(attempts, 1)]
    (folder / "attempts.json").write_text(json.dumps({"format": 1, "attempts": entries}))


def training_check(result):
    return next(check for check in result["sweeps"][0]["checks"] if check["name"] == "training")


@pytest.mark.parametrize(
    ("ending", "verdict", "words"),
    [
        (GPU_FAULT, "FAIL", "GPU"),
        (TIME_LIMIT, "INCOMPLETE", "TIME LIMIT"),
        ("", "INCOMPLETE", "step 4 of 10"),
    ],
    ids=["fault", "time limit", "killed"],
)
def test_a_run_that_stops_short_passes_nowhere(tmp_path, ending, verdict, words):
    (tmp_path / "run.log").write_text(TO_STEP_4 + ending)
    result = run("report", "run.log", "--out=out", "--record=t.json", "--json", cwd=tmp_path, expect=1).json
    assert result["verdict"] == verdict and words in training_check(result)["detail"]
    assert {row["status"] for row in csv.DictReader((tmp_path / "out/perf.csv").open())} == {"FAILURE"}
    junit = ElementTree.parse(tmp_path / "out/junit.xml").getroot()
    assert int(junit.get("failures")) + int(junit.get("errors")) == 1
    assert not (tmp_path / "t.json").exists()
    assert run("report", "out", "--json", cwd=tmp_path, expect=1).json["verdict"] == verdict


@pytest.mark.parametrize("name", ["rank-{}.log", "out-node{}/training.log", "logs/pre/rank-{}/debug.log"])
def test_another_ranks_crash_fails_the_folder(tmp_path, name):
    logs = [HEALTHY, TO_STEP_4 + TRACEBACK, HEALTHY]
    folder = folder_of(tmp_path / "run", {name.format(rank): text for rank, text in enumerate(logs)})
    result = run("report", folder, "--out", tmp_path / "out", "--json", expect=1).json
    assert result["verdict"] == "FAIL" and name.format(1) in result["sweeps"][0]["causes"][0]
    assert "rank 1" in training_check(result)["detail"]
    assert "KeyError: 7" in (tmp_path / "out/report.html").read_text()


def test_the_verdicts_warnings_are_shown(tmp_path):
    log = folder_of(tmp_path, {"run.log": re.sub(r"loss: [\d.]+", "loss: 0.000", steps(0, 99))}) / "run.log"
    (finding,) = run("explain", log, "--json", expect=None).json["findings"]
    assert f"warning: {finding['title']}" in run("report", log, cwd=tmp_path).stdout


@pytest.fixture
def restarted(tmp_path):
    """Step 39 is saved at the time limit; a node is lost at step 75, after a checkpoint at 70."""
    logs = {".1": steps(0, 39) + TIME_LIMIT, ".2": steps(40, 75), "": steps(71, 99)}
    return folder_of(tmp_path / "run", {f"rank-{r}.log{k}": text for k, text in logs.items() for r in (0, 1)})


def test_all_attempts_make_one_run(restarted, tmp_path):
    def attempt(suffix, started, ended, **more):
        logs = [f"rank-{rank}.log{suffix}" for rank in (0, 1)]
        return {"started": START + started, "ended": START + ended, "logs": logs, **more}

    record(
        restarted,
        attempt(".1", 0, 130, ending="time-limit", first_step_at=START + 50),
        attempt(".2", 230, 380, ending="node-lost", reason="n2 <b>was lost</b>"),
        attempt("", 390, 500, ending="finished"),
    )
    done = run("report", restarted, "--out", tmp_path / "out")
    sweep = json.loads((tmp_path / "out/result.json").read_text())["sweeps"][0]
    assert (sweep["steps"], sweep["nodes"], sweep["metrics"]["training.loss_decreased"]) == (100, 2, 1)
    assert [(each["ending"], each["steps_kept"], each["steps_lost"]) for each in sweep["attempts"]] == [
        ("time-limit", 40, 0),
        ("node-lost", 31, 5),
        ("finished", 29, 0),
    ]
    assert list(sweep["time"].values()) == [500, 200, 10, 180, 110, 40]
    assert "40% training" in done.stdout and re.search(r"40 to 75 +5 +node-lost: n2", done.stdout)
    page = (tmp_path / "out/report.html").read_text()
    assert "40% training" in page and "n2 &lt;b&gt;was lost" in page


def test_an_older_folder_has_only_its_logs_to_go_by(restarted):
    sweep = run("report", restarted, "--json").json["sweeps"][0]
    assert [(each["ending"], each["steps_lost"]) for each in sweep["attempts"]] == [
        ("stopped", 0),
        ("unfinished", 5),
        ("finished", 0),
    ]
    assert "TIME LIMIT" in sweep["attempts"][0]["reason"] and sweep["steps"] == 100


def test_a_restarts_warm_up_does_not_count_as_speed(tmp_path):
    folder_of(tmp_path, {"rank-0.log.1": steps(0, 96), "rank-0.log": steps(95, 99)})
    assert run("report", tmp_path, "--json").json["metrics"][metrics.TOKENS] == 1000


def test_a_step_that_no_attempt_logged_is_named(tmp_path):
    folder_of(tmp_path, {"rank-0.log.1": steps(0, 49), "rank-0.log": steps(51, 99)})
    first, _ = run("report", tmp_path, "--json").json["sweeps"][0]["attempts"]
    assert first["reason"].endswith("step 50 is in the checkpoint, but in no log")


def test_attempts_are_ordered_by_number(tmp_path):
    logs = {f"rank-0.log.{n + 1}": steps(8 * n, 8 * n + 8) for n in range(12)}
    sweep = run("report", folder_of(tmp_path, logs | {"rank-0.log": steps(96, 99)}), "--json").json["sweeps"][
        0
    ]
    assert sweep["steps"] == 100 and sum(each["steps_lost"] for each in sweep["attempts"]) == 12


@pytest.mark.parametrize(("resumed_at", "code"), [(40, 0), (46, 1)])
def test_a_nan_counts_unless_its_step_was_trained_again(tmp_path, resumed_at, code):
    diverged = re.sub(r"(step: 45,.*loss: ).*", r"\1nan", steps(0, 45))
    folder_of(tmp_path, {"rank-0.log.1": diverged, "rank-0.log": steps(resumed_at, 99)})
    run("report", tmp_path, "--json", expect=code)


@pytest.mark.parametrize(
    "latest", [steps(31, 50) + "completed step: 51, seco", "", None], ids=["steps", "empty", "none"]
)
def test_a_run_that_is_still_going_is_incomplete(tmp_path, latest):
    folder_of(tmp_path, {"rank-0.log.1": steps(0, 39)} | ({} if latest is None else {"rank-0.log": latest}))
    record(
        tmp_path,
        {"started": START, "ended": START + 150, "logs": ["rank-0.log.1"], "ending": "hang"},
        {"started": START + 160, "logs": ["rank-0.log"], "resumed_from": 30},
    )
    if latest is not None:
        os.utime(tmp_path / "rank-0.log", (START + 300, START + 300))
    result = run("report", tmp_path, "--json", expect=1).json
    assert result["verdict"] == "INCOMPLETE" and "still going" in training_check(result)["detail"]
    sweep = result["sweeps"][0]
    assert [(each["ending"], each["steps_lost"]) for each in sweep["attempts"]] == [
        ("hang", 9),
        ("running", 0),
    ]
    assert sweep["time"]["total_seconds"] == (160 if latest is None else 300)


def test_what_only_the_launcher_saw_fails_the_run(tmp_path):
    folder_of(tmp_path, {"rank-0.log": steps(0, 99)})
    record(
        tmp_path, {"started": START, "logs": ["rank-0.log"], "ending": "failed", "reason": "n1 exited with 9"}
    )
    result = run("report", tmp_path, "--json", expect=1).json
    assert training_check(result)["detail"] == "n1 exited with 9, at step 99 of 100"


@pytest.mark.parametrize(("late_loss", "code"), [("7.800", 0), ("nan", 1)])
def test_many_ranks_in_one_large_log(tmp_path, late_loss, code):
    own, ranks = steps(0, 999, planned=1000), (3, 0, *range(4, 48))
    text = "".join(f"{rank:2}: {line}\n" for line in own.splitlines() for rank in ranks)
    text = re.sub(r"(17: completed step: 900,.*loss: ).*", rf"\g<1>{late_loss}", text)
    folder_of(tmp_path, {"all.log": text, "own.log": own})
    shared, alone = run("report", "all.log", "own.log", "--json", cwd=tmp_path, expect=code).json["sweeps"]
    assert (shared["steps"], shared["metrics"]) == (1000, pytest.approx(alone["metrics"]))


@pytest.mark.parametrize(
    "lines",
    [
        "Total memory size: 180.0 GB, Output size: 49.3 GB\n",
        "[train] Total estimated memory size: 180.0 GB, e\n[eval] Total estimated memory size: 60.0 GB, e\n",
    ],
    ids=["MaxText 0.2.3", "MaxText 0.2.5"],
)
def test_the_predicted_memory_stands_beside_the_logs(tmp_path, lines):
    lines += (
        "\tUsing (GB) 49.5 / 186.23 (26.580035%) on rocm:0\n\tUsing (GB) 9.1 / 2000.0 (0.455000%) -->  A\n"
    )
    folder = folder_of(tmp_path / "run", {"rank-0.log": lines + steps(0, 9, planned=10)})
    predicted = {"predicted_gib": 177.3, "allowed_gib": 186.2}
    record(
        folder,
        {"started": START, "ended": START + 99, "ending": "finished", "logs": ["rank-0.log"], **predicted},
    )
    shown = run("report", folder, "--out", tmp_path / "out").stdout
    assert re.search(
        r"memory +180\S* GiB/GPU +predicted 177.3 \(-1.5%\); JAX had 186.2, predicted 186.2", shown
    )
