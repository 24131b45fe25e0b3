"""A shared cache over the years: one build among many installs, bytecode, and pruning."""

import os
import subprocess
import time

import pytest

import cli
import users
from faults.trial import fingerprint
from sites import Site
from users import needs_root

pytestmark = pytest.mark.slow
DAY = 86400


def age(cache, days, pattern="files/*"):
    for path in cache.glob(pattern):
        os.utime(path, (then := time.time() - days * DAY, then))


def names(cache):
    return {path.name for path in cache.glob("files/*/*")}


def clean(cache, *options, **more):
    return cli.run("clean", "--cache", cache, *options, **more)


@pytest.mark.parametrize("first_ends", ["well", "killed"])
def test_of_two_installs_that_need_one_build_the_second_waits(site, first_ends):
    second, manifest = site.beside("second"), site.manifest()
    options = ["rccl", "--cache", site.folder / "shared", "--no-verify"]
    site.control.set("rccl", "wait")
    builder = site.start(*options, release=manifest)
    site.control.pid("rccl", timeout=180)
    waiter = second.start(*options, release=manifest)
    waiter.wait_for(lambda: "waiting for another install" in waiter.output)
    if first_ends == "killed":
        builder.kill9()
    site.control.clear("rccl")
    assert waiter.wait() == 0, waiter.output
    assert site.control.names().count("rccl") == (1 if first_ends == "well" else 2)
    assert (second.generation / "rocm/lib/librccl.so.1").exists()
    if first_ends == "well":
        assert builder.wait() == 0 and fingerprint(second) == fingerprint(site)


def test_bytecode_is_made_without_running_anything_and_is_valid_in_a_second_prefix(site, server):
    package = {
        "jax/__init__.py": "from typing import TYPE_CHECKING\nfrom . import used\nfrom .deep import inner\n"
        "if TYPE_CHECKING:\n    from . import typing_only\ndef later():\n    from . import late\n"
        "print('jax ran')",
        "jax/deep/inner.py": "from ..relative import name",
        "jax/relative.py": "name = 1",
        **{f"jax/{name}.py": "" for name in ("used", "typing_only", "late")},
    }
    server.add_package("jax", "0.10.1", package)
    server.add_package("jaxlib", "0.10.1")
    manifest = site.cpu_manifest()
    manifest.write_text(manifest.read_text() + 'jax.version = "0.10.1"')
    options = ["jax", "--cache", site.folder / "shared", "--no-verify"]
    site.install(*options, release=manifest)
    assert "jax ran" not in (site.prefix / "logs/bytecode.log").read_text()

    second = site.beside("second")
    assert "bytecode: taking it from the cache" in second.install(*options, release=manifest).stderr
    for each in (site, second):
        compiled = {path.name.partition(".")[0] for path in (each.site_packages / "jax").rglob("*.pyc")}
        assert compiled == {"__init__", "used", "inner", "relative"}
        command = [each.generation / "venv/bin/python", "-Bv", "-c", "import jax"]
        loaded = subprocess.run(command, capture_output=True, text=True).stderr.splitlines()
        loaded = [line for line in loaded if line.startswith("# code object from") and "/jax/" in line]
        assert len(loaded) == 4 and all(line.endswith(".pyc'") for line in loaded)


def test_pruning_takes_the_least_recently_used_and_leaves_a_working_cache(site, server):
    cache = site.folder / "shared"
    site.install("rccl", "jax", "--cache", cache, "--no-verify")
    before, shown = names(cache), clean(cache).stdout
    assert "builds" in shown and "wheels" in shown and "LAST USED" in shown
    assert "last day" in clean(cache, "--max-size", "0").stderr and names(cache) == before

    age(cache, 100)
    site.beside("second").install("jax", "--cache", cache, "--no-verify")
    planned = clean(cache, "--unused-days", 90, "--dry-run", "--json").json
    assert names(cache) == before and not planned["deleted"]
    assert clean(cache, "--unused-days", 90, "--json").json["paths"] == planned["paths"]
    assert "rccl.tar" in before - names(cache)
    site.beside("third").install("jax", "--cache", cache, "--no-verify", "--offline")

    age(cache, 5)
    (jax,) = cache.glob("files/*/jax-*.whl")
    age(cache, 9, f"files/{jax.parent.name}")
    total = sum(item["size"] for item in clean(cache, "--json").json["items"])
    assert clean(cache, "--max-size", total - 1, "--json").json["paths"] == [str(jax.parent)]

    clean(cache, "--max-size", "0GB")
    assert not names(cache)
    fresh = site.beside("fresh")
    fresh.install("rccl", "jax", "--cache", cache, "--no-verify")
    assert fingerprint(fresh) == fingerprint(site)


def test_pruning_spares_what_a_running_install_has_taken(site):
    cache = site.folder / "shared"
    site.install("jax", "--cache", cache, "--no-verify")
    age(cache, 100)
    site.control.set("rccl", "wait")
    running = site.beside("second").start("rccl", "jax", "--cache", cache, "--no-verify")
    site.control.pid("rccl", timeout=180)
    clean(cache, "--max-size", "0")
    assert any(name.startswith("jax-") for name in names(cache))
    site.control.clear("rccl")
    assert running.wait() == 0, running.output


@needs_root
def test_a_teammate_marks_and_prunes_what_another_fetched(world, server):
    with users.open_folder() as folder, Site(world, server, folder, "alice") as alice:
        bob = users.hand_over(alice.beside("bob"), 60002)
        users.hand_over(alice, 60001)
        (cache := folder / "cache").mkdir()
        cache.chmod(0o777)
        alice.install("jax", "--cache", cache, "--no-verify")
        age(cache, 100)
        bob.install("venv", "--cache", cache, "--no-verify")
        clean(cache, "--unused-days", 30, wrapper=bob.wrapper)
        assert {name.partition("-")[0] for name in names(cache) if name.endswith(".whl")} >= {"pip"}
        assert not any(name.startswith("jax-") for name in names(cache))


def test_a_folder_that_is_no_cache_and_a_size_that_is_none_are_refused(tmp_path):
    (precious := tmp_path / "partial/thesis").mkdir(parents=True)
    age(tmp_path, 100, "partial/*")
    assert "is not a cache" in clean(tmp_path, "--max-size", "0", expect=2).stderr and precious.exists()
    assert "not a size" in clean(tmp_path, "--max-size", "lots", expect=2).stderr
    assert "needs --cache" in cli.run("clean", "--max-size", "1GB", expect=2).stderr
