"""The environment from fish, csh, an IDE and Jupyter, and the pins that hold in it."""

import os
import shutil
import subprocess

import pytest
from hypothesis import given, settings
from test_env_script import TEXT
from uv import find_uv_bin

import cli
from rocm_jax_install.env import shells
from rocm_jax_install.env.activation import render, without_activation
from rocm_jax_install.manifests.record import Activation
from sites import Site
from standins import Server

SHELLS = [
    pytest.param(name, marks=pytest.mark.skipif(not shutil.which(name), reason=f"needs {name}"))
    for name in ("fish", "tcsh")
]
SUFFIX = {"sh": ".sh", "fish": ".fish", "tcsh": ".csh"}
USER = {
    "PATH": "/opt/rocm/bin:/usr/bin:/bin",
    "LANG": "C.UTF-8",
    "LLVM_PATH": "/opt/llvm",
    "PIP_CONSTRAINT": "mine.txt",
    "ROCM_PATH": "/opt/rocm",
    "XLA_FLAGS": "--mine='a b'",
}


@pytest.fixture(scope="module")
def stack(world, tmp_path_factory):
    with Server(world) as server, Site(world, server, tmp_path_factory.mktemp("shells")) as site:
        site.install("rocm", "--no-verify")
        yield site


def run(shell, folder, *lines, env=USER):
    """From a file, as csh sees an alias only from the next line on."""
    (folder / "script").write_text("\n".join(lines) + "\n")
    command = [shell, *{"fish": ["--no-config"], "tcsh": ["-f"]}.get(shell, []), "script"]
    return subprocess.run(command, env={"HOME": str(folder), **env}, cwd=folder, capture_output=True)


def variables(output):
    return dict(line.split("=", 1) for line in os.fsdecode(output).split("\0") if line)


def after(shell, folder, *lines, env=USER):
    done = run(shell, folder, *lines, "/usr/bin/env -0", env=env)
    assert done.returncode == 0, done.stderr
    return {name: value for name, value in variables(done.stdout).items() if name != "_"}


@pytest.mark.parametrize("shell", SHELLS)
def test_it_has_the_effect_of_env_sh_until_deactivate(stack, shell, tmp_path):
    source, before = f"source {stack.prefix}/env{SUFFIX[shell]}", after(shell, tmp_path)
    expected = after("sh", tmp_path, f". {stack.prefix}/env.sh", env=before)
    assert "LLVM_PATH" not in expected and expected["RCCL_WARP_SPEED_AUTO"] == "0"
    assert after(shell, tmp_path, source, source) == expected
    assert after(shell, tmp_path, f"source {stack.prefix}/venv/bin/activate{SUFFIX[shell]}") == expected
    assert after("sh", tmp_path, f". {stack.prefix}/venv/bin/activate", env=before) == expected
    assert b"PATH:/opt/rocm/bin" in run(shell, tmp_path, source).stderr
    assert without_activation(expected) == before == after(shell, tmp_path, source, source, "deactivate")
    changes = ["setenv NCCL_DEBUG INFO", 'setenv PATH "/new:$PATH"']
    changes = [line.replace("setenv", "set -gx") if shell == "fish" else line for line in changes]
    left = after(shell, tmp_path, source, *changes, "deactivate")
    assert left == before | {"NCCL_DEBUG": "INFO", "PATH": "/new:/usr/bin:/bin"}


@pytest.mark.parametrize("shell", SHELLS)
def test_another_venvs_deactivate_comes_back(stack, shell, tmp_path):
    theirs = "function deactivate; echo theirs; end" if shell == "fish" else "alias deactivate echo theirs"
    source = f"source {stack.prefix}/env{SUFFIX[shell]}"
    assert run(shell, tmp_path, theirs, source, source, "deactivate", "deactivate").stdout == b"theirs\n"


@pytest.mark.parametrize("shell", SHELLS)
@settings(max_examples=25)
@given(ours=TEXT, users=TEXT)
def test_any_value_comes_back_byte_for_byte_and_is_never_run(tmp_path, shell, ours, users):
    script, file = tmp_path / "env.sh", tmp_path / "other"
    script.write_bytes(os.fsencode(render(Activation(fixed={"A": ours, "B": "ours"}), "test")))
    file.write_text(shells.render_fish(script) if shell == "fish" else shells.render_csh(script, file))
    env = USER | {"B": users}
    assert after(shell, tmp_path, "source other", env=env)["A"] == ours
    assert after(shell, tmp_path, "source other", "deactivate", env=env)["B"] == users
    script.unlink()
    assert run(shell, tmp_path, "source other", "echo $status").stdout == b"1\n"
    assert not (tmp_path / "PWNED").exists()


@pytest.fixture
def odd(site):
    """The cpu release, in a prefix whose name each shell and each installer would split or expand."""
    odd = site.beside("my stack! (é) #1 %41 [a]*")
    odd.install("jax", "--no-verify", release=odd.cpu_manifest())
    return odd


