"""`clean` keeps what jobs use, and `status` says what each generation is."""

import json
import os
import shutil
import signal
import subprocess
import time

import pytest

import cli
from sites import Running, wait_for

LATE_IMPORT = """
import os, sys, time
print("up", flush=True)
while not os.path.exists(sys.argv[1]):
    time.sleep(0.02)
import jax
"""


@pytest.fixture
def stack(site):
    site.install("jax", "--no-verify")
    return site


def start(site, *command, env=None):
    job = Running(list(map(str, command)), cli.environment(site.env | (env or {})), site.folder / "job.log")
    site.callback(lambda: (job.kill(), job.wait()))
    job.wait_for(lambda: "up\n" in job.output)
    return job


def start_run(site, *options):
    command = ["run", "--prefix", site.prefix, *options, "python", "-c", LATE_IMPORT, site.folder / "go"]
    return start(site, *cli.PROGRAM, *command)


def upgrade(site):
    site.install("jax", "rocm", "--force", "--no-verify")


def holders(site):
    return site.run("clean", "--dry-run", "--json").json["in_use"]


def marks(site):
    return list(site.prefix.glob("in-use/*"))


def test_a_job_outlives_an_upgrade_and_a_clean(stack):
    job, rocm = start_run(stack), (stack.prefix / "rocm").resolve()
    (kernels := stack.prefix / "cache/kernels-0/jax").mkdir(parents=True)
    upgrade(stack)
    said = stack.run("clean", "--downloads").stderr
    assert "Generation 1 stays" in said and f"`run` on {os.uname().nodename} (process {job.pid})" in said
    assert rocm.exists() and kernels.exists() and not (stack.prefix / "cache/files").exists()
    assert f"(process {job.pid})" in stack.run("status").stdout
    (stack.folder / "go").touch()
    assert job.wait() == 0, job.output
    wait_for(lambda: not marks(stack), "the mark to go")
    stack.run("clean", "--unused-days", 0)
    assert os.listdir(stack.prefix / "generations") == ["2"] and not rocm.exists()


def test_a_mark_from_another_node_holds_until_it_expires_or_is_forced(stack):
    job = start_run(stack)
    mark = json.loads(marks(stack)[0].read_text()) | {"host": "node7", "pid_namespace": "", "slurm_job": "41"}
    job.kill9()
    wait_for(lambda: not marks(stack), "the mark to go")
    upgrade(stack)
    assert holders(stack) == []

    (path := stack.prefix / "in-use/job-far.json").write_text(json.dumps(mark))
    (stack.prefix / "in-use/junk.json").write_text("{")
    os.mkfifo(stack.prefix / "in-use/pipe.json")
    (holder,) = holders(stack)
    assert "on node7" in holder["description"] and "Slurm job 41" in holder["description"]
    os.utime(path, (then := time.time() - 601, then))
    assert holders(stack) == []
    path.touch()
    stack.run("clean", "--force")
    assert os.listdir(stack.prefix / "generations") == ["2"] and not path.exists()


def test_the_heartbeat_renews_a_mark_until_its_process_ends(tmp_path):
    (mark := tmp_path / "mark").touch()
    os.utime(mark, (0, 0))
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as job:
        script = cli.ROOT / "installer/rocm_jax_install/state/heartbeat.sh"
        subprocess.run(["sh", script, str(job.pid), mark, "0.05"], check=True)
        wait_for(lambda: mark.stat().st_mtime, "a heartbeat")
    wait_for(lambda: not mark.exists(), "the mark to go")


def test_a_process_without_a_mark_is_found_on_this_host(stack):
    script = '. "$0"; echo up; exec sleep 600'
    job, first = start(stack, "sh", "-c", script, stack.prefix / "env.sh"), stack.generation
    upgrade(stack)
    assert [each["description"].partition("'s ")[2] for each in holders(stack)] == [
        f"`sleep` on this host (process {job.pid})"
    ]
    job.kill9()
    assert "your shell" in stack.run("clean", env={"VIRTUAL_ENV": first / "venv"}).stderr
    assert first.exists()


def test_an_unfinished_run_holds_its_generation_while_it_has_checkpoints(stack):
    stack.install("maxtext", "jaxreqs", "--no-verify")
    with (stack.generation / "maxtext/src/maxtext/configs/base.yml").open("a") as file:
        file.write("enable_checkpointing: true\ncheckpoint_period: 2\nenable_autocheckpoint: false\n")
    run, began = stack.folder / "run", stack.generation
    words = ["train", "llama2-7b", "--prefix", stack.prefix, "--output", run, "steps=100000"]
    words += ["--direct", "step_seconds=0.05", "enable_checkpointing=true", "checkpoint_period=2"]
    job = Running(list(map(str, [*cli.PROGRAM, *words])), cli.environment(stack.env), stack.folder / "log")
    stack.callback(lambda: (job.terminate(), job.wait()))
    job.wait_for(lambda: list(run.glob("output/*/checkpoints/[0-9]")))
    job.terminate()
    job.wait()
    upgrade(stack)
    assert f"unfinished run in {run}" in stack.run("clean").stderr and began.exists()
    shutil.rmtree(run)
    stack.run("clean", "--unused-days", 0)
    assert not began.exists() and not marks(stack)


