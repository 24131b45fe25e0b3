"""v26.5 from end to end against the stand-ins: its stages, its routes and its record."""

import gzip
import io
import json
import os
import pty
import re
import shlex
import subprocess
import tarfile

import pytest
import tomli

import cli
import hosts
from sites import standin_pins
from standins import BAZELISK, LLVM_PINS, RELEASES, TARBALL

TE_INDEX = "https://rocm.frameworks-nightlies.amd.com/whl-staging/device-all/"
TE_VERSION = "2.15.0.dev0+rocm7.15.0a20260707.72d01a0"
TE_SDIST = f"{TE_INDEX}transformer_engine_rocm_jax-{TE_VERSION}.tar.gz"


@pytest.fixture
def old_host(site):
    site.env["PRIMUS_PYTHON"] = hosts.python_on(site.folder, "2.35")


@pytest.fixture
def new_host(site):
    site.env["PRIMUS_PYTHON"] = hosts.python_on(site.folder, "2.39")


def runpaths(folder):
    for path in folder.rglob("*.so*"):
        if not path.is_symlink():
            dynamic = subprocess.run(["readelf", "-d", path], capture_output=True, text=True).stdout
            yield from (
                entry
                for found in re.findall(r"R(?:UN)?PATH.*\[(.*)\]", dynamic)
                for entry in found.split(":")
            )


@pytest.mark.parametrize("release", [each.name for each in RELEASES])
def test_the_stand_in_manifests_change_only_commits_and_digests(world, release):
    def leaves(table):
        for key, value in table.items():
            yield from leaves(value) if isinstance(value, dict) else [key]

    assert set(leaves(standin_pins(world, release))) <= {"ref", "sha256", "llvm_sha256"}


def test_source_routes(site, server, world, old_host):
    messages = site.install(arch="gfx942,gfx950").stderr
    assert "needs glibc 2.38, and this host has 2.35" in messages and "an older TE" in messages
    assert messages.rstrip().endswith(f"source {site.prefix}/env.sh")
    assert sorted(site.control.names()) == ["rccl", "te", "tensorflow"]
    site.assert_works()
    assert site.rccl_origin() == "rebuilt gfx942;gfx950"
    assert "stock" not in site.python("import tensorflow; print(tensorflow.ORIGIN)")
    (stock,) = site.prefix.glob("store/rocm-*/tree/lib/librccl.so.1")
    assert b"stock" in stock.read_bytes()

    record, versions = site.record, site.versions()
    assert (record["format"], record["release"], record["generation"], record["partial"]) == (
        1,
        "v26.5",
        1,
        False,
    )
    assert record["host"]["glibc"] == "2.35" and record["arch"] == ["gfx942", "gfx950"]
    rocm, multiarch = record["components"]["rocm"], TARBALL.format(family="multiarch")
    assert (rocm["version"], rocm["url"], rocm["sha256"]) == ("7.14.0", multiarch, world.digest(multiarch))
    assert record["components"]["te"]["route"] == "source" and "glibc" in record["components"]["te"]["reason"]
    assert record["components"]["rccl"]["commit"] == world.commit("ROCm/rocm-systems")
    assert all(each["sha256"] or each["origin"] == "editable" for each in record["packages"])
    pinned = {
        "jax": "0.10.0",
        "flax": "0.12.2",
        "scipy": "1.16.0",
        "tensorflow-text": "2.21.1",
        "amdsmi": "7.0.2",
    }
    assert pinned.items() <= versions.items()
    assert versions["grain"] == "0.2.16", "MaxText's floor, not the newest"
    assert versions["loguru"] == "0.7.3", "the newest, not the lowest"
    assert {"google-jetstream", "mlperf-logging", "pip"} <= versions.keys()
    assert not {"libtpu", "tensorflow", "dataclasses", "cmake"} & versions.keys()
    assert {check["name"] for check in record["verification"]["checks"] if check["status"] == "passed"} >= {
        "hip runtime",
        "rccl",
        "tensorflow after jax",
    }

    listed = (site.prefix / "workspace/.manifest/requirements.txt").read_text().splitlines()[2:]
    by_pip = json.loads(site.pip("list", "--format=json"))
    assert [line.split()[1] for line in listed] == list(versions.values())
    assert sorted(each["version"] for each in by_pip) == sorted(versions.values())
    at_launch = ["-r", site.prefix / "workspace/Primus/requirements-jax.txt"]
    assert "Successfully" not in site.pip("install", "--no-index", *at_launch, "seqio", held=True)
    assert (site.prefix / "workspace/Primus/third_party/maxtext/pyproject.toml").exists()
    locked = tomli.loads((site.generation / "pylock.toml").read_text())["packages"]
    assert {each["name"]: each["version"] for each in locked}.items() <= versions.items()

    built = [
        *runpaths(site.site_packages / "transformer_engine"),
        *runpaths(next(site.prefix.glob("store/rccl-*"))),
    ]
    assert built and all(entry.startswith("$ORIGIN") for entry in built)
    assert list(site.scratch.iterdir()) == []
    assert {"rocm.log", "te.log", "rccl.log", "tf_source.log", "verify.log"} <= set(
        os.listdir(site.prefix / "logs")
    )


