"""The frozen samples of a released format, and the place where they can be used.

A prefix holds its own path and its Python's. So the samples were made under /mnt, and each command that
uses them gets a mount namespace in which a test's folder is /mnt.
"""

import subprocess
from pathlib import Path

import pytest

import cli
from sites import python312

SAMPLES = cli.DATA / "format-1"
HOME = Path("/mnt")
PREFIX, CACHE, BUNDLE, BENCH = (HOME / name for name in ("stack", "cache", "stack.tar", "bench"))
MANIFEST, PYTHON = HOME / "site.toml", HOME / "python/bin/python3.12"
_ENTER = 'mount --bind "$0" /mnt && mount --bind "$1" /mnt/python && hostname node && cd /mnt && shift'


class Sandbox:
    def __init__(self, folder):
        spaces = ["unshare", "--map-root-user", "--mount", "--uts"]
        if subprocess.run([*spaces, "true"]).returncode:
            pytest.skip("needs a mount namespace")
        self.folder = folder
        for name in ("python", "home", "scratch"):
            (folder / name).mkdir(parents=True, exist_ok=True)
        self.wrapper = [*spaces, "sh", "-c", f'{_ENTER} && exec "$@"', folder, python312().parent.parent]
        self.env = {"HOME": HOME / "home", "SRC_DIR": HOME / "scratch", "no_proxy": "127.0.0.1"}
        self.env |= {"PATH": f"{PYTHON.parent}:/usr/local/bin:/usr/bin:/bin", "PIP_INDEX_URL": None}
        self.env["PYENV_ROOT"] = None

    def unpack(self):
        subprocess.run(["tar", "--extract", "--file", SAMPLES / "stored.tar.xz"], cwd=self.folder, check=True)
        (self.folder / MANIFEST.name).write_bytes((SAMPLES / MANIFEST.name).read_bytes())
        return self

    def outside(self, path):
        return self.folder / path.relative_to(HOME)

    def run(self, *arguments, env=None, **options):
        return cli.run(*arguments, env=self.env | (env or {}), wrapper=self.wrapper, cwd="/", **options)
