"""A ROCm install that reaches `passed`, on made-up GPUs whose kernels the real JAX runs on the CPU."""

import pytest

import cli
from clusters import with_gpus

pytestmark = pytest.mark.xdist_group("cpu")
REAL = ("jax", "jaxlib", "numpy", "numpy.libs", "scipy", "scipy.libs", "ml_dtypes", "opt_einsum")


@pytest.fixture
def manifest(site, server, cpu_prefix):
    real = site.folder / "real"
    real.mkdir()
    for name in REAL:
        (real / name).symlink_to(cpu_prefix / "venv/lib/python3.12/site-packages" / name)
    source = (cli.ROOT / "tests/standins/gpu_on_cpu.py").read_text().replace("@REAL@", str(real))
    files = {"gpu_on_cpu.py": source, "gpu_on_cpu.pth": "import gpu_on_cpu\n"}
    files["jax_plugins/on_cpu.py"] = "from gpu_on_cpu import initialize\n"
    server.add_package("gpu-on-cpu", "1.0", files)
    return site.manifest("v26.5", 'packages.gpu-on-cpu = "1.0"')


def test_a_login_node_installs_and_a_gpu_node_completes_and_upgrades(site, manifest):
    site.install("jax", "rccl", release=manifest)
    assert site.record["verification"]["status"] == "unverified"

    site.wrapper = with_gpus(site.folder, count=2)
    done = site.run("verify")
    assert "Verification passed" in done.stderr and "on rocm" in done.stderr
    checks = {(each["name"], each["device"]): each for each in site.record["verification"]["checks"]}
    assert checks["backend", None]["detail"].startswith("rocm backend, 2 ×")
    assert checks["rccl after all-reduce", None]["detail"].startswith("RCCL is the rebuilt one")
    gemms = {key for key, each in checks.items() if "gemm" in key[0] and each["status"] == "passed"}
    assert gemms == {(f"gemm {kind}", gpu) for kind in ("f32", "bf16", "fp8 e4m3fnuz") for gpu in (0, 1)}
    assert site.run("status", "--json").json["generations"][0]["verification"] == "passed"
    assert "Nothing to do" in site.install("jax").stderr

    (site.folder / "real/lose-one").touch()
    assert "but 2 expected" in site.install("ucx", expect=1).stderr
    (site.folder / "real/lose-one").unlink()
    upgraded = site.install("ucx", "--json").json
    assert (upgraded["changed"], upgraded["verification"]["status"]) == (True, "passed")