def test_prebuilt_routes_and_swapping_te(site, server, new_host):
    site.install("all", "tf_cpu_fix")
    assert sorted(site.control.names()) == ["rccl", "te_sdist"]
    assert site.record["components"]["te"]["route"] == "prebuilt"
    assert site.python("import tensorflow; print(tensorflow.ORIGIN)") == "stock-cpu"
    assert site.rccl_origin() == "rebuilt gfx942"
    prebuilt = site.versions()
    assert prebuilt["transformer-engine-rocm7"] == prebuilt["transformer-engine-rocm-jax"] == TE_VERSION

    server.add_package("wandb", "9.0")
    site.install("te", "--force-source")
    changed = {name for name, _ in site.versions().items() ^ prebuilt.items()}
    assert changed == {"transformer-engine", "transformer-engine-rocm7", "transformer-engine-rocm-jax"}
    site.assert_works()
    assert "Nothing to do" in site.install().stderr
    assert (
        "tf_cpu_fix" in site.record["stages"]
        and "--force-source" in site.record["components"]["te"]["reason"]
    )

    site.run("rollback")
    assert site.versions() == prebuilt and "Nothing to do" in site.install().stderr
    site.install("te_source")
    # What is installed outlives its nightly.
    server.remove(TE_SDIST)
    site.install("te", "--auto")
    assert site.versions() == prebuilt
    assert sorted(site.control.names()) == ["rccl", "te", "te_sdist"]
    site.install("tf_source")
    assert (
        site.record["components"]["tensorflow"]["route"] == "source"
        and "tf_cpu_fix" not in site.record["stages"]
    )


def test_a_pruned_nightly_means_source_but_a_network_error_does_not(site, server, new_host):
    for kind, details in [("status", {"status": 503}), ("status", {"status": 404}), ("html", {})]:
        outage = server.fault("/transformer-engine-rocm-jax/", kind, **details)
        assert "te --force-source" in site.install("te", expect=1).stderr
        outage.clear()
    assert site.control.names() == []
    server.remove(TE_SDIST)
    messages = site.install("te").stderr
    assert "no longer lists" in messages and "an older TE" in messages
    assert (
        "compile part" in messages.partition("The plan has changed")[0] and "The plan has changed" in messages
    )
    assert site.control.names() == ["te"]
    server.restore(TE_SDIST)
    assert "Nothing to do" in site.install("te").stderr
    assert site.control.builds("te")[0].environment["PIP_INDEX_URL"] == server.index_url.rstrip("/")


def test_a_broken_tensorflow_text_only_warns_beside_the_fork(site):
    manifest = site.manifest(extra='tensorflow.packages.tensorflow-text = "2.20.1"')
    assert "warning: import tensorflow_text" in site.install("tf_source", release=manifest).stderr
    assert "import tensorflow_text" in site.install("tf_cpu_fix", expect=1).stderr


def test_an_old_libstdcxx_means_source(site):
    python = hosts.python_on(site.folder, "2.39", glibcxx="3.4.30")
    assert "GLIBCXX_3.4.32" in site.install("te", "--dry-run", "--python", python).stdout
    assert not site.prefix.exists() and site.server.requests == []


def test_a_branch_is_frozen_until_update(site, server):
    site.control.set("tensorflow", "fail")
    site.install("tf_source", expect=1)
    frozen = site.world.commit("ROCm/tensorflow-upstream")
    moved = server.move_branch("ROCm/tensorflow-upstream", "upstream-v2.21.0")
    site.control.clear("tensorflow")
    site.install("tf_source", "--no-verify")
    assert site.record["components"]["tensorflow"]["commit"] == frozen
    assert site.record["components"]["bazelisk"]["url"] == BAZELISK.format(version="v1.25.0")
    site.install("tf_source", "--update")
    assert site.record["components"]["tensorflow"]["commit"] == moved
    assert "Nothing to do" in site.install("tf_source", "--update").stderr
    site.run("rollback")
    assert site.plan("tf_source")["tf_source"] == "keep"


