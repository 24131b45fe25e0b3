"""The distribution, and the packages in which it ships each tool, header and library."""

import functools
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

Manager = Literal["apt", "dnf", "zypper"]

_MANAGERS: dict[str, Manager] = {
    "debian": "apt",
    "ubuntu": "apt",
    "rhel": "dnf",
    "fedora": "dnf",
    "centos": "dnf",
    "suse": "zypper",
    "sles": "zypper",
    "opensuse": "zypper",
}
# For apt, dnf and zypper. Anything else is in a package of its own name.
_PACKAGES = {
    "g++": ("g++", "gcc-c++", "gcc-c++"),
    "C++ headers": ("g++", "gcc-c++", "gcc-c++"),
    "getopt": ("util-linux", "util-linux", "util-linux"),
    "Python.h": ("python3.12-dev", "python3.12-devel", "python312-devel"),
    "ensurepip": ("python3.12-venv", "python3.12", "python312"),
    "lzma.h": ("liblzma-dev", "xz-devel", "xz-devel"),
    "nm": ("binutils", "binutils", "binutils"),
    "pkg-config": ("pkg-config", "pkgconf-pkg-config", "pkg-config"),
    "xxd": ("xxd", "vim-common", "vim"),
    "libatomic.so.1": ("libatomic1", "libatomic", "libatomic1"),
    "libdrm.so.2": ("libdrm2", "libdrm", "libdrm2"),
    "libdrm_amdgpu.so.1": ("libdrm-amdgpu1", "libdrm", "libdrm_amdgpu1"),
    "libdw.so.1": ("libdw1", "elfutils-libs", "libdw1"),
    "libelf.so.1": ("libelf1", "elfutils-libelf", "libelf1"),
    "libgfortran.so.5": ("libgfortran5", "libgfortran", "libgfortran5"),
    "libgomp.so.1": ("libgomp1", "libgomp", "libgomp1"),
    "libhwloc.so.15": ("libhwloc15", "hwloc-libs", "libhwloc15"),
    "libibverbs.so.1": ("libibverbs1", "libibverbs", "libibverbs1"),
    "libquadmath.so.0": ("libquadmath0", "libquadmath", "libquadmath0"),
    "librdmacm.so.1": ("librdmacm1", "librdmacm", "librdmacm1"),
    "libsqlite3.so.0": ("libsqlite3-0", "sqlite-libs", "libsqlite3-0"),
    "libz.so.1": ("zlib1g", "zlib", "libz1"),
    "libzstd.so.1": ("libzstd1", "libzstd", "libzstd1"),
    "libnuma.so.1": ("libnuma1", "numactl-libs", "libnuma1"),
    "libstdc++.so.6": ("libstdc++6", "libstdc++", "libstdc++6"),
    "infiniband/verbs.h": ("libibverbs-dev", "rdma-core-devel", "rdma-core-devel"),
}
_ROCM_LIBRARY = re.compile(r"lib(amdhip|amd_|amdocl|hsa|hip|rccl|roc(?!ksdb)|MIOpen|aqlprofile)")


def is_rocm_library(name: str) -> bool:
    return bool(_ROCM_LIBRARY.match(name))


def is_packaged(library: str) -> bool:
    """Whether `install_line` knows the package of this library."""
    return library in _PACKAGES


@dataclass(frozen=True)
class Distribution:
    name: str
    manager: Manager | None

    def install_line(self, missing: Iterable[str]) -> str:
        """One command for the administrator that brings all of these."""
        column = ("apt", "dnf", "zypper").index(self.manager or "apt")
        packages = " ".join(
            sorted({_PACKAGES[each][column] if each in _PACKAGES else each for each in missing})
        )
        if self.manager is None:
            return f"install this distribution's packages for (in Debian's names): {packages}"
        return f"sudo {self.manager} install -y {packages}"

    def how_to_get(self, library: str) -> str:
        if is_packaged(library):
            return f"`{self.install_line([library])}`"
        search = {"dnf": "dnf provides '*/{}'", "zypper": "zypper search --provides {}"}
        return f"`{search.get(self.manager or '', 'apt-file search {}').format(library)}` names its package"


@functools.cache
def distribution(root: str | None = None) -> Distribution:
    import distro

    found = distro.LinuxDistribution(
        include_lsb=False, include_uname=False, include_oslevel=False, root_dir=root
    )
    family = [found.id(), *found.like().split()]
    manager = next((_MANAGERS[name] for name in family if name in _MANAGERS), None)
    return Distribution(found.name(pretty=True) or "unknown", manager)
