"""Build once, install anywhere: the shared cache and bundles."""

import os
import re
import shutil
import subprocess
import tempfile

import pytest

import hosts
import users
from faults.trial import fingerprint
from sites import Site
from standins import Server
from users import needs_root

pytestmark = pytest.mark.slow


def test_a_second_prefix_compiles_and_downloads_nothing(site, server):
    cache = site.folder / "shared"
    said = site.install("all", "--cache", cache).stderr
    assert said.index("past any --mirror, from github.com and") < said.index("tf_source: building")
    builds, requests = site.control.names(), len(server.requests)
    server.move_branch("ROCm/tensorflow-upstream", "upstream-v2.21.0")
    second = site.beside("second")
    second.install("all", "--cache", cache)
    assert site.control.names() == builds and len(server.requests) == requests
    expected = fingerprint(site)
    shutil.rmtree(site.prefix)
    assert fingerprint(second) == expected and second.rccl_origin() == "rebuilt gfx942"


def test_packages_are_linked_between_prefixes_only_on_request(site):
    cache = ["--cache", site.folder / "shared"]
    linked, apart = site.beside("linked"), site.beside("apart")
    site.install("jax", *cache, "--link-packages")
    linked.install("venv", *cache, "--link-packages")
    linked.install("jax")
    apart.install("jax", *cache)

    def shares(other):
        return (other.site_packages / "jax/__init__.py").samefile(site.site_packages / "jax/__init__.py")

    assert shares(linked) and not shares(apart)
    assert fingerprint(linked) == fingerprint(apart)
    linked.install("jax", "--force")
    assert not shares(linked)
    linked.install("jaxreqs")
    assert shares(linked)
    linked.install("venv", "--no-link-packages")
    assert not shares(linked)
    linked.run("rollback")
    assert shares(linked) and "Nothing to do" in linked.install("jaxreqs").stderr

    site.run("bundle", "-o", site.folder / "stack.tar")
    node = site.beside("node")
    assert not warnings_in(node.run("all", "--bundle", site.folder / "stack.tar").stderr)
    assert not node.record["choices"]["link_packages"]
    shutil.rmtree(site.folder / "shared")
    site.assert_works()


@pytest.mark.parametrize("release", ["v26.6", "v26.10"])
def test_fix_ups_and_the_rocm_sdk_leave_linked_files_alone(site, release):
    options = ["all", "--cache", site.folder / "shared", "--link-packages"]
    site.install(*options, release=release)
    second = site.beside("second")
    assert "Shared files" not in second.install(*options, release=release).stderr
    assert fingerprint(second) == fingerprint(site)
    site.run("audit", "--deep")


@pytest.mark.parametrize("harm", ["edit", "loss", "emptied record"])
def test_a_linked_file_that_was_altered_reaches_no_further_prefix(site, harm):
    options = ["jax", "--cache", site.folder / "shared", "--link-packages"]
    site.install(*options)
    expected, shared = fingerprint(site), site.site_packages / "jax/__init__.py"
    if harm == "loss":
        next(site.folder.glob("shared/unpacked-*/archive-*/*/jax/__init__.py")).unlink()
    else:
        shared.write_text(shared.read_text().swapcase())
    if harm == "emptied record":
        next(site.folder.glob("shared/unpacked-*/archive-*/*/jax-*.dist-info/RECORD")).write_text("")
    edited = shared.read_text()
    second = site.beside("second")
    assert "Shared files of jax do not match" in second.install(*options).stderr
    assert fingerprint(second) == expected and shared.read_text() == edited


def test_linking_says_why_it_cannot(site):
    assert "needs --cache" in site.install("venv", "--link-packages", expect=2).stderr
    with tempfile.TemporaryDirectory(dir="/dev/shm") as elsewhere:
        said = site.install("venv", "--cache", elsewhere, "--link-packages").stderr
    assert "no hard link can lead" in said
    site.assert_works()


def warnings_in(output):
    """Without those on the host's own disk and memory, or on the stand-in JAX, which has no compiler."""
    lines = (line for line in output.splitlines() if "warning" in line)
    return [
        line
        for line in lines
        if not re.search("of disk space free|of memory is ours|warning: compile ", line)
    ]


def test_prefixes_fill_one_cache_at_the_same_time(site):
    sites = [site, site.beside("second"), site.beside("third")]
    options = ["rocm", "jax", "--cache", site.folder / "shared", "--link-packages"]
    manifest = site.manifest()
    runs = [each.start(*options, release=manifest) for each in sites]
    assert [run.wait() for run in runs] == [0, 0, 0], [run.output for run in runs]
    assert not any(warnings_in(run.output) for run in runs)
    assert fingerprint(sites[0]) == fingerprint(sites[1]) == fingerprint(sites[2])