def test_the_llvm_archive_comes_from_the_user_github_or_git(site, server, world):
    archive, wrong = world.llvm_archive, site.folder / "wrong.tar.gz"
    wrong.write_bytes(world.recompressed(archive))
    server.overlay(archive, wrong)
    refused = site.install("tf_source", env={"PRIMUS_TF_LLVM_ARCHIVE": wrong}, expect=2)
    assert "PRIMUS_TF_LLVM_ARCHIVE" in refused.stderr
    assert "git commit instead" in site.install("tf_source").stderr
    assert site.record["components"]["llvm"]["commit"] in archive
    site.install("tf_source", "--force", env={"PRIMUS_TF_LLVM_ARCHIVE": world.path(archive)})
    assert site.record["components"]["llvm"]["sha256"] == world.digest(archive)


def test_a_branch_that_has_moved_to_another_llvm_is_refused_before_the_build(site, server):
    moved = 'LLVM_COMMIT = "abc"\nLLVM_SHA256 = "def"\n'
    server.move_branch("ROCm/tensorflow-upstream", "upstream-v2.21.0", {LLVM_PINS: moved})
    refused = site.install("tf_source", release="v26.10", expect=1).stderr
    assert "the branch pins def" in refused and "tensorflow.source.ref" in refused
    assert site.control.names() == []
    earlier = f'tensorflow.source.ref = "{site.world.commit("ROCm/tensorflow-upstream")}"'
    site.install("tf_source", "--no-verify", release=site.manifest("v26.10", earlier))


def test_a_tarball_keeps_links_that_lead_out_of_it(site, server, world):
    url, links = TARBALL.format(family="gfx950-dcgpu"), {"lib/a.so": "/usr/lib/a.so", "share/b": "../../../b"}
    tar = io.BytesIO(gzip.decompress(world.path(url).read_bytes()))
    with tarfile.open(fileobj=tar, mode="a") as archive:
        for name, target in links.items():
            member = tarfile.TarInfo(name)
            member.type, member.linkname = tarfile.SYMTYPE, target
            archive.addfile(member)
    server.overlay(url, gzip.compress(tar.getvalue(), 1))
    site.install("rccl", arch="gfx950")
    assert {name: os.readlink(site.generation / "rocm" / name) for name in links} == links


def test_one_target_takes_the_smaller_tarball_if_the_server_has_it(site, server):
    site.install("rocm")
    assert site.record["components"]["rocm"]["url"] == TARBALL.format(family="gfx94X-dcgpu")
    server.remove(TARBALL.format(family="gfx950-dcgpu"))
    site.install("rocm", arch="gfx950")
    assert site.record["components"]["rocm"]["url"] == TARBALL.format(family="multiarch")


def test_a_tarball_that_is_not_a_whole_rocm_is_refused(site, server, world):
    server.overlay(TARBALL.format(family="gfx950-dcgpu"), world.path(TARBALL.format(family="gfx94X-dcgpu")))
    assert ".kpack/blas_lib_gfx950.kpack" in site.install("rocm", arch="gfx950", expect=1).stderr
    local = world.path(TARBALL.format(family="multiarch"))
    site.install("rocm", arch="gfx950", env={"THEROCK_TARBALL": local})
    assert site.record["components"]["rocm"]["url"] == local.as_uri()
    assert "Nothing to do" in site.install("rocm").stderr


def test_subsets_list_dry_run_status_rollback_and_clean(site):
    assert site.plan("rccl") == {
        "venv": "install",
        "rocm": "build",
        "rccl": "build",
        "manifest": "install",
        "verify": "run",
    }
    assert not site.prefix.exists()
    assert "(partial)" in site.install("rccl", "venv", "--no-verify").stderr
    assert site.record["verification"]["status"] == "unverified"
    states = {each["name"]: each for each in site.run("--list", "--json").json["stages"]}
    assert (states["rccl"]["state"], states["jax"]["state"], states["ucx"]["default"]) == (
        "installed",
        "not installed",
        False,
    )
    assert "targets: gfx942 -> gfx950" in site.install("rccl", "--dry-run", arch="gfx950").stdout
    assert "no earlier generation" in site.run("rollback", expect=2).stderr

    site.install("rccl", "--force")
    site.install("jax")
    assert {"rccl", "jax"} <= site.record["stages"].keys() and site.control.names() == ["rccl", "rccl"]
    site.run("rollback", 1)
    site.install("primus", "--no-verify")
    site.run("rollback")
    assert site.run("status", "--json").json["active"] == 1
    assert not (site.prefix / "workspace/Primus").is_symlink()
    site.run("rollback", 3)

    (site.prefix / "generations/2/results.csv").write_text("mine")
    assert (
        site.run("clean", "--unused-days=0", "--dry-run", "--json").json["bytes"] > 0
        and (site.prefix / "generations/1").exists()
    )
    assert "holds files of yours" in site.run("clean", "--unused-days=0").stderr
    assert sorted(os.listdir(site.prefix / "generations")) == ["2", "3"]
    assert (
        len(list(site.prefix.glob("store/rccl-*"))) == 1 and len(os.listdir(site.prefix / "checkouts")) == 2
    )
    assert site.rccl_origin() == "rebuilt gfx942"


