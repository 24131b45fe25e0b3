"""The probe, run as the installer runs it. Faults come from outside, through PYTHONPATH."""

import json
import os
import shutil
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path

import pytest

PROBE = Path(__file__).parents[2] / "env" / "probe"
STANDINS = Path(__file__).parents[1] / "standins" / "probe"
FAKE_JAX = "__version__ = '0.10.0'\ndef devices(): return []\n"
GEMMS = ["gemm f32", "gemm bf16", "gemm fp8 e4m3fnuz", "gemm fp8 e4m3fn"]


def probe(folder, python=sys.executable, *, modules=(), variables=(), program=PROBE / "__main__.py", **spec):
    """Results by (name, device) or, where there is no device, by name. Also holds the probe to its format."""
    site = folder / "site"
    site.mkdir(parents=True, exist_ok=True)
    for name, source in dict(modules).items():
        (site / f"{name}.py").write_text(source)
    (folder / "spec.json").write_text(json.dumps({"platform": "rocm", "compute": False} | spec))
    environment = {"PYTHONPATH": str(site), "JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"}
    done = subprocess.run(
        [python, program, "spec.json", "results.jsonl"],
        cwd=folder,
        env=environment | dict(variables),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    text = (folder / "results.jsonl").read_text()
    *lines, last = (json.loads(line, parse_constant=pytest.fail) for line in text.splitlines())
    assert last == {"finished": True}
    results = {}
    for before, line in pairwise(lines):
        if "name" in line:
            assert before == {"started": line["name"]}
            assert "\n" not in line["detail"]
            results[line["name"] if line["device"] is None else (line["name"], line["device"])] = line
    return results


def compute(folder, python, *standins, variables=(), **spec):
    path = os.pathsep.join(str(STANDINS / name) for name in standins)
    variables = {"PYTHONPATH": path} | dict(variables)
    return probe(folder, python, variables=variables, **{"platform": "cpu", "compute": True} | spec)


def having(status, results):
    return {key for key, result in results.items() if result["status"] == status}


def cluster(processes, timeout):
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"127.0.0.1:{server.getsockname()[1]}"
    return {"coordinator": address, "processes": processes, "timeout": timeout}


# With devices


@pytest.fixture(scope="module")
def two_nodes(cpu_python, tmp_path_factory):
    """Rank 0 is healthy. Rank 1 computes well, but its training diverges. Both have a dead web proxy."""
    peers = cluster(2, timeout=120)
    with socket.socket() as dead, ThreadPoolExecutor() as pool:
        dead.bind(("127.0.0.1", 0))
        proxy = f"http://127.0.0.1:{dead.getsockname()[1]}"
        ranks = [
            pool.submit(
                compute,
                tmp_path_factory.mktemp("rank"),
                cpu_python,
                "packages",
                variables={"LOSSES": losses, "ATTENTION": "fused fused", "http_proxy": proxy},
                devices=2,
                transformer_engine=rank == 0,
                train=True,
                distributed=peers | {"rank": rank},
            )
            for rank, losses in enumerate(["6 3 1", "6 nan 1"])
        ]
        return [rank.result() for rank in ranks]


@pytest.fixture(scope="module")
def faulty(cpu_python, tmp_path_factory):
    """Four devices where eight are expected, with the faults of standins/probe/faults."""
    variables = {"JAX_NUM_CPU_DEVICES": "4", "LOSSES": "6 5 6", "ATTENTION": "leaky unfused wrong changed"}
    return compute(
        tmp_path_factory.mktemp("faulty"),
        cpu_python,
        "packages",
        "faults",
        variables=variables,
        devices=8,
        transformer_engine=True,
        train=True,
    )


def test_healthy_stack_passes_every_check_on_every_device(two_nodes):
    results = two_nodes[0]
    kernels = [*GEMMS, "attention", "solver", "random", "fused attention"]
    expected = {(name, device) for name in kernels for device in (0, 1)}
    assert set(results) == expected | {"backend", "all-reduce", "all-reduce across nodes", "train"}
    assert having("passed", results) == set(results)
    assert "packed: error" in results["fused attention", 0]["detail"]
    assert "cpu" in results["backend"]["detail"]
    assert results["backend"]["metrics"] == {"devices": 2}
    for name in GEMMS:
        metrics = results[name, 1]["metrics"]
        assert 0 < metrics["error"] < metrics["tolerance"] / 3
        assert metrics["tflops"] > 0


def test_all_reduce_spans_the_devices_of_all_nodes(two_nodes):
    for results in two_nodes:
        across = results["all-reduce across nodes"]
        assert (across["status"], across["metrics"]["devices"]) == ("passed", 4)
        assert across["metrics"]["bus_gbps"] > 0


def test_each_fault_fails_its_own_check_on_its_own_device(faulty):
    assert having("failed", faulty) == {
        "backend",
        ("gemm f32", 0),
        ("gemm bf16", 1),
        ("gemm fp8 e4m3fnuz", 2),
        ("gemm fp8 e4m3fn", 3),
        ("attention", 0),
        ("attention", 3),
        ("solver", 1),
        ("random", 2),
        "all-reduce",
        ("fused attention", 0),
        ("fused attention", 2),
        "train",
    }


@pytest.mark.parametrize(
    ("check", "words"),
    [
        ("backend", "4 × cpu, but 8 expected"),
        (("gemm f32", 0), "above the tolerance"),
        (("gemm bf16", 1), "NaN"),
        (("attention", 0), "worst in output"),
        (("attention", 3), "worst in dk"),
        ("all-reduce", "wrong on device 3"),
        (("fused attention", 0), "4 packed documents"),
        (("fused attention", 2), "worst in dv"),
        ("train", "did not fall"),
    ],
)
def test_failure_names_what_is_wrong(faulty, check, words):
    assert words in faulty[check]["detail"]


def test_transformer_engine_only_warns_of_a_fallback_or_another_api(faulty):
    assert having("warning", faulty) == {("fused attention", 1), ("fused attention", 3)}
    assert "te_fused_attn_forward" in faulty["fused attention", 1]["detail"]
    assert "TypeError" in faulty["fused attention", 3]["detail"]


def test_nan_loss_fails(two_nodes):
    assert having("failed", two_nodes[1]) == {"train"}
    assert "nan at step 1" in two_nodes[1]["train"]["detail"]


@pytest.fixture(scope="module")
def lone_node(cpu_python, tmp_path_factory, rocms):
    """Its peer never comes, its collective brings in a foreign RCCL, and its trainer exits with no step."""
    return compute(
        tmp_path_factory.mktemp("lone"),
        cpu_python,
        "packages",
        "late_library",
        variables={"JAX_NUM_CPU_DEVICES": "1", "LOSSES": "", "LIBRARY": rocms / "rocm-site/librccl.so.1"},
        rocm_roots=[str(rocms / "rocm")],
        train=True,
        distributed=cluster(2, timeout=1) | {"rank": 1},
    )


def test_missing_peer_fails_and_the_probe_goes_on(lone_node):
    assert having("failed", lone_node) == {"all-reduce across nodes", "rccl after all-reduce", "train"}
    assert "rank 1 of 2" in lone_node["all-reduce across nodes"]["detail"]
    assert "DEADLINE_EXCEEDED" in lone_node["all-reduce across nodes"]["detail"]


def test_library_that_arrives_with_the_collective_is_caught(lone_node):
    assert lone_node["rccl"]["status"] == "skipped"
    assert "rocm-site/librccl.so.1" in lone_node["rccl after all-reduce"]["detail"]


def test_training_without_a_step_fails(lone_node):
    assert "after 0 of 10 steps" in lone_node["train"]["detail"]


@pytest.mark.parametrize(("platforms", "words"), [("cpu", "runs on cpu"), ("rocm,cpu", "plugin is missing")])
def test_no_rocm_backend_fails(cpu_python, tmp_path, platforms, words):
    results = compute(tmp_path, cpu_python, platform="rocm", variables={"JAX_PLATFORMS": platforms})
    assert set(results) == having("failed", results) == {"backend"}
    assert words in results["backend"]["detail"]


def test_busy_gpus_are_no_failure(cpu_python, tmp_path):
    results = compute(tmp_path, cpu_python, "busy", platform="rocm")
    assert set(results) == having("skipped", results) == {"compute"}
    assert "RESOURCE_EXHAUSTED" in results["compute"]["detail"]


def test_each_architecture_gets_its_own_fp8(cpu_python):
    code = """
from types import SimpleNamespace as Object
from probe.kernels import gemm_formats
spec = Object(on_gpu=True, arch=["gfx942", "gfx950"], without_fp8=[])
print(*(gemm_formats(spec, index, Object(compute_capability="gfx942"))[-1] for index in range(3)), sep=",")
"""
    variables = {"PYTHONPATH": str(PROBE.parent), "JAX_PLATFORMS": "cpu"}
    output = subprocess.check_output([cpu_python, "-B", "-c", code], env=variables, text=True)
    assert output.strip() == "fp8 e4m3fnuz,fp8 e4m3fn,fp8 e4m3fnuz"


def test_unknown_xla_flag_is_named(cpu_python, tmp_path):
    results = probe(tmp_path, cpu_python, compute=True, variables={"XLA_FLAGS": "--xla_misspelt=1"})
    assert (having("failed", results), having("skipped", results)) == ({"xla flags"}, {"compute"})
    assert "xla_misspelt" in results["xla flags"]["detail"]


# Without devices


def test_without_compute_needs_no_numpy_and_writes_bytecode_for_the_venv_alone(tmp_path):
    copy = shutil.copytree(PROBE, tmp_path / "copy", ignore=shutil.ignore_patterns("__pycache__"))
    before = set(copy.rglob("*"))
    results = probe(
        tmp_path,
        program=copy,
        # "report" is also a file of the probe's, which must not shadow it.
        modules={
            "jax": FAKE_JAX,
            "numpy": "raise SystemExit(1)",
            "report": "",
            "tool": "from report import *",
        },
        imports=["jax", "tool"],
        rocm_roots=[str(tmp_path)],
        variables={"XLA_FLAGS": "--xla_gpu_autotune_level=0"},
    )
    assert {"import jax", "import tool", "xla flags", "imports together"} <= having("passed", results)
    assert "compute" in having("skipped", results)
    # Python caches the entry point of a folder before any of it runs.
    assert {path.name.split(".")[0] for path in set(copy.rglob("*")) - before} <= {"__pycache__", "__main__"}
    assert list((tmp_path / "site" / "__pycache__").glob("jax.*.pyc"))


@pytest.mark.parametrize(("from_source", "status"), [(True, "failed"), (False, "warning")])
def test_tensorflow_that_crashes_after_jax(tmp_path, from_source, status):
    tensorflow = "import os, sys\nif 'jax' in sys.modules: os.kill(os.getpid(), 11)"
    results = probe(
        tmp_path,
        modules={"jax": FAKE_JAX, "tensorflow": tensorflow},
        imports=["jax", "tensorflow"],
        tensorflow_from_source=from_source,
        rocm_roots=[str(tmp_path)],
    )
    assert having(status, results) == {"tensorflow after jax"}
    assert "Segmentation fault" in results["tensorflow after jax"]["detail"]


@pytest.mark.parametrize(
    ("package", "trainer", "failed", "runs"),
    [("", "", set(), 1), ("", "1 / 0", {"stack.trainer"}, 2), ("1 / 0", "", {"stack", "stack.trainer"}, 2)],
)
def test_a_package_is_imported_again_only_to_find_the_blame(tmp_path, package, trainer, failed, runs):
    (tmp_path / "site/stack").mkdir(parents=True)
    counting = f"print(file=open({str(tmp_path / 'runs')!r}, 'a'), flush=True)\n"
    modules = {"stack/__init__": counting + package, "stack/trainer": trainer}
    results = probe(tmp_path, modules=modules, imports=["stack", "stack.trainer"])
    assert having("failed", results) == {f"import {name}" for name in failed}
    assert having("passed", results) == {f"import {name}" for name in {"stack", "stack.trainer"} - failed}
    assert (tmp_path / "runs").read_text() == "\n" * runs


def test_imports_leave_the_home_folder_alone(tmp_path):
    (tmp_path / "home").mkdir()
    keras = "import pathlib\n(pathlib.Path.home() / '.keras').mkdir()"
    results = probe(
        tmp_path, modules={"keras": keras}, imports=["keras"], variables={"HOME": tmp_path / "home"}
    )
    assert having("passed", results) == {"import keras"}
    assert not list((tmp_path / "home").iterdir())


def test_only_a_missing_gpu_excuses_an_import(tmp_path):
    modules = {
        "needs_gpu": "raise RuntimeError('HIP Error: no ROCm-capable device is detected')",
        "asks_jax": "import os\nassert os.environ['JAX_PLATFORMS'] == 'cpu'",
        "broken": "print('no ROCm-capable device is detected')\nimport absent",
        "crashes": "import os\nos.abort()",
    }
    results = probe(tmp_path, modules=modules, imports=list(modules), variables={"JAX_PLATFORMS": "rocm,cpu"})
    assert having("warning", results) == {"import needs_gpu"}
    assert having("failed", results) == {"import broken", "import crashes"}


def library(path, *link, source=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    source = source or f'const char *origin = "{path}";'
    command = ["cc", "-shared", "-fPIC", "-xc", "-", "-xnone", "-o", path, f"-Wl,-soname,{path.name}"]
    subprocess.run([*command, "-Wl,--no-as-needed", *link], input=source, text=True, check=True)
    return path


def loads(*paths):
    return "import ctypes\n" + "".join(f"ctypes.CDLL({str(path)!r})\n" for path in paths)


def test_missing_library_and_symbol_version_are_named(tmp_path):
    def versioned(name):
        (tmp_path / "versions").write_text(f"{name} {{ global: f; }};")
        script = f"-Wl,--version-script={tmp_path / 'versions'}"
        return library(tmp_path / "libold.so.6", script, source="void f(void) {}")

    gone = library(tmp_path / "libamdhip64.so.7")
    plugin = library(tmp_path / "plugin.so", gone)
    gone.unlink()
    core = library(tmp_path / "core.so", versioned("NEW_2.38"), source="void f(void); void g(void) { f(); }")
    versioned("OLD_2.35")
    buried = f"import ctypes\ntry: ctypes.CDLL('{core}')\nexcept OSError: raise RuntimeError('no GPU found')"
    results = probe(
        tmp_path,
        modules={"plugin": loads(plugin), "engine": buried},
        imports=["plugin", "engine"],
        variables={"LD_LIBRARY_PATH": str(tmp_path)},
    )
    assert having("failed", results) == {"import plugin", "import engine"}
    assert "libamdhip64.so.7: cannot open" in results["import plugin"]["detail"]
    assert "NEW_2.38" in results["import engine"]["detail"]


@pytest.fixture(scope="module")
def rocms(tmp_path_factory):
    folder = tmp_path_factory.mktemp("with space")
    for rocm in ("rocm", "rocm-site"):
        for name in ("libamdhip64.so.7", "librccl.so.1", "librocblas.so.5"):
            library(folder / rocm / name)
    (folder / "link").symlink_to("rocm")
    shutil.copy(folder / "rocm/librccl.so.1", folder / "same-bytes")
    library(folder / "other-bytes")
    return folder


@pytest.mark.parametrize(
    ("loaded", "search", "rccl", "findings"),
    [
        ([], "rocm", "rocm/librccl.so.1", {}),
        ([], "rocm", "same-bytes", {}),
        ([], "rocm", "other-bytes", {"rccl": "failed"}),
        ([], "rocm-site", None, {"hip runtime": "failed", "rccl": "failed"}),
        (["rocm-site/librccl.so.1"], "rocm", None, {"rccl": "failed"}),
        (["rocm-site/librocblas.so.5"], "rocm", None, {"rocm libraries": "warning"}),
        (
            ["rocm-site/libamdhip64.so.7"],
            "rocm",
            None,
            {"hip runtime": "failed", "rocm libraries": "warning"},
        ),
    ],
)
def test_loaded_libraries_must_be_ours(tmp_path, rocms, loaded, search, rccl, findings):
    results = probe(
        tmp_path,
        modules={"plugin": loads("libamdhip64.so.7", *(rocms / path for path in loaded))},
        imports=["plugin"],
        rocm_roots=[str(rocms / "link")],
        rccl=rccl and str(rocms / rccl),
        variables={"LD_LIBRARY_PATH": str(rocms / search)},
    )
    unpassed = {name: result["status"] for name, result in results.items() if result["status"] != "passed"}
    assert unpassed == findings | {"compute": "skipped"}
    for name in findings:
        assert str(rocms) in results[name]["detail"]
