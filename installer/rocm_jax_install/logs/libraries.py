"""Who provides a shared library that a log or a binary names: ROCm, or a package of the distribution."""

import re

_ROCM = re.compile(r"lib(amdhip|amd_|amdocl|hsa|hip|rccl|roc(?!ksdb)|MIOpen|migraphx|aqlprofile)")

# Library: (the package on Debian and Ubuntu, the package on RHEL and its rebuilds).
_PACKAGES = {
    "libatomic": ("libatomic1", "libatomic"),
    "libdrm": ("libdrm2", "libdrm"),
    "libdrm_amdgpu": ("libdrm-amdgpu1", "libdrm"),
    "libdw": ("libdw1", "elfutils-libs"),
    "libelf": ("libelf1", "elfutils-libelf"),
    "libgcc_s": ("libgcc-s1", "libgcc"),
    "libgfortran": ("libgfortran5", "libgfortran"),
    "libgomp": ("libgomp1", "libgomp"),
    "libhwloc": ("libhwloc15", "hwloc-libs"),
    "libibverbs": ("libibverbs1", "libibverbs"),
    "libnuma": ("libnuma1", "numactl-libs"),
    "libquadmath": ("libquadmath0", "libquadmath"),
    "librdmacm": ("librdmacm1", "librdmacm"),
    "libsqlite3": ("libsqlite3-0", "sqlite-libs"),
    "libstdc++": ("libstdc++6", "libstdc++"),
    "libtinfo": ("libtinfo6", "ncurses-libs"),
    "libxml2": ("libxml2", "libxml2"),
    "libz": ("zlib1g", "zlib"),
    "libzstd": ("libzstd1", "libzstd"),
}


def stem(library: str) -> str:
    """libnuma for /usr/lib/libnuma.so.1."""
    return library.rpartition("/")[2].partition(".so")[0]


def is_rocm_library(library: str) -> bool:
    return bool(_ROCM.match(stem(library)))


def how_to_install(library: str) -> str:
    if packages := _PACKAGES.get(stem(library)):
        return f"`apt-get install {packages[0]}` (Debian, Ubuntu) or `dnf install {packages[1]}` (RHEL)"
    return f"`apt-file search {library}` or `dnf provides '*/{library}'` names the package"
