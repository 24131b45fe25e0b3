"""`score`, on AMD's MLPerf Training 5.0 submission and on altered copies of it."""

import json
import re
import shutil

import pytest

from cli import DATA, run
from rocm_jax_install.mlperf.rcps import student_quantile

MLPERF = DATA / "acceptance" / "mlperf"
RCPS = MLPERF / "rcps_llama2_70b_lora.json"


@pytest.fixture
def logs(tmp_path):
    """The ten logs without scaling.json, so that no figure can come from there."""
    return shutil.copytree(MLPERF / "amd-mi325x", tmp_path / "logs", ignore=shutil.ignore_patterns("*.json"))


def edit(paths, old, new):
    for path in paths:
        assert old in path.read_text()
        path.write_text(path.read_text().replace(old, new))


def set_batch_size(paths, size):
    edit(paths, '"global_batch_size", "value": 8', f'"global_batch_size", "value": {size}')


def test_amds_logs_give_the_published_score(logs):
    score = run("score", logs, "--rcps", RCPS, "--json").json
    assert round(score["minutes"], 2) == 22.04
    assert score["scaling_factor"] == pytest.approx(1.0511463844797178)
    assert score["rcp"]["minimum"] == pytest.approx(2960.634, abs=1e-3)
    dropped = {each["file"]: each["note"] for each in score["runs"] if not each["counted"]}
    assert dropped == {"result_6.txt": "dropped: slowest", "result_8.txt": "dropped: fastest"}


def test_the_factor_comes_from_scaling_json_or_is_one(logs):
    assert "22.04 minutes" in run("score", MLPERF / "amd-mi325x").stdout
    score = run("score", logs, "--json").json
    assert (round(score["minutes"], 4), score["scaling_factor"]) == (20.9643, 1)


def test_logs_as_people_save_them(logs):
    for number, path in enumerate(sorted(logs.iterdir())):
        lines = [f"0: \x1b[32m{line}\x1b[0m" for line in path.read_text().splitlines()]
        text = "\r\n".join(["+ mkdir results", *lines, ':::MLLOG {"namespace": "", "time_'])
        path.unlink()
        (logs / f"250530_{number}.log").write_bytes(text.encode(["utf-16", "utf-8-sig"][number % 2]))
    assert round(run("score", logs, "--rcps", RCPS, "--json").json["minutes"], 2) == 22.04


def test_one_run_that_did_not_converge_is_the_slowest_and_two_leave_no_score(logs):
    times = [each["minutes"] for each in run("score", logs, "--json").json["runs"]]
    edit([logs / "result_8.txt"], '"success"', '"aborted"')
    expected = sum(times[:7] + times[9:]) / 8
    assert run("score", logs, "--json").json["minutes"] == pytest.approx(expected)

    killed = logs / "result_2.txt"
    killed.write_text(killed.read_text()[:9000])
    result = run("score", logs, "--json", expect=1)
    assert result.json["minutes"] is None
    assert "2 runs did not converge or are not valid (result_2.txt, result_8.txt)" in result.stderr


@pytest.mark.parametrize(
    ("old", "new", "note"),
    [
        ('"key": "seed", ', '"key": "seed" ', "not valid: the event on line"),
        (r'"time_ms": \d+(?=.*"init_start")', '"time_ms": 0', "not valid: initialised for"),
    ],
)
def test_a_log_that_the_checker_rejects_counts_as_the_slowest(logs, old, new, note):
    fastest = logs / "result_8.txt"
    fastest.write_text(re.sub(old, new, fastest.read_text()))
    runs = run("score", logs, "--json").json["runs"]
    assert note in runs[8]["note"]
    assert [each["file"] for each in runs if not each["counted"]] == ["result_7.txt", "result_8.txt"]


def test_success_above_the_target_loss_is_not_convergence(logs):
    edit([logs / "result_0.txt"], "0.9234400391578674", "0.93")
    assert "did not converge: loss 0.9300" in run("score", logs).stdout


@pytest.mark.parametrize(
    ("batch_size", "code", "reference_mean", "reason"),
    [
        (4, 0, 3178.667, "the reference for batch size 8"),
        # Halfway between 3178.667 and 4032.
        (12, 1, 3605.333, "faster than is allowed by the references for batch sizes 8 and 16"),
        (256, 1, None, "above the largest reference, 128"),
    ],
)
def test_other_batch_sizes(logs, batch_size, code, reference_mean, reason):
    set_batch_size(logs.iterdir(), batch_size)
    check = run("score", logs, "--rcps", RCPS, "--json", expect=code).json["rcp"]
    assert reason in check["reason"]
    assert check["reference_mean"] == pytest.approx(reference_mean, abs=1e-3)


