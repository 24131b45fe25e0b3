"""The loader's simulation, on PyPI's real ROCm plugin, against a ROCm of empty libraries."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from cli import environment
from rocm_jax_install.health.libraries import check_libraries
from rocm_jax_install.health.loader import Process
from rocm_jax_install.host.system import is_rocm_library

pytestmark = pytest.mark.xdist_group("plugin")
PYTHON = Path(sys.executable)


def compile_library(path, *flags, source="int nothing;"):
    path.parent.mkdir(parents=True, exist_ok=True)
    command = [
        "gcc",
        "-shared",
        "-fPIC",
        "-xc",
        "-",
        "-xnone",
        "-o",
        path,
        f"-Wl,-soname,{path.name}",
        *flags,
    ]
    subprocess.run(command, input=source, text=True, check=True)


@pytest.fixture(scope="module")
def plugin(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plugin") / "site-packages"
    command = [sys.executable, "-m", "uv", "pip", "install", "--no-deps", "--python", sys.executable]
    command += [
        "--python-version=3.12",
        f"--target={folder}",
        "jax-rocm7-pjrt==0.10.0",
        "jax-rocm7-plugin==0.10.0",
    ]
    subprocess.run(command, env=environment(), check=True)
    yield folder
    shutil.rmtree(folder)


def ldd(plugin):
    """Each library that it needs, and whether this host has it."""
    command = ["ldd", *plugin.rglob("*.so")]
    listing = subprocess.run(command, env={"PATH": os.defpath}, capture_output=True, text=True).stdout
    return {name: place != "not" for name, place in re.findall(r"(\S+) => (\S+)", listing)}


@pytest.fixture(scope="module")
def whole_rocm(plugin, tmp_path_factory):
    folder = tmp_path_factory.mktemp("rocm")
    for name, found in ldd(plugin).items():
        # Debian's Slurm brings ROCm's SMI library with it.
        if not found or is_rocm_library(name):
            compile_library(folder / "lib" / name, "-nostdlib")
    return folder


@pytest.fixture
def rocm(whole_rocm, tmp_path):
    return shutil.copytree(whole_rocm, tmp_path / "rocm")


def check(packages, rocm, *before):
    path = ":".join(map(str, [*before, rocm / "lib"]))
    return list(check_libraries(PYTHON, packages, rocm, {"LD_LIBRARY_PATH": path}))


def test_it_misses_what_the_real_loader_misses(plugin):
    process = Process(PYTHON, {})
    assert all(map(process.open, plugin.rglob("*.so")))
    assert set(process.missing) == {name for name, found in ldd(plugin).items() if not found}
    assert {"libamdhip64.so.7", "librccl.so.1"} < set(process.missing)


def test_a_whole_rocm_raises_nothing(plugin, rocm):
    assert check(plugin, rocm) == []


def test_the_ways_of_being_missing_are_told_apart(plugin, rocm):
    (rocm / "lib/rocm_sysdeps/lib").mkdir(parents=True)
    (rocm / "lib/librccl.so.1").rename(rocm / "lib/rocm_sysdeps/lib/librccl.so.1")
    (rocm / "lib/libMIOpen.so.1").rename(rocm / "lib/libMIOpen.so.2")
    (rocm / "lib/libhipblaslt.so.1").unlink()
    compile_library(rocm / "libsite.so.3")
    compile_library(rocm / "lib/libamdhip64.so.7", "-Wl,--no-as-needed", rocm / "libsite.so.3")
    assert sorted(finding.message for finding in check(plugin, rocm)) == [
        "The system library libsite.so.3 is missing",
        "This ROCm has another version of libMIOpen.so.1",
        "libhipblaslt.so.1: nowhere in this ROCm",
        "librccl.so.1: in this ROCm, but off the loader's path",
    ]


def test_a_site_rocm_that_comes_first_is_named_with_its_age(plugin, rocm, tmp_path):
    (tmp_path / "versions").write_text("hip_4.2 { global: *; };")
    compile_library(tmp_path / "site/libamdhip64.so.7", f"-Wl,--version-script={tmp_path}/versions")
    old, foreign = check(plugin, rocm, tmp_path / "site")
    assert re.fullmatch(r"libamdhip64.so.7 is too old: \S+ needs hip_[\d.]+", old.message)
    assert foreign.message == "libamdhip64.so.7 would come from another ROCm"
    assert foreign.evidence == (f"{tmp_path}/site, found through LD_LIBRARY_PATH",)


def test_an_old_libstdcxx_is_judged_by_the_binaries(plugin, rocm, tmp_path):
    (tmp_path / "versions").write_text("GLIBCXX_3.4.19 { global: *; };")
    compile_library(tmp_path / "conda/libstdc++.so.6", f"-Wl,--version-script={tmp_path}/versions")
    (finding,) = check(plugin, rocm, tmp_path / "conda")
    assert finding.message.endswith("needs GLIBCXX_3.4.22")
    assert finding.evidence[0].endswith("goes up to GLIBCXX_3.4.19")
    python = tmp_path / "conda/python"
    compile_library(python, "-Wl,--disable-new-dtags,-rpath,$ORIGIN")
    (finding,) = check_libraries(python, plugin, rocm, {"LD_LIBRARY_PATH": str(rocm / "lib")})
    assert "conda/libstdc++.so.6, found through the RPATH of python" in finding.evidence[0]


def test_a_transformer_engine_for_a_newer_glibc(tmp_path):
    (tmp_path / "versions").write_text("GLIBC_2.99 { global: *; };")
    libc = tmp_path / "future/libc.so.6"
    compile_library(libc, "-nostdlib", f"-Wl,--version-script={tmp_path}/versions", source="void novel() {}")
    core = tmp_path / "site/transformer_engine/wheel_lib/libtransformer_engine.so"
    compile_library(core, "-nostdlib", libc, source="void novel(); void use() { novel(); }")
    (finding,) = check(tmp_path / "site", tmp_path / "rocm")
    assert finding.message == "libc.so.6 is too old: libtransformer_engine.so needs GLIBC_2.99"
    assert "te --force-source" in finding.fix
    core.write_bytes(core.read_bytes()[:900])
    assert [each.message for each in check(tmp_path / "site", tmp_path)] == [f"{core.name} is damaged"]


@pytest.mark.parametrize(
    ("tags", "winner"), [("--disable-new-dtags", "baked"), ("--enable-new-dtags", "path")]
)
def test_rpath_beats_the_library_path_and_runpath_does_not(tmp_path, tags, winner):
    for folder in ("baked", "path"):
        compile_library(tmp_path / folder / "libdep.so")
    user = tmp_path / "libuser.so"
    compile_library(user, f"-Wl,--no-as-needed,{tags},-rpath,$ORIGIN/baked", tmp_path / "baked/libdep.so")
    env = {"LD_LIBRARY_PATH": str(tmp_path / "path")}
    process = Process(PYTHON, env)
    process.open(user)
    assert process.loaded["libdep.so"].path == tmp_path / winner / "libdep.so"
    assert f"{winner}/libdep.so" in subprocess.check_output(["ldd", user], env=os.environ | env, text=True)
