"""The judgement of a run follows from the course of its logs."""

import gzip

import pytest

from cli import DATA, run
from rocm_jax_install.logs.explain import explain_lines
from rocm_jax_install.runs.find import open_run
from rocm_jax_install.runs.verdict import judge

START = ["System Information: Jax Version: 0.10.0", "Config param steps: 10"]
TRACEBACK = ["Traceback (most recent call last):", '  File "train.py", line 7, in main', "    go()"]
STUCK = "E1226 09:06:14.2 2142 rendezvous.cc:116] This thread has been waiting for `x` and may be stuck."
BARRIER = "JaxRuntimeError: DEADLINE_EXCEEDED: Barrier timed out. Id: 7"
FAULT = "Memory access fault by GPU node-2 (Agent handle: 0x55) on address 0x7f. Reason: Unknown."
OUT_OF_DATA = "Training stopped: You may have run out of training data."
NO_MEMORY = "RESOURCE_EXHAUSTED: Out of memory while trying to allocate 9 bytes."


def steps(*bounds, loss="2.000"):
    return [
        f"completed step: {step}, seconds: 1.0, total_weights: 9, loss: {loss}" for step in range(*bounds)
    ]


def sample(name):
    return gzip.decompress((DATA / f"explain/{name}.log.gz").read_bytes()).decode().splitlines()


def write(path, lines):
    path.write_text("".join(f"{line}\n" for line in lines))
    return path


@pytest.fixture
def verdict(tmp_path):
    return lambda *lines: judge(open_run(write(tmp_path / "run.log", lines)))


def ids(findings):
    return [each.id for each in findings]


@pytest.mark.parametrize(
    ("ending", "status", "first", "retry_helps"),
    [
        (steps(5, 10), "passed", None, False),
        (
            ["Training stopped: Target loss self.config.target_eval_loss=2.1 is achieved."],
            "passed",
            None,
            False,
        ),
        ([], "unfinished", "unfinished", True),
        ([STUCK], "unfinished", "collective-stuck-later", True),
        ([STUCK, "This thread is unstuck waiting for `x`"], "unfinished", "unfinished", True),
        ([FAULT, "Aborted (core dumped)"], "failed", "gpu-fault", True),
        (
            ["slurmstepd: error: *** JOB 7 ON a CANCELLED AT 8 DUE TO TIME LIMIT ***"],
            "unfinished",
            "time-limit",
            True,
        ),
        (
            ["slurmstepd: error: *** JOB 7 ON a CANCELLED AT 8 DUE TO NODE FAILURE ***"],
            "failed",
            "slurm-requeued",
            True,
        ),
        (["Training stopped: Job is preempted.", *steps(5, 6)], "unfinished", "terminated", True),
        ([*TRACEBACK, "KeyboardInterrupt"], "unfinished", "interrupted", True),
        ([FAULT, "slurmstepd: error: *** STEP 7.0 ON a CANCELLED AT 8 ***"], "failed", "gpu-fault", True),
        ([NO_MEMORY], "failed", "device-memory-later", False),
        (steps(5, 10, loss="nan"), "failed", "nan-loss", False),
        ([OUT_OF_DATA], "failed", "data-ended", False),
        ([f"I0101 10:00:00.1 7 train.py:1] {OUT_OF_DATA}", *steps(5, 6)], "failed", "data-ended", False),
        (
            [*steps(5, 10), "W0101 10:00:00.1 7 a.cc:1] Failed to send RPC to coordination service"],
            "passed",
            None,
            False,
        ),
        ([*TRACEBACK, "KeyError: 1"], "failed", "unknown", True),
        ([*steps(5, 10), *TRACEBACK, "KeyError: 1"], "failed", "unknown", True),
        (
            [*steps(5, 10), "Exception ignored in: <function f>", *TRACEBACK, "KeyError: 1"],
            "passed",
            None,
            False,
        ),
    ],
)
def test_how_a_run_ends_decides(verdict, ending, status, first, retry_helps):
    found = verdict(*START, *steps(5), *ending)
    assert (found.status, ids(found.findings)[:1]) == (status, [first] if first else [])
    assert (found.retry_helps, found.planned_steps) == (retry_helps, 10)
    assert (found.reason is None) == (status == "passed")


