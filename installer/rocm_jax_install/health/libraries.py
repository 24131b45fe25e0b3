"""Whether the ROCm plugin and TransformerEngine would load, and from which ROCm."""

import os
import re
import shutil
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from rocm_jax_install.health.loader import Process
from rocm_jax_install.health.machine import listed
from rocm_jax_install.host import site_rocm, system
from rocm_jax_install.host.elf import Library
from rocm_jax_install.host.preflight import Finding

# In the order of loading. TransformerEngine opens its core before its extension.
_NATIVE_FILES = (
    "jax_rocm*_plugin/*.so",
    "jax_plugins/xla_rocm*/*.so",
    "transformer_engine/libtransformer_engine.so",
    "transformer_engine/*/libtransformer_engine.so",
    "transformer_engine_jax*.so",
    "transformer_engine/transformer_engine_jax*.so",
    "transformer_engine/*/transformer_engine_jax*.so",
)
_LIBRARY_FOLDERS = ("lib", "lib64", "lib/*", "lib/*/lib")
_COMGR = "libamd_comgr.so.3"
# What to do about a ROCm that lacks something: one of ours, and the site's.
REINSTALL = (
    "`rocm-jax-install audit --deep` shows what changed; `rocm-jax-install rocm --force` restores ROCm."
)
ASK_THE_SITE = "Ask the administrator for it, or name a whole ROCm with `rocm-jax-install all --rocm DIR`."


def check_libraries(
    python: Path, packages: Path, rocm: Path, env: Mapping[str, str], remedy: str = REINSTALL
) -> Iterator[Finding]:
    """`packages` is the site-packages folder, and `rocm` the root of the ROCm that belongs to it."""
    process = Process(python, env)
    # jaxlib has loaded it before the plugin asks, and a conda Python leads to its own copy.
    process.open_by_name("libstdc++.so.6")
    for file in (file for pattern in _NATIVE_FILES for file in sorted(packages.glob(pattern))):
        if not process.open(file):
            fix = "Run `rocm-jax-install audit --deep`, which names the repair."
            yield Finding("error", f"{file.name} is damaged", fix, evidence=(f"{file} is no ELF library",))
    yield from _missing(process, rocm, remedy, from_wheels=rocm.resolve().is_relative_to(packages.resolve()))
    yield from _too_old(process)
    yield from _foreign(process, [*site_rocm.real_folders(rocm), packages.resolve()], remedy)
    comgr, own = process.loaded.get(_COMGR), rocm / "lib" / _COMGR
    if comgr and own.exists() and not own.samefile(comgr.path) and comgr.path.is_relative_to(packages):
        message = "libamd_comgr exists as two files, and a process that loads both aborts"
        yield Finding("warning", message, remedy, evidence=(str(comgr.path), str(own)))


def _missing(process: Process, rocm: Path, remedy: str, *, from_wheels: bool) -> Iterator[Finding]:
    if not process.missing:
        return
    on_offer = {
        path.name: path
        for folder in _LIBRARY_FOLDERS
        for path in rocm.glob(f"{folder}/*.so*")
        if path.exists()
    }
    off_path: dict[Path, list[str]] = {}
    absent = []
    for name, user in process.missing.items():
        wanted = f"{user.path.name} needs {name}"
        others = sorted(other for other in on_offer if other.startswith(f"{name.partition('.so')[0]}.so."))
        if name in on_offer:
            off_path.setdefault(on_offer[name].parent, []).append(name)
        elif others:
            yield Finding(
                "error",
                f"This ROCm has another version of {name}",
                f"{user.path.name} was built for another ROCm. {remedy}",
                evidence=(wanted, f"{on_offer[others[0]].parent} has {listed(others)}"),
            )
        elif system.is_rocm_library(name):
            absent.append(name)
        else:
            yield Finding(
                "error",
                f"The system library {name} is missing",
                f"Have it installed: {system.distribution().how_to_get(name)}.",
                missing=name if system.is_packaged(name) else None,
                evidence=(wanted,),
            )
    for folder, names in off_path.items():
        # The Python side of ROCm's wheels may load these by their paths first.
        yield Finding(
            "warning" if from_wheels else "error",
            f"{listed(names, 3)}: in this ROCm, but off the loader's path",
            f"Source env.sh again; if that does not help, add {folder} to LD_LIBRARY_PATH.",
            evidence=(f"{process.missing[names[0]].path.name} needs {names[0]}, which is in {folder}",),
        )
    if absent:
        evidence = (f"not under {rocm}: {', '.join(absent)}",)
        yield Finding("error", f"{listed(absent, 3)}: nowhere in this ROCm", remedy, evidence=evidence)


