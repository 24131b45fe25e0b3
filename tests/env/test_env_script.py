"""env.sh in real shells."""

import os
import shutil
import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import cli
from rocm_jax_install.env.activation import render, without_activation
from rocm_jax_install.manifests.record import Activation
from sites import Site
from standins import Server

SHELLS = [
    pytest.param(name, marks=pytest.mark.skipif(not shutil.which(name), reason=f"needs {name}"))
    for name in ("bash", "zsh", "dash")
]
GUIDE = {
    "DEBUG_HIP_DYNAMIC_QUEUES": "0",
    "GPU_MAX_HW_QUEUES": "2",
    "HIP_CLANG_PATH": "R/llvm/bin",
    "HIP_DEVICE_LIB_PATH": "R/lib/llvm/amdgcn/bitcode",
    "HIP_FORCE_DEV_KERNARG": "1",
    "HIP_INCLUDE_PATH": "R/include",
    "HIP_LIB_PATH": "R/lib",
    "HIP_PATH": "R",
    "HIP_PLATFORM": "amd",
    "HSA_ENABLE_SCRATCH_ASYNC_RECLAIM": "0",
    "HSA_FORCE_FINE_GRAIN_PCIE": "1",
    "HSA_NO_SCRATCH_RECLAIM": "1",
    "CPATH": "R/include",
    "LD_LIBRARY_PATH": "R/lib:R/lib/rocm_sysdeps/lib:R/lib64:R/llvm/lib",
    "LIBRARY_PATH": "R/lib:R/lib64",
    "PKG_CONFIG_PATH": "R/lib/pkgconfig",
    "NCCL_DEBUG": "VERSION",
    "NCCL_NET_PLUGIN": "none",
    "NVTE_ALLOW_NONDETERMINISTIC_ALGO": "1",
    "NVTE_CK_HOW_V3_BF16_CVT": "2",
    "NVTE_CK_IS_V3_ATOMIC_FP32": "1",
    "NVTE_CK_USES_BWD_V3": "1",
    "NVTE_CK_USES_FWD_V3": "1",
    "NVTE_FUSED_ATTN": "1",
    "NVTE_ROCM_ARCH": "gfx942;gfx950",
    "NVTE_USE_HIPBLASLT": "1",
    "NVTE_USE_ROCM": "1",
    "PYTORCH_ROCM_ARCH": "gfx942;gfx950",
    "ROCM_AMDGPU_TARGETS": "gfx942,gfx950",
    "ROCM_HOME": "R",
    "ROCM_PATH": "R",
    "ROCPROFILER_QUEUE_INTERPOSITION": "0",
    "XLA_PYTHON_CLIENT_MEM_FRACTION": ".9",
    "RCCL_WARP_SPEED_AUTO": "0",
    "JAX_PLATFORMS": "rocm,cpu",
}


@pytest.fixture(scope="module")
def prefix(world, once):
    def install(folder):
        with Server(world) as server, Site(world, server, folder) as site:
            site.install("te", "maxtext", "--no-verify", arch="gfx942,gfx950")

    return once("env-script", install) / "stack"


def run(shell, script, env, *arguments):
    done = subprocess.run(
        [shutil.which(shell), "-c", script, *arguments], env=env, cwd="/", capture_output=True
    )
    assert done.returncode == 0, done.stderr
    return done


def exported(shell, script, env):
    output = os.fsdecode(run(shell, f"{script}\n/usr/bin/env -0", env).stdout)
    return dict(line.split("=", 1) for line in output.split("\0") if line and not line.startswith("_="))


@pytest.mark.parametrize("shell", SHELLS)
def test_it_sets_the_guides_variables_with_nothing_set_beforehand(prefix, shell):
    generation = (prefix / "current").resolve()
    found = exported(shell, f"set -eu; . {prefix}/env.sh", {})
    assert {name: found[name].replace(f"{generation}/rocm", "R") for name in GUIDE} == GUIDE
    assert found["XLA_FLAGS"].startswith("--xla_gpu_memory_limit_slop_factor=95 --xla_gpu_reduce")
    assert found["XLA_FLAGS"].endswith(" --xla_gpu_enable_command_buffer=''")
    assert found["PATH"].startswith(f"{generation}/venv/bin:{generation}/rocm/lib:{generation}/rocm/bin:")
    assert found["MAXTEXT_PATH"] == str((prefix / "workspace/maxtext").resolve())
    assert not [value for value in found.values() if "/current" in value]
    assert exported(shell, f". {prefix}/env.sh", {"HOME": "/u/ann"})["CK_JIT_CACHE_DIR"].startswith(
        "/u/ann/.cache/"
    )


