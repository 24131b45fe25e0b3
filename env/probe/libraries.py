"""Which ROCm libraries this process has really loaded."""

import ctypes
import filecmp
import importlib
import os
import re
import sys
from collections import defaultdict
from contextlib import suppress
from functools import partial
from pathlib import Path

from .report import CheckResult, Report
from .spec import Spec

HIP = "libamdhip64"
RCCL = "librccl"
ROCM_LIBRARY = re.compile(r"lib(amdhip|amd_|hsa|hip|rccl|roc(?!ksdb)|MIOpen|LLVM)")


def check_libraries(spec: Spec, report: Report, when: str = "") -> None:
    if spec.rocm_roots:
        report.check(f"hip runtime{when}", partial(check_hip, spec))
    if spec.rocm_roots or spec.rccl:
        report.check(f"rccl{when}", partial(check_rccl, spec))
    if spec.rocm_roots:
        report.check(f"rocm libraries{when}", partial(check_others, spec))


def loader_error(library: Path) -> str | None:
    """Opens it lazily, as JAX does. ctypes would insist on every symbol."""
    libc = ctypes.CDLL(None)
    libc.dlopen.restype, libc.dlerror.restype = ctypes.c_void_p, ctypes.c_char_p
    # Looked up beforehand, as a lookup clears the error.
    last_error = libc.dlerror
    return None if libc.dlopen(os.fsencode(library), os.RTLD_LAZY) else os.fsdecode(last_error())


def plugin_files(pattern: str) -> list[Path]:
    return sorted(path for folder in sys.path if folder for path in Path(folder).glob(pattern))


def plugin_compilers() -> list[Path]:
    return plugin_files("jax_plugins/xla_rocm*/*.so")


def check_plugin(spec: Spec) -> CheckResult:
    """The extension that imports needs only HIP. JAX opens the rest later, and hides what fails."""
    compilers, kernels = plugin_compilers(), plugin_files("jax_rocm*_plugin/*.so")
    for library in compilers:
        importlib.import_module(f"jax_plugins.{library.parent.name}")
        if error := loader_error(library):
            # A login node may lack a system library that the GPU nodes have.
            is_certain = spec.compute or ROCM_LIBRARY.match(error)
            return CheckResult(
                "failed" if is_certain else "warning", f"{library.name} does not load: {error}"
            )
    # Training needs few of these: TheRock has no hipSPARSELt for gfx90a, and _sparse.so names it.
    if errors := [f"{each.name} does not load: {error}" for each in kernels if (error := loader_error(each))]:
        return CheckResult("warning", "; ".join(errors))
    return CheckResult("passed", f"the plugin's {len(compilers) + len(kernels)} libraries load")


def mapped_libraries() -> dict[str, list[Path]]:
    """The real paths of the mapped ROCm libraries, by name without the version."""
    rows = [line.split(maxsplit=5) for line in Path("/proc/self/maps").read_bytes().splitlines()]
    files = {os.fsdecode(row[5]).removesuffix(" (deleted)") for row in rows if len(row) == 6}
    libraries = defaultdict(list)
    for path in map(Path, sorted(files)):
        if ".so" in path.name and ROCM_LIBRARY.match(path.name):
            libraries[path.name.partition(".so")[0]].append(path.resolve())
    return dict(libraries)


def is_foreign(spec: Spec, path: Path) -> bool:
    return bool(spec.rocm_roots) and not any(path.is_relative_to(root) for root in spec.rocm_roots)


def check_origin(spec: Spec, title: str, paths: list[Path]) -> CheckResult:
    if foreign := [path for path in paths if is_foreign(spec, path)]:
        return CheckResult(
            "failed",
            f"{title} was loaded from {foreign[0]}, outside {' and '.join(map(str, spec.rocm_roots))}; "
            "look for another ROCm in LD_LIBRARY_PATH and LD_PRELOAD",
        )
    return CheckResult("passed", f"{title} is {paths[0]}")


def check_hip(spec: Spec) -> CheckResult:
    if paths := mapped_libraries().get(HIP):
        return check_origin(spec, "the HIP runtime", paths)
    return CheckResult("skipped", "nothing has loaded the HIP runtime")


def check_rccl(spec: Spec) -> CheckResult:
    if RCCL not in mapped_libraries():
        with suppress(OSError):
            ctypes.CDLL(f"{RCCL}.so.1")
    paths = mapped_libraries().get(RCCL)
    if not paths:
        return CheckResult("skipped", f"nothing has loaded RCCL, and {RCCL}.so.1 does not load by name")
    origin = check_origin(spec, "RCCL", paths)
    if spec.rccl is None or origin.status == "failed":
        return origin
    for path in paths:
        if not (path.samefile(spec.rccl) or filecmp.cmp(path, spec.rccl, shallow=False)):
            return CheckResult("failed", f"RCCL was loaded from {path}, which is not the rebuilt {spec.rccl}")
    return CheckResult("passed", f"RCCL is the rebuilt one, {paths[0]}")


def check_others(spec: Spec) -> CheckResult:
    """Only warns: a site may add a network plugin on purpose, and a wheel may bundle a library."""
    libraries = mapped_libraries()
    findings = []
    for name, paths in libraries.items():
        if len(paths) > 1:
            findings.append(f"{name} is mapped from {len(paths)} files: {' and '.join(map(str, paths))}")
        elif name not in (HIP, RCCL) and is_foreign(spec, paths[0]):
            findings.append(f"{paths[0]} is from outside this ROCm")
    if findings:
        return CheckResult("warning", "; ".join(findings))
    return CheckResult(
        "passed", "no other ROCm library is from elsewhere or mapped twice", {"libraries": len(libraries)}
    )