@pytest.mark.parametrize("shell", SHELLS)
def test_the_suggested_command_activates_and_a_users_own_file_stays(odd, shell, tmp_path, monkeypatch):
    monkeypatch.setenv("SHELL", shutil.which(shell))
    for folder in (odd.prefix, odd.generation):
        source = shells.source_command(folder)
        assert after(shell, tmp_path, source)["VIRTUAL_ENV"] == str(odd.generation / "venv")
        assert "VIRTUAL_ENV" not in after(shell, tmp_path, source, "deactivate")
    suggested = odd.install("jax", "--no-verify", env={"SHELL": shutil.which(shell)}).stderr.splitlines()[-1]
    assert suggested.strip() == shells.source_command(odd.prefix) and SUFFIX[shell] in suggested
    (file := odd.prefix / f"env{SUFFIX[shell]}").write_text("mine")
    assert "is not our file" in odd.install("jax", "--no-verify").stderr
    assert file.read_text() == "mine"
    assert "PIP_CONSTRAINT" in after(shell, tmp_path, shells.source_command(odd.prefix), env={})


def test_pip_and_uv_keep_the_pins_and_the_users_own(odd, server, tmp_path):
    for version in ("1.0", "2.0"):
        server.add_package("mine", version)
    server.add_package("needs-tf", "1.0", requires=["tensorflow"])
    (tmp_path / "mine.txt").write_text("mine<2")
    env = {"PIP_INDEX_URL": server.index_url, "UV_DEFAULT_INDEX": server.index_url, "UV_NO_CONFIG": "1"}
    env |= {"PIP_CONFIG_FILE": os.devnull, "PIP_CONSTRAINT": tmp_path / "mine.txt"}
    env |= {"UV_CONSTRAINT": tmp_path / "mine.txt"}
    for tool, variable in ((["pip"], "PIP_CONSTRAINT"), ([find_uv_bin(), "pip"], "UV_CONSTRAINT")):

        def install(*words, before=(), expect=0, tool=tool):
            command = [*before, *tool, "install", "--dry-run", *words]
            return odd.shell('"$@" 2>&1', *command, env=env, expect=expect)

        assert "jax==0.10.0" in install("jax==0.11.0", expect=1)
        assert "tensorflow<0" in install("needs-tf", expect=1)
        assert "mine-1.0" in install("mine").replace("==", "-")
        install("--no-deps", "jax==0.11.0", before=["env", "-u", variable])
    assert "constraints.txt" in cli.run("run", "--prefix", odd.prefix, "printenv", "UV_CONSTRAINT").stdout
    odd.pip("install", "--no-deps", "needs-tf", held=True)
    (odd.generation / "constraints.txt").unlink()
    assert "constraints.txt was changed" in odd.run("audit", expect=1).stdout
    assert "carried over your needs-tf" in odd.install("jax", "--no-verify").stderr
    assert "jax==0.10.0" in (odd.generation / "constraints.txt").read_text()


def test_the_venvs_own_python_has_the_safe_defaults_and_keeps_the_users(stack):
    code = "import os; print(*map(os.environ.get, ('JAX_PLATFORMS', 'RCCL_WARP_SPEED_AUTO', 'NCCL_DEBUG')))"
    bare = subprocess.check_output([stack.prefix / "venv/bin/python", "-c", code], env={"NCCL_DEBUG": "INFO"})
    assert bare == b"rocm,cpu 0 INFO\n"
    assert stack.shell('unset JAX_PLATFORMS; python -c "$1"', code) == "None 0 VERSION"


def test_the_launcher_starts_python_inside_whichever_generation_is_active(stack):
    code = "import os, sys; print(sys.prefix, os.environ['RCCL_WARP_SPEED_AUTO'], sys.argv[1], input())"
    command = [stack.prefix / "ide/python", "-c", f"{code}; exit(7)", "a  'b'"]
    stack.install("manifest", "--force", "--no-verify")
    stack.run("clean", "--unused-days", "0")
    done = subprocess.run(command, env={}, input="typed", capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (7, f"{stack.prefix}/generations/2/venv 0 a  'b' typed\n")


KERNEL = """
from jupyter_client.manager import run_kernel
with run_kernel(kernel_name="rocm-jax") as client:
    client.execute_interactive("import os, sys; print(sys.prefix, os.environ['DECOUPLE_GCLOUD'])", timeout=60)
"""


@pytest.mark.slow
def test_a_real_jupyter_kernel_survives_an_upgrade_and_clean(site):
    """ipykernel comes from PyPI, and so the rest does."""
    site.env = {"PATH": site.env["PATH"], "SRC_DIR": site.scratch}
    site.run("venv", "--cpu", "--no-verify")
    cli.run("run", "--prefix", site.prefix, "pip", "install", "--no-compile", "ipykernel")
    jupyter = site.prefix / "venv/bin/jupyter-kernelspec"
    env = {"HOME": str(site.home)}
    subprocess.run([jupyter, "install", "--user", site.prefix / "ide/rocm-jax"], env=env, check=True)
    site.run("manifest", "--force", "--no-verify")
    site.run("clean", "--unused-days", "0")
    assert not (site.prefix / "generations/1").exists()
    client = [site.prefix / "venv/bin/python", "-c", KERNEL]
    shown = subprocess.run(client, env=env, capture_output=True, text=True)
    assert shown.stdout == f"{site.prefix}/generations/2/venv TRUE\n", shown.stderr
