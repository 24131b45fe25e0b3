"""Other ROCm installs and RCCL plugins that are in a job's reach."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from rocm_jax_install.env.activation import is_rocm_folder
from rocm_jax_install.health.loader import system_cache
from rocm_jax_install.health.machine import Machine
from rocm_jax_install.host import system
from rocm_jax_install.host.preflight import Finding

_NET_PLUGINS = ("librccl-net.so", "libnccl-net.so")
_PLUGIN_FOLDERS = ("usr/local/lib", "usr/lib", "usr/lib64", "usr/lib/*-linux-gnu", "opt/rocm/lib")


def _entries(machine: Machine, name: str) -> list[str]:
    return [entry for entry in machine.env.get(name, "").split(":") if entry]


def check_other_rocm(machine: Machine, own: Sequence[Path]) -> Iterator[Finding]:
    """`own` holds the folders of the environment under examination, if there is one."""

    def is_other(path: str | Path) -> bool:
        return not any(Path(os.path.realpath(path)).is_relative_to(folder) for folder in own)

    reached = [
        f"{name} has {entry}"
        for name in ("LD_LIBRARY_PATH", "PATH")
        for entry in _entries(machine, name)
        if is_rocm_folder(entry) and is_other(entry)
    ]
    reached += [
        f"{name}={value}"
        for name in ("ROCM_PATH", "ROCM_HOME", "HIP_PATH", "LLVM_PATH")
        if (value := machine.env.get(name)) and is_other(value)
    ]
    if reached:
        yield Finding(
            "warning",
            "This shell has another ROCm or LLVM in reach",
            "Unload its module. env.sh leaves these out, but only if it is sourced after `module load`.",
            evidence=tuple(reached),
        )
    preloaded = machine.env.get("LD_PRELOAD", "").replace(":", " ").split()
    if forced := [each for each in preloaded if system.is_rocm_library(Path(each).name) and is_other(each)]:
        message = "LD_PRELOAD forces another ROCm's library into every process"
        yield Finding("warning", message, "unset LD_PRELOAD", evidence=tuple(forced))
    installs = {os.path.realpath(path) for path in machine.glob("opt/rocm*") if (path / "lib").is_dir()}
    if machine.is_live:
        installs |= {
            str(path.resolve().parent.parent) for path in system_cache().get("libhsa-runtime64.so.1", ())
        }
    if others := sorted(filter(is_other, installs)):
        yield Finding(
            "note",
            "The host has a ROCm of its own, from which the loader takes whatever ours lacks",
            "After an install, `rocm-jax-install doctor --prefix DIR` shows whether it does.",
            evidence=tuple(f"{path} {machine.read(Path(path, '.info/version'))}".strip() for path in others),
        )


def check_net_plugin(machine: Machine) -> Iterator[Finding]:
    plugins = [path for name in _NET_PLUGINS for f in _PLUGIN_FOLDERS for path in machine.glob(f"{f}/{name}")]
    plugins += [
        Path(folder, name) for folder in _entries(machine, "LD_LIBRARY_PATH") for name in _NET_PLUGINS
    ]
    if machine.is_live:
        plugins += [path for name in _NET_PLUGINS for path in system_cache().get(name, ())]
    if found := tuple(dict.fromkeys(str(path) for path in plugins if os.path.exists(path))):
        if machine.env.get("NCCL_NET_PLUGIN") == "none":
            yield Finding(
                "note",
                "NCCL_NET_PLUGIN=none keeps the host's network plugin out",
                "Leave it so.",
                evidence=found,
            )
        else:
            yield Finding(
                "warning",
                "RCCL may load the host's network plugin, and crashes if it was built for another RCCL",
                "export NCCL_NET_PLUGIN=none, which is env.sh's default.",
                evidence=(*found, *machine.settings("NCCL_NET_PLUGIN")),
            )
