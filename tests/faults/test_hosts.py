"""Faults of the host: its disks, its tools, its other users."""

import errno
import os
import shutil
import subprocess
from pathlib import Path

import pytest

import users
from faults.trial import Trial
from sites import Site
from users import ALICE, BOB, TEAM, needs_root

pytestmark = pytest.mark.slow


@needs_root
def test_09_a_full_disk_is_foreseen_or_stops_cleanly(trial, site):
    with users.tmpfs(site.prefix, "200m") as resize:
        assert "of disk space free" in site.install("rocm", expect=3).stderr
        assert site.server.requests == []
        resize("8g")
        trial.begin()
        stall = site.server.fault("therock", "stall", after=1000)
        running = site.start("rocm")
        running.wait_for(stall.reached.is_set)
        running.wait_for((site.prefix / "generations/2/pylock.toml").exists)
        resize(f"{shutil.disk_usage(site.prefix).used // 1024 + 1000}k")
        stall.clear()
        assert running.wait() == 1
        assert "No space left on device" in running.output and "Traceback" not in running.output
        trial.assert_unharmed()
        resize("8g")
        trial.finish("rocm")


def test_09_a_quota_stops_cleanly(trial):
    trial.begin()
    messages = trial.fail("rocm", wrapper=["prlimit", "--fsize=2000000"])
    assert "File too large" in messages and "quota" in messages
    trial.finish("rocm")


@needs_root
def test_11_two_users_on_one_cache_do_not_interfere(world, server, once):
    with users.open_folder() as folder, Site(world, server, folder, "alice") as alice:
        bob = users.hand_over(alice.beside("bob"), BOB, umask=0o077)
        users.hand_over(alice, ALICE, umask=0o077)
        cache = folder / "cache"
        cache.mkdir()
        cache.chmod(0o1777)
        stall = server.fault("therock", "stall", times=2, after=1000)
        stuck = alice.start("rccl", "--cache", cache)
        stuck.wait_for(stall.reached.is_set)
        # Bob neither waits for Alice's download nor trips over her files.
        bob.install("rccl", "--cache", cache)
        assert stuck.poll() is None
        stall.clear()
        assert stuck.wait() == 0, stuck.output
        for site in (alice, bob):
            Trial(site, once).assert_as_clean("rccl")
        carol = users.hand_over(alice.beside("carol"), BOB + 1)
        carol.install("rccl", "--cache", cache, "--offline")
        assert alice.control.names() == ["rccl"]


def test_24_missing_tools_and_headers_are_all_reported_before_any_download(trial, site, server):
    trial.begin()
    tools = site.folder / "few-tools"
    tools.mkdir()
    for name in ("bash", "make", "perl", "gzip", "getopt"):
        (tools / name).symlink_to(shutil.which(name))
    for name, script in {"git": "echo git version 2.27.0", "pkg-config": "exit 1"}.items():
        (tools / name).write_text(f"#!/bin/sh\n{script}\n")
        (tools / name).chmod(0o755)
    python = site.folder / "headless/bin/python3.12"
    python.parent.mkdir(parents=True)
    real = Path(site.record["choices"]["python"])
    shutil.copy(real, python)
    (site.folder / "headless/lib").symlink_to(real.parent.parent / "lib")
    requests = len(server.requests)
    messages = trial.fail("all", "--python", python, env={"PATH": tools}, expect=3)
    for missing in ("g++ is not", "zip is not", "xxd is not", "git 2.31", "Python.h cannot", "lzma.h cannot"):
        assert missing in messages
    (install_line,) = [line for line in messages.splitlines() if " install -y " in line and "hint" in line]
    assert "zip" in install_line and "python3" in install_line
    assert len(server.requests) == requests
    trial.finish("all")


def test_25_without_a_gpu_the_install_is_unverified_but_imports_still_count(trial, site, server):
    refusal = site.run("all", "--release", site.manifest(), *site.mirrors, expect=3).stderr
    assert "--arch" in refusal and "--cpu" in refusal and not site.prefix.exists()
    trial.begin("jax")
    verification = site.record["verification"]
    assert (verification["status"], verification["platform"]) == ("unverified", "rocm")
    assert "no kernel has run" in site.run("verify").stderr
    server.add_package(
        "flax", "0.12.99", {"flax/__init__.py": "import ctypes; ctypes.CDLL('libabsent.so.3')"}
    )
    assert "libabsent.so.3" in trial.fail("jax", release=site.manifest(extra='jax.packages.flax = "0.12.99"'))
    trial.finish("jax")


@needs_root
def test_41_without_flock_or_hard_links_it_copies_and_has_one_writer(trial, site, server):
    site.without_flock(errno.ENOSYS)
    trial.begin()
    stall = server.fault("therock", "stall", after=1000)
    first = site.start("rccl")
    first.wait_for(stall.reached.is_set)
    second = site.start("rccl")
    second.wait_for(lambda: f"process {first.pid}" in second.output)
    # The lock file of a killed holder does not block for ever.
    first.kill9()
    stall.clear()
    assert second.wait() == 0, second.output
    assert (site.prefix / "rocm/bin/hipcc").stat().st_nlink == 1
    trial.assert_as_clean("rccl")


@needs_root
def test_42_teammates_can_use_a_shared_or_read_only_prefix(world, server, once):
    with users.open_folder() as folder, Site(world, server, folder) as site:
        site.prefix.mkdir()
        os.chown(site.prefix, ALICE, TEAM)
        site.prefix.chmod(0o2770)
        trial = Trial(users.hand_over(site, ALICE, umask=0o002), once).begin("jax", "maxtext")

        users.hand_over(site, BOB, umask=0o002)
        trial.assert_unharmed()
        site.install("primus")
        trial.assert_as_clean("jax", "primus")

        subprocess.run(["chmod", "-R", "a-w", site.prefix], check=True)
        users.hand_over(site, ALICE)
        trial.assert_whole()
        assert site.run("status", "--json").json["active"] == 2
        assert "Nothing to do" in site.install("primus").stderr
        assert "not recorded" in site.run("verify").stderr
        assert "Cannot write" in site.install("rccl", expect=2).stderr
        site.run("audit")


@needs_root
def test_an_unprivileged_install_writes_only_to_its_prefix_and_scratch(world, server, once):
    user = BOB + 10
    with users.open_folder() as folder, Site(world, server, folder) as site:
        users.hand_over(site, user).install("all", "openmpi")
        site.assert_works()
        writable = ["/tmp", "/var/tmp", "/dev/shm", "/run"]
        found = subprocess.run(
            ["find", *writable, "-uid", str(user), "-print", "-prune"], capture_output=True, text=True
        )
        strays = {path for path in found.stdout.splitlines() if "standin-control" not in path}
        assert strays == {str(site.prefix), str(site.home)}
        assert list(site.home.iterdir()) == []
