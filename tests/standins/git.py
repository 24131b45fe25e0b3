"""Bare repositories written with `git fast-import`, so that commit ids never vary."""

import os
import subprocess
from dataclasses import dataclass

from .archives import EPOCH, as_bytes, file_mode

ENVIRONMENT = {"PATH": os.environ["PATH"], "GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_NOSYSTEM": "1"}


@dataclass(frozen=True)
class Submodule:
    repo: str
    commit: str


def git(repository, *arguments, stdin=None):
    command = ["git", f"--git-dir={repository}", *arguments]
    return subprocess.run(command, input=stdin, env=ENVIRONMENT, check=True, stdout=subprocess.PIPE).stdout


def create(repository, default_branch):
    repository.mkdir(parents=True)
    git(repository, "init", "--quiet", "--bare", "--template=", f"--initial-branch={default_branch}")


def sized(content):
    return b"data %d\n%s\n" % (len(as_bytes(content)), as_bytes(content))


def commit(repository, branch, files, parent=None):
    """Put a commit on `branch` that lays `files` over `parent`; None deletes a file. Returns its id."""
    submodules = {path: content for path, content in files.items() if isinstance(content, Submodule)}
    if submodules:
        entries = (
            f'[submodule "{path}"]\n\tpath = {path}\n\turl = https://github.com/{module.repo}.git\n'
            for path, module in submodules.items()
        )
        files = files | {".gitmodules": "".join(entries)}
    stream = f"commit refs/heads/{branch}\nmark :1\ncommitter Stand-in <> {EPOCH} +0000\n".encode()
    stream += sized(f"Update {branch}")
    if parent:
        stream += f"from {parent}\n".encode()
    for path, content in files.items():
        if content is None:
            stream += f"D {path}\n".encode()
        elif path in submodules:
            stream += f"M 160000 {content.commit} {path}\n".encode()
        else:
            stream += f"M 100{file_mode(as_bytes(content)):o} inline {path}\n".encode() + sized(content)
    return (
        git(repository, "fast-import", "--quiet", "--force", stdin=stream + b"\nget-mark :1\n")
        .decode()
        .strip()
    )