@pytest.mark.parametrize("shell", SHELLS)
def test_the_users_values_win_and_a_foreign_rocm_goes(prefix, shell, tmp_path):
    (tmp_path / "rocm-6/.info").mkdir(parents=True)
    (tmp_path / "rocm-6/.info/version").touch()
    (tmp_path / "rocm-6/lib").mkdir()
    env = {
        "PATH": "/opt/rocm/bin:/opt/rocm-jax-tools:/usr/bin:/bin",
        "LD_LIBRARY_PATH": f"{tmp_path}/rocm-6/lib:/my libs",
        "LLVM_PATH": "/opt/llvm",
        "XLA_FLAGS": "--mine",
        "ROCM_PATH": "/opt/rocm",
    }
    found = exported(shell, f". {prefix}/env.sh; export NCCL_DEBUG=INFO; . {prefix}/env.sh", env)
    assert (found["XLA_FLAGS"], found["NCCL_DEBUG"]) == ("--mine", "INFO")
    assert found["PATH"].endswith("/llvm/bin:/opt/rocm-jax-tools:/usr/bin:/bin")
    assert found["LD_LIBRARY_PATH"].endswith("/llvm/lib:/my libs")
    assert found["ROCM_PATH"].startswith(str(prefix)) and "LLVM_PATH" not in found
    assert b"/opt/rocm/bin" in run(shell, f". {prefix}/env.sh", env).stderr
    assert without_activation(found) == exported(shell, "export NCCL_DEBUG=INFO", env)


@pytest.mark.parametrize("shell", SHELLS)
def test_deactivate_restores_the_shell_exactly(prefix, shell):
    env = {
        "PATH": "/opt/rocm/bin:/usr/bin::/bin",
        "LD_LIBRARY_PATH": "",
        "LLVM_PATH": "/x",
        "NCCL_DEBUG": "a\nb",
    }
    functions = {
        "bash": "declare -F",
        "zsh": "print -l ${(k)functions}",
        "dash": "command -v deactivate || :",
    }[shell]
    state = f"export -p; set | grep -i -e ^_rji -e ^XLA -e ^HIP -e ^ROCM; {functions}"
    before = run(shell, f"XLA_FLAGS=unexported; {state}", env).stdout
    after = run(
        shell, f"XLA_FLAGS=unexported; . {prefix}/env.sh; . {prefix}/env.sh; deactivate; {state}", env
    ).stdout
    assert after == before
    changed = exported(shell, f". {prefix}/env.sh; PATH=/new:$PATH; deactivate", {"PATH": "/usr/bin:/bin"})
    assert changed["PATH"] == "/new:/usr/bin:/bin"


@pytest.mark.parametrize("shell", SHELLS)
def test_the_users_constraints_join_ours_and_outlast_them(prefix, shell):
    ours, source = (prefix / "current/constraints.txt").resolve().as_uri(), f". {prefix}/env.sh"
    script = f'{source}; PIP_CONSTRAINT="$PIP_CONSTRAINT later.txt"; {source}'
    script += '; UV_CONSTRAINT="u $UV_CONSTRAINT"'
    env = {"PIP_CONSTRAINT": "file:///mine.txt"}
    found = exported(shell, script, env)
    assert found["PIP_CONSTRAINT"] == f"{ours} file:///mine.txt later.txt"
    for left in (without_activation(found), exported(shell, f"{script}; deactivate", env)):
        assert (left["PIP_CONSTRAINT"], left["UV_CONSTRAINT"]) == ("file:///mine.txt later.txt", "u")


def test_another_venvs_deactivate_comes_back(prefix):
    script = f"deactivate() {{ echo theirs; }}; . {prefix}/env.sh; . {prefix}/env.sh; deactivate; deactivate"
    assert run("bash", script, {}).stdout == b"theirs\n"


@pytest.mark.skipif(not shutil.which("shellcheck"), reason="needs shellcheck")
def test_shellcheck_passes_env_sh_and_our_scripts(prefix):
    scripts = [cli.ROOT / name for name in ("rocm-jax-install", "tools/private-venv", "tests/run", ".ci/run")]
    scripts += [cli.ROOT / "env/translate.sh", prefix / "ide/python"]
    done = subprocess.run(["shellcheck", prefix / "env.sh", *scripts], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


NASTY = st.sampled_from(
    ["'", '"', "\\", "\n", "`touch PWNED`", "$(touch PWNED)", "$HOME", "~", "=ls", "!!", "*", "{a,b}"]
)
TEXT = st.lists(
    NASTY | st.text(st.characters(exclude_characters="\0", exclude_categories=["Cs"]), max_size=5)
).map("".join)


@pytest.mark.parametrize("shell", SHELLS)
@settings(max_examples=40)
@given(fixed=TEXT, default=TEXT, entry=TEXT.filter(lambda text: text and ":" not in text), users=TEXT)
def test_any_value_comes_back_byte_for_byte_and_is_never_run(tmp_path, shell, fixed, default, entry, users):
    wanted = Activation(fixed={"A": fixed, "D": "ours"}, defaults={"B": default}, paths={"C": [entry]})
    (tmp_path / "env.sh").write_bytes(os.fsencode(render(wanted, "test")))
    source, env = f"cd {tmp_path}; . ./env.sh; . ./env.sh", {"D": users, "LANG": "C.UTF-8"}
    found = exported(shell, source, env)
    assert (found["A"], found["B"], found["C"], found["D"]) == (fixed, default, entry, "ours")
    assert exported(shell, f"{source}; deactivate", env)["D"] == users == without_activation(found)["D"]
    assert not (tmp_path / "PWNED").exists()
