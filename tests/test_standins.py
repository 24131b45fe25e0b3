"""The stand-ins behave as upstream does, so a test that passes against them means something."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import requests
import uv

import standins
from standins import RELEASES, Control, Proxy, Server, is_running, make_certificates

pytestmark = pytest.mark.slow
TARBALL = standins.TARBALL.format(family="multiarch")
CLEAN = {"PATH": os.defpath, "GIT_CONFIG_NOSYSTEM": "1"}


@pytest.fixture
def web():
    with requests.Session() as session:
        session.trust_env = False
        yield session


def run(*command, env=CLEAN, **options):
    return subprocess.run(command, env=env, capture_output=True, text=True, **options)


def python312():
    pyenv = Path(os.environ.get("PYENV_ROOT", Path.home() / ".pyenv"))
    for candidate in sys.executable, *pyenv.glob("versions/3.12*/bin/python"), shutil.which("python3.12"):
        if candidate and run(candidate, "--version").stdout.startswith("Python 3.12"):
            return candidate
    return pytest.skip("needs Python 3.12")


@pytest.mark.parametrize(
    ("release", "rccl"), [(RELEASES[0], "rebuilt gfx942;gfx950"), (RELEASES[-1], "stock")]
)
def test_the_steps_of_amds_guide_install_a_release(world, server, tmp_path, release, rccl):
    settings = {
        "HOME": tmp_path,
        "SITE": server.url,
        "UV": uv.find_uv_bin(),
        "PYTHON": python312(),
        "RELEASE": release.name,
        "LLVM_COMMIT": world.commit("llvm/llvm-project"),
        "RCCL_COMMIT": world.commit("ROCm/rocm-systems"),
    }
    for name in "rocm", "major", "jax", "flax", "plugin", "te":
        settings[name.upper()] = getattr(release, name)
    for name in "rocm_index", "plugin_index", "te_index", "te_core_index":
        settings[name.upper()] = server.local(index) if (index := getattr(release, name)) else ""
    with Control(tmp_path) as control:
        done = run(
            "bash", Path(standins.__file__).with_name("follow_guide.sh"), env=CLEAN | settings, cwd=tmp_path
        )
        assert done.returncode == 0, done.stderr
        assert [name for name in control.names() if name != "te_sdist"] == ["tensorflow", "rccl"]
        assert not is_running(control.pid("bazel-server"))

    def python(code):
        libraries = {} if release.rocm_index else {"LD_LIBRARY_PATH": tmp_path / "rocm/lib"}
        return run(tmp_path / "venv/bin/python", "-c", code, env=libraries)

    # With ROCm from wheels, the plugin's RUNPATH bypasses the development tree that RCCL was copied into.
    extension = f"import jax_rocm{release.major}_plugin.rocm_plugin_extension as e; print(e.rccl_origin())"
    assert python(extension).stdout == f"{rccl}\n"
    assert python("import transformer_engine.jax as te; print(te.origin())").stdout == "sdist\n"
    assert "undefined symbol" in python("import tensorflow_text").stderr


def test_a_dropped_download_resumes_unless_the_file_changed(world, server, web):
    url, data = server.local(TARBALL), world.path(TARBALL).read_bytes()
    server.fault("multiarch", "drop", times=1, after=1000)
    with pytest.raises(requests.exceptions.ChunkedEncodingError):
        web.get(url)
    assert server.requests[0].sent == 1000
    resume = {"Range": "bytes=1000-", "If-Range": web.head(url).headers["ETag"]}
    assert web.get(url, headers=resume).content == data[1000:]
    server.fault("multiarch", "ignore_range", times=1)
    assert web.get(url, headers=resume).content == data
    server.overlay(TARBALL, data[::-1])
    assert web.get(url, headers=resume).content == data[::-1]


def test_faults_strike_in_order_and_then_stop(world, server, web):
    url, data = server.local(TARBALL), world.path(TARBALL).read_bytes()
    server.fault("multiarch", "status", times=1, status=429, retry_after=2)
    server.fault("multiarch", "html", times=1)
    server.fault("multiarch", "flip", times=1, after=7)
    stall = server.fault("multiarch", "stall", times=1, after=10)
    assert web.get(url).headers["Retry-After"] == "2"
    assert web.get(url).text.startswith("<!DOCTYPE html>")
    assert web.get(url).content == data[:7] + bytes([data[7] ^ 1]) + data[8:]
    response = web.get(url, stream=True)
    assert stall.reached.wait(10)
    assert server.requests[-1].sent == 10
    stall.release()
    assert response.content == data


def test_a_pruned_nightly_leaves_its_page_and_other_servers_alone(world, server, web):
    release = RELEASES[0]
    page = f"{release.te_index}transformer-engine-rocm-jax/"
    filename = f"transformer_engine_rocm_jax-{release.te}.tar.gz"
    link = f'href="../{filename.replace("+", "%2B")}"'
    server.remove(release.te_index + filename)
    remaining = web.get(server.local(page)).text
    assert "href" in remaining
    assert link not in remaining
    assert web.get(server.local(release.te_index + filename)).status_code == 404
    assert web.get(server.local(f"{release.plugin_index}jax/")).status_code == 403
    with Server(world) as other:
        assert link in web.get(other.local(page)).text


def test_git_works_through_a_proxy_with_a_private_authority(world, tmp_path, web):
    certificates = make_certificates(tmp_path / "tls")
    with Server(world, tls=certificates.tls) as server, Proxy() as proxy:
        moved = server.move_branch("AMD-AGI/Primus", "release/v26.5")
        command = ["git", "ls-remote", server.local("https://github.com/AMD-AGI/Primus.git"), "release/v26.5"]
        assert "certificate" in run(*command).stderr
        site = {"https_proxy": proxy.url, "GIT_SSL_CAINFO": certificates.authority}
        branch, tag = run(*command, env=CLEAN | site).stdout.split()[::2]
        assert branch == moved
        assert len({branch, tag, world.commit("AMD-AGI/Primus", "v26.5")}) == 3
        assert [request.method for request in proxy.requests] == ["CONNECT"]
    with Server(world) as server, Proxy() as proxy:
        assert "#sha256=" in web.get(f"{server.index_url}jax/", proxies={"http": proxy.url}).text
        assert [request.status for request in proxy.requests] == [200]


def test_a_build_obeys_its_control_folder(world, tmp_path):
    for archive in TARBALL, standins.UCX:
        run("tar", "-xf", world.path(archive), cwd=tmp_path, check=True)
    source = tmp_path / "ucx-1.18.0"
    run("./configure", f"--with-rocm={tmp_path}", cwd=source, check=True)
    with Control(tmp_path) as control:
        control.set("ucx", "oom")
        assert "Killed signal terminated program" in run("make", cwd=source).stderr
        control.set("ucx", "hang")
        make = subprocess.Popen(["make"], cwd=source, env=CLEAN)
        assert is_running(control.pid("ucx"))
        assert (source / "libucp.so.0").read_bytes() in (b"", b"garbage")
    assert make.wait(10) != 0
    control.clear("ucx")
    run("make", "install", f"DESTDIR={tmp_path}/staged", cwd=source, check=True)
    assert [build.found_partial_object for build in control.builds("ucx")] == [False, True, True]
    ucx = tmp_path / "staged/usr/local"
    assert "1.18.0" in run(ucx / "bin/ucx_info", env={"LD_LIBRARY_PATH": ucx / "lib"}).stdout
