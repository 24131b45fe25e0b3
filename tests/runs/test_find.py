"""Which logs make up a run, and what its launcher's record adds to them."""

import gzip
import json

import pytest

from cli import run

FAULT = "Memory access fault by GPU node-2 (Agent handle: 0x55) on address 0x7f. Reason: Unknown.\n"
PLAN = "Config param steps: 100\n"
# Named as by Primus's logger, the oldest first.
PIECES = ("debug.2026-01-05_09-00-00_000001.log", "debug.2026-01-05_09-00-00_000001.2.log", "debug.log")


def steps(*bounds):
    return "".join(
        f"completed step: {step}, seconds: 2.000, Tokens/s/device: 9.000, loss: {9 - step / 50:.3f}\n"
        for step in range(*bounds)
    )


def write(folder, texts):
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in texts.items():
        (folder / name).write_text(text)
    return folder


def both(*paths):
    """What `explain` and `report` say."""
    explained = run("explain", "--json", *paths, expect=None).json
    return explained, run("report", "--json", paths[0], expect=None).json


@pytest.mark.parametrize(
    ("last", "status", "verdict"), [(100, "passed", "PASS"), (70, "unfinished", "INCOMPLETE")]
)
def test_the_pieces_of_a_rotated_log_are_one_log(tmp_path, last, status, verdict):
    pieces = dict(zip(PIECES, (PLAN + steps(30), steps(30, 60), steps(60, last)), strict=True))
    for rank in (1, 0):
        extract = {"info.2026-01-05_09-00-00_000002.log": PLAN, "info.log": steps(5)}
        folder = write(tmp_path / f"output/team/me/job/logs/pre_trainer/rank-{rank}", pieces | extract)
    write(folder.parent.parent / "master", {"master-debug.log": "Starting\n"})
    for paths in ([tmp_path / "output"], [folder / "debug.log"], [folder / name for name in PIECES]):
        explained, reported = both(*paths)
        assert (explained["status"], reported["verdict"]) == (status, verdict)
        assert reported["sweeps"][0]["steps"] == last


def test_a_finding_names_the_piece_and_its_line_there(tmp_path):
    write(tmp_path, {PIECES[1]: steps(30, 32) + FAULT, PIECES[2]: "Aborted\n"})
    (tmp_path / f"{PIECES[0]}.gz").write_bytes(gzip.compress((PLAN + steps(30)).encode()))
    explained = run("explain", "--json", tmp_path, expect=1).json
    first = explained["findings"][0]
    assert (first["file"], first["line"], explained["planned_steps"]) == (str(tmp_path / PIECES[1]), 3, 100)


def test_primus_without_a_debug_log_is_read_from_the_next_level(tmp_path):
    write(tmp_path / "logs/pre_trainer/rank-0", {"info.log": PLAN + steps(100), "error.log": ""})
    explained, reported = both(tmp_path)
    assert (explained["status"], reported["verdict"]) == ("passed", "PASS")


def test_report_names_the_runs_of_a_folder_that_holds_several(tmp_path):
    for name in ("one", "two"):
        write(tmp_path / name, {"rank-0.log": steps(9)})
    assert str(tmp_path / "two") in run("report", tmp_path, "--json", expect=2).stderr


@pytest.mark.parametrize(
    ("ending", "last_lines", "status", "words"),
    [
        ("hang", "", "failed", "as the launcher saw it"),
        ("failed", FAULT, "failed", "as the launcher saw it: A GPU"),
        ("preempted", "Barrier timed out. Id: 7\nKeyError: 1\n", "unfinished", "saw it, at step 49 of 100"),
        ("stopped", "completed step: 50, loss: nan\n", "failed", "NaN"),
        ("finished", "", "failed", "ends at step 49 of 100"),
        (None, "", "unfinished", "still going"),
        (None, FAULT, "failed", "A GPU"),
    ],
)
def test_the_launchers_record_comes_first(tmp_path, ending, last_lines, status, words):
    attempt = {"number": 1, "started": 1, "logs": ["rank-0.log"], "ending": ending}
    record = {"format": 1, "attempts": [attempt | {"reason": "as the launcher saw it"}]}
    write(tmp_path, {"rank-0.log": PLAN + steps(50) + last_lines, "attempts.json": json.dumps(record)})
    explained, reported = both(tmp_path)
    assert explained["status"] == status and words in explained["reason"]
    assert reported["sweeps"][0]["checks"][0]["detail"] == explained["reason"]
    assert explained["reason"] in run("explain", tmp_path, expect=1).stdout


def test_a_last_step_that_is_saved_but_not_logged_is_done(tmp_path):
    attempt = {"number": 1, "started": 1, "logs": ["rank-0.log"], "ending": "finished"}
    record = {"format": 1, "attempts": [attempt | {"planned_steps": 100, "checkpoint": 99}]}
    log = steps(98) + "Training stopped: Job is preempted.\n" + steps(98, 99)
    explained, reported = both(write(tmp_path, {"rank-0.log": log, "attempts.json": json.dumps(record)}))
    assert (explained["status"], explained["findings"], reported["verdict"]) == ("passed", [], "PASS")


def test_a_metrics_file_is_judged_by_its_runs_record(tmp_path):
    attempt = {"number": 1, "started": 1, "logs": ["rank-0.log"], "ending": "hang"}
    texts = {"attempts.json": json.dumps({"format": 1, "attempts": [attempt]})}
    write(tmp_path, texts | {"metrics.jsonl": '{"learning/loss": 2.0, "step": 0.0}\n'})
    explained, reported = both(tmp_path / "metrics.jsonl")
    assert (explained["status"], reported["verdict"]) == ("failed", "FAIL")


def test_a_log_that_fails_before_its_first_step_fails_in_both(tmp_path):
    explained, reported = both(write(tmp_path, {"run.log": PLAN + FAULT}) / "run.log")
    assert (explained["status"], reported["verdict"]) == ("failed", "FAIL")
