import csv
import json
import os
import shlex
import subprocess
from pathlib import Path

import jsonschema
import pytest
from referencing import Registry, Resource

from cli import run
from sites import Site
from standins import Server, make_wheel

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("audit")]


@pytest.fixture(scope="module")
def stack(world, tmp_path_factory):
    """One whole install for the module. A test that spoils it also repairs it."""
    with Server(world) as server, Site(world, server, tmp_path_factory.mktemp("audit")) as site:
        site.install("all", "--no-verify")
        yield site


def audit(site, *options, expect=0):
    return site.run("audit", "--json", *options, expect=expect).json


def by_name(items):
    return {item["name"]: item for item in items}


def repair(site, findings):
    """Run what the findings say, as a user would paste it."""
    for command in dict.fromkeys(finding["repair"] for finding in findings):
        for words in map(shlex.split, command.split(" && ")):
            if words[0] == "rocm-jax-install":
                run(*words[1:], "--no-verify", env=site.env)
            else:
                subprocess.run(words, check=True)
    assert audit(site, "--deep")["findings"] == []


def pip_install(site, name, version, files):
    wheel = make_wheel(name, version, files)
    (site.folder / wheel.filename).write_bytes(wheel.data)
    site.pip("install", "--no-deps", site.folder / wheel.filename)


def test_a_fresh_install_is_listed_and_has_no_drift(stack):
    found = audit(stack, "--deep")
    assert found["findings"] == found["yours"] == []
    assert {each["name"]: each["installed"] for each in found["packages"]} == stack.versions()
    rocm, rccl = (by_name(found["components"])[name] for name in ("rocm", "rccl"))
    assert (rocm["pinned"], rocm["route"], rocm["digest_source"]) == ("7.14.0", "prebuilt", "pinned")
    assert rocm["sha256"] == stack.world.digest(rocm["origin"])
    assert (rccl["route"], rccl["pinned"]) == ("built", rccl["commit"])
    rows = [line.split() for line in stack.run("audit").stdout.splitlines()]
    assert [
        "rocm",
        "7.14.0",
        "7.14.0",
        "prebuilt",
        "ok",
        rocm["sha256"][:12],
        "(pinned)",
        "repo.amd.com",
    ] in rows


def test_the_sbom_meets_the_official_schema(stack):
    folder = Path(pytest.importorskip("cyclonedx").__file__).parent / "schema/_res"
    schemas = {path.name: json.loads(path.read_text()) for path in folder.glob("*.schema.json")}
    registry = Registry(retrieve=lambda uri: Resource.from_contents(schemas[uri.rpartition("/")[2]]))
    validator = jsonschema.Draft7Validator(schemas["bom-1.6.SNAPSHOT.schema.json"], registry=registry)
    sbom = stack.run("audit", "--format", "cyclonedx").json
    validator.validate(sbom)
    assert not validator.is_valid({**sbom, "components": [{"name": "without a type"}]})
    parts = {component["bom-ref"]: component for component in sbom["components"]}
    assert {f"package:{name}" for name in stack.versions()} < parts.keys()
    recorded = stack.record["components"]
    assert parts["component:rocm"]["hashes"][0]["content"] == recorded["rocm"]["sha256"]
    assert parts["component:rccl"]["purl"] == f"pkg:github/rocm/rocm-systems@{recorded['rccl']['commit']}"
    assert parts["component:tensorflow"]["pedigree"]["commits"] == [{"uid": recorded["tensorflow"]["commit"]}]
    graph = {each["ref"]: set(each["dependsOn"]) for each in sbom["dependencies"]}
    assert graph.keys() == {"environment", *parts} and set().union(*graph.values()) == parts.keys()
    assert {"package:jaxlib", "package:numpy", "component:rocm"} <= graph["package:jax"]
    assert graph["package:jax-rocm7-plugin"] == {"package:jax-rocm7-pjrt"}
    assert graph["component:rccl"] == {"component:rocm"}
    assert "component:tensorflow" in graph["package:tensorflow-cpu"]
    assert "package:jax" in graph["environment"] and "package:ml-dtypes" not in graph["environment"]


@pytest.mark.parametrize(
    "listing",
    [
        "Package  Version Editable project location\n-------- ------- ----\n"
        "JAX 0.10\nflax 0.9.0\nonly_there 1.0 /src\n"
        "\n[notice] A new release of pip is available",
        "# frozen\njax==0.10.0\nFlax @ file:///tmp/flax-0.9.0-py3-none-any.whl#sha256=00\n"
        "# Editable install with no version control (only.there==1.0)\n-e /src",
        '[{"name": "jax", "version": "0.10.0"}, {"name": "flax", "version": "0.9.0"},'
        ' {"name": "only-there", "version": "1.0"}]',
    ],
)
def test_against_what_pip_prints(stack, tmp_path, listing):
    (tmp_path / "image.txt").write_text(listing, encoding="utf-16", newline="\r\n")
    comparison = audit(stack, "--against", tmp_path / "image.txt")["against"]
    theirs = [
        (each["name"], each["here"], each["there"]) for each in comparison["differences"] if each["there"]
    ]
    assert theirs == [("flax", "0.12.2", "0.9.0"), ("only-there", None, "1.0")]
    assert comparison["same"] == 1


