"""How many more files a folder's file system lets this user make."""

import os
import re
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path

from rocm_jax_install.base import files, process
from rocm_jax_install.base.errors import Failure
from rocm_jax_install.host import resources

# The last columns of `lfs quota` and `quota`: files, soft limit, hard limit and grace.
_FILES = re.compile(r"\[?(\d+)\]?\*? +(\d+) +(\d+) +\S+ *$")


def _output(command: list[str], env: Mapping[str, str]) -> list[str]:
    if not shutil.which(command[0], path=env.get("PATH")):
        return []
    try:
        return list(process.run(command, env=env, timeout=10, check=False).tail)
    except Failure:
        return []


def _quota_commands(folder: Path, env: Mapping[str, str]) -> Iterator[list[str]]:
    if resources.file_system_type(folder) != "lustre":
        mount = next(each for each in (folder, *folder.parents) if os.path.ismount(each))
        yield ["quota", "--no-wrap", "--raw-grace", f"--filesystem={mount}"]
        return
    owners = [("-u", str(os.getuid()))]
    for line in _output(["lfs", "project", "-d", str(folder)], env):
        if project := re.match(r" *([1-9]\d*) P ", line):
            owners.append(("-p", project[1]))
    yield from (["lfs", "quota", "-q", *owner, str(folder)] for owner in owners)


def free_files(path: Path, env: Mapping[str, str]) -> int | None:
    """The least of the free inodes and what each quota leaves. None if nothing tells a limit."""
    folder = files.nearest_existing(path).resolve()
    counts = os.statvfs(folder)
    left = [counts.f_favail] if counts.f_files else []
    for command in _quota_commands(folder, env):
        for found in filter(None, map(_FILES.search, _output(command, env))):
            used, *limits = map(int, found.groups())
            left += [max(0, limit - used) for limit in limits if limit]
    return min(left, default=None)
