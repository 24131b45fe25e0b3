"""The screen before a training, and hangs, with real MaxText on real Slurm."""

import pytest

import cli
from clusters import Lab
from faulty_runs import FaultyRun

pytestmark = pytest.mark.slow


@pytest.fixture
def run(cpu_prefix, tmp_path):
    with Lab(tmp_path) as lab:
        yield FaultyRun(lab, cpu_prefix)


def test_a_node_that_computes_wrongly_is_named_and_nothing_trains(run):
    running = run.start("node2:wrong")
    assert running.wait(120) == 1
    assert "Rank 1 (node2) failed the screen: gemm f32 on device 0: 256³: error" in running.output
    assert (run.named, run.steps) == ("node2", 0)
    assert "failed the screen" in cli.run("explain", run.folder, expect=1).stdout


def test_a_slow_node_is_replaced_and_a_stopped_rank_is_named_with_its_stack(run):
    running = run.start("node1:slow", "steps=100000", "--restarts=1")
    running.wait_for(lambda: run.steps > 5)
    assert "Rank 0 (node1) failed the screen: gemm f32 on device 0: slow: " in running.output
    assert [each["nodes"] for each in run.attempts] == [["node1", "node2"], ["node2", "node4"]]
    # With no timeout given. JAX would end the other rank after 100 s, and that one would be blamed.
    run.stop_rank(1)
    assert running.wait(120) == 1
    assert "Rank 1 (node4) hung: no progress for " in running.output
    stopped, waiting = run.attempts[1]["stacks"]
    assert (stopped["ranks"], stopped["state"], waiting["ranks"], waiting["state"]) == (
        [1],
        "stopped",
        [0],
        None,
    )
    for group in (stopped, waiting):
        assert any(frame.endswith(" in train_loop") for frame in group["frames"])
    assert not run.lab.leftovers()


def test_a_rank_that_is_stuck_with_the_gil_is_found_in_its_own_code(run):
    running = run.start("node1:stuck-in-c", "steps=100000", "--no-screen", "--hang-timeout=60")
    running.wait_for(lambda: run.steps > 5)
    run.trigger.touch()
    assert running.wait(150) == 1
    assert run.named == "node1" and "node2: waiting at " in running.output
    report = cli.run("report", run.folder, "--out", run.folder.parent / "report", expect=1).stdout
    for said in (running.output, cli.run("explain", run.folder, expect=1).stdout, report):
        assert "node1: stuck at " in said and " in users_own_code" in said and "told to stop" not in said