def let_days_pass(site, days):
    """Move every time that the prefix holds into the past."""
    link, history = site.prefix / "current", site.prefix / ".history.json"
    shift, switched = days * 86400 * 10**9, link.lstat().st_mtime_ns
    for path in link, *site.prefix.glob("generations/*/installed.json"), *site.prefix.glob("**/pyvenv.cfg"):
        found = path.lstat()
        os.utime(path, ns=(found.st_atime_ns - shift, found.st_mtime_ns - shift), follow_symlinks=False)
    if history.exists() and (data := json.loads(history.read_text())).get("switched") == switched:
        data["switched"] -= shift
        data["active_until"] = {number: then - days * 86400 for number, then in data["active_until"].items()}
        history.write_text(json.dumps(data))


def left_by_clean(site, *options):
    site.run("clean", *options)
    return sorted(map(int, os.listdir(site.prefix / "generations")))


def test_a_shell_that_only_sourced_env_sh_survives_a_plain_clean(stack):
    """The shell's own variables are not in /proc, so it is as unseen as one on another node."""
    script = '. "$0"; echo up; while [ ! -e "$1" ]; do :; done; python -c "import jax" && hipcc --version'
    let_days_pass(stack, 100)
    shell = start(stack, "sh", "-c", script, stack.prefix / "env.sh", stack.folder / "go")
    shell.send_signal(signal.SIGSTOP)
    upgrade(stack)
    cleaned = stack.run("clean", "--json")
    (recent,) = cleaned.json["recent"]
    assert not cleaned.json["in_use"] and "Generation 1 stays until" in cleaned.stderr
    assert recent["kept_until"] == pytest.approx(time.time() + 30 * 86400, abs=600)
    (stack.folder / "go").touch()
    shell.send_signal(signal.SIGCONT)
    assert shell.wait() == 0, shell.output
    let_days_pass(stack, 29)
    assert left_by_clean(stack) == [1, 2]
    let_days_pass(stack, 2)
    assert left_by_clean(stack) == [2] and len(list(stack.prefix.glob("store/rocm-*"))) == 1


def test_the_days_count_from_the_last_switch_away_or_start_of_its_python(stack):
    for _ in range(3):
        stack.install("manifest", "--force", "--no-verify")
    let_days_pass(stack, 20)
    stack.run("rollback", 2)
    let_days_pass(stack, 20)
    os.utime(stack.prefix / "generations/3/venv/pyvenv.cfg")
    assert left_by_clean(stack) == [2, 3, 4]
    assert left_by_clean(stack, "--unused-days", 10) == [2, 3]
    assert left_by_clean(stack, "--force") == [2]


@pytest.mark.parametrize("history", ["missing", "damaged", "outdated"])
def test_after_a_switch_that_was_not_recorded_every_generation_may_have_been_active(stack, history):
    for _ in range(2):
        stack.install("manifest", "--force", "--no-verify")
    let_days_pass(stack, 100)
    # As an older release rolls back.
    (stack.prefix / "current").unlink()
    (stack.prefix / "current").symlink_to("generations/1")
    if history == "missing":
        (stack.prefix / ".history.json").unlink()
    elif history == "damaged":
        (stack.prefix / ".history.json").write_text("{}")
    assert left_by_clean(stack) == [1, 2, 3]
    let_days_pass(stack, 20)
    stack.run("rollback", 3)
    let_days_pass(stack, 20)
    assert left_by_clean(stack) == [1, 3]


def test_a_recent_generation_with_a_damaged_record_keeps_the_builds(stack):
    rocm = (stack.prefix / "rocm").resolve()
    upgrade(stack)
    (stack.prefix / "generations/1/installed.json").write_text("{")
    assert "All builds stay" in stack.run("clean").stderr and rocm.exists()


def test_status_shows_changes_and_drift_and_rollback_names_what_it_leaves(site, server):
    site.install("venv", release=site.cpu_manifest())
    site.install("jax", "--no-verify")
    server.add_package("mine", "1.0")
    site.pip("install", "mine")
    first, second = site.run("status", "--json").json["generations"]
    assert 0 < first["size"] < second["size"] and (first["changes"], second["compared_with"]) == ([], 1)
    assert f"jax {site.versions()['jax']} added" in second["changes"] and second["added"] == ["mine 1.0"]
    assert "It lacks what you added to generation 2: mine==1.0" in site.run("rollback").stderr

    record = site.record
    record["verification"]["status"] = "passed"
    (site.generation / "installed.json").write_text(json.dumps(record))
    assert "passed" in site.run("status").stdout
    site.pip("uninstall", "--yes", "pip")
    shown = site.run("status").stdout
    assert "drifted" in shown and "passed" not in shown and "pip was removed" in shown
    assert site.run("status", "--json").json["generations"][0]["verification"] == "unverified"
    assert site.run("all", "--list", "--json").json["stages"][-1]["state"] == "unverified"
    described = site.run("audit", "--format", "cyclonedx", expect=1).json["metadata"]["component"]
    assert {"name": "rocm-jax-install:verification", "value": "unverified"} in described["properties"]
