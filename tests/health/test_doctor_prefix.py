import shutil
import tarfile

import pytest

from cli import PROGRAM, run

NOTHING_TO_BUILD = ("jax", "--no-verify")


def errors(result):
    return [finding for finding in result.json["findings"] if finding["severity"] == "error"]


def test_before_an_install_it_reports_what_preflight_refuses_and_writes_nothing(site):
    env = {"PATH": site.env["PATH"].partition(":")[0]}
    refusal = site.install(env=env, expect=3).stderr
    found = site.run("doctor", "--arch", "gfx942", "--json", env=env, expect=3)
    assert errors(found)
    assert all(finding["message"] in refusal for finding in errors(found))
    assert found.json["administrator"][1] in refusal
    assert not site.prefix.exists() and not site.scratch.exists() and not any(site.home.iterdir())


@pytest.mark.parametrize("release", ["v26.5", "v26.8"])
def test_a_good_install_passes_and_a_spoilt_rocm_does_not(site, release):
    site.install(*NOTHING_TO_BUILD, release=release)
    doctor = ("doctor", "--arch", "gfx942", "--json")
    findings = site.run(*doctor).json["findings"]
    assert not {"libraries", "packages"} & {finding["check"] for finding in findings}
    site.run("audit", "--deep")  # What `rocm-sdk init` and the fix-ups do is no drift.
    for name in ("lib/libhsa-runtime64.so", "lib/llvm/bin/ld.lld", "lib/llvm/amdgcn/bitcode/ocml.bc"):
        (site.prefix / "rocm" / name).unlink()
    findings = site.run(*doctor, expect=1).json["findings"]
    assert [(each["severity"], each["message"]) for each in findings if each["check"] == "libraries"] == [
        ("error", "RCCL would not find the ROCm runtime"),
        ("warning", "hipcc would not find ROCm's linker"),
        ("warning", "hipcc would not find ROCm's device bitcode"),
    ]


def test_a_module_matters_only_if_it_is_loaded_after_env_sh(site, tmp_path):
    site.install(*NOTHING_TO_BUILD)
    module = shutil.copytree(site.prefix / "rocm/lib", tmp_path / "site-rocm/lib", symlinks=True)
    before = site.run("doctor", "--arch", "gfx942", env={"LD_LIBRARY_PATH": module}).stdout
    assert "warning: This shell has another ROCm" in before
    script = f'export LD_LIBRARY_PATH={module}:$LD_LIBRARY_PATH; "$@"'
    after = site.shell(
        script, *PROGRAM, "doctor", "--arch", "gfx942", "--report", tmp_path / "r.tgz", expect=1
    )
    assert f"would come from another ROCm\n  | {module}, found through LD_LIBRARY_PATH" in after
    with tarfile.open(tmp_path / "r.tgz") as archive:
        names = archive.getnames()
    assert "rocm-jax-report/installed.json" in names
    assert any(name.endswith("rocm.log") for name in names)

    node = tmp_path / "mi355x/nodes/2"
    node.mkdir(parents=True)
    (node / "properties").write_text("simd_count 1024\ngfx_target_version 90500\n")
    shown = site.run("doctor", "--sysroot", tmp_path / "mi355x", expect=3).stdout
    assert f"`rocm-jax-install all --arch gfx942,gfx950 --prefix {site.prefix}`" in shown


@pytest.mark.parametrize(
    ("flags", "evidence"),
    [
        ("--xla_gpu_autotune_level=4", None),
        ("--xla_gpu_autotune_level=4 --xla_gpu_no_such=1", "Unknown flag in XLA_FLAGS: --xla_gpu_no_such=1"),
        ("--xla_gpu_autotune_level=high", "Couldn't interpret value high for flag xla_gpu_autotune_level."),
    ],
)
def test_the_real_jaxlib_judges_xla_flags(cpu_prefix, flags, evidence):
    found = run(
        "doctor", "--prefix", cpu_prefix, "--json", env={"XLA_FLAGS": flags}, expect=1 if evidence else 0
    )
    assert [finding["evidence"] for finding in errors(found)] == ([[evidence]] if evidence else [])
