"""Stand-ins for AMD's servers and repositories: real HTTP, git, compilers and loaders, tiny contents.

`World` holds the files, `Server` serves them and causes network faults, and `Control` steers the builds.
`trees/` has the code that runs inside those builds and in the installed environment.
"""

from .archives import Hardlink, Symlink, make_sdist, make_tarball, make_wheel, make_zip
from .control import Control, is_running
from .github import BAZELISK, JETSTREAM, LLVM_PINS, MLPERF_LOGGING, OPENMPI, UCX
from .proxy import Proxy, make_certificates
from .releases import DEFAULT_INDEX, RELEASES
from .rocm import TARBALL
from .server import Server
from .world import World

__all__ = [
    "BAZELISK",
    "DEFAULT_INDEX",
    "JETSTREAM",
    "LLVM_PINS",
    "MLPERF_LOGGING",
    "OPENMPI",
    "RELEASES",
    "TARBALL",
    "UCX",
    "Control",
    "Hardlink",
    "Proxy",
    "Server",
    "Symlink",
    "World",
    "is_running",
    "make_certificates",
    "make_sdist",
    "make_tarball",
    "make_wheel",
    "make_zip",
]
