"""The release `system`, on a stand-in for a site's ROCm. tests/real_rocm has it on the real one."""

import shutil

import pytest

import cli
from clusters import with_gpus
from rocm_jax_install.state.prefix import Generation
from rocm_jax_install.training.known_failures import xla_flags_on_top
from standins import TARBALL

pytestmark = pytest.mark.usefixtures("unlocked")


def put_rocm(site, name, version):
    """A module's ROCm: AMD's layout, in a folder of the site's."""
    folder = site.folder / "apps" / name
    shutil.unpack_archive(site.world.path(TARBALL.format(family="multiarch")), folder)
    (folder / ".info/version").write_text(f"{version}-43\n")
    (folder / "include/hipblaslt").mkdir()
    (folder / "include/hipblaslt/hipblaslt.h").touch()
    return folder


@pytest.fixture
def unlocked(site):
    """`system` over the stand-in index's small packages, whose digests are not in its locks."""
    path = site.folder / "site.toml"
    te = site.world.commit("ROCm/TransformerEngine")
    path.write_text(f'extends = "system"\nremove = ["python.lock"]\nte.source.ref = "{te}"\n')
    return path


def install(site, *words, rocm=None, arch="mi250x", **options):
    first = ["--release", site.folder / "site.toml", "--arch", arch] if not site.prefix.exists() else []
    return site.run(*words, *first, *(["--rocm", rocm] if rocm else []), *site.mirrors, **options)


def run(site, *words):
    return cli.run("run", "--prefix", site.prefix, *words, env=site.env | {"TMPDIR": site.home})


def snapshot(folder):
    return {path: (path.lstat().st_ctime_ns, path.lstat().st_nlink) for path in (folder, *folder.rglob("*"))}


@pytest.mark.parametrize(
    ("version", "jax", "maxtext"),
    [("7.2.1", "0.10.0", "0.2.3"), ("7.14.0", "0.11.0", "0.2.4"), ("10.1.0", "0.12.0", "0.2.5")],
)
def test_each_rocm_gets_its_own_plugin_and_nothing_is_compiled(site, version, jax, maxtext):
    rocm = put_rocm(site, "rocm", version)
    for choice, env in (["--rocm", rocm], {}), (["--release", "system"], {"ROCM_PATH": rocm}):
        plan = site.run("all", *choice, "--arch", "mi300x,mi210", "--dry-run", "--json", env=env).json
        stages = {each["stage"]: each for each in plan["actions"]}
        assert (plan["release"], plan["arch"]) == ("system", ["gfx90a", "gfx942"])
        assert [stages[name]["version"] for name in ("rocm", "jax", "maxtext")] == [version, jax, maxtext]
        assert "compile" not in {each["how"] for each in stages.values()}
        notes = " ".join(note["text"] for note in plan["notes"])
        assert "attention is not fused" in notes and "`te` compiles it for gfx942." in notes


def test_what_cannot_work_is_refused_with_the_way_on(site):
    old, good = put_rocm(site, "old", "6.4.1"), put_rocm(site, "good", "7.2.0")
    said = install(site, "all", rocm=old, env={"ROCM_PATH": good}, expect=3).stderr
    assert "is ROCm 6.4.1" in said and "works with ROCm 7.2, 7.14, 10.1" in said and f"--rocm {good}" in said
    assert "no libamdhip64" in install(site, "all", rocm=site.home, expect=2).stderr
    assert (
        "(ROCM_PATH): there is no such folder"
        in install(site, "all", env={"ROCM_PATH": "/none"}, expect=3).stderr
    )
    assert "does not run on a site's ROCm" in site.run("all", "--cpu", "--rocm", good, expect=2).stderr
    assert "does not support gfx90a" in install(site, "te", rocm=good, expect=2).stderr
    assert not site.prefix.exists() and not site.server.requests


