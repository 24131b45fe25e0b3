"""What users stored with format 1 opens whole, and serves without a download or a build."""

import json
import os

import pytest

from compat.samples import BENCH, BUNDLE, CACHE, MANIFEST, PREFIX, PYTHON, Sandbox

AT = ("--prefix", PREFIX)
USE = "import jax, transformer_engine.jax as te, jax_rocm7_plugin.rocm_plugin_extension as plugin; "
USE += "import os; print(te.origin(), plugin.rccl_origin(), os.environ['SITE_VARIABLE'])"


@pytest.fixture
def old(tmp_path):
    sandbox = Sandbox(tmp_path).unpack()
    if tuple(map(int, os.confstr("CS_GNU_LIBC_VERSION").split()[1].split("."))) < (2, 36):
        pytest.skip("the samples' libraries were linked on glibc 2.36")
    return sandbox


def actions(old, *arguments):
    planned = old.run("all", "--dry-run", "--json", *arguments).json["actions"]
    return {each["stage"]: each["action"] for each in planned if each["stage"] != "verify"}


def assert_works(old, prefix, variable="second"):
    shown = old.run("run", "--prefix", prefix, "--", "python", "-c", USE).stdout
    assert shown == f"source gfx942 rebuilt gfx942 {variable}\n"


def test_a_prefix_is_up_to_date_undrifted_and_can_go_back(old):
    record = old.outside(PREFIX / "installed.json").read_bytes()
    assert set(actions(old, *AT).values()) == {"keep"}
    assert "Nothing to do" in old.run("all", "--offline", *AT).stderr
    assert old.outside(PREFIX / "installed.json").read_bytes() == record
    assert_works(old, PREFIX)
    old.run("audit", *AT)
    old.run("rollback", *AT)
    assert_works(old, PREFIX, "first")


def test_a_prefix_gains_the_launcher_without_a_new_generation(old):
    assert "Nothing to do" in old.run("all", "--offline", *AT).stderr
    old.run("rollback", *AT)
    shown = old.run("run", *AT, "--", "env", "-i", PREFIX / "ide/python", "-c", USE).stdout
    assert shown == "source gfx942 rebuilt gfx942 first\n"


def test_a_prefix_and_its_manifest_give_a_new_generation_from_the_store(old):
    manifest = old.outside(MANIFEST)
    manifest.write_text(manifest.read_text().replace('"second"', '"third"'))
    assert {stage for stage, verb in actions(old, *AT).items() if verb != "keep"} == {"manifest"}
    assert old.run("all", "--offline", "--json", *AT).json["generation"] == 3
    assert_works(old, PREFIX, "third")


@pytest.mark.parametrize(("generation", "code"), [(1, "source-requested"), (2, "source-host")])
def test_the_route_of_transformer_engine_is_read_from_its_old_words(old, generation, code):
    old.run("rollback", generation, *AT)
    assert actions(old, *AT)["te"] == "keep"
    old.run("venv", "--force", "--offline", *AT)
    state = json.loads(old.outside(PREFIX / "installed.json").read_text())["stages"]["te"]
    assert state["route"] == {"code": code, "reason": state["settings"]["from source because"]}


def test_a_cache_serves_a_new_prefix(old):
    new = ["--prefix", "/mnt/new", "--release", MANIFEST, "--arch", "gfx942", "--python", PYTHON]
    new += ["--cache", CACHE, "--offline", "--force-source"]
    assert {actions(old, *new)[stage] for stage in ("te", "rccl", "ucx")} == {"restore"}
    old.run("all", *new)
    assert_works(old, "/mnt/new")


def test_a_bundle_installs(old):
    old.run("all", "--bundle", BUNDLE, "--prefix", "/mnt/new", "--python", PYTHON)
    assert_works(old, "/mnt/new")


def test_a_bench_is_resumed_reported_and_compared_with(old):
    before = json.loads(old.outside(BENCH / "result.json").read_text())
    resumed = old.run("bench", "--model=llama2-7b", "--direct", "--resume", "--out", BENCH, "--json", *AT)
    assert resumed.stderr.count("kept from the earlier run") == 2
    assert before["sweeps"][0]["metrics"].items() <= resumed.json["sweeps"][0]["metrics"].items()
    reported = old.run("report", BENCH, "--against", BENCH, "--json").json
    assert (reported["verdict"], bool(reported["comparison"])) == ("PASS", True)
