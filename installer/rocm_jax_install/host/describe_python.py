"""Run by a candidate interpreter, of any version: prints what it is and what it loads.

Every run waits for this, so it does without json and ssl, whose imports would double its time.
"""

import os
import sys
import sysconfig

try:
    import ctypes

    ctypes.CDLL("libstdc++.so.6")
    import _ssl  # noqa: F401 - maps the libraries that a module's Python may keep off the default path
except (ImportError, OSError):
    pass

try:
    glibc = (os.confstr("CS_GNU_LIBC_VERSION") or "0").split()[-1]
except (ValueError, OSError):
    glibc = "0"

with open("/proc/self/maps") as maps:
    libraries = sorted({line.split(None, 5)[-1].strip() for line in maps if ".so" in line})

facts = {
    "path": os.path.realpath(getattr(sys, "_base_executable", sys.executable)),
    "version": ".".join(map(str, sys.version_info[:3])),
    "cpython": sys.implementation.name == "cpython" and "t" not in sys.abiflags,
    "machine": os.uname().machine,
    "glibc": glibc,
    "has_headers": os.path.exists(os.path.join(sysconfig.get_path("include"), "Python.h")),
    "has_ensurepip": os.path.isdir(os.path.join(sysconfig.get_path("stdlib"), "ensurepip")),
    "libraries": libraries,
}
print(ascii(facts))