def test_amds_releases_point_to_it(site):
    assert "--rocm DIR" in site.run("all", "--arch", "mi250x", expect=2).stderr
    on_mi250x = with_gpus(site.folder, "MI250X")
    assert "--rocm DIR" in site.run("all", wrapper=on_mi250x, expect=3).stderr
    examined = cli.run("doctor", wrapper=on_mi250x, env=site.env, expect=3).stdout
    assert "4 × MI250X (gfx90a), as 8 devices" in examined and "--rocm DIR" in examined
    assert "partition" not in examined

    rocm = put_rocm(site, "rocm", "7.2.0")
    assert site.run("all", "--rocm", rocm, "--dry-run", "--json", wrapper=on_mi250x).json["arch"] == [
        "gfx90a"
    ]
    plan = site.run("all", "--arch", "mi300x", "--dry-run", "--json", env={"ROCM_PATH": rocm}).json
    assert plan["release"] == "v26.5" and any(f"`--rocm {rocm}`" in note["text"] for note in plan["notes"])


def test_a_modules_rocm_is_used_as_it_is_and_followed_through_an_upgrade(site):
    first, link = put_rocm(site, "rocm-7.2.0", "7.2.0"), site.folder / "apps/rocm"
    link.symlink_to(first.name)
    (first / "leads-nowhere").symlink_to("/none")
    before = snapshot(first)
    install(site, "jax", rocm=link)
    checks = {each["name"]: each for each in site.record["verification"]["checks"]}
    assert checks["hip runtime"]["detail"].startswith(f"the HIP runtime is {first}/lib/")
    assert checks["compile gemm for gfx90a"]["status"] == "warning"
    module = {"PATH": f"{link}/bin:/usr/bin", "LD_LIBRARY_PATH": f"{link}/lib:/opt/rocm-6.0/lib"}
    assert site.shell('echo "${LD_LIBRARY_PATH##*:}"', env=module) == f"{link}/lib"
    # The shell's default module does not move the prefix.
    other = put_rocm(site, "rocm-7.14.0", "7.14.0")
    assert "Nothing to do" in install(site, "jax", env={"ROCM_PATH": other}).stderr

    link.unlink()
    link.symlink_to(other.name)
    assert f"now leads to ROCm 7.14.0 in {other}" in site.run("status").stdout
    site.assert_works()
    install(site, "jax")
    assert site.versions()["jax-rocm7-plugin"] == "0.11.0.post1"
    # The real plugin cannot compile attention for gfx90a without it.
    assert "--xla_gpu_enable_triton_gemm=True" in site.record["variables"]["XLA_FLAGS"]
    on_top_of_primus = xla_flags_on_top(Generation(site.generation).record(), {})
    assert on_top_of_primus == ["--xla_gpu_enable_triton_gemm=True"]
    site.assert_works()
    site.run("audit")
    site.run("rollback")
    assert site.versions()["jax-rocm7-plugin"] == "0.10.0"
    site.assert_works()
    site.run("clean", "--force")
    assert snapshot(first) == before and (other / "lib/libamdhip64.so").exists()


@pytest.mark.parametrize("change", ["upgraded", "patched", "removed"])
def test_a_change_under_it_is_named_by_every_command_and_repaired(site, change):
    rocm = put_rocm(site, "rocm", "7.2.0")
    install(site, "jax", rocm=rocm)
    if change == "upgraded":
        (rocm / ".info/version").write_text("10.1.0\n")
    elif change == "patched":
        with (rocm / "lib/librccl.so.1").open("ab") as library:
            library.write(b"\0")
    else:
        shutil.rmtree(rocm)
    words = {"upgraded": "from 7.2.0 to 10.1.0", "patched": "have changed", "removed": f"no longer in {rocm}"}
    assert words[change] in site.run("status").stdout
    assert words[change] in site.run("status", "--json").json["generations"][0]["rocm_change"]
    assert words[change] in site.run("audit", expect=1).stdout
    assert words[change] in site.run("doctor", expect=None).stdout
    assert words[change] in run(site, "true").stderr
    assert words[change] in site.run("train", "llama2-7b", "--dry-run", expect=None).stderr

    env = {}
    if change == "removed":
        assert "There is no ROCm in" in install(site, "jax", expect=3).stderr
        env = {"ROCM_PATH": put_rocm(site, "elsewhere", "7.2.4")}
    install(site, "manifest", env=env)
    assert site.record["generation"] == 2 and not run(site, "true").stderr
    assert ("jax-rocm10-plugin" in site.versions()) == (change == "upgraded")
    site.run("audit")
    site.assert_works()


