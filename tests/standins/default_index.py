"""The stand-in for PyPI: tiny fakes, impostors of AMD's names, and real build tools."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

from .archives import make_sdist, make_wheel, module_name, project_of, tree
from .releases import RELEASES

# One pip call cannot fetch two versions of a project.
REAL_WHEELS = (
    "setuptools==82.0.1 wheel==0.46.3 packaging==26.1 pip hatchling hatch-requirements-txt editables",
    "setuptools==80.10.2 wheel==0.46.2 packaging==25.0",
    "setuptools==69.5.1 wheel==0.45.1",
)

# Oldest first. MaxText's floors name the oldest version of each of these.
FLOORS = {
    "absl-py": "2.3.1 2.4.0",
    "aiohttp": "3.13.3 3.14.4",
    "black": "25.12.0 26.3.1 26.10.1",
    "cryptography": "46.0.5 50.0.0",
    "dataclasses": "0.6",
    "dataclasses-json": "0.6.7",
    "filelock": "3.25.0 4.2.4",
    "grain": "0.2.16 0.2.17",
    "httplib2": "0.31.2 0.32.0",
    "importlib-metadata": "8.7.1 9.0.0",
    "ml-dtypes": "0.5.4",
    "msgpack": "1.1.2 1.2.1 1.2.3",
    "nltk": "3.9.2 3.10.3 3.10.4",
    "numpy": "2.0.2 2.4.0",
    "oauthlib": "3.3.1 4.0.0 4.0.1",
    "pillow": "12.1.1 12.3.0 13.0.0",
    "pyasn1": "0.6.2 0.6.4 0.6.5",
    "pydantic": "2.12.5 2.13.4",
    "pyyaml": "6.0.3",
    "starlette": "0.52.1 1.3.1",
    "urllib3": "2.6.3 2.8.0",
    "virtualenv": "20.36.1 21.7.13 21.14.13",
}
OTHERS = {
    "amdsmi": "7.0.2",
    "flydsl": "0.3.4.1",
    "gast": "0.7.0",
    "keras": "3.13.2 3.15.0",
    "libtpu": "0.0.40",
    "loguru": "0.3.0 0.7.3",
    "pre-commit": "4.5.1",
    "pybind11": "3.0.4",
    "scipy": "1.16.0 1.17.1 1.18.1",
    "seqio": "0.0.20",
    "tensorflow-datasets": "4.9.9",
    "pandas": "3.0.3",
    "psutil": "7.2.2",
    "setuptools-scm": "9.0.0",
    "uv": "0.13.15",
    "wandb": "0.25.0",
}
REQUIRES = {
    "grain": ["absl-py", "numpy"],
    "pre-commit": ["virtualenv>=20.10.0", "pyyaml"],
    "scipy": ["numpy"],
    "seqio": ["jax", "jaxlib", "tensorflow-text", "tensorflow-datasets"],
    "tensorflow-datasets": ["promise", "absl-py"],
    "virtualenv": ["filelock"],
    "wandb": ["packaging", "pydantic<3", "pyyaml"],
}
MODULES = {"absl-py": "absl", "pillow": "PIL", "pyyaml": "yaml"}
IMPOSTORS = {
    "rocm": "rocm_sdk",
    "rocm-sdk-core": "_rocm_sdk_core",
    "transformer-engine": "transformer_engine",
    "transformer-engine-rocm7": "transformer_engine",
}


def download_real_wheels(folder):
    command = [sys.executable, "-m", "pip", "download", "--quiet", "--dest", folder]
    command += ["--only-binary=:all:", "--python-version=3.12"]

    def download(names):
        result = subprocess.run([*command, *names.split()], capture_output=True, text=True)
        if result.returncode:
            raise RuntimeError(f"pip could not download {names}:\n{result.stderr}")

    with ThreadPoolExecutor() as pool:
        list(pool.map(download, REAL_WHEELS))


def versioned(module, version, body=""):
    return {f"{module}/__init__.py": f'{body}__version__ = "{version}"\n'}


def tensorflow_wheel(name, version, origin, tag="cp312-cp312-manylinux_2_27_x86_64"):
    files = tree("tensorflow", VERSION=version, ORIGIN=origin)
    return make_wheel(
        name, version, files, ["absl-py", "gast", "keras>=3.10.0", "numpy", "packaging"], tag=tag
    )


def jax_family():
    for version in sorted({release.jax for release in RELEASES}):
        requires = [f"jaxlib<={version},>={version}", "ml_dtypes>=0.5.0", "numpy>=2.0", "scipy>=1.14"]
        yield make_wheel("jax", version, tree("jax", VERSION=version), requires)
        files = tree("jaxlib") | versioned("jaxlib", version)
        discovery = files.pop("discovery.py")
        if version not in ("0.10.0", "0.11.0"):
            extension = '_PLUGIN_MODULE_NAMES["rocm"] += _discovered_rocm_plugin_module_names()\n'
            files["jaxlib/plugin_support.py"] += f"\n\n{discovery}\n\n{extension}"
        yield make_wheel("jaxlib", version, files, requires[1:], tag="cp312-cp312-manylinux_2_27_x86_64")
    for version in sorted({"0.12.7", *(release.flax for release in RELEASES)}):
        files = versioned("flax", version, "import jax\n") | {"flaxlib_src/Cargo.lock": ""}
        yield make_wheel("flax", version, files, ["jax>=0.8.1", "msgpack", "numpy", "pyyaml"])


def packages():
    for name, versions in (FLOORS | OTHERS).items():
        for version in versions.split():
            files = versioned(MODULES.get(name, module_name(name)), version)
            yield make_wheel(name, version, files, REQUIRES.get(name, ()))
    yield from jax_family()
    for minor in 20, 21:
        yield tensorflow_wheel("tensorflow", f"2.{minor}.0", "stock")
        yield tensorflow_wheel("tensorflow-cpu", f"2.{minor}.0", "stock-cpu")
        files = tree("tensorflow_text", VERSION=f"2.{minor}.1")
        yield make_wheel(
            "tensorflow-text", f"2.{minor}.1", files, [f"tensorflow>=2.{minor}.0,<2.{minor + 1}"]
        )
    for name, version, banner in ("cmake", "3.31.6", "cmake version 3.31.6"), ("ninja", "1.11.1.3", "1.11.1"):
        files = versioned(name, version, f"def main():\n    print({banner!r})\n")
        yield make_wheel(name, version, files, scripts={name: f"{name}:main"})
    yield make_sdist("promise", "2.3", project_of(make_wheel("promise", "2.3")))
    for name, module in IMPOSTORS.items():
        yield make_wheel(name, "99.0.0", {f"{module}/__init__.py": f'raise ImportError("impostor {name}")\n'})
