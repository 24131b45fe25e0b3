"""Finds the native core by its distribution's name, and refuses a mix of installs."""

import ctypes
import os
from importlib import metadata
from pathlib import Path

import importlib_metadata  # noqa: F401
import pydantic  # noqa: F401

PACKAGE = Path(__file__).parent.parent


def installed_version(name):
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None


def library_folder():
    te_core_packages = ["transformer-engine-rocm7", "transformer-engine-rocm10"]
    cores = [version for name in te_core_packages if (version := installed_version(name))]
    extension = installed_version("transformer-engine-rocm-jax")
    whole = installed_version("transformer-engine")
    if (PACKAGE / "libtransformer_engine.so").exists():
        if cores or extension:
            raise RuntimeError("Transformer Engine was built from source, but its wheels are installed too")
        return PACKAGE
    if len(cores) != 1:
        raise RuntimeError(f"Expected one Transformer Engine core package of {te_core_packages}")
    if {extension, whole} - {None, *cores}:
        raise RuntimeError(f"Transformer Engine package version mismatch: {cores[0]}, {extension}, {whole}")
    return PACKAGE / "wheel_lib"


LIBRARIES = library_folder()
core = ctypes.CDLL(str(LIBRARIES / "libtransformer_engine.so"))

# From 2.18 the stand-in also opens comgr by its path in ROCm, so that a second copy of it aborts.
_comgr = Path(os.environ.get("ROCM_PATH", "/opt/rocm"), "lib/libamd_comgr.so.3")
if int("@MINOR@") >= 18 and _comgr.exists():
    ctypes.CDLL(str(_comgr))