def test_against_a_record_sees_another_build_of_the_same_version(stack, tmp_path):
    record = stack.record
    record["components"]["rocm"]["sha256"] = "f" * 64
    (tmp_path / "installed.json").write_text(json.dumps(record))
    (difference,) = audit(stack, "--against", tmp_path / "installed.json")["against"]["differences"]
    assert (difference["name"], difference["there"]) == ("rocm", "7.14.0 (sha256 ffffffffffff)")
    assert audit(stack, "--against", stack.prefix)["against"]["differences"] == []


def test_bad_comparisons_are_named(stack, tmp_path):
    (tmp_path / "notes.txt").write_text("jax==0.10.0\nsee the wiki\n")
    assert "line 2" in stack.run("audit", "--against", tmp_path / "notes.txt", expect=2).stderr
    assert "no generation 99" in stack.run("audit", "--against", "99", expect=2).stderr
    assert "neither a prefix" in stack.run("audit", "--against", tmp_path, expect=2).stderr


def test_additions_and_edits_are_the_users_and_stay_text_in_csv(stack):
    pip_install(stack, "mine", "2.10", {"mine.py": ""})
    (stack.site_packages / "mine-2.10.dist-info/direct_url.json").write_text('{"url": "=cmd|calc"}')
    edit = stack.prefix / "workspace/maxtext/notes.txt"
    edit.write_text("mine")
    found = audit(stack)
    assert [(each["name"], each["evidence"]) for each in found["yours"]] == [
        ("mine", []),
        ("maxtext", ["?? notes.txt"]),
    ]
    mine = by_name(csv.DictReader(stack.run("audit", "--format", "csv").stdout.splitlines()))["mine"]
    assert (mine["installed"], mine["origin"], mine["state"]) == ("'2.10", "'=cmd|calc", "added")
    edit.unlink()
    stack.pip("uninstall", "--yes", "mine")


def test_changed_packages_and_a_replaced_env_script(stack):
    before = stack.generation.name
    pip_install(stack, "jax", "0.11.0", {"jax/__init__.py": ""})
    pip_install(stack, "tensorflow", "2.21.0", {"tensorflow/__init__.py": "stock = True"})
    stack.pip("uninstall", "--yes", "flax")
    with (stack.prefix / "env.sh").open("a") as script:
        script.write("export XLA_FLAGS=\n")
    found = audit(stack, expect=1)
    assert {finding["message"] for finding in found["findings"]} >= {
        "flax was removed",
        "jax is 0.11.0, not 0.10.0",
        "tensorflow overwrote files of tensorflow-cpu",
        "env.sh was changed",
    }
    jax = by_name(found["components"])["jax"]
    assert (jax["pinned"], jax["installed"], jax["state"], jax["sha256"]) == (
        "0.10.0",
        "0.11.0",
        "changed",
        None,
    )
    assert "not of one version" in stack.run("doctor", "--arch", "gfx942", expect=1).stdout
    repair(stack, found["findings"])
    differences = by_name(audit(stack, "--against", before)["against"]["differences"])
    assert (differences["jax"]["there"], differences["flax"]["there"]) == ("0.11.0", None)


def test_an_overlapping_package_and_an_edit_that_only_a_hash_shows(stack):
    pip_install(stack, "intruder", "1.0", {"jaxlib/plugin_support.py": "other = 1"})
    edited = stack.site_packages / "jax/__init__.py"
    before = edited.stat()
    edited.write_text(edited.read_text().swapcase())
    os.utime(edited, ns=(before.st_atime_ns, before.st_mtime_ns))
    subprocess.run(["sed", "-i", "1i # mine", stack.prefix / "env.sh"], check=True)
    assert [each["name"] for each in audit(stack, expect=1)["findings"]] == ["intruder", "env.sh"]
    findings = audit(stack, "--deep", expect=1)["findings"]
    assert by_name(findings)["jax"]["evidence"] == ["jax/__init__.py was modified"]
    repair(stack, findings)
    assert (stack.prefix / "env.sh.~1~").read_text().startswith("# mine")


def test_a_replaced_rccl_and_an_edited_rocm(stack):
    rccl, header = stack.prefix / "rocm/lib/librccl.so.1", stack.prefix / "rocm/include/hip/hip_runtime.h"
    rccl.write_bytes(rccl.read_bytes() + b"another build")
    with header.open("a") as file:
        file.write("// edited\n")
    os.utime(header, (0, header.stat().st_mtime + 5))
    assert [each["message"] for each in audit(stack, expect=1)["findings"]] == ["RCCL was replaced"]
    findings = audit(stack, "--deep", expect=1)["findings"]
    assert findings[1]["evidence"] == ["rocm/include/hip/hip_runtime.h was modified"]
    stack.run("clean", "--downloads")
    findings = audit(stack, "--deep", expect=1)["findings"]
    assert findings[1]["evidence"] == ["rocm/include/hip/hip_runtime.h was written after the install"]
    repair(stack, findings)


def test_the_real_cpu_install_has_no_drift(cpu_prefix):
    found = run("audit", "--prefix", cpu_prefix, "--deep", "--json").json
    assert by_name(found["packages"])["jax"]["pinned"] == by_name(found["packages"])["jax"]["installed"]
    assert found["verification"]["status"] == "passed"