def _numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)]


def _too_old(process: Process) -> Iterator[Finding]:
    shortfalls: dict[Path, list[tuple[Library, str, Library]]] = {}
    for shortfall in process.too_old():
        shortfalls.setdefault(shortfall[2].path, []).append(shortfall)
    for group in shortfalls.values():
        user, version, provider = max(group, key=lambda shortfall: _numbers(shortfall[1]))
        family = version.rpartition("_")[0]
        newest = max(
            (v for v in provider.defines if v.startswith(f"{family}_")), key=_numbers, default="none"
        )
        if family == "GLIBC" and "transformer_engine" in user.path.name:
            fix = "Build TransformerEngine on this host: `rocm-jax-install te --force-source`."
        elif family == "GLIBC":
            fix = "glibc cannot be side-loaded: install from a node as old as this one, or use a newer one."
        elif family in ("GLIBCXX", "CXXABI"):
            fix = (
                "Put a newer libstdc++.so.6 first in LD_LIBRARY_PATH. Update conda's, if the path is conda's."
            )
        else:
            fix = "Take the older copy off the path, or restore the release with `rocm-jax-install all`."
        how = process.found_by[provider.soname]
        yield Finding(
            "error",
            f"{provider.soname} is too old: {user.path.name} needs {version}",
            fix,
            evidence=(f"{provider.path}, found through {how}, goes up to {newest}",),
        )


def _foreign(process: Process, roots: Sequence[Path], remedy: str) -> Iterator[Finding]:
    by_source: dict[tuple[str, str], list[str]] = {}
    for name, library in process.loaded.items():
        if system.is_rocm_library(name) and not any(map(library.path.resolve().is_relative_to, roots)):
            source = (os.path.normpath(library.path.parent), process.found_by[name])
            by_source.setdefault(source, []).append(name)
    for (folder, how), names in by_source.items():
        if how.startswith("LD_"):
            fix = f"Take it out of {how} (unload the site's ROCm module), and source env.sh last."
        else:
            fix = f"This environment's own copy is absent or off the path. {remedy}"
        yield Finding(
            "error",
            f"{listed(names, 3)} would come from another ROCm",
            fix,
            evidence=(f"{folder}, found through {how}",),
        )


def check_toolchain(rocm: Path, env: Mapping[str, str], remedy: str = REINSTALL) -> Iterator[Finding]:
    """What is opened by name at run time. PyPI's plugins carry a linker and bitcode, so those only warn."""
    if not (rocm / "lib/libhsa-runtime64.so").exists():
        evidence = (f"{rocm}/lib/libhsa-runtime64.so does not exist",)
        yield Finding("error", "RCCL would not find the ROCm runtime", remedy, evidence=evidence)
    if not shutil.which("ld.lld", path=f"{rocm}/llvm/bin:{rocm}/lib/llvm/bin"):
        evidence = (f"{rocm}/llvm/bin has no ld.lld that runs",)
        yield Finding("warning", "hipcc would not find ROCm's linker", remedy, evidence=evidence)
    bitcode = Path(env.get("HIP_DEVICE_LIB_PATH") or rocm / "lib/llvm/amdgcn/bitcode")
    if not (bitcode / "ocml.bc").exists():
        evidence = (f"{bitcode} has no ocml.bc",)
        yield Finding("warning", "hipcc would not find ROCm's device bitcode", remedy, evidence=evidence)
