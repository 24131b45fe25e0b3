"""A run remembers its options, keeps what is not its own, and loses no work. On the stand-in trainer."""

import json
import math
import re
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

import cli
from rocm_jax_install.base import files
from rocm_jax_install.base.errors import BadInput
from rocm_jax_install.runs.folder import RunFolder

pytestmark = pytest.mark.xdist_group("restarts")
slow = pytest.mark.slow
SAVING = ("--restarts", 1, "checkpoint_period=2")


def snapshot(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def test_it_trains_and_times_its_steps_by_the_clock(run):
    done = run("steps=8", "step_seconds=0.1", "--json")
    assert (done.json["status"], done.json["last_step"]["step"], run.endings) == ("passed", 7, ["finished"])
    # The stand-in claims 2 s for each, and 12,000 tokens that are no padding.
    line = r"step +6 of 8 .* rate 6.00e-04 +([\d,]+) tokens/s/device +(\S+) s/step +(\S+) s left"
    tokens, seconds, left = re.search(line, done.stderr).groups()
    devices = int(re.search(r"Num_devices: (\d+)", (run.folder / "rank-0.log").read_text())[1])
    assert float(seconds) != 2 and float(left) == pytest.approx(float(seconds), abs=0.06)
    assert int(tokens.replace(",", "")) * devices == pytest.approx(12000 / float(seconds), rel=0.05)


def test_the_folder_alone_resumes_a_run_also_after_a_move(run, tmp_path):
    run(*SAVING, "--tiny", "steps=8", "max_num_checkpoints_to_keep=100", "learning_rate=0.5")
    run.folder = run.folder.rename(tmp_path / "moved")
    assert "This run has finished" in run.again(cwd="/").stderr

    done = run.again("steps=12", "rope_max_timescale=500", cwd="/")
    assert "Resuming from the checkpoint of step 7." in done.stderr
    changes = re.findall(r"^  (\w+: .*)", done.stderr, re.M)
    assert sorted(changes) == ["rope_max_timescale: none then, 500 now", "steps: 8 then, 12 now"]
    assert (run.options["learning_rate"], run.options["base_emb_dim"]) == (0.5, 64)
    assert run.kept == [0, 2, 4, 6, 7, 8, 10, 11]


@slow
@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["vocab_size=512"], "vocab_size: 256 then, 512 now"),
        (["--precision=fp8"], "quantization: none then, nanoo_fp8 now"),
        (["dataset_type=hf"], "dataset_type: synthetic then, hf now"),
        (["mixtral-8x7b"], "model: llama2-7b then, mixtral-8x7b now"),
        (["run_name=other"], "would start again in"),
        (["enable_checkpointing=false", "--restarts=0"], "would train from the start"),
    ],
)
def test_a_change_that_the_checkpoint_cannot_take_is_refused_and_changes_nothing(run, arguments, words):
    run(*SAVING, "--tiny")
    before = snapshot(run.folder)
    assert words in run.again(*arguments, "steps=20", expect=2).stderr
    assert snapshot(run.folder) == before


@slow
def test_a_config_is_remembered_and_an_edit_to_it_is_the_later_wish(run, tmp_path):
    config = tmp_path / "own.yml"
    config.write_text("base_config: base.yml\nsteps: 3\nmax_num_checkpoints_to_keep: null\ndropout: 0.1\n")
    run(*SAVING, "base_config=own.yml", "steps=8", cwd=tmp_path)
    assert run.kept == [0, 2, 4, 6, 7]
    assert "This run has finished" in run(*SAVING, "base_config=own.yml", cwd="/").stderr

    config.write_text("base_config: base.yml\nsteps: 10\n")
    assert "steps: 8 then, 10 now" in run.again().stderr
    assert (run.options["dropout"], run.kept) == (0.1, [0, 2, 4, 6, 7, 8, 9])
    config.unlink()
    assert f"{config} is gone" in run.again("steps=11").stderr
    assert (run.options["dropout"], run.kept) == (0.1, [0, 2, 4, 6, 7, 8, 9, 10])


