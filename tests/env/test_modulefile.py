"""Real Lmod and real Environment Modules load the modulefile, to the same effect as env.sh."""

import shutil
import subprocess
from pathlib import Path

import pytest

import cli
from rocm_jax_install.env import modulefile
from rocm_jax_install.env.activation import without_activation
from rocm_jax_install.manifests.record import Activation
from sites import Site
from standins import Server

pytestmark = pytest.mark.xdist_group("modules")
BOOKKEEPING = ("_", "LMOD", "MODULE", "LOADEDMODULES")
USER = {
    "PATH": "/opt/rocm/bin:/usr/bin:/bin",
    "HOME": "/home/me",
    "LLVM_PATH": "/usr/lib/llvm",
    "NCCL_DEBUG": "INFO",
    "PIP_CONSTRAINT": "/home/me/a.txt file:///home/me/b.txt",
    "ROCM_PATH": "/opt/rocm",
}


@pytest.fixture(scope="module", params=["lmod", "environment-modules"])
def tool(request, tmp_path_factory):
    """The program that prints shell code. Debian's two packages conflict, so one may have to be unpacked."""
    if request.param == "lmod":
        found = Path("/usr/share/lmod/lmod/libexec/lmod")
        return found if found.exists() else pytest.skip("needs Lmod")
    root, pattern = Path("/"), "usr/lib/*/modulecmd.tcl"
    if not any(root.glob(pattern)) and shutil.which("apt-get"):
        root = tmp_path_factory.mktemp("modules")
        unpack = "apt-get download environment-modules && dpkg-deb --extract ./*.deb ."
        subprocess.run(unpack, shell=True, cwd=root, capture_output=True)
    if not (any(root.glob(pattern)) and shutil.which("tclsh")):
        pytest.skip("needs Environment Modules")
    return f"tclsh {next(root.glob(pattern))}"


@pytest.fixture(scope="module")
def prefix(world, tmp_path_factory):
    with Server(world) as server, Site(world, server, tmp_path_factory.mktemp("site")) as site:
        site.install("rocm", "--no-verify")
        return site.prefix


def after(script, tool, folder, **extra):
    whole = f'module() {{ eval "$({tool} bash "$@")"; }}; {script}; env -0'
    env = USER | {"MODULEPATH": str(folder / "modulefiles")} | extra
    done = subprocess.run(["bash", "-ec", whole], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return dict(entry.split("=", 1) for entry in done.stdout.split("\0") if entry)


def effect(variables):
    return {name: value for name, value in variables.items() if not name.startswith(BOOKKEEPING)}


def test_loading_equals_sourcing(tool, prefix):
    loaded = after("module load rocm-jax", tool, prefix)
    assert effect(loaded) == effect(after(f". {prefix}/env.sh", tool, prefix))
    assert (loaded["NCCL_DEBUG"], loaded["ROCM_PATH"]) == ("INFO", f"{(prefix / 'current').resolve()}/rocm")
    own = without_activation(loaded)
    assert (own["ROCM_PATH"], own["PATH"], own.get("XLA_FLAGS")) == ("/opt/rocm", "/usr/bin:/bin", None)
    assert (own["PIP_CONSTRAINT"], own.get("UV_CONSTRAINT")) == (USER["PIP_CONSTRAINT"], None)
    assert cli.run("status", "--json", env=loaded).json["prefix"] == str(prefix)


def test_unloading_gives_the_users_values_back(tool, prefix):
    left = after("module load rocm-jax; export GPU_MAX_HW_QUEUES=9; module unload rocm-jax", tool, prefix)
    expected = after("unset LLVM_PATH", tool, prefix, PATH="/usr/bin:/bin", GPU_MAX_HW_QUEUES="9")
    assert effect(left) == effect(expected)
    assert not [name for name in left if name.startswith("_RJI_")]


def test_values_stay_text(tool, tmp_path):
    value = "a 'b' \"c\" $HOME [exit] {d \\n `id`"
    (tmp_path / "modulefiles").mkdir()
    (tmp_path / modulefile.PLACE).write_text(modulefile.render(Activation(fixed={"ODD": value}), "[title]"))
    assert after("module load rocm-jax", tool, tmp_path)["ODD"] == value
