"""Finds HPE's Slingshot network, and the libfabric plugin that RCCL needs for it. Standard library alone."""

import re
from collections.abc import Mapping
from pathlib import Path

# Where the `rccl_ofi` stage puts it, in a generation.
OWN_PLUGIN = "rccl_ofi/lib/librccl-net.so"
BUILD_IT = "Load the site's module for it, or build one: rocm-jax-install rccl_ofi"
_PLUGIN_NAMES = ("librccl-net.so", "librccl-net-ofi.so", "libnccl-net.so")
_USUAL_FOLDERS = ("usr/local/lib", "usr/lib64", "usr/lib", "opt/rocm/lib")
# The oldest that the RCCL of ROCm 7.2 looks for.
_OLDEST_INTERFACE = 6


def is_present(root: Path = Path("/")) -> bool:
    return any(root.glob("sys/class/cxi/cxi*"))


def interfaces(root: Path = Path("/")) -> list[str]:
    return sorted(path.name for path in root.glob("sys/class/net/hsn*"))


def libfabric(root: Path = Path("/")) -> Path:
    """The folder of Cray's newest, else the system's."""
    headers = root.glob("opt/cray/libfabric/[0-9]*/include/rdma/fabric.h")
    folders = [header.parents[2] for header in headers]
    return max(folders, key=lambda each: list(map(int, re.findall(r"\d+", each.name))), default=root / "usr")


def _misfit(content: bytes, generation: Path | None) -> str | None:
    interface = max(map(int, re.findall(rb"ncclNetPlugin_v(\d+)", content)), default=0)
    if interface < _OLDEST_INTERFACE:
        return f"has version {interface} of the plugin interface, and RCCL needs {_OLDEST_INTERFACE} or later"
    if not (hip := re.search(rb"libamdhip64\.so\.\d+", content)):
        return "was not built for ROCm"
    ours = {path.name for path in generation.glob("rocm/lib/libamdhip64.so.*")} if generation else set()
    if ours and hip[0].decode() not in ours:
        return f"was built for another ROCm: it needs {hip[0].decode()}"
    return None


def plugins(env: Mapping[str, str], generation: Path | None, root: Path = Path("/")) -> dict[str, str | None]:
    """Each libfabric plugin in reach, with why it does not fit this generation. Ours comes first."""
    folders = [Path(each) for each in env.get("LD_LIBRARY_PATH", "").split(":") if each.startswith("/")]
    if olcf := env.get("OLCF_OFI_NCCL_ROOT"):
        folders.append(Path(olcf, "lib"))
    folders += [root / each for each in _USUAL_FOLDERS]
    paths = [generation / OWN_PLUGIN] if generation else []
    found = {}
    for path in paths + [folder / name for folder in folders for name in _PLUGIN_NAMES]:
        try:
            content = path.read_bytes()
        except OSError:
            continue
        if b"libfabric.so" in content:
            found[str(path)] = _misfit(content, generation)
    return found


def chosen(found: Mapping[str, str | None], env: Mapping[str, str]) -> str | None:
    """The plugin that a job gets: the user's own, else the first of `plugins` that fits."""
    return env.get("NCCL_NET_PLUGIN") or next((path for path in found if not found[path]), None)
