"""The distribution, and the packages in which it ships each tool, header and library."""

import functools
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
    "libnuma.so.1": ("libnuma1", "numactl-libs", "libnuma1"),
    "libstdc++.so.6": ("libstdc++6", "libstdc++", "libstdc++6"),
    "infiniband/verbs.h": ("libibverbs-dev", "rdma-core-devel", "rdma-core-devel"),
}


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


@functools.cache
def distribution(root: str | None = None) -> Distribution:
    import distro

    found = distro.LinuxDistribution(
        include_lsb=False, include_uname=False, include_oslevel=False, root_dir=root
    )
    family = [found.id(), *found.like().split()]
    manager = next((_MANAGERS[name] for name in family if name in _MANAGERS), None)
    return Distribution(found.name(pretty=True) or "unknown", manager)
