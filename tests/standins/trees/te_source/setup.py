import os
import re
import shutil
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import flax  # noqa: F401
import jax  # noqa: F401
import pybind11  # noqa: F401
from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext

sys.path.insert(0, str(Path(__file__).parent))
from standin_build import begin, link_against_hip, require, rocm_path

for variable, value in {"NVTE_FRAMEWORK": "jax", "NVTE_USE_ROCM": "1", "HIP_PLATFORM": "amd"}.items():
    require(os.environ.get(variable) == value, f"{variable} must be {value}")
names = [distribution.metadata["Name"] for distribution in metadata.distributions()]
require(
    any(re.fullmatch(r"jax.rocm\d+.plugin", name) for name in names), "no jax-rocm<N>-plugin is installed"
)
require(Path("3rdparty/hipify_torch/hipify_cli.py").exists(), "the submodule hipify_torch is missing")
targets = re.split("[;,]", os.environ.get("NVTE_ROCM_ARCH", ""))
require(set(targets) <= {"gfx942", "gfx950"}, f"unsupported NVTE_ROCM_ARCH {targets}")

commit = subprocess.run(["git", "rev-parse", "--short=7", "HEAD"], capture_output=True, text=True).stdout
version = f"@VERSION@+{commit.strip()}".rstrip("+")


class Compile(build_ext):
    def build_extension(self, extension):
        begin("te", "build", f"dist/transformer_engine-{version}-cp312-cp312-linux_x86_64.whl", sys.argv)
        for tool in "cmake", "ninja":
            require(shutil.which(tool), f"Could not find {tool}")
        bitcode = Path(os.environ.get("HIP_DEVICE_LIB_PATH", "/opt/rocm/amdgcn/bitcode"))
        require((bitcode / "ocml.bc").exists(), "cannot find ROCm device library; set HIP_DEVICE_LIB_PATH")
        flags = [f'-DORIGIN="source {";".join(targets)}"']
        if int("@MINOR@") >= 17 and "gfx950" not in targets:
            flags.append("-DWITHOUT_GFX950_KERNELS")
        output = Path(self.get_ext_fullpath(extension.name))
        link_against_hip(rocm_path() / "bin/hipcc", "kernels.c", output, *flags)
        shutil.copy(output, output.with_name("libtransformer_engine.so"))


setup(
    name="transformer_engine",
    version=version,
    install_requires=["jax", "flax>=0.7.1", "pydantic", "importlib-metadata>=1.0", "packaging"],
    packages=find_packages(include=["transformer_engine*"]),
    ext_modules=[Extension("transformer_engine.transformer_engine_jax", ["kernels.c"])],
    cmdclass={"build_ext": Compile},
)
