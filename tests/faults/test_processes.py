"""Faults of processes: kills, signals, other writers, and where the output goes."""

import os
import re
import shutil
import signal
import subprocess

import pytest

import cli
from faults import kill_loop
from faults.trial import fingerprint
from sites import wait_for
from standins import is_running

pytestmark = pytest.mark.slow


def test_03_kill_while_installing_packages_leaves_no_usable_venv(trial, site, server):
    trial.begin()
    server.add_package("many", "1.0", {f"many/m{number}.py": "" for number in range(6000)})
    manifest = site.manifest(extra='packages.many = "1.0"')
    running = site.start("venv", release=manifest)
    half_made = site.prefix / "generations/2/venv/lib/python3.12/site-packages/many"
    running.wait_for(half_made.exists)
    kill_loop.kill_with_children(running)
    trial.assert_unharmed()
    assert "unfinished" in site.run("status").stdout
    assert "unfinished" in site.run("rollback", 2, expect=2).stderr
    site.install("venv", release=manifest)
    assert len(list((site.site_packages / "many").glob("m*.py"))) == 6000
    trial.finish("venv")


def test_10_a_second_installer_names_the_holder_and_waits(trial, site, server):
    trial.begin()
    stall = server.fault("therock", "stall", after=1000)
    first = site.start("rocm")
    first.wait_for(stall.reached.is_set)
    second = site.start("rocm")
    second.wait_for(lambda: f"process {first.pid}" in second.output)
    assert f"process {first.pid}" in site.run("status").stderr
    trial.assert_unharmed()
    assert second.poll() is None
    stall.clear()
    assert (first.wait(), second.wait()) == (0, 0)
    assert "Nothing to do" in second.output and site.record["generation"] == 2
    trial.assert_as_clean("rocm")


def test_10_a_writer_on_a_node_with_locks_of_its_own_is_waited_for_while_it_lives(trial, site, server):
    trial.begin()
    holder = site.prefix / ".lock-holder"
    holder.write_text("ana on node7, process 41, since 2026-12-30 06:00:00\n")
    stall = server.fault("therock", "stall", after=1000)
    waiting = site.start("rocm")
    waiting.wait_for(lambda: "ana on node7" in waiting.output)
    assert not stall.reached.is_set()
    os.utime(holder, (0, 0))
    waiting.wait_for(stall.reached.is_set)
    assert f"process {waiting.pid}" in holder.read_text()
    os.utime(holder, (0, 0))
    waiting.wait_for(lambda: holder.stat().st_mtime, "a heartbeat")
    stall.clear()
    assert waiting.wait() == 0, waiting.output


def test_27_an_upgrade_that_fails_at_any_step_leaves_the_old_one_active(trial, site, server):
    trial.begin("all")
    for path in ("Primus.git", "/rocm-sdk-core/", "rocm_sdk_devel-"):
        outage = server.fault(path, "status", status=404)
        trial.fail(release="v26.7")
        outage.clear()
    site.control.set("te_sdist", "fail")
    messages = trial.fail(release="v26.7")
    assert "te failed while building" in messages and "setup.py bdist_wheel" in messages
    assert f"log: {site.prefix}/logs/te.log" in messages and "rocm-jax-install all" in messages
    site.control.clear("te_sdist")
    server.add_package("flax", "0.12.99", {"flax/__init__.py": "raise ImportError('broken')"})
    assert "import flax" in trial.fail(release=site.manifest("v26.7", 'jax.packages.flax = "0.12.99"'))
    site.install(release="v26.7")
    trial.assert_as_clean("all", release="v26.7")


def test_30_a_signal_stops_the_children_before_the_lock_goes(trial, site):
    trial.begin()
    site.control.set("tensorflow", "hang")
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        running = site.start("tf_source")
        children = [site.control.pid(name) for name in ("tensorflow", "tensorflow-child", "bazel-server")]
        running.send_signal(number)
        wait_for(lambda: not (site.prefix / ".lock-holder").exists())
        assert not any(map(is_running, children))
        assert running.wait() == 128 + number
        assert "Traceback" not in running.output
        for path in site.control.folder.glob("*.pid"):
            path.unlink()
        trial.assert_unharmed()
    site.control.clear("tensorflow")
    trial.finish("tf_source")


def test_35_a_compiler_killed_for_memory_is_explained_and_resumes(trial, site):
    trial.begin()
    site.control.set("rccl", "oom")
    messages = trial.fail("rccl", env={"MAX_JOBS": "2"})
    assert "lack of memory" in messages and "likely cause: " in messages and "--jobs 1" in messages
    site.control.clear("rccl")
    site.run("verify")
    # As a kill in the middle of making the build's venv leaves it.
    next(site.scratch.glob("*/build-rccl-*/venv/pyvenv.cfg")).unlink()
    site.install("rccl", "--jobs", "1")
    build = site.control.builds("rccl")[-1]
    assert build.found_partial_object and build.argv[build.argv.index("-j") + 1] == "1"
    trial.assert_as_clean("rccl")


