import os
import shutil
import subprocess
from pathlib import Path

import filelock
import pytest
from hypothesis import HealthCheck, settings

from cli import ROOT, environment
from real_rocm import machine
from sites import Site
from standins import Server, World

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def once(tmp_path_factory):
    """once(name, make) calls make(folder) in one worker only, and returns the folder in all."""
    base = tmp_path_factory.getbasetemp()
    base = base.parent if os.environ.get("PYTEST_XDIST_WORKER") else base

    def once(name, make):
        with filelock.FileLock(base / f"{name}.lock"):
            if not (base / f"{name}.done").exists():
                make(base / name)
                (base / f"{name}.done").touch()
        return base / name

    return once


@pytest.fixture(scope="session")
def world(once):
    return World.open(once("world", World.build))


@pytest.fixture
def server(world):
    with Server(world) as server:
        yield server


@pytest.fixture
def site(world, server, tmp_path):
    """An empty prefix, a home and a scratch folder, beside stand-ins for AMD's servers."""
    with Site(world, server, tmp_path) as site:
        yield site


def real_install(*options):
    def install(prefix):
        shutil.rmtree(prefix, ignore_errors=True)
        command = [ROOT / "rocm-jax-install", "all", "--prefix", prefix, *options]
        done = subprocess.run(command, env=environment(), cwd="/", capture_output=True, text=True)
        assert done.returncode == 0, done.stderr

    return install


@pytest.fixture(scope="session")
def cpu_prefix(once):
    """One real install of the cpu release, by the README's command. Tests must not change it.

    RJI_TEST_CPU_PREFIX names a ready one, to save the minutes while working on a test.
    """
    if ready := os.environ.get("RJI_TEST_CPU_PREFIX"):
        return Path(ready)
    return once("cpu", real_install("--cpu"))


@pytest.fixture(scope="session")
def newest_prefix(once):
    """The same with the newest MaxText, or RJI_TEST_NEWEST_PREFIX."""
    if ready := os.environ.get("RJI_TEST_NEWEST_PREFIX"):
        return Path(ready)
    return once("newest", real_install("--release", ROOT / "tests/data/releases/newest.toml", "--no-verify"))


@pytest.fixture(scope="session")
def cpu_python(cpu_prefix):
    return (cpu_prefix / "venv").resolve() / "bin/python"


@pytest.fixture(scope="session")
def rocm_install(once):
    """One real install of `system` on real ROCm, with its log and the installer's own venv."""
    machine.root()

    def install(folder):
        shutil.rmtree(folder, ignore_errors=True)
        machine.make_installer(folder / "installer")
        host = machine.Machine(folder / "machine", folder, folder / "installer")
        done = host.run("all", "--rocm", "/usr", "--arch", "mi300x,mi250x", "--prefix", folder / "stack")
        (folder / "install.log").write_text(done.stderr)

    return once("real-rocm", install)


@pytest.fixture(scope="session")
def rocm_prefix(rocm_install):
    """Tests must not change it."""
    return rocm_install / "stack"


@pytest.fixture
def rocm_machine(rocm_install, tmp_path):
    """That machine as it was made, for one test to damage."""
    return machine.Machine(tmp_path, rocm_install.parent, rocm_install / "installer")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """These fixtures install a real release, or a stack to inject faults into."""
    for item in items:
        if {"cpu_prefix", "newest_prefix", "rocm_install", "trial"} & set(item.fixturenames):
            item.add_marker(pytest.mark.slow)
