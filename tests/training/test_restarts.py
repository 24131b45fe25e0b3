"""Resuming and restarting stand-ins for Primus and MaxText: on one node, and on real Slurm and sshd."""

import os
import shutil
import signal

import pytest

import cli
from clusters import Lab, launcher_of
from sites import wait_for

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("restarts")]
ENDLESS = ("steps=100000", "step_seconds=0.05", "checkpoint_period=10")
SLURM = """\
AuthInfo=cred_expire=5
SlurmdTimeout=20
ReturnToService=2
PreemptType=preempt/partition_prio
PreemptMode=CANCEL
PartitionName=low Nodes=node[1-2] PriorityTier=0 GraceTime=60
"""


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_and_stops_and_the_same_command_goes_on(run, number):
    if number == signal.SIGINT:
        run.through_primus()
    running = run.start("--restarts", 3, *ENDLESS, "checkpoint_period=50000")
    running.wait_for(lambda: run.trains(1))
    second = run("--restarts", 3, expect=2)
    assert "Another launch is using" in second.stderr and f"process {running.pid} " in second.stderr
    running.send_signal(number)
    assert running.wait(60) == 128 + number
    saved = run.saved
    assert saved == run.attempts[0]["last_step"] + 1
    assert f"The last good checkpoint is of step {saved}. To go on from it: " in running.output

    assert f"unfinished run in {run.folder}" in cli.run("status", "--prefix", run.prefix).stdout

    done = run("--restarts", 3, f"steps={saved + 3}", "--json")
    assert str(run.folder) not in cli.run("status", "--prefix", run.prefix).stdout
    assert f"Resuming from the checkpoint of step {saved}." in done.stderr
    assert (done.json["resumed_from"], done.json["first_step"]["step"]) == (saved, saved + 1)
    assert run.endings == ["stopped", "finished"]
    assert [each["logs"] for each in run.attempts] == [["rank-0.log.1"], ["rank-0.log"]]
    assert "This run has finished" in run("--restarts", 3, f"steps={saved + 3}").stderr
    assert len(run.attempts) == 2


def test_ctrl_c_without_checkpoints_says_that_nothing_was_saved(run):
    running = run.start(*ENDLESS)
    running.wait_for(lambda: run.trains(1))
    running.send_signal(signal.SIGINT)
    assert running.wait(60) == 130
    assert "Nothing was saved" in running.output


def test_second_ctrl_c_does_not_wait_for_the_save(run):
    running = run.start("--restarts", 3, "hang_at=2")
    running.wait_for(lambda: run.trains(1))
    running.send_signal(signal.SIGINT)
    running.wait_for(lambda: "Ctrl-C again" in running.output)
    running.send_signal(signal.SIGINT)
    assert (running.wait(60), run.endings) == (130, ["stopped"])


@pytest.mark.parametrize(
    ("arguments", "endings", "words"),
    [
        (["learning_rate=50"], ["nan"], "as it would fail again"),
        (["attention=missing"], ["failed"], "as it would fail again"),
        (["data_ends_at=12", "steps=100"], ["out-of-data"], "The data ran out after 12 of 100 steps"),
        (["die_at=9"], ["killed", "killed"], "got no further than the one before"),
        (["hang_at=9", "--hang-timeout", 3], ["hang", "hang"], "got no further than the one before"),
    ],
)
def test_what_will_fail_again_is_not_retried(run, arguments, endings, words):
    done = run("--restarts", 5, *arguments, expect=1)
    assert run.endings == endings
    assert words in done.stderr


def test_a_run_stays_on_its_generation(run, stack):
    run("--restarts", 1, "steps=2")
    first, second = stack.generation, stack.prefix / "generations/99"
    shutil.copytree(first, second, symlinks=True)
    try:
        cli.run("rollback", 99, "--prefix", stack.prefix)
        assert (
            f"stays on the generation that it began with, {first}" in run("--restarts", 1, "steps=4").stderr
        )
        assert f"{first}/venv/bin/python" in (run.folder / "launch.txt").read_text()
    finally:
        cli.run("rollback", first.name, "--prefix", stack.prefix)


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    with Lab(tmp_path_factory.mktemp("lab"), conf=SLURM) as lab:
        yield lab


@pytest.fixture(params=["salloc", "sbatch"])
def submit(request, lab, run):
    """Starts an endless run on two nodes, and waits for its steps. Afterwards scancel must end it."""
    started = []

    def submit(*arguments):
        words = [*run.words, "--nodes", 2, "--restarts", 3, *ENDLESS, *arguments]
        env = {"ROCM_JAX_NODE_TIMEOUT": 8}
        if request.param == "salloc":
            started.append(lab.start(*words, env=env))
        else:
            (lab.folder / "job.sh").write_text(lab.run(*words, "--sbatch").stdout)
            lab.shell(f"ROCM_JAX_NODE_TIMEOUT=8 sbatch --output={run.folder}.out job.sh")
        wait_for(lambda: run.trains(1), "the first steps", 120)
        return lab.shell("squeue --noheader --states=running --format=%i").strip()

    yield submit
    count = len(run.attempts)
    lab.shell("scancel --user root")
    assert [each.wait(90) for each in started] == [1] * len(started)
    wait_for(lambda: not lab.shell("squeue --noheader") and not lab.leftovers(), "the job to end", 120)
    assert (len(run.attempts), run.endings[-1]) == (count, "stopped")