def test_references_slower_than_their_neighbours_are_pruned(logs, tmp_path):
    means = {2: 9000, 4: 2000, 8: 5000, 12: 4000}
    records = {
        str(size): {"Benchmark": "llama2_70b_lora", "BS": size, "samples to converge": [mean] * 20}
        for size, mean in means.items()
    }
    (tmp_path / "rcps.json").write_text(json.dumps(records))
    score = run("score", logs, "--rcps", tmp_path / "rcps.json", "--json").json
    assert (score["rcp"]["reference_mean"], score["scaling_factor"]) == (3000, 1)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda logs: (logs / "result_9.txt").unlink(), "too few runs: 9, where llama2_70b_lora needs 10"),
        (lambda logs: shutil.copy(logs / "result_1.txt", logs / "result_9.txt"), "are the same run"),
        (lambda logs: (logs / "result_3.txt").write_text("hello\n"), "result_3.txt has no :::MLLOG lines"),
        (lambda logs: set_batch_size([logs / "result_3.txt"], 16), "16: result_3.txt"),
        (lambda logs: (logs / "scaling.json").write_text('{"scaling_factor": 0}'), "scaling_factor: "),
        (lambda logs: [path.unlink() for path in logs.iterdir()], "has no MLPerf result logs"),
    ],
)
def test_bad_input_names_the_place_and_the_cause(logs, damage, message):
    damage(logs)
    stderr = run("score", logs, expect=2).stderr
    assert message in stderr and str(logs) in stderr


def test_llama_405b_may_converge_one_evaluation_early():
    score = run("score", MLPERF / "llama31-405b", "--rcps", MLPERF, "--json").json
    assert (round(score["scaling_factor"], 7), round(score["minutes"], 2)) == (1.1333333, 120.94)
    assert score["rcp"]["minimum"] <= score["rcp"]["submission_mean"] < score["rcp"]["minimum"] + 46_080


def write_runs(folder, benchmark, count, evaluations, division="closed"):
    """`evaluations` are pairs of a value and its metadata. Run N lasts N + 1 minutes."""
    for number in range(count):
        events = [
            ("submission_benchmark", benchmark, {}),
            ("submission_division", division, {}),
            ("global_batch_size", 64, {}),
            ("run_start", None, {}),
            *(("eval_accuracy", *each) for each in evaluations),
            ("run_stop", None, {"status": "success"}),
        ]
        records = (
            {
                "time_ms": 60_000 * (number + 1) * (key == "run_stop"),
                "key": key,
                "value": value,
                "metadata": more,
            }
            for key, value, more in events
        )
        (folder / f"result_{number}.txt").write_text("".join(f":::MLLOG {json.dumps(r)}\n" for r in records))
    return folder


def factor_against(folder, benchmark, references):
    record = {"Benchmark": benchmark, "BS": 64, "Epochs to converge": references * 10}
    (folder / "rcps.json").write_text(json.dumps({"only": record}))
    return run("score", folder, "--rcps", folder / "rcps.json", "--json").json["scaling_factor"]


@pytest.mark.parametrize(("benchmark", "needed"), [("llama31_8b", 10), ("flux1", 10), ("llama31_405b", 3)])
def test_each_benchmark_needs_its_number_of_runs(tmp_path, benchmark, needed):
    evaluations = [(0.5, {"samples_count": 100})]
    stderr = run("score", write_runs(tmp_path, benchmark, needed - 1, evaluations), expect=2).stderr
    assert f"{benchmark} needs {needed}" in stderr
    done = run("score", write_runs(tmp_path, benchmark, needed, evaluations), "--json")
    assert (done.json["minutes"], done.stderr) == ((needed + 1) / 2, "")


def test_the_quality_target_binds_the_closed_division(tmp_path):
    evaluations = [(3.31, {"samples_count": 100})]
    assert (
        "loss 3.3100, target 3.3"
        in run("score", write_runs(tmp_path, "llama31_8b", 10, evaluations), expect=1).stdout
    )
    run("score", write_runs(tmp_path, "llama31_8b", 10, evaluations, "open"))


def test_epochs_are_rounded_as_the_checker_rounds_them(tmp_path):
    write_runs(tmp_path, "dlrm_dcnv2", 10, [(0.803, {"epoch_num": 0.74996})])
    assert factor_against(tmp_path, "dlrm_dcnv2", [0.7, 0.82]) == pytest.approx(0.76 / 0.75)


def test_stable_diffusion_converges_at_the_first_checkpoint_that_meets_both_targets(tmp_path):
    qualities = {400: (70, 0.2), 100: (80, 0.1), 200: (95, 0.2), 300: (90, 0.15)}
    evaluations = [
        (value, {"samples_count": samples, "metric": name})
        for samples, values in qualities.items()
        for name, value in zip(("FID", "CLIP"), values, strict=True)
    ]
    write_runs(tmp_path, "stable_diffusion", 10, evaluations)
    assert factor_against(tmp_path, "stable_diffusion", [280, 340]) == pytest.approx(310 / 300)


@pytest.mark.parametrize(("freedom", "t"), [(1, 6.31375), (2, 2.91999), (5, 2.01505), (24, 1.71088)])
def test_student_quantiles_match_the_tables(freedom, t):
    assert student_quantile(0.95, freedom) == pytest.approx(t, abs=1e-5)