def test_36_a_compiler_that_outlives_a_kill_cannot_spoil_the_next_run(trial, site):
    trial.begin()
    site.control.set("rccl", "hang")
    running = site.start("rccl")
    stray = site.control.pid("rccl-child")
    running.kill9()
    assert is_running(stray)
    site.control.clear("rccl")
    assert "thrown away" in trial.finish("rccl")
    assert not is_running(stray)
    assert "--no_clean" not in site.control.builds("rccl")[-1].argv
    assert (site.prefix / "rocm/lib/librccl.so.1").read_bytes().startswith(b"\x7fELF")


def test_37_a_running_job_keeps_seeing_one_generation(trial, site):
    trial.begin("jax")
    script = "import sys\nfor name in sys.stdin:\n m = __import__(name.strip())\n"
    script += " print(m.__version__, m.__file__, flush=True)"
    command = ["bash", "-c", '. "$0"; python -c "$1"', site.prefix / "env.sh", script]
    with subprocess.Popen(
        command, env={"PATH": os.defpath}, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as job:

        def imported(name):
            print(name, file=job.stdin, flush=True)
            version, path = job.stdout.readline().split()
            assert path.startswith(f"{trial.generation}/")
            return version

        assert imported("jaxlib") == "0.10.0"
        site.install("jax", release="v26.7")
        assert site.versions()["jax"] == "0.11.0" and imported("jax") == "0.10.0"
        site.run("rollback")
        assert imported("flax") == "0.12.2"
    trial.assert_as_clean("jax")


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("import time; time.sleep(600)", "did not finish within 4 s"),
        ("import ctypes; ctypes.string_at(0)", "Segmentation fault"),
    ],
    ids=["hangs", "segfaults"],
)
def test_47_verification_that_hangs_or_crashes_fails_and_does_not_switch(trial, site, server, body, cause):
    trial.begin("jax")
    server.add_package("flax", "0.12.99", {"flax/__init__.py": body})
    manifest = site.manifest(extra='jax.packages.flax = "0.12.99"')
    limit = ["--verify-timeout", "4"] if "sleep" in body else []
    assert cause in trial.fail("jax", *limit, release=manifest)
    assert "failed its verification" in site.run("rollback", 2, expect=2).stderr
    trial.finish("jax")


def test_49_a_closed_pipe_or_no_terminal_does_no_harm(trial, site):
    trial.begin()
    command = [*cli.PROGRAM, *site.arguments(["rocm", "--json"], None, None), "--prefix", site.prefix]
    read_end, write_end = os.pipe()
    os.close(read_end)
    done = subprocess.run(
        list(map(str, command)), env=cli.environment(site.env), stdout=write_end, stderr=write_end
    )
    os.close(write_end)
    assert done.returncode == 0
    trial.assert_as_clean("rocm")

    site.control.set("rccl", "hang")
    running = site.start("rccl")
    running.wait_for(
        lambda: re.search(r"rccl: building with \d+ jobs, .* so far", running.output), "a heartbeat"
    )
    running.terminate()
    running.wait()
    assert not set(running.log.read_bytes()) & {0x1B, 0x0D, 0x08}


def test_50_a_kill_at_a_random_moment_leaves_the_old_or_the_new(site, trial):
    expected = {release: trial.clean(("all",), release, "gfx942") for release in kill_loop.RELEASES}
    outcomes = kill_loop.run(site, expected, kills=3, seed=50)
    assert outcomes["old"] + outcomes["new"] == 3


def test_the_fingerprint_shows_a_library_of_another_release(site):
    site.install("te", "--no-verify", release="v26.7")
    clean, libraries = fingerprint(site), ("rocm/lib/libamdhip64.so.7", "venv/**/transformer_engine_jax*.so")
    with site.beside("other") as other:
        other.install("te", "--no-verify", release="v26.8")
        for pattern in libraries:
            (ours,), (theirs,) = (
                each.generation.glob(pattern.replace("**", "lib/**")) for each in (site, other)
            )
            ours.unlink()
            shutil.copy(theirs, ours)
    mixed = fingerprint(site)["files"]
    changed = {
        os.path.basename(name).partition(".")[0] for name in mixed if mixed[name] != clean["files"][name]
    }
    assert changed == {"libamdhip64", "transformer_engine_jax"}
