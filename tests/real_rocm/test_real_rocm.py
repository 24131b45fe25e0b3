"""The release `system` on real ROCm 7.2 and PyPI's real plugin. They load and compile; no kernel runs."""

import json
import os
import re
import subprocess

import pytest

from clusters import with_gpus
from real_rocm.machine import LIBRARIES
from rocm_jax_install.host import slingshot
from rocm_jax_install.host.system import is_rocm_library
from standins.archives import make_tarball

pytestmark = pytest.mark.xdist_group("real-rocm")
PROGRAMS = ("gemm", "attention", "sharded step")

KERNEL = """
#include <hip/hip_runtime.h>
#include <cstdio>
__global__ void grow(float *x) { x[threadIdx.x] = expf(x[threadIdx.x]); }
int main() {
    int count = 0;
    hipError_t status = hipGetDeviceCount(&count);
    std::puts(hipGetErrorName(status));
    if (status == hipSuccess) grow<<<1, 1>>>(nullptr);
    return status != hipSuccess && status != hipErrorNoDevice;
}
"""
PROJECT = """
cmake_minimum_required(VERSION 3.21)
project(grow LANGUAGES CXX)
find_package(hip REQUIRED)
add_executable(grow grow.cpp)
target_link_libraries(grow hip::device)
install(TARGETS grow)
"""
SITE_STAGE = """
extends = "system"

[site.grow]
build = "cmake"
source = {{ url = "{url}" }}
needs = ["rocm"]
arguments = ["-DCMAKE_CXX_COMPILER=hipcc", "-DGPU_TARGETS={{arch}}"]
check = {{ command = ["grow"] }}
"""


def checks_of(verification):
    return {check["name"]: check for check in verification["checks"]}


def test_the_whole_stack_installs_and_compiles_for_each_target_but_stays_unverified(rocm_install):
    record = json.loads((rocm_install / "stack/installed.json").read_text())
    assert (record["release"], record["arch"]) == ("system", ["gfx90a", "gfx942"])
    assert (record["components"]["rocm"]["version"][:4], record["partial"]) == ("7.2.", False)
    assert {package["digest_source"] for package in record["packages"]} == {"pinned"}
    assert not any(stage["entry"] for stage in record["stages"].values())

    checks = checks_of(record["verification"])
    assert record["verification"]["status"] == "unverified"
    assert {name for name, check in checks.items() if check["status"] != "passed"} == {"compute"}
    compiled = {name for name in checks if name.startswith("compile")}
    assert compiled == {f"compile {program} for {arch}" for program in PROGRAMS for arch in record["arch"]}
    assert "reduce-scatter" in checks["compile sharded step for gfx90a"]["detail"]
    assert checks["rccl"]["detail"].startswith(f"RCCL is {LIBRARIES}/librccl.so")

    said = (rocm_install / "install.log").read_text()
    assert "UNVERIFIED: no kernel has run" in said and "Compiled, but not run, for gfx90a, gfx942" in said
    assert [path for path in (rocm_install / "machine/changes/upper").rglob("*") if not path.is_dir()] == []


def test_gemms_go_to_the_library_that_has_kernels_for_the_gpu(rocm_machine, rocm_prefix):
    """Debian's hipBLASLt has none for gfx942."""
    assert not rocm_machine.shell(f"find {LIBRARIES}/hipblaslt -name '*gfx942*'").stdout
    code = """if True:
        import jax
        from rocm_jax_install.env.probe import absent_gpus, kernels, spec
        device = absent_gpus.devices(spec.Target("gfx942", 304, 192))[0]
        a = jax.ShapeDtypeStruct((512, 512), "bfloat16", sharding=jax.sharding.SingleDeviceSharding(device))
        print(kernels.gemm("bf16").lower(a, a).compile().as_text())"""
    env = {"JAX_PLATFORMS": "cpu", "PYTHONPATH": rocm_machine.source, "PYTHONDONTWRITEBYTECODE": 1}
    hlo = rocm_machine.run("run", "--prefix", rocm_prefix, "--", "python", "-c", code, env=env).stdout
    assert re.findall(r'custom_call_target="(.*?)"', hlo) == ["__cublas$gemm"]


def test_usr_hides_none_of_the_users_tools_and_another_rocm_is_not_loaded(rocm_machine, rocm_prefix):
    script = """
        mkdir -p own /opt/rocm/lib
        ln -s /bin/true own/git
        echo 'int older;' | gcc -shared -fPIC -xc - -o own/libz.so.1
        cp own/libz.so.1 /opt/rocm/lib/libamdhip64.so.7
        export PATH=$PWD/own:$PATH LD_LIBRARY_PATH=$PWD/own
        . "$1/env.sh"
        command -v git
        ldd "$1"/venv/lib/*/site-packages/jax_plugins/*/*.so 2>/dev/null |
            awk '$1 ~ /^lib(z|amdhip64).so/ { print $3 }'
    """
    done = rocm_machine.shell(script, rocm_prefix)
    found, own = set(done.stdout.split()), rocm_machine.home / "own"
    hip = rocm_prefix / "generations/1/rocm/lib/libamdhip64.so.7"
    assert found == {f"{own}/git", f"{own}/libz.so.1", str(hip)} and not done.stderr


