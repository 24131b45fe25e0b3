"""v26.6 to v26.10, a site's own variants, and what `releases` says."""

import os

import pytest

import cli
import hosts
from rocm_jax_install.manifests import loader
from standins import TARBALL, UCX

EXPECTED = {
    "v26.6": ("7.14.0", "0.11.0", "rebuilt gfx942"),
    "v26.7": ("10.0.0", "0.11.0", "stock"),
    "v26.8": ("10.2.0a20260923", "0.11.1", "stock"),
    "v26.9": ("10.3.0a20261026", "0.12.0", "stock"),
    "v26.10": ("10.3.0a20261109", "0.12.0", "stock"),
}


def unchanged_in_uv_cache(site, relative):
    """A fix-up must not have written through the hard link."""
    patched = (site.site_packages / relative).read_bytes()
    originals = [path.read_bytes() for path in site.prefix.glob(f"cache/uv/archive-*/*/{relative}")]
    return originals and patched not in originals


@pytest.mark.slow
@pytest.mark.parametrize("release", EXPECTED)
def test_each_release_installs(site, release):
    site.env["PRIMUS_PYTHON"] = hosts.python_on(site.folder, "2.39")
    site.install(release=release)
    site.assert_works()
    versions, record = site.versions(), site.record
    assert (versions["rocm-sdk-core"], versions["jax"], site.rccl_origin()) == EXPECTED[release]
    assert record["components"]["te"]["route"] == "prebuilt" and not record["partial"]
    assert "rocm-sdk-device-gfx942" in versions and "rocm-sdk-device-gfx950" not in versions
    assert all(
        ".amd.com/" in each["url"]
        for each in record["packages"]
        if each["name"].startswith(("rocm", "transformer-engine"))
    )
    assert {"google-jetstream", "gast", "tensorflow-text"} <= versions.keys()
    assert ("primus-turbo" in versions) == (release == "v26.10")
    assert not (site.site_packages / "flaxlib_src").exists()

    devel = site.site_packages / "_rocm_sdk_devel"
    assert site.shell('echo "$ROCM_PATH ${LD_LIBRARY_PATH-}"') == str(devel)
    assert f"{devel}/lib/host-math/lib" in site.shell(
        'echo "$LD_LIBRARY_PATH"', env={"PRIMUS_JAX_KEEP_ROCM_LD": "1"}
    )
    assert (devel / "lib/libamd_comgr.so.3").samefile(
        site.site_packages / "_rocm_sdk_core/lib/libamd_comgr.so.3"
    )
    if release == "v26.7":
        assert unchanged_in_uv_cache(site, "jaxlib/plugin_support.py")
    if release == "v26.8":
        assert unchanged_in_uv_cache(site, "transformer_engine/common/__init__.py")
    assert "Nothing to do" in site.run("all", "--offline").stderr


def test_te_from_source_and_rccl_as_options_on_a_wheel_release(site):
    site.install("te_source", "rccl", release="v26.7")
    (build,) = site.control.builds("te")
    assert build.environment["NVTE_ROCM_ARCH"] == "gfx942;gfx950"
    assert "/lib/host-math/lib" in build.environment["LD_LIBRARY_PATH"]
    assert site.record["components"]["te"]["commit"] == site.world.commit("ROCm/TransformerEngine", "v26.7")
    assert site.rccl_origin() == "rebuilt gfx942"
    assert unchanged_in_uv_cache(site, "_rocm_sdk_libraries/lib/librccl.so.1")
    site.assert_works()


@pytest.mark.slow
def test_an_upgrade_from_the_tarball_to_wheels_and_back(site):
    site.install()
    old = site.record
    table = site.install("all", "--dry-run", release="v26.7").stdout
    assert "jax: 0.10.0 -> 0.11.0" in table and "version: 7.14.0 -> 10.0.0" in table
    plan = site.plan(release="v26.7")
    assert (plan["rccl"], plan["tf_source"], plan["te"]) == ("remove", "keep", "build")
    site.install(release="v26.7")
    assert site.rccl_origin() == "stock" and site.control.names().count("tensorflow") == 1
    assert site.python("import maxtext; print(maxtext.RELEASE)") == "v26.7"

    requests = len(site.server.requests)
    site.run("rollback")
    assert site.record == old and site.rccl_origin() == "rebuilt gfx942"
    assert site.python("import maxtext; print(maxtext.RELEASE)") == "v26.5"
    assert "Nothing to do" in site.install().stderr and len(site.server.requests) == requests


def test_a_fixup_that_does_not_recognise_its_files_writes_nothing(site, server):
    files = {"jaxlib/__init__.py": "", "jaxlib/plugin_support.py": "NEW_LAYOUT = {}"}
    server.add_package("jaxlib", "0.11.0", files, tag="cp312-cp312-manylinux_2_28_x86_64")
    messages = site.install("jax", release="v26.7", expect=1).stderr
    assert "plugin_names does not recognise" in messages and not (site.prefix / "current").exists()


