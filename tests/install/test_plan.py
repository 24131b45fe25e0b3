"""What a plan says that it will cost, before anything is done."""

import os

import pytest

import cli
import hosts
from rocm_jax_install.manifests import loader
from rocm_jax_install.manifests.stage_names import STAGE_WORDS
from standins.archives import make_tarball

SLOW_BUILD = """
[site.slow]
build = "autotools"
source = { url = "https://downloads.example.org/slow.tar.gz" }
version = "3.1"
check = { command = ["true"] }
"""


def dry_run(site, *words, **options):
    """The JSON, with the actions by stage and the notes of each kind as one text."""
    data = site.run(*words, "--dry-run", "--json", **options).json
    notes = {
        kind: " ".join(note["text"] for note in data["notes"] if note["kind"] == kind)
        for kind in ("note", "nightly", "quicker")
    }
    return data | notes | {"stages": {each["stage"]: each for each in data["actions"]}}


def on(site, glibc):
    return ["all", "--arch", "mi300x", "--python", hosts.python_on(site.folder, glibc)]


@pytest.mark.parametrize("release", [name for name in loader.shipped_names() if name != "system"])
def test_every_release_has_a_plan_of_100_columns_without_network_or_writing(site, release):
    arch = ["--arch", "mi300x"] * (release != "cpu")
    text = site.run("all", "--release", release, *arch, *site.mirrors, "--dry-run").stdout
    jax = loader.load(release).release.jax.version
    assert ["jax", jax, "download"] in [line.split()[:3] for line in text.splitlines()]
    assert all(f"\n{label} " in text for label in ("Time", "Download", "Disk", "Memory", "Sources"))
    assert max(len(line) for line in text.splitlines() if str(site.folder) not in line) <= 100
    assert not site.server.requests and not site.prefix.exists() and not site.scratch.exists()


def test_an_old_glibc_is_told_what_compiles_and_the_quicker_ways(site):
    old = on(site, "2.35")
    plan = dry_run(site, *old, "--jobs", 1)
    te, rccl = plan["stages"]["te"], plan["stages"]["rccl"]
    assert (te["how"], te["version"]) == ("compile", "635d7c085") and "2.12" in plan["note"]
    assert te["time"]["seconds"] == [30 * 60 * 128, 60 * 60 * 128] and not te["time"]["recorded"]
    assert rccl["time"] is None and "rccl" in plan["estimates"]["time"]["unknown"]
    assert plan["stages"]["rocm"]["download"]["at_most"]
    assert all(way in plan["quicker"] for way in ("tf_cpu_fix", "--release v26.7", "--cache"))
    assert "downloads none" in plan["nightly"]
    assert dry_run(site, *old, "tf_cpu_fix", "--release", "v26.7", "--cache", site.folder)["notes"] == []


def test_nightlies_and_the_older_source_of_transformer_engine_are_named(site):
    new = on(site, "2.39")
    plan = dry_run(site, *new)
    assert "may have been deleted" in plan["nightly"] and "compiled from source instead" in plan["nightly"]
    assert "--force-source" in plan["note"] and "2.12" in plan["note"]
    assert "te --auto" in dry_run(site, *new, "--force-source")["quicker"]
    plan = dry_run(site, *new, "--release", "v26.8")
    assert all(words in plan["nightly"] for words in ("2027-01-21", "--check v26.8", "--bundle", "v26.7"))
    assert not plan["note"]


def test_the_plan_and_the_preflight_take_a_manifests_figures_and_new_ones_change_nothing(site):
    site.install("venv", release=site.cpu_manifest())
    manifest = site.cpu_manifest()
    manifest.write_text(manifest.read_text() + 'estimates.venv.disk = { gb = 9e5, source = "Our own" }')
    said = site.install("venv").stderr
    assert "Nothing to do" in said and "Plan" not in said
    forced = site.run("venv", "--force", "--dry-run")
    assert "~900 TB" in forced.stdout and "Our own (disk of venv)" in forced.stdout
    assert "this may take 900.0 TB" in forced.stderr
    # The generation's own copy has no estimates, like those that earlier versions wrote.
    manifest.unlink()
    assert dry_run(site, "maxtext")["estimates"]["disk"]["bytes"] == 5e9


def test_a_recorded_time_beats_the_estimate_in_every_prefix_of_the_cache(site, server):
    makefile = "all:\\ninstall:\\n\\tmkdir -p $(DESTDIR)/nonexistent/slow/bin\\n"
    configure = f"#!/bin/sh\nsleep 1; printf '{makefile}' > Makefile"
    server.overlay(
        "https://downloads.example.org/slow.tar.gz", make_tarball({"configure": configure}, "slow/")
    )
    manifest = site.folder / "site.toml"
    estimate = '[estimates.slow]\ntime = { minutes = [600], jobs = 1, source = "A guess" }'
    manifest.write_text(f'extends = "{site.cpu_manifest()}"\n{SLOW_BUILD}\n{estimate}')
    words = ["slow", "--release", manifest, "--cache", site.folder / "shared", "--jobs", 1, *site.mirrors]
    said = site.run(*words).stderr
    assert said.index("slow      3.1") < said.index("~10 h") < said.index("packages: resolving")

    other = site.beside("other")
    plan = dry_run(other, *words)
    assert plan["stages"]["slow"]["how"] == plan["stages"]["venv"]["how"] == "cache"
    assert plan["estimates"]["download"] == {"bytes": 0, "at_most": False, "unknown": []}
    assert plan["stages"]["verify"]["time"]["recorded"]
    time = dry_run(other, *words, "--force")["stages"]["slow"]["time"]
    assert time["recorded"] and 1 <= time["seconds"][0] < 600 * 60
    if len(os.sched_getaffinity(0)) > 1:
        halved = dry_run(other, *words, "--force", "--jobs", 2)["stages"]["slow"]["time"]
        assert halved["seconds"][0] == pytest.approx(time["seconds"][0] / 2, abs=0.1)

    for note in (site.folder / "shared/notes").glob("time-*"):
        note.write_text('{"format": 1, "facts": {"0": "1.0", "1": "nan"}}')
    assert dry_run(other, *words, "--force")["stages"]["slow"]["time"]["source"] == "A guess"

    told = other.run("slow", "-h", "--release", manifest).stdout
    assert all(
        words in told for words in ("configure and make", "3.1", "slow.tar.gz", "~10 h", "[site.slow]")
    )


def test_the_cached_build_of_a_branch_is_foreseen(site):
    cache = ["--cache", site.folder / "shared", "--no-verify"]
    site.install("tf_source", *cache)
    assert site.beside("other").plan("tf_source", *cache)["tf_source"] == "restore"


def test_each_stage_has_a_help_of_its_own():
    words = set(STAGE_WORDS) - {"te_source"}
    helps = {word: cli.run(word, "--help").stdout.partition("\n")[2] for word in words}
    assert len(set(helps.values())) == len(words) and all("--prefix" in text for text in helps.values())
    assert "2.12" in helps["te"] and "has no such stage" in helps["turbo"]
    assert "Version: 10.0.0" in cli.run("rocm", "--help", "--release", "v26.7").stdout