def goes_on_after(run, ending):
    wait_for(lambda: run.trains(2), "the restart", 180)
    first, second = run.attempts
    assert (first["ending"], second["restart"]) == (ending, 1)
    assert second["first_step"] == second["resumed_from"] + 1
    return first, second


def test_near_the_time_limit_it_saves_and_queues_again(lab, run, submit):
    job = submit("--slurm=--time=5", "checkpoint_period=50000")
    lab.shell(f"scontrol update JobId={job} TimeLimit=1")
    wait_for(lambda: run.endings[0], "the save", 60)
    lab.shell(f"scontrol update JobId={job} TimeLimit=5 || true")
    first, second = goes_on_after(run, "time-limit")
    assert second["resumed_from"] >= first["last_step"] - 5 and second["resumed_from"] > 0


def test_on_preemption_it_saves_and_queues_again(lab, run, submit):
    run.through_primus()
    submit("--slurm=--partition=low", "checkpoint_period=50000")
    lab.shell("sbatch --nodes=2 --exclusive --output=/dev/null --wrap true")
    _, second = goes_on_after(run, "preempted")
    assert second["resumed_from"] > 0


def test_under_ssh_a_killed_rank_restarts_in_place_until_the_restarts_are_used_up(lab, run):
    running = lab.start(*run.words, *lab.engines["ssh"], "--restarts", 1, *ENDLESS)
    for number in (1, 2):
        running.wait_for(lambda number=number: run.trains(number))
        lab.shell(f"kill -9 {lab.trainers()[1]}")
    assert running.wait(60) == 1
    assert "--restarts 1 is used up" in running.output
    assert [each["nodes"] for each in run.attempts] == [["node1", "node2"]] * 2


def test_ctrl_c_saves_on_several_nodes_and_leaves_nothing(lab, run):
    running = lab.start(*run.words, "--nodes", 2, "--restarts", 1, *ENDLESS, "checkpoint_period=50000")
    running.wait_for(lambda: run.trains(1))
    os.kill(launcher_of(running), signal.SIGINT)
    assert (running.wait(60), run.endings) == (130, ["stopped"])
    assert run.saved > 0 and not lab.leftovers()


def test_nodes_that_do_not_share_the_checkpoints_folder_start_nothing(lab, stack, run):
    run = type(run)(stack, lab.private)
    done = lab.run(*run.words, *lab.hosts("node[2-3]"), "--restarts", 1, expect=2)
    assert "not every node shares the checkpoints' folder with node2" in done.stderr
    assert "node3: " in done.stderr
    assert not run.attempts


def test_under_ssh_a_lost_node_is_waited_for(lab, run):
    words = [*run.words, *lab.hosts("node[1,3]"), "--restarts", 1, *ENDLESS]
    running = lab.start(*words, env={"ROCM_JAX_NODE_TIMEOUT": 5})
    running.wait_for(lambda: run.trains(1))
    lab.shell("ip link set to-node3 down")
    running.wait_for(lambda: "trying again" in running.output)
    lab.shell("ip link set to-node3 up; ip neighbour flush all; ip -n node3 neighbour flush all")
    goes_on_after(run, "node-lost")
    os.kill(launcher_of(running), signal.SIGINT)
    assert running.wait(60) == 130


# Last, as Slurm takes a while to trust the node again.
def test_a_lost_node_is_replaced(lab, run, submit):
    submit("--slurm=--partition=all")
    lost = run.attempts[0]["nodes"][1]
    lab.shell(f"ip link set to-{lost} down")
    try:
        _, second = goes_on_after(run, "node-lost")
        assert lost not in second["nodes"]
    finally:
        lab.shell(f"ip link set to-{lost} up; ip neighbour flush all; ip -n {lost} neighbour flush all")
        lab.shell(f"scontrol update NodeName={lost} State=RESUME || true")


def test_a_queued_or_suspended_job_holds_its_generation(lab, stack):
    def jobs():
        generations = lab.run("status", "--prefix", stack.prefix, "--json").json["generations"]
        return [
            held["description"] for each in generations for held in each["in_use"] if held["kind"] == "job"
        ]

    words = ["run", "--prefix", stack.prefix, "--nodes", 1]
    queued = lab.start(*words, "--slurm=--begin=now+1hour", "true")
    queued.wait_for(lambda: "queued and waiting" in queued.output)
    assert len(jobs()) == 1
    lab.shell("scancel --state=PENDING")
    queued.wait()
    assert jobs() == []

    (lab.folder / "job.sh").write_text(lab.run(*words, "--sbatch", "sleep", 600).stdout)
    job = lab.shell("sbatch --parsable job.sh").strip()
    try:
        (mark,) = wait_for(lambda: list(stack.prefix.glob("in-use/job-*")), "the job's mark")
        lab.shell(f"scontrol suspend {job}")
        os.utime(mark, (0, 0))
        assert [f"Slurm job {job}" in each for each in jobs()] == [True]
    finally:
        lab.shell(f"scancel {job}")
    wait_for(lambda: not jobs(), "the mark to expire")
