"""Detecting GPUs, limits and Pythons, and preflight's verdict."""

import collections
import hashlib
import json
import os
import shutil
import subprocess
import tarfile

import pytest

import cli
import hosts
from rocm_jax_install.host import gpus, quota, resources, system
from sites import python312
from users import needs_root

HOSTS = cli.DATA / "hosts"
GIB = 1 << 30


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root


@pytest.mark.parametrize(
    ("capture", "expected"),
    [
        ("kfd-mi300x-cpx", {("gfx942", "MI300X", 38): 63}),
        ("kfd-mi308x-partitioned", {("gfx942", "MI308X", 20): 32}),
        ("kfd-mi210", {("gfx90a", "MI210", 104): 8}),
    ],
)
def test_gpus_are_read_from_real_kfd_trees(tmp_path, capture, expected):
    subprocess.run(["tar", "-xzf", cli.DATA / "doctor/kfd.tar.gz", capture], cwd=tmp_path, check=True)
    shutil.copytree(tmp_path / capture / "nodes", tmp_path / gpus.TOPOLOGY)
    found = gpus.from_kfd(tmp_path)
    assert collections.Counter((gpu.arch, gpu.model, gpu.compute_units) for gpu in found) == expected


@pytest.mark.skipif(os.path.exists("/sys/class/kfd"), reason="this host's own GPUs come first")
def test_the_target_comes_from_rocminfo_where_there_is_no_kfd(site):
    def plan(capture, expect):
        write(site.folder, {"bin/rocminfo": f"#!/bin/sh\nprintf '\\033[37m'; cat {HOSTS / capture}\n"})
        (site.folder / "bin/rocminfo").chmod(0o755)
        env = {"PATH": f"{site.folder}/bin:{site.env['PATH']}"}
        return site.run("rocm", "--dry-run", "--json", env=env, expect=expect)

    assert plan("rocminfo-mi300x-4gpu.txt", 0).json["arch"] == ["gfx942"]
    assert "GPUs are gfx941" in plan("rocminfo-mi300x-gfx941.txt", 3).stderr
    assert len(gpus.from_rocminfo((HOSTS / "rocminfo-mi300x-4gpu.txt").read_text())) == 4


@pytest.mark.parametrize(
    "files",
    [
        {
            "proc/self/cgroup": "0::/slurm/job/step",
            "sys/fs/cgroup/slurm/job/memory.max": str(5 * GIB),
            "sys/fs/cgroup/slurm/job/step/memory.max": "max",
        },
        {
            "proc/self/cgroup": "4:memory:/job\n1:cpu,cpuacct:/",
            "sys/fs/cgroup/memory/job/memory.limit_in_bytes": str(5 * GIB),
        },
    ],
    ids=["v2", "v1"],
)
def test_jobs_fit_the_cgroups_memory(tmp_path, files):
    root = write(tmp_path, {"proc/meminfo": "MemTotal: 2000000000 kB"})
    assert resources.jobs_that_fit(root) == len(os.sched_getaffinity(0))
    assert (resources.memory_bytes(write(root, files)), resources.jobs_that_fit(root)) == (5 * GIB, 1)


@pytest.mark.parametrize(
    ("release", "line"),
    [
        ("ID=ubuntu\nID_LIKE=debian", "sudo apt install -y g++ python3.12-dev zip"),
        ('ID="rocky"\nID_LIKE="rhel centos fedora"', "sudo dnf install -y gcc-c++ python3.12-devel zip"),
        ('ID="sles"\nID_LIKE="suse"', "sudo zypper install -y gcc-c++ python312-devel zip"),
    ],
)
def test_each_distribution_gets_one_install_line(tmp_path, release, line):
    root = write(tmp_path, {"etc/os-release": release})
    assert system.distribution(str(root)).install_line(["zip", "g++", "C++ headers", "Python.h"]) == line


def test_an_old_host_is_refused_with_every_reason(site):
    python = hosts.python_on(site.folder, "2.17", glibcxx="3.4.19")
    messages = site.install("all", "--python", python, expect=3).stderr
    assert "glibc 2.17; 2.28 is needed" in messages and "GLIBCXX_3.4.19; 3.4.22 is needed" in messages
    assert not site.prefix.exists() and site.server.requests == []


def path_without_python(folder):
    folder.mkdir()
    for tool in ("git", "sh"):
        (folder / tool).symlink_to(shutil.which(tool))
    return folder


