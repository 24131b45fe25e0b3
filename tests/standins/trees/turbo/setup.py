import os
import shutil
import sys
from pathlib import Path

import jax  # noqa: F401
import pybind11  # noqa: F401
import setuptools_scm  # noqa: F401
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

sys.path.insert(0, str(Path(__file__).parent))
from standin_build import begin, link_against_hip, require, rocm_path

require(os.environ.get("PRIMUS_TURBO_FRAMEWORK") == "JAX", "No module named 'torch'")
require(
    Path("3rdparty/composable_kernel/CMakeLists.txt").exists(), "the submodule composable_kernel is missing"
)
require(shutil.which("ninja"), "Ninja is required to load C++ extensions")
targets = os.environ.get("GPU_ARCHS", "")
require(set(targets.split(";")) <= {"gfx942", "gfx950"}, f"unsupported GPU_ARCHS {targets!r}")


class Compile(build_ext):
    def build_extension(self, extension):
        output = self.get_ext_fullpath(extension.name)
        begin("turbo", "build", output, sys.argv)
        link_against_hip(rocm_path() / "bin/hipcc", "kernels.c", output, f'-DORIGIN="source {targets}"')


setup(
    name="primus_turbo",
    version=os.environ.get("SETUPTOOLS_SCM_PRETEND_VERSION", "0.0.0.dev0"),
    packages=["primus_turbo", "primus_turbo.jax"],
    # No index here has these two, and nothing that we use imports them.
    install_requires=["scipy", "triton>=3.7.0", "flydsl==0.2.4"],
    extras_require={"jax": ["jax"]},
    ext_modules=[Extension("primus_turbo.jax._C", ["kernels.c"])],
    cmdclass={"build_ext": Compile},
)