@pytest.mark.parametrize("release", ["v26.5", "v26.7"])
def test_ucx_and_openmpi_are_built_and_can_be_moved(site, release):
    assert "releases --admin" in site.install("openmpi", release=release).stderr
    assert site.control.names() == ["ucx", "openmpi"]
    assert site.shell("command -v mpirun ucx_info").split() == [
        f"{site.generation}/openmpi/bin/mpirun",
        f"{site.generation}/ucx/bin/ucx_info",
    ]
    assert site.record["components"]["ucx"]["digest_source"] == "pinned"
    site.prefix = site.prefix.rename(site.folder / "moved")
    site.install("venv", "--offline")
    assert site.shell('echo "$OPAL_LIBDIR"') == f"{site.generation}/openmpi/lib"
    site.shell("ucx_info && mpirun && unset LD_LIBRARY_PATH && mpirun")
    assert site.control.names() == ["ucx", "openmpi"]


def test_a_site_file_changes_pins_adds_packages_and_variables_and_sets_mirrors(site, server):
    server.add_package("house-tools", "2.0")
    fork = server.add_commit("ROCm/maxtext", "v26.5", {"FORK": "ours\n"})
    manifest = site.manifest(
        extra=f"""
        name = "our-lab"
        mirrors = {{ "https://" = "{server.url}/", pypi = "{server.index_url}" }}
        packages.House_Tools = "2.0"
        jax.packages.scipy = "1.17.1"
        maxtext.source.repository = "{server.local("https://github.com/ROCm/maxtext.git")}"
        maxtext.source.ref = "{fork}"
        environment.defaults = {{ NCCL_DEBUG = "WARN", LAB_DATA = "{{prefix}}/data {{other}}" }}
        """
    )
    site.mirrors = []
    site.install("jax", "maxtext", release=manifest)
    assert site.record["release"] == "our-lab" and (site.prefix / "workspace/maxtext/FORK").exists()
    assert {"house-tools": "2.0", "scipy": "1.17.1"}.items() <= site.versions().items()
    assert site.shell('echo "$NCCL_DEBUG $LAB_DATA"') == f"WARN {site.prefix}/data {{other}}"
    manifest.unlink()
    messages = site.install("jax").stderr
    assert "is gone" in messages and "Nothing to do" in messages


def test_pins_that_conflict_are_named_before_anything_large_is_fetched(site, server):
    server.add_package("picky", "1.0", requires=["scipy>=1.17"])
    manifest = site.manifest(extra='packages.picky = "1.0"')
    messages = site.install(release=manifest, expect=2).stderr
    assert f"{manifest}: packages.picky" in messages and "v26.5.toml: jax.packages.scipy" in messages
    assert site.control.names() == [] and not any("therock" in each.path for each in server.requests)


def test_releases_lists_versions_floors_and_expiry():
    listed = {each["name"]: each for each in cli.run("releases", "--json").json["releases"]}
    assert list(listed) == ["cpu", "system", "v26.5", *EXPECTED]
    assert [each["rocm"] for each in listed["system"]["for_rocm"]] == ["7.2", "7.14", "10.1"]
    assert [name for name, each in listed.items() if each["default"]] == ["v26.5"]
    expiries = {name: each["expires"] for name, each in listed.items() if each["expires"]}
    assert expiries == {"v26.8": "2027-01-21", "v26.9": "2027-02-23", "v26.10": "2027-03-09"}
    assert [listed[name]["nightly"] for name in ("v26.5", "v26.7", "v26.8")] == [
        ["te"],
        [],
        ["jax", "rocm", "te"],
    ]
    assert "prebuilt TE: 2.38" in cli.run("releases").stdout
    assert "libionic1" in cli.run("releases", "--admin", "v26.9").stdout


@pytest.mark.parametrize("name", loader.shipped_names())
def test_show_prints_a_manifest_that_stands_alone(tmp_path, name):
    shown = cli.run("releases", "--show", name).stdout
    (tmp_path / "copy.toml").write_text(shown)
    assert "extends" not in shown
    assert loader.load(str(tmp_path / "copy.toml")).release == loader.load(name).release


def test_check_asks_the_servers_without_downloading(site, server):
    command = ["releases", "--check", site.manifest("v26.5"), site.manifest("v26.9"), *site.mirrors]
    assert "gone" not in cli.run(*command, env=site.env).stdout
    assert sum(each.sent for each in server.requests if "therock" in each.path) < 100

    server.remove(TARBALL.format(family="multiarch"))
    server.remove("https://nightly.repo.amd.com/rocm/jax/whl-next/jax-rocm10-plugin/")
    server.fault(UCX.rpartition("/")[2], "status", status=401)
    command[2] = site.manifest(extra=f'rccl.source.ref = "{"1" * 40}"\njax.packages.flax = "0.0.1"')
    found = cli.run(*command, "--json", env=site.env, expect=1).json["releases"]
    states = {
        os.path.basename(each["artefact"]): each["state"]
        for one in found
        for each in one["artefacts"]
        if each["state"] != "there"
    }
    assert states == {
        "therock-dist-linux-multiarch-7.14.0.tar.gz": "gone",
        "jax-rocm10-plugin 0.12.0+rocm10.3.0a20261026": "gone",
        f"rocm-systems.git {'1' * 40}": "gone",
        "flax 0.0.1": "gone",
        "ucx-1.18.0.tar.gz": "unknown",
    }


def test_no_code_tests_a_releases_name():
    sources = [
        path for folder in ("installer", "stages", "env") for path in (cli.ROOT / folder).rglob("*.py")
    ]
    assert [path for path in sources if '"v26.' in path.read_text() and path.name != "loader.py"] == []