@slow
def test_a_default_prunes_only_what_it_has_kept_itself(run, tmp_path):
    run("enable_checkpointing=true", "checkpoint_period=2", "steps=8")
    run.again("--restarts", 1, "steps=10")
    assert run.kept == [0, 2, 4, 6, 7, 8, 9]
    shutil.rmtree(run.folder)
    run(*SAVING, "steps=8")
    run.again("steps=10")
    assert run.kept == [7, 8, 9]


@slow
def test_secrets_are_neither_shown_nor_remembered(run):
    secret = "0123456789abcdef"
    words = [f"wandb_api_key={secret}", f"--env=HF_TOKEN={secret}", f"hook=https://me:{secret}@example.org"]
    assert "wandb_api_key=*** " in run(*words, "--dry-run").stdout
    run(*SAVING, *words, "steps=2")
    assert not any(secret.encode() in content for content in snapshot(run.folder).values() if content)
    said = run.again("steps=3").stderr
    assert all(f"{name} is a secret" in said for name in ("wandb_api_key", "HF_TOKEN", "hook"))


@slow
@pytest.mark.parametrize("name", ["metrics.jsonl", "launch.txt", "run.json", "attempts.json", "rank-0.log"])
def test_a_users_file_with_one_of_our_names_is_left_alone(run, name):
    run.folder.mkdir()
    (run.folder / name).write_text('{"mine": 1}\n')
    assert str(run.folder / name) in run(expect=2).stderr
    assert snapshot(run.folder) == {run.folder / name: b'{"mine": 1}\n'}


@slow
def test_another_runs_checkpoints_are_neither_taken_over_nor_pruned(run, stack, tmp_path):
    words = [*SAVING, "base_output_directory=shared", "max_num_checkpoints_to_keep=9"]
    run(*words, "steps=8", cwd=tmp_path)
    before, other = snapshot(tmp_path / "shared"), type(run)(stack, tmp_path / "other")
    assert f"train --output {run.folder}" in other(*words, "steps=20", cwd=tmp_path, expect=2).stderr
    assert not other.folder.parent.exists()
    shutil.copytree(run.folder, other.folder)
    assert "the checkpoints of another run" in other.again("steps=20", expect=2).stderr
    assert snapshot(tmp_path / "shared") == before

    shutil.rmtree(run.folder)
    assert "Resuming from the checkpoint of step 7." in other(*words, "steps=9", cwd="/").stderr


@slow
@pytest.mark.parametrize(("full_at", "good"), [(8, 6), (11, 10)])
def test_a_failed_save_fails_the_run(run, full_at, good):
    done = run(
        "enable_checkpointing=true", "checkpoint_period=2", "steps=12", f"disk_full_at={full_at}", expect=1
    )
    assert f"The last good checkpoint is of step {good}. The steps after it, up to" in done.stderr
    assert [(each["ending"], each["saved"]) for each in run.attempts] == [("save-failed", False)]


@slow
def test_the_steps_are_saved_when_the_data_runs_out(run):
    done = run("--restarts", 1, "data_ends_at=12", "steps=100", expect=1)
    assert "The data ran out after 12 of 100 steps" in done.stderr and "num_epoch" in done.stderr
    assert (run.saved, run.attempts[0]["saved"]) == (11, True)


@slow
def test_real_data_is_saved_without_being_asked(run):
    *lines, last = run("dataset_type=grain", "steps=4").stderr.splitlines()
    assert last.endswith(f"The checkpoint of step 3 is saved in {run.checkpoints}/3")
    assert lines.count("Saved the checkpoint of step 3.") == 1


