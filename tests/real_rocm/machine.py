"""A machine with real ROCm under /usr and no GPU: the root that make_root.sh makes."""

import os
import subprocess
from pathlib import Path

import pytest
from uv import find_uv_bin

import cli
from sites import python312

ENTER = Path(__file__).with_name("enter.sh")
LIBRARIES = Path("/usr/lib/x86_64-linux-gnu")


def root():
    if not (named := os.environ.get("RJI_TEST_ROCM_ROOT")):
        pytest.skip("RJI_TEST_ROCM_ROOT names no root with real ROCm; tests/real_rocm/make_root.sh makes one")
    if os.geteuid() != 0:
        pytest.skip("needs root, to mount")
    if python312().resolve().is_relative_to("/usr"):
        pytest.skip("needs a Python 3.12 outside /usr, which the root covers")
    return Path(named)


def make_installer(folder):
    """The installer's venv, on a Python that the root can see."""
    uv, env = find_uv_bin(), cli.environment()
    subprocess.run([uv, "venv", "--quiet", "--python", python312().resolve(), folder], env=env, check=True)
    lock = cli.ROOT / "requirements.lock"
    subprocess.run([uv, "pip", "install", "--quiet", "--python", folder, "-r", lock], env=env, check=True)


class Machine:
    """It sees `shared`, the checkout and the Python. What it writes elsewhere goes to its own `folder`."""

    source = cli.ROOT / "installer"

    def __init__(self, folder, shared, installer):
        self.folder, self.installer = Path(folder), installer
        self.home = self.folder / "home"
        self.home.mkdir(parents=True, exist_ok=True)
        visible = ":".join(map(str, [shared, cli.ROOT, python312().resolve().parent.parent]))
        self.wrapper = ["unshare", "--mount", ENTER, root(), self.folder / "changes", visible]
        self.env = {"HOME": self.home, "TMPDIR": self.home, "PYENV_ROOT": None}
        self.env["PATH"] = f"{python312().resolve().parent}:/usr/sbin:/usr/bin:/sbin:/bin"

    def run(self, *arguments, env=None, wrapper=(), **options):
        """Run rocm-jax-install."""
        program = [self.installer / "bin/python", *cli.PROGRAM[1:]]
        env = self.env | (env or {})
        return cli.run(*arguments, program=program, wrapper=[*self.wrapper, *wrapper], env=env, **options)

    def shell(self, script, *arguments, env=None, expect=0):
        command = list(map(str, [*self.wrapper, "bash", "-ec", script, "bash", *arguments]))
        env = cli.environment(self.env | (env or {}))
        done = subprocess.run(command, env=env, cwd=self.home, capture_output=True, text=True)
        assert done.returncode == expect, done.stdout + done.stderr
        return done

    def written(self):
        """The files that were made or changed on it, outside the shared folders."""
        upper = self.folder / "changes/upper"
        return sorted(path.relative_to(upper) for path in upper.rglob("*") if not path.is_dir())
