"""Runs a command as another user, with no network, or on a small disk. All need root."""

import contextlib
import os
import shutil
import stat
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to change user or to mount")
ALICE, BOB, TEAM = 61001, 61002, 61000
NO_NETWORK = ["unshare", "--net"]


def as_user(uid, umask=0o022):
    """A command prefix. The user can reach the checkout and the Pythons, even inside closed folders."""
    from cli import ROOT
    from sites import python312

    needed = [*ROOT.iterdir(), Path(sys.prefix), Path(sys.base_prefix), python312().parent.parent]
    closed = {
        folder for path in needed for folder in path.parents if not folder.stat().st_mode & stat.S_IXOTH
    }
    outermost = [folder for folder in closed if closed.isdisjoint(folder.parents)]
    lists = [":".join(map(str, paths)) for paths in (outermost, needed)]
    script = Path(__file__).with_name("become_user.sh")
    return ["unshare", "--mount", "sh", script, *lists, uid, TEAM, f"{umask:o}"]


@contextlib.contextmanager
def open_folder():
    """A temporary folder that every user can write, which pytest's own are not."""
    folder = Path(tempfile.mkdtemp(prefix="rji-test-"))
    folder.chmod(0o1777)
    try:
        yield folder
    finally:
        shutil.rmtree(folder)


def hand_over(site, uid, umask=0o022):
    """Make a site another user's."""
    site.home = site.folder / f"home-{uid}"
    site.home.mkdir(exist_ok=True)
    os.chown(site.home, uid, TEAM)
    site.scratch.mkdir(exist_ok=True)
    site.scratch.chmod(0o1777)
    site.env["HOME"], site.wrapper = site.home, as_user(uid, umask)
    return site


@contextlib.contextmanager
def tmpfs(folder, size):
    folder.mkdir(exist_ok=True)
    subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={size}", "tmpfs", folder], check=True)
    try:
        yield lambda size: subprocess.run(["mount", "-o", f"remount,size={size}", folder], check=True)
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)