def test_doctor_names_each_library_that_is_taken_away(rocm_machine, rocm_prefix):
    plugin = '"$1"/venv/lib/*/site-packages/jax_{plugins/*,rocm7_plugin}/*.so'
    listing = rocm_machine.shell(f"ldd {plugin}", rocm_prefix).stdout
    needed = sorted(filter(is_rocm_library, set(re.findall(r"(\S+) =>", listing))))
    assert len(needed) > 20

    def errors(expect):
        found = rocm_machine.run(
            "doctor", "--prefix", rocm_prefix, "--arch", "mi300x", "--json", expect=expect
        )
        return [each["message"] for each in found.json["findings"] if each["severity"] == "error"]

    assert errors(expect=0) == []
    for name in needed:
        rocm_machine.shell('mv "$1" /taken', LIBRARIES / name)
        messages = [each for each in errors(expect=1) if not each.startswith("RCCL would not find")]
        assert len(messages) == 1 and name in messages[0], name
        rocm_machine.shell('mv /taken "$1"', LIBRARIES / name)


def probe(machine, prefix, expect, **options):
    """As a user who may not write the prefix, so that the result is not recorded."""
    read_only = ["sh", "-ec", 'mount --bind -o ro "$0" "$0"; exec "$@"', prefix]
    wrapper = [*read_only, *options.pop("wrapper", ())]
    return machine.run("verify", "--prefix", prefix, wrapper=wrapper, expect=expect, **options)


def test_a_library_that_only_the_compiler_needs_fails_the_verification(rocm_machine, rocm_prefix):
    rocm_machine.shell(f"rm {LIBRARIES}/libMIOpen.so.1")
    said = probe(rocm_machine, rocm_prefix, expect=1).stderr
    assert "plugin libraries: xla_rocm_plugin.so does not load: libMIOpen.so.1: cannot open" in said


@pytest.mark.parametrize(
    ("damage", "has_gpu", "cause"),
    [
        ("true", False, "Cause: The amdgpu driver is not loaded, or shows no GPU"),
        ("true", True, "Cause: The process "),
        (f"rm {LIBRARIES}/librccl.so.1", True, "Cause: The loader cannot find ROCm's librccl.so.1"),
        (f"rm {LIBRARIES}/libhiprtc.so.7", True, "Fault: JAX's ROCm plugin did not load"),
    ],
)
def test_explain_knows_the_real_plugins_errors(rocm_machine, rocm_prefix, damage, has_gpu, cause):
    rocm_machine.shell(damage)
    wrapper = with_gpus(rocm_machine.folder, count=1) if has_gpu else ()
    job = ["run", "--prefix", rocm_prefix, "--", "python", "-c", "import jax; jax.devices()"]
    log = rocm_machine.home / "job.log"
    log.write_text(rocm_machine.run(*job, wrapper=wrapper, expect=1).stderr)
    first_line = rocm_machine.run("explain", log, expect=1).stdout.splitlines()[0]
    assert first_line.startswith(cause), log.read_text()


def test_the_real_libfabric_plugin_builds_and_rccl_can_load_it(rocm_machine):
    if not (checkout := os.environ.get("RJI_TEST_AWS_OFI_NCCL")):
        pytest.skip("RJI_TEST_AWS_OFI_NCCL names no checkout of aws/aws-ofi-nccl")
    source, prefix = rocm_machine.home / "ofi.git", rocm_machine.home / "stack"
    subprocess.run(["git", "clone", "--quiet", "--bare", checkout, source], check=True)
    mirror = f"--mirror=https://github.com/aws/aws-ofi-nccl.git={source.as_uri()}"
    rocm_machine.run("rccl_ofi", "--rocm=/usr", "--arch=mi250x", "--prefix", prefix, mirror)
    plugin = prefix / "current" / slingshot.OWN_PLUGIN
    code = "import ctypes as c, sys; print(c.c_char_p.in_dll(c.CDLL(sys.argv[1]), 'ncclNetPlugin_v10').value)"
    assert "Libfabric" in rocm_machine.run("run", "--prefix", prefix, "python", "-c", code, plugin).stdout
    wrapper = with_gpus(rocm_machine.folder, "MI250X", slingshot=True)
    job = ["run", "--prefix", prefix, "--env=NNODES=2", "printenv", "NCCL_NET_PLUGIN"]
    assert os.path.samefile(rocm_machine.run(*job, wrapper=wrapper).stdout.strip(), plugin)


def test_a_site_stage_builds_with_hipcc_for_three_targets(rocm_machine, rocm_install):
    source, manifest, prefix = (rocm_machine.home / name for name in ("grow.tar.gz", "site.toml", "stack"))
    source.write_bytes(make_tarball({"CMakeLists.txt": PROJECT, "grow.cpp": KERNEL}, "grow/"))
    manifest.write_text(SITE_STAGE.format(url=source.as_uri()))
    options = ["--release", manifest, "--rocm", "/usr", "--arch", "mi250x,mi300x,mi355x", "--prefix", prefix]
    result = rocm_machine.run("grow", *options, "--json")
    assert checks_of(result.json["verification"])["check grow"]["status"] == "passed"
    assert "rocBLAS has no kernels for gfx950" in " ".join(result.stderr.split())

    program = prefix / "current/grow/bin/grow"
    targets = set(re.findall(rb"amdgcn-amd-amdhsa--(gfx\w+)", program.read_bytes()))
    assert targets == {b"gfx90a", b"gfx942", b"gfx950"}
    dynamic = subprocess.run(["readelf", "--dynamic", program], capture_output=True, text=True).stdout
    assert all(
        entry.startswith("$ORIGIN") for entry in re.search(r"R(?:UN)?PATH.*\[(.*)\]", dynamic)[1].split(":")
    )
    assert rocm_machine.run("run", "--prefix", prefix, "--", "grow").stdout == "hipErrorNoDevice\n"
    assert rocm_machine.written() == []
