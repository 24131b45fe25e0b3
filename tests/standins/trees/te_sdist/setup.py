import os
import sys
import sysconfig
from pathlib import Path

import jax  # noqa: F401
import pybind11  # noqa: F401
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

sys.path.insert(0, str(Path(__file__).parent))
from standin_build import begin, link_against_hip, require


class Compile(build_ext):
    def build_extension(self, extension):
        output = self.get_ext_fullpath(extension.name)
        begin("te_sdist", "build", output, sys.argv)
        require(
            Path(sysconfig.get_path("include"), "Python.h").exists(), "Python.h: No such file or directory"
        )
        link_against_hip(os.environ.get("CXX", "g++"), "kernels.c", output, '-DORIGIN="sdist"')


setup(
    name="transformer_engine_rocm_jax",
    version="@VERSION@",
    install_requires=["jax", "flax>=0.7.1", "@CORE@==@VERSION@"],
    packages=[],
    ext_modules=[Extension("transformer_engine.wheel_lib.transformer_engine_jax", ["kernels.c"])],
    cmdclass={"build_ext": Compile},
)