def test_amds_folder_variables_get_links(site):
    taken = site.folder / "taken"
    taken.mkdir()
    messages = site.install("rocm", env={"VENV_DIR": site.folder / "my-venv", "ROCM_DIR": taken}).stderr
    assert (site.folder / "my-venv").resolve() == site.generation / "venv"
    assert not taken.is_symlink() and "left as it is" in messages


def test_builds_get_the_job_count_and_ccache(site):
    site.install("rccl", env={"MAX_JOBS": "7"})
    (build,) = site.control.builds()
    assert build.argv[1:] == ["--amdgpu_targets=gfx942", "-j", "7"]
    assert ("CMAKE_CXX_COMPILER_LAUNCHER" in build.environment) == os.path.exists("/usr/bin/ccache")
    assert (
        site.install(
            "--dry-run", "--json", "all", wrapper=["taskset", "-c", min(os.sched_getaffinity(0))]
        ).json["jobs"]
        == 1
    )
    assert "MAX_JOBS" in site.install(env={"MAX_JOBS": "many"}, expect=2).stderr


def test_a_terminal_gets_bars(site, server):
    server.throttle(3_000_000)
    controller, terminal = pty.openpty()
    command = [*cli.PROGRAM, *site.arguments(["rocm"], None, None), "--prefix", site.prefix]
    subprocess.run(["stty", "cols", "120", "rows", "24"], stdin=terminal, check=True)
    with subprocess.Popen(list(map(str, command)), env=cli.environment(site.env), stderr=terminal) as running:
        os.close(terminal)
        screen = b""
        with pytest.raises(OSError, match="Input/output"):
            while True:
                screen += os.read(controller, 1 << 16)
    os.close(controller)
    assert running.returncode == 0
    assert re.search(rb"\rrocm: downloading and unpacking: +\d+%\|", screen)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["all", "--cpu"], "No prefix was named"),
        (["all", "--cpu", "--prefix", "/proc/nope"], "Cannot write to the prefix /proc/nope"),
        (["all", "--cpu", "--prefix", "/etc/passwd"], "is not a folder"),
        (["all", "--prefix", "P", "--release", "v26.55"], "Did you mean `v26.5`?"),
        (["all", "--prefix", "P", "--cpu", "--release", "v26.5"], "two releases"),
        (["all", "--prefix", "P", "--cpu", "--mirror", "nonsense"], "FROM=TO"),
        (["all", "--prefix", "P", "--cpu", "--python", "/bin/true"], "not a working CPython"),
        (["te", "--prefix", "P", "--cpu"], "has no stage `te`"),
        (["tf_source", "tf_cpu_fix", "--prefix", "P"], "name one"),
        (["verify", "--prefix", "P"], "Nothing is installed"),
        (["status", "--prefix", "P"], "Nothing is installed"),
        (["--prefix", "P", "all"], "The first word"),
    ],
)
def test_bad_usage_gets_one_message_and_changes_nothing(tmp_path, arguments, message):
    result = cli.run(*arguments, expect=2, cwd=tmp_path)
    assert message in result.stderr and result.stderr.count("error:") == 1
    assert result.stdout == "" and list(tmp_path.iterdir()) == []


def test_completion_offers_stages_and_releases(tmp_path):
    program = tmp_path / "rocm-jax-install"
    program.write_text("#!/bin/sh\nexec " + shlex.join(cli.PROGRAM) + ' "$@"\n')
    program.chmod(0o755)
    script = """eval "$(rocm-jax-install completion bash)"
        COMP_WORDS=("$@"); COMP_CWORD=$(($# - 1))
        _rocm_jax_install_completion "$1"; echo "${COMPREPLY[@]}" """

    def complete(*words):
        env = cli.environment({"PATH": f"{tmp_path}:{os.defpath}"})
        return subprocess.check_output(
            ["bash", "-c", script, "-", program.name, *words], env=env, text=True
        ).split()

    assert complete("tf_") == ["tf_cpu_fix", "tf_source"]
    assert complete("venv", "rc") == ["rccl", "rccl_ofi"]
    assert complete("all", "--release", "v26.1") == ["v26.10"]