@pytest.mark.parametrize(
    "place",
    [
        ".pyenv/versions/3.12.9/bin",
        "miniforge3/envs/work/bin",
        ".local/share/uv/python/cpython-3.12.9-linux/bin",
    ],
)
def test_python_is_found_under_pyenv_conda_and_uv(site, place):
    env = {"PATH": path_without_python(site.folder / "bin"), "PYENV_ROOT": None}
    assert site.install("venv", "--dry-run", "--json", env=env).json["python"] is None
    (site.home / place).mkdir(parents=True)
    (site.home / place / "python3.12").symlink_to(python312())
    assert site.install("venv", "--dry-run", "--json", env=env).json["python"] == str(python312())


@pytest.mark.parametrize("flock_errno", [None, pytest.param(524, marks=needs_root)])
def test_uv_downloads_python_if_need_be_and_a_bundle_brings_it(site, server, flock_errno):
    if flock_errno:
        site.without_flock(flock_errno)
    home, archive = python312().parent.parent, site.folder / "python.tar.gz"
    unused = ("site-packages", "test", "__pycache__", "config-3.12-x86_64-linux-gnu", "idlelib")
    with tarfile.open(archive, "w:gz", compresslevel=1, dereference=True) as tar:
        for part in ("bin/python3.12", "lib/python3.12", "include/python3.12"):
            tar.add(
                home / part,
                f"python/{part}",
                filter=lambda each: None if each.name.endswith(unused) else each,
            )
    url = "https://github.com/astral-sh/python-build-standalone/releases/download/1/cpython.tar.gz"
    server.overlay(url, archive)
    build = {"name": "cpython", "arch": {"family": "x86_64", "variant": None}, "os": "linux", "libc": "gnu"}
    build |= {"major": 3, "minor": 12, "patch": 1, "prerelease": "", "variant": None, "url": url}
    build["sha256"] = hashlib.sha256(archive.read_bytes()).hexdigest()
    (site.folder / "builds.json").write_text(json.dumps({"cpython-3.12.1-linux-x86_64-gnu": build}))
    bare = {"PATH": path_without_python(site.folder / "bin"), "PYENV_ROOT": None}
    site.install(
        "venv",
        release=site.cpu_manifest(),
        env={**bare, "UV_PYTHON_DOWNLOADS_JSON_URL": site.folder / "builds.json"},
    )
    assert site.python("import sys; print(sys.base_prefix)").startswith(f"{site.prefix}/python/")
    assert list(site.home.iterdir()) == []

    assert site.run("bundle", "-o", site.folder / "stack.tar", "--json").json["has_python"]
    shutil.rmtree(site.prefix)
    other = site.beside("other")
    other.run("all", "--bundle", site.folder / "stack.tar", env=bare)
    assert other.python("import sys; print(sys.base_prefix)").startswith(f"{other.prefix}/python/")


@needs_root
def test_the_plan_counts_files_against_the_free_inodes(site):
    site.prefix.mkdir()
    mount = 'mount -t tmpfs -o nr_inodes=50000,size=100g tmpfs "$0" && exec "$@"'
    site.wrapper = ["unshare", "--mount", "sh", "-c", mount, site.prefix]
    planned = site.install("venv", "--dry-run", release=site.cpu_manifest(), expect=None)
    assert "~66,000 in the prefix; room for 49,999 more" in planned.stdout
    assert "more files; this may make 66,000" in site.install("venv", release=site.cpu_manifest()).stderr


@pytest.mark.parametrize(
    ("kind", "program", "script", "left"),
    [
        ("nfs", "quota", 'echo "server:/home 1200 0 0 0 95000 100000 110000 0"', 5000),
        ("nfs", "quota", 'echo "server:/home 1200 0 0 0 100001* 100000 110000 1798761600"', 0),
        (
            "lustre",
            "lfs",
            """case "$*" in
            project*) echo " 4620 P $3" ;;
            *" -p 4620 "*) printf '%s\\n      8  50000  55000  -  99000  100000  110000  -\\n' "$5" ;;
            *) echo "/scratch 8 0 0 - 400 0 0 -" ;;
            esac""",
            1000,
        ),
    ],
)
def test_a_quota_of_files_counts_too(tmp_path, monkeypatch, kind, program, script, left):
    (tmp_path / program).write_text(f"#!/bin/sh\n{script}\n")
    (tmp_path / program).chmod(0o755)
    monkeypatch.setattr(quota.resources, "file_system_type", lambda _: kind)
    assert quota.free_files(tmp_path / "prefix", {"PATH": str(tmp_path)}) == left
