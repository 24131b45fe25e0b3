"""--node-local: jobs start from a copy of the generation on the node's own disk."""

import functools
import os
import shutil
import subprocess
import time
from pathlib import Path

import pytest

import cli
import users
from clusters import Lab, with_gpus
from rocm_jax_install.cluster import node_local
from rocm_jax_install.cluster.hosts import Nodes
from rocm_jax_install.state.prefix import Generation
from sites import Running, wait_for
from users import needs_root

pytestmark = pytest.mark.slow
WHERE = "import maxtext, sys; print(sys.prefix, maxtext.__file__)"


def run_from_copy(site, *command, env=None):
    return cli.run("run", "--prefix", site.prefix, "--node-local", "--", *command, env=site.env | (env or {}))


@pytest.fixture
def run(site):
    site.install("maxtext", "jax", "--no-verify")
    site.scratch.mkdir(exist_ok=True)
    return functools.partial(run_from_copy, site)


def copies(site):
    return sorted(site.scratch.glob("rocm-jax-copies-*/[!.]*"))


@pytest.mark.parametrize("release", ["v26.5", "v26.7"])
def test_a_job_needs_nothing_of_the_prefix(site, release):
    site.install("all", "tf_cpu_fix", "--no-verify", release=release)
    run_from_copy(site, "true")
    (copy,) = copies(site)
    assert copy.parent.stat().st_mode & 0o077 == 0
    imports = "; ".join(f"import {module}" for module in site.record["imports"])
    site.prefix.rename(site.folder / "elsewhere")
    script = '. "$0"; python -c "$1"; hipcc --version; pip --version; echo "$PRIMUS_JAX_BASE"'
    command = ["sh", "-ec", script, copy / "generations/1/env.sh", imports]
    done = subprocess.run(command, env={"PATH": "/usr/bin:/bin"}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert f"from {copy}/" in done.stdout and done.stdout.endswith(f"{site.prefix}\n")


def test_the_copy_is_reused_until_an_edit_or_a_package_and_only_two_are_kept(site, run):
    first = run("python", "-c", WHERE)
    (copy,) = copies(site)
    assert all(path.startswith(str(copy)) for path in first.stdout.split())
    again = run("python", "-c", WHERE)
    assert again.stdout == first.stdout and not again.stderr

    source = Path(site.python("import maxtext; print(maxtext.__file__)"))
    source.write_text(source.read_text() + "\nEDITED = 1\n")
    assert run("python", "-c", "import maxtext; print(maxtext.EDITED)").stdout == "1\n"
    for each in copies(site):
        os.utime(each, (then := time.time() - 3600 - (each == copy), then))
    site.server.add_package("mine", "1.0")
    site.pip("install", "mine")
    assert "rocm-jax-copies" in run("python", "-c", "import mine; print(mine.__file__)").stdout
    assert len(copies(site)) == 2 and not copy.exists()
    assert len(list(site.prefix.glob("cache/images/*"))) == 1
    site.run("clean")
    assert not list(site.prefix.glob("cache/images/*"))


def test_an_edit_in_place_reaches_the_copy(site, run):
    run("true")
    with (site.site_packages / "jax/__init__.py").open("a") as file:
        file.write("\nEDITED = 1\n")
    shown = run("python", "-c", "import jax; print(jax.EDITED, jax.__file__)").stdout
    assert shown.startswith("1 ") and "rocm-jax-copies" in shown
    (site.generation / "rocm/bin/hipcc").write_text("#!/bin/sh\necho edited\n")
    assert run("hipcc").stdout == "edited\n"


@needs_root
def test_on_a_network_file_system_it_is_the_default_unless_the_node_has_no_disk(site, run):
    if not shutil.which("bindfs"):
        pytest.skip("needs bindfs")
    memory = site.folder / "memory"
    memory.mkdir()
    (site.folder / "lab").mkdir()
    mounts = 'bindfs -o nonempty,subtype=nfs "$0" "$0" && mount -t tmpfs tmpfs "$1" && shift && "$@"'
    wrapper = [
        "unshare",
        "--mount",
        "--pid",
        "--fork",
        "--mount-proc",
        "sh",
        "-c",
        mounts,
        site.prefix,
        memory,
    ]

    def train(*options, scratch=site.scratch):
        folder = site.folder / f"run-{len(list(site.folder.glob('run-*')))}"
        words = ["train", "llama2-7b", "--tiny", "--direct", "--prefix", site.prefix, "--output", folder]
        wrappers = [*wrapper, *with_gpus(site.folder)]
        done = cli.run(*words, *options, env=site.env | {"SRC_DIR": scratch}, wrapper=wrappers)
        return "rocm-jax-copies" in (folder / "variables-0.json").read_text(), done.stderr

    assert not train("--no-node-local")[0] and not copies(site)
    is_copy, said = train(scratch=memory)
    assert not is_copy and f"{memory} is tmpfs" in said
    assert train()[0]
    with Lab(site.folder / "lab") as lab:
        write = (*lab.hosts("node1"), "--", "sh", "-c", 'echo kept > "$VIRTUAL_ENV/result"')
        lab.run("run", "--prefix", site.prefix, *write, before=wrapper)
    assert (site.prefix / "venv/result").read_text() == "kept\n"


def test_options_are_checked_in_this_machines_copy_only_while_it_is_up_to_date(site, run, monkeypatch):
    monkeypatch.setenv("SRC_DIR", str(site.scratch))
    generation = Generation(site.generation)

    def here():
        return node_local.Copies(Nodes(node_local=True), generation).here()

    assert here() == generation
    run("true")
    assert here().path.is_relative_to(*copies(site))
    Path(site.python("import maxtext; print(maxtext.__file__)")).write_text("EDITED = 1\n")
    assert here() == generation


def test_a_copy_that_a_job_uses_is_not_deleted(site, run):
    command = [*cli.PROGRAM, "run", "--prefix", site.prefix, "--node-local", "sh", "-c", "echo up; sleep 600"]
    job = Running(list(map(str, command)), cli.environment(site.env), site.folder / "log")
    site.callback(lambda: (job.terminate(), job.wait()))
    job.wait_for(lambda: "up\n" in job.output)
    (used,) = copies(site)
    for number in range(2):
        os.utime(used, (0, 0))
        (site.generation / f"maxtext/note-{number}").touch()
        run("true")
    assert used in copies(site) and len(copies(site)) == 3


def test_two_jobs_at_once_and_a_kill_in_mid_copy_leave_one_whole_copy(site, run):
    run("true")
    (copy,), (image,) = copies(site), site.prefix.glob("cache/images/*")
    shutil.rmtree(copy)
    # A pipe in the image's place holds the node in the middle of its copy.
    data = image.read_bytes()
    image.unlink()
    os.mkfifo(image)
    command = [*cli.PROGRAM, "run", "--prefix", str(site.prefix), "--node-local", "python", "-c", WHERE]
    killed = Running(command, cli.environment(site.env), site.folder / "killed")
    with image.open("wb") as pipe:
        pipe.write(data[: len(data) // 2])
        killed.kill9()
        wait_for(lambda: not list(site.scratch.glob("rocm-jax-node-*")), "the node to end its job")
    assert not copies(site)

    image.unlink()
    jobs = [Running(command, cli.environment(site.env), site.folder / f"log-{each}") for each in range(2)]
    assert [job.wait() for job in jobs] == [0, 0], [job.output for job in jobs]
    assert copies(site) == [copy] and all(f"{copy}/checkouts" in job.output for job in jobs)
    assert not (copy.parent / ".unfinished").exists()


def test_a_damaged_image_is_not_used_and_is_made_again(site, run):
    run("true")
    (image,) = site.prefix.glob("cache/images/*")
    image.write_bytes(image.read_bytes().replace(b"import os", b"import so"))
    shutil.rmtree(copies(site)[0])
    done = run("python", "-c", WHERE)
    assert "does not match its digest" in done.stderr and done.stdout.startswith(str(site.generation))
    assert "rocm-jax-copies" in run("python", "-c", WHERE).stdout


def test_a_folder_that_others_can_write_is_not_used(site, run):
    (planted := site.scratch / f"rocm-jax-copies-{os.getuid()}").mkdir()
    planted.chmod(0o777)
    done = run("python", "-c", WHERE)
    assert "not private" in done.stderr and done.stdout.startswith(str(site.generation))


@needs_root
def test_without_room_the_job_runs_from_the_prefix(site, run):
    with users.tmpfs(small := site.folder / "small", "1m"):
        done = run("python", "-c", WHERE, env={"SRC_DIR": small})
    assert "free, and a copy takes" in done.stderr and done.stdout.startswith(str(site.generation))