@slow
def test_a_nan_is_never_saved_and_prunes_nothing(run):
    done = run("--restarts", 1, "checkpoint_period=1", "nan_at=6", "steps=9", expect=1)
    assert "The last good checkpoint is of step 4." in done.stderr
    assert (run.kept, run.endings) == ([2, 3, 4], ["nan"])
    assert run.again("nan_at=-1", "--json").json["resumed_from"] == 4


def empty(checkpoint):
    for path in filter(lambda path: path.is_file(), list(checkpoint.rglob("*"))):
        path.unlink()


def rewrite(change):
    def damage(checkpoint):
        weights = checkpoint / "items/d/0"
        weights.write_text(change(weights.read_text()))

    return damage


@slow
@pytest.mark.parametrize(
    ("damage", "steps", "words"),
    [
        (empty, 8, "has been emptied"),
        (rewrite(lambda text: text[:5]), 8, "has lost files, or has been cut short"),
        (rewrite(lambda text: "?" * len(text)), 10, "could not be restored"),
        (
            rewrite(lambda text: json.dumps({"step": 7, "weight": math.nan}).ljust(99)),
            10,
            "could not be restored",
        ),
    ],
    ids=["emptied", "cut short", "garbled", "NaN"],
)
def test_a_bad_last_checkpoint_leads_back_to_the_last_good_one(run, damage, steps, words):
    run("enable_checkpointing=true", "checkpoint_period=2", "steps=8")
    damage(run.checkpoints / "7")
    done = run.again(f"steps={steps}", "--json")
    assert (
        f"The checkpoint of step 7 {words}. It is set aside, and the run goes back to step 6." in done.stderr
    )
    assert (done.json["resumed_from"], done.json["checkpoint"]) == (6, steps - 1)
    assert (run.checkpoints.with_name("bad-checkpoints") / "7.1").is_dir()


@slow
def test_a_run_without_a_good_checkpoint_does_not_start_again_by_itself(run):
    run(*SAVING, "steps=4")
    empty(run.checkpoints)
    assert "None of the checkpoints" in run.again(expect=2).stderr


@slow
def test_the_metrics_keep_their_whole_history(run):
    run(*SAVING, "eval_interval=3", "steps=4")
    run.again("steps=8")
    rows = list(map(json.loads, (run.folder / "metrics.jsonl").read_text().splitlines()))
    assert [row["step"] for row in rows if "learning/loss" in row] == list(range(8))
    assert [row["step"] for row in rows if "eval/avg_loss" in row] == [2, 5]


@slow
def test_a_run_whose_generation_is_gone_goes_on_with_the_active_one(run, stack):
    run(*SAVING, "steps=2")
    record = run.folder / "run.json"
    record.write_text(record.read_text().replace(str(stack.generation), f"{stack.prefix}/generations/77"))
    assert f"which is gone. It goes on with {stack.generation}." in run.again("steps=4").stderr
    assert run.saved == 3


@slow
def test_commands_in_the_same_second_get_a_folder_each(stack, tmp_path):
    words = [
        "train",
        "llama2-7b",
        "--prefix",
        stack.prefix,
        "--direct",
        "--nodes=1",
        "--gpus-per-node=8",
        "--sbatch",
    ]
    with ThreadPoolExecutor() as pool:
        scripts = list(pool.map(lambda _: cli.run(*words, cwd=tmp_path).stdout, range(4)))
    assert len({re.search(r" --output=(\S+)", script.splitlines()[-1])[1] for script in scripts}) == 4


def test_without_flock_only_the_requeued_job_takes_the_lock_over(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "has_flock", lambda _: False)
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    folder = RunFolder(tmp_path)
    with folder.claimed():
        left_by_a_dead_node = json.loads((tmp_path / ".lock").read_text()) | {"pid_namespace": "another"}
    (tmp_path / ".lock").write_text(json.dumps(left_by_a_dead_node))
    with pytest.raises(BadInput, match="Another launch"), folder.claimed():
        pass
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    with folder.claimed():
        assert folder.is_locked()
    assert not list(tmp_path.iterdir())