@pytest.mark.slow
def test_transformer_engine_is_built_for_the_gpus_that_it_supports_and_bundled(site):
    rocm = put_rocm(site, "rocm", "7.2.0")
    before = snapshot(rocm)
    said = install(site, "te", rocm=rocm, arch="mi250x,mi300x").stderr
    assert "does not support gfx90a" in " ".join(said.split())
    origin = "import transformer_engine.jax as te; print(te.origin())"
    assert site.python(origin) == "source gfx942"
    copied = run(site, "--node-local", "--", "python", "-c", f"{origin}; print(te.__file__)").stdout
    assert copied.startswith("source gfx942\n") and "rocm-jax-copies" in copied
    bundle = site.folder / "stack.tar"
    site.run("bundle", "--output", bundle)
    assert snapshot(rocm) == before

    node, moved = site.beside("node"), rocm.rename(rocm.with_name("moved"))
    for version, refusal in ("7.14.0", "It works with ROCm 7.2"), ("7.2.4", "was built against ROCm 7.2.0"):
        another = put_rocm(site, version, version)
        assert refusal in node.run("all", "--bundle", bundle, "--rocm", another, expect=3).stderr
    node.run("all", "--bundle", bundle, env={"ROCM_PATH": moved})
    assert node.python(origin) == "source gfx942"


def test_a_rocm_in_a_folder_of_other_software_brings_only_its_own_files(site):
    rocm = put_rocm(site, "view", "7.2.0")
    shutil.rmtree(rocm / ".info")
    (rocm / "lib/librocm-core.so.1.0.70204").touch()
    for name in ("bin/python3", "lib/libz.so.1", "include/zlib.h"):
        (rocm / name).touch()
    install(site, "jax", rocm=rocm)
    assert site.record["components"]["rocm"]["version"] == "7.2.4"
    site.assert_works()
    linked = {str(path.relative_to(site.generation / "rocm")) for path in site.generation.glob("rocm/*/*")}
    assert {"bin/hipcc", "lib/cmake", "lib/librccl.so.1"} < linked
    assert not {"bin/python3", "lib/libz.so.1", "include/zlib.h"} & linked


def test_a_folder_of_links_stands_for_the_rocm_that_they_lead_to(site):
    rocm, links = put_rocm(site, "core-7.14", "7.14.0"), site.folder / "apps"
    (links / "lib").symlink_to(rocm / "lib")
    notes = install(site, "jax", "--dry-run", "--json", rocm=links).json["notes"]
    assert f"in {rocm}," in notes[0]["text"]


def test_a_manifest_may_have_keys_for_one_rocm(site, unlocked):
    own = site.folder / "own.toml"
    own.write_text(f'extends = "{unlocked}"\n[for_rocm."7.14"]\nmaxtext.version = "0.2.2"\n')
    for version, maxtext in ("7.2.0", "0.2.3"), ("7.14.0", "0.2.2"):
        options = ["--release", own, "--rocm", put_rocm(site, version, version), "--arch", "mi300x"]
        actions = site.run("all", *options, "--dry-run", "--json").json["actions"]
        assert [each["version"] for each in actions if each["stage"] == "maxtext"] == [maxtext]
    own.write_text('extends = "system"\n[for_rocm.7.14]\n')
    assert "two numbers in quotes" in site.run("all", "--release", own, expect=2).stderr