def test_a_last_save_that_fails_fails_the_run(verdict):
    stopped = "Training stopped: Checkpointing failed. Error writing local file: No space left on device"
    found = verdict(*START, *steps(9), stopped, *steps(9, 10))
    assert (found.status, ids(found.findings)) == ("failed", ["disk-full"])


def test_an_unknown_error_at_start_up_will_come_again(verdict):
    assert not verdict(*START, *TRACEBACK, "KeyError: 1", "srun: error: a: task 1: Killed").retry_helps


@pytest.mark.parametrize(
    ("before", "line", "id", "phase"),
    [
        ([], BARRIER, "peer-lost", "start-up"),
        (steps(5), BARRIER, "peer-lost", "training"),
        (
            [*steps(5), "Waiting for step 5 to finish before checkpoint..."],
            BARRIER,
            "checkpoint-stalled",
            "saving",
        ),
        (["number parameters: 8 billion"], NO_MEMORY, "device-memory", "compiling"),
        ([], "HSA_STATUS_ERROR_OUT_OF_RESOURCES", "hsa-resources", "start-up"),
        (steps(5), "HSA_STATUS_ERROR_OUT_OF_RESOURCES", "hsa-scratch", "training"),
    ],
)
def test_advice_follows_the_phase(verdict, before, line, id, phase):
    first = verdict(*START, *before, line).findings[0]
    assert (first.id, first.phase) == (id, phase)


@pytest.mark.parametrize(
    "noise", [STUCK, NO_MEMORY, "E0101 10:00:00.1 7 new.cc:1] Something odd", "KeyError: 1"]
)
def test_what_steps_follow_is_harmless_and_at_the_end_is_the_lead(verdict, noise):
    survived = verdict(*START, noise, *steps(5), noise, *steps(5, 10))
    assert (survived.status, survived.findings, survived.warnings) == ("passed", [], [])
    assert verdict(*START, noise, *steps(5), noise).findings[0].evidence in noise


def test_a_crash_that_a_restart_got_past_is_a_warning(verdict):
    found = verdict(*START, *steps(5), FAULT, *START, *steps(3, 10))
    assert (found.status, ids(found.warnings)) == ("passed", ["gpu-fault"])


def test_a_late_step_of_another_rank_does_not_excuse_a_crash(verdict):
    lines = [f"{rank}: {step}" for step in steps(9) for rank in (0, 1)]
    assert verdict(*START, *lines, f"1: {FAULT}", f"0: {steps(9, 10)[0]}").reason.startswith("rank 1: A GPU")


def test_an_early_warning_does_not_pass_for_the_cause_of_a_later_error(verdict):
    warning = "W0101 10:00:00.1 7 a.cc:1] libfoo.so.1: cannot open shared object file"
    assert ids(verdict(warning, *TRACEBACK, "KeyError: 1").findings) == ["unknown", "system-library-missing"]


def test_a_kill_is_the_cause_only_if_it_came_before_the_cancellation(verdict):
    killed, cancelled = (
        "srun: error: a: task 1: Killed",
        "slurmstepd: error: *** STEP 7.0 ON a CANCELLED AT 8 ***",
    )
    assert ids(verdict(killed, cancelled).findings) == ["killed", "cancelled"]
    assert ids(verdict(cancelled, killed).findings) == ["cancelled"]


@pytest.mark.parametrize(
    ("ending", "component"),
    [
        (["F0101 10:00:00.1 7 gpu_compiler.cc:1] Check failed: a == b", "Aborted (core dumped)"], "XLA"),
        (["MIOpen Error: a.cpp:7: something new"], "MIOpen"),
        (["a:9:9 [0] init.cc:7 NCCL WARN Failed to do something new"], "RCCL"),
        (["slurmstepd: error: container_g_join failed: 7"], "Slurm"),
        (["[  12.3] amdgpu 0000:03:00.0: amdgpu: failed to do something new"], "the amdgpu driver"),
        ([TRACEBACK[0], '  File "/v/flax/core/scope.py", line 1, in f', "KeyError: 1"], "Flax"),
        (["mytool: cannot go on"], None),
    ],
)
def test_an_unknown_error_is_quoted_with_its_component(verdict, ending, component):
    found = verdict(*START, *steps(5), *ending)
    (first,) = found.findings
    assert (found.status, first.id, first.component, first.step) == ("failed", "unknown", component, 4)
    assert any(line.endswith(first.evidence) for line in ending)