def test_a_build_is_reused_only_where_it_fits(site):
    cache = ["--cache", site.folder / "shared"]
    older, same, newer = (hosts.python_on(site.folder, glibc) for glibc in ("2.31", "2.35", "2.37"))
    site.install("rccl", "te", *cache, "--python", same, "--no-verify")
    other = site.beside("other")

    def verbs(python, **options):
        plan = other.plan("rccl", "te", *cache, "--python", python, **options)
        return plan["rccl"], plan["te"]

    assert verbs(same) == verbs(newer) == ("restore", "restore")
    assert verbs(older) == verbs(same, arch="gfx950") == verbs(same, release="v26.6") == ("build", "build")
    assert verbs(same, release=site.manifest(extra='te.packages.pybind11 = "3.0.1"')) == ("restore", "build")


def test_damaged_cache_entries_are_never_used(site):
    cache = site.folder / "shared"
    site.install("rccl", "jax", "--cache", cache)
    for pattern in ("therock*", "jax-0*.whl", "rccl.tar"):
        (path,) = cache.glob(f"files/*/{pattern}")
        data = bytearray(path.read_bytes())
        data[len(data) // 3] ^= 1
        path.write_bytes(data)
    second = site.beside("second")
    assert second.install("rccl", "jax", "--cache", cache).stderr.count("does not match its digest") == 3
    assert fingerprint(second) == fingerprint(site) and site.control.names() == ["rccl", "rccl"]


@needs_root
def test_a_read_only_cache_serves_what_it_has(site):
    cache = site.folder / "shared"
    site.install("rccl", "--cache", cache)
    before = sorted(cache.rglob("*"))
    second = site.beside("second")
    second.wrapper = ["unshare", "--mount", "sh", "-c", 'mount --bind -o ro "$0" "$0" && exec "$@"', cache]
    second.install("rccl", "jax", "--cache", cache)
    assert second.rccl_origin() == "rebuilt gfx942" and site.control.names() == ["rccl"]
    assert sorted(cache.rglob("*")) == before


@needs_root
@pytest.mark.parametrize("release", ["v26.5", "v26.10"])
def test_a_bundle_installs_elsewhere_as_another_user_with_no_network(world, release):
    with users.open_folder() as folder:
        with Server(world) as server, Site(world, server, folder, "original") as site:
            site.install("all", "openmpi", release=release)
            site.run("bundle", "-o", folder / "stack.tar", "--offline")
            expected, builds = fingerprint(site), site.control.names()
        shutil.rmtree(site.prefix)
        os.unlink(folder / f"{release}.toml")
        with Site(world, server, folder, "elsewhere") as other:
            users.hand_over(other, users.BOB)
            other.wrapper = [*users.NO_NETWORK, *other.wrapper]
            other.run("all", "--bundle", folder / "stack.tar")
            assert fingerprint(other) == expected and other.control.names() == builds
            assert other.record["verification"]["checks"]
            other.assert_works()
            other.shell("mpirun")
            assert "Nothing to do" in other.run("all").stderr
            assert "Nothing to do" in other.run("all", "--bundle", folder / "stack.tar").stderr


def test_a_bundle_that_is_damaged_or_does_not_fit_is_refused(site):
    site.install("rccl", "--python", hosts.python_on(site.folder, "2.35"))
    bundle, damaged = site.folder / "stack.tar", site.folder / "damaged.tar"
    site.run("bundle", "-o", bundle)
    assert subprocess.check_output(["tar", "-tf", bundle], text=True).startswith("bundle.json\n")
    other, good = site.beside("other"), bundle.read_bytes()

    def flipped(at):
        return good[:at] + bytes([good[at] ^ 1]) + good[at + 1 :]

    for content, cause in [
        (good[: len(good) // 2], "truncated"),
        (good[:-12000], "truncated"),
        (flipped(len(good) // 2), "does not match its digest"),
        (flipped(600), "bundle.json does not match its digest"),
        (b"hello", "not a bundle"),
    ]:
        damaged.write_bytes(content)
        assert cause in other.run("all", "--bundle", damaged, expect=2).stderr
    old = hosts.python_on(site.folder, "2.31")
    refusal = other.run("all", "--bundle", bundle, "--python", old, "--arch", "mi355x", expect=3).stderr
    assert (
        "needs glibc 2.35, and this host has 2.31" in refusal
        and "built for gfx942, not for gfx950" in refusal
    )
    assert not (other.prefix / "current").exists()
    other.run("all", "--bundle", bundle, "--python", hosts.python_on(site.folder, "2.39"))
    assert site.control.names() == ["rccl"]


def test_a_newer_bundle_of_the_same_release_upgrades_a_node(site, server):
    node, bundle, manifest = (
        site.beside("node"),
        site.folder / "stack.tar",
        site.manifest(extra='packages.tool = "*"'),
    )
    for version in ("1.0", "2.0"):
        server.add_package("tool", version)
        site.install("venv", "--update", release=manifest)
        site.run("bundle", "-o", bundle)
        node.run("all", "--bundle", bundle)
        assert node.versions()["tool"] == version