def test_a_loss_of_zero_is_a_warning_unless_one_synthetic_batch_was_learnt(verdict):
    assert ids(verdict(*steps(4), *steps(4, 9, loss="0.000")).warnings) == ["zero-loss"]
    gradual = [*steps(4), *steps(4, 6, loss="0.001"), *steps(6, 9, loss="0.000")]
    assert verdict("Config param dataset_type: DatasetType.SYNTHETIC", *gradual).warnings == []
    assert ids(verdict("Config param dataset_type: DatasetType.HF", *gradual).warnings) == ["memorised"]


def test_a_loss_that_ends_far_above_its_start_is_a_warning(verdict):
    assert "from 2 to 31" in verdict(*steps(4), *steps(4, 9, loss="31.000")).warnings[0].title
    assert verdict(*steps(4), *steps(4, 6, loss="31.000"), *steps(6, 9, loss="2.500")).warnings == []


@pytest.mark.parametrize("name", ["maxtext-healthy", "maxtext-checkpoints", "primus-gpu-job-on-cpu"])
def test_a_healthy_run_shows_no_fault_at_any_moment(name):
    lines = [line for line in sample(name) if "Config param" not in line or "param steps" in line]
    for end in range(1, len(lines) + 1):
        found = ids(explain_lines(["Config param hardware: cpu", *lines[max(0, end - 20) : end]]))
        assert set(found) <= {"no-step", "unfinished"}, lines[end - 1]


def test_a_folder_is_judged_by_every_rank_of_its_latest_attempt(tmp_path):
    for rank in range(3):
        write(tmp_path / f"rank-{rank}.log", [*START, *steps(10)])
    write(tmp_path / "rank-0.log.1", [*START, *steps(3), FAULT])
    assert judge(open_run(tmp_path)).status == run("explain", "--json", tmp_path).json["status"] == "passed"
    write(tmp_path / "rank-2.log", [*START, *steps(4)])
    assert judge(open_run(tmp_path)).reason.startswith("rank 2: Not finished: the log ends at step 3 of 10")
    write(tmp_path / "rank-1.log", [*TRACEBACK, "KeyError: 1"])
    shown = run("explain", "--json", tmp_path, expect=1).json
    assert (shown["status"], shown["reason"]) == ("failed", judge(open_run(tmp_path)).reason)
    assert shown["reason"].startswith("rank 1: ")


def test_the_rank_that_died_comes_before_those_that_missed_it(tmp_path):
    for rank in range(256):
        write(
            tmp_path / f"rank-{rank}.log",
            [*START, *steps(5), "Segmentation fault" if rank == 77 else BARRIER],
        )
    first, second = judge(open_run(tmp_path)).findings
    assert (first.id, first.ranks, second.id, len(second.ranks)) == ("segfault-later", [77], "peer-lost", 255)


def test_the_rank_that_went_silent_is_named(tmp_path):
    for rank in range(3):
        write(tmp_path / f"rank-{rank}.log", [*START, *steps(5), *[BARRIER] * (rank != 1)])
    assert judge(open_run(tmp_path)).reason.startswith("rank 1: A rank's log breaks off")


@pytest.mark.parametrize("later_lines", [0, 100_000])
def test_a_flood_of_like_lines_hides_neither_the_cause_nor_its_line(verdict, later_lines):
    flood = [line for step in steps(30_000) for line in (step, "libtpu.so: cannot open shared object file")]
    cause = "librccl.so.1: cannot open shared object file"
    found = verdict(*flood[:-1], cause, *["  a line of a long dump"] * later_lines)
    assert [(each.id, each.line, each.step) for each in found.findings] == [
        ("rocm-library-missing", 60_000, 29_999)
    ]
