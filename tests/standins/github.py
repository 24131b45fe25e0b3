"""The repositories, archives and release downloads that the stack is built from."""

import hashlib
import subprocess

from . import git
from .accelerated import build_support, te_python_files
from .archives import make_tarball, make_wheel, make_zip, project_of, tree, under
from .default_index import FLOORS, tensorflow_wheel, versioned
from .git import Submodule
from .releases import RELEASES

JETSTREAM = (
    "https://github.com/AI-Hypercomputer/JetStream/archive/29329e8e73820993f77cfc8efe34eb2a73f5de98.zip"
)
MLPERF_LOGGING = "https://github.com/mlcommons/logging/archive/38ab22670527888c8eb7825a4ece176fcc36a95d.zip"
BAZELISK = "https://github.com/bazelbuild/bazelisk/releases/download/{version}/bazelisk-linux-amd64"
UCX = "https://github.com/openucx/ucx/releases/download/v1.18.0/ucx-1.18.0.tar.gz"
OPENMPI = "https://download.open-mpi.org/release/open-mpi/v4.1/openmpi-4.1.6.tar.bz2"
LLVM_ARCHIVE = "https://github.com/llvm/llvm-project/archive/{commit}.tar.gz"
LLVM_PINS = "third_party/xla/third_party/llvm/workspace.bzl"
IGNORED = {".gitignore": "__pycache__/\n*.egg-info/\nbuild/\ndist/\n"}


def downloads():
    for url, name, module in (
        (JETSTREAM, "google-jetstream", "jetstream"),
        (MLPERF_LOGGING, "mlperf-logging", "mlperf_logging"),
    ):
        # No index offers the dependency: these install with --no-deps or not at all.
        wheel = make_wheel(name, "0.3.0", versioned(module, "0.3.0"), ["only-with-dependencies"])
        *_, project, _, commit = url.removesuffix(".zip").split("/")
        yield url, make_zip(under(f"{project}-{commit}", project_of(wheel)))
    for version in "v1.25.0", "v1.29.0":
        yield BAZELISK.format(version=version), tree("bazelisk", VERSION=version)["bazelisk.py"].encode()
    ucx = tree("ucx") | tree("autotools", DEPENDENCY="rocm", HEADER="hip/hip_runtime.h") | build_support()
    yield UCX, make_tarball(ucx, "ucx-1.18.0/")
    openmpi = tree("openmpi") | tree("autotools", DEPENDENCY="ucx", HEADER="ucp/api/ucp.h") | tree("build")
    for compression in "bz2", "gz":
        yield OPENMPI.removesuffix("bz2") + compression, make_tarball(openmpi, "openmpi-4.1.6/", compression)


def maxtext_files(release):
    floors = {name: versions.split()[0] for name, versions in FLOORS.items()}
    floors |= {
        "jax": release.jax,
        "jaxlib": release.jax,
        "flax": "0.12.7",
        "scipy": "1.17.1",
        "promise": "2.3",
    }
    floors |= {"setuptools": "82.0.1", "wheel": "0.46.3", "packaging": "26.1"}
    jetstream, mlperf = f"google-jetstream @ {JETSTREAM}\n", f"mlperf-logging @ {MLPERF_LOGGING}\n"
    if release.tensorflow_is_optional:
        pins = "tensorflow==2.20.0\ntensorflow-datasets\ntensorflow-text==2.20.1\nseqio\n"
        extras = {
            "pre_train_github_deps.txt": mlperf,
            "jetstream_github_deps.txt": jetstream,
            "tf_requirements.txt": pins,
        }
    else:
        extras = {"pre_train_github_deps.txt": jetstream + mlperf}
        floors |= {"tensorflow": "2.20.0", "tensorflow-text": "2.20.1", "tensorflow-datasets": "4.9.9"}
        floors |= {"seqio": "0.0.20", "keras": "3.13.2", "gast": "0.7.0"}
    lines = [f"{name}>={version}" for name, version in floors.items()]
    lines.append("libtpu>=0.0.40 ; platform_machine == 'x86_64' and sys_platform == 'linux'")
    lines.append("colorama>=0.4.6 ; sys_platform == 'win32'")
    requirements = "# Generated; do not edit.\n\n" + "\n".join(sorted(lines)) + "\n"
    return {
        **tree("maxtext"),
        **IGNORED,
        **under("src/dependencies/extra_deps", extras),
        "src/dependencies/requirements/generated_requirements/tpu-requirements.txt": requirements,
        "src/maxtext/__init__.py": f'__version__ = "0.2.3"\nRELEASE = "{release.name}"\n',
        "src/maxtext/configs/base.yml": "steps: 10\n",
        "README.md": f"MaxText for {release.name}\n",
    }


class GitHub:
    """Writes every repository into a world, and notes in `commits` the commit that each release pins."""

    def __init__(self, world):
        self.world = world
        self.commits = {}
        for write in (
            self.maxtext,
            self.primus,
            self.tensorflow,
            self.transformer_engine,
            self.rccl,
            self.rccl_ofi,
            self.turbo,
        ):
            write()

    def create(self, repo, branch):
        self.commits[repo] = {}
        git.create(self.world.repository(repo), branch)
        return self.world.repository(repo)

    def single(self, repo, branch, files, moved_on=True):
        """A repository in which every release pins the same commit."""
        repository = self.create(repo, branch)
        commit = git.commit(repository, branch, files)
        self.commits[repo] = {release.name: commit for release in RELEASES}
        if moved_on:
            git.commit(
                repository, branch, dict.fromkeys(files) | {"NEWER": "Not the pinned commit.\n"}, commit
            )
        return commit

    def maxtext(self):
        repository, commit = self.create("ROCm/maxtext", "main"), None
        for release in RELEASES:
            commit = git.commit(repository, f"release/{release.name}", maxtext_files(release), commit)
            self.commits["ROCm/maxtext"][release.name] = commit
        git.commit(repository, "main", {"NEWER": ""}, commit)

    def primus(self):
        repository = self.create("AMD-AGI/Primus", "main")
        files = tree("primus") | {"requirements-jax.txt": "loguru\nwandb\npre-commit\n"}
        commit = git.commit(repository, "main", files | {"RELEASE": "v26.5 without the MaxText API fix\n"})
        git.git(repository, "tag", "release/v26.5", commit)
        for release in RELEASES:
            config = "llama2_7B-pretrain.yaml" if release.name == "v26.5" else "llama2_7B-bf16-pretrain.yaml"
            files = {
                "RELEASE": release.name + "\n",
                "examples": None,
                **{
                    f"examples/maxtext/configs/{gpu}/{config}": "modules: {pre_trainer: {}}\n"
                    for gpu in ("MI300X", "MI355X")
                },
                "third_party/maxtext": Submodule("ROCm/maxtext", self.commits["ROCm/maxtext"][release.name]),
                "third_party/Megatron-LM": Submodule("NVIDIA/Megatron-LM", "1" * 40),  # Not served.
            }
            commit = git.commit(repository, f"release/{release.name}", files, commit)
            self.commits["AMD-AGI/Primus"][release.name] = commit
        git.commit(repository, "main", {"RELEASE": "main\n"}, commit)

    def tensorflow(self):
        commit = self.single("llvm/llvm-project", "main", {"llvm/CMakeLists.txt": "project(LLVM)\n"})
        tar = git.git(
            self.world.repository("llvm/llvm-project"), "archive", f"--prefix=llvm-project-{commit}/", commit
        )
        archive = subprocess.run(["gzip", "-cn"], input=tar, stdout=subprocess.PIPE, check=True).stdout
        self.world.publish(LLVM_ARCHIVE.format(commit=commit), archive)
        digest = hashlib.sha256(archive).hexdigest()
        wheel = tensorflow_wheel("tensorflow_cpu", "2.21.0", "source", "cp312-cp312-linux_x86_64")
        files = tree("build") | {
            ".bazelversion": "7.7.0\n",
            LLVM_PINS: f'def repo(name):\n    LLVM_COMMIT = "{commit}"\n    LLVM_SHA256 = "{digest}"\n'
            f'    # "https://comment.example/"\n    urls = tf_mirror_urls("{LLVM_ARCHIVE}")\n',
            f"tensorflow/tools/pip_package/{wheel.filename}": wheel.data,
        }
        self.single("ROCm/tensorflow-upstream", "upstream-v2.21.0", files, moved_on=False)

    def transformer_engine(self):
        hipify = Submodule(
            "ROCm/hipify_torch", self.single("ROCm/hipify_torch", "master", {"hipify_cli.py": ""})
        )
        repository, commit, by_version = self.create("ROCm/TransformerEngine", "dev"), None, {}
        for release in RELEASES:
            version = release.te_source
            if version not in by_version:
                files = tree("te_source", VERSION=version, MINOR=version.split(".")[1]) | build_support()
                files |= te_python_files(version) | IGNORED | {"3rdparty/hipify_torch": hipify}
                commit = by_version[version] = git.commit(repository, "dev", files, commit)
            self.commits["ROCm/TransformerEngine"][release.name] = by_version[version]
        git.commit(repository, "dev", {"setup.py": None}, commit)

    def rccl(self):
        rccl = (
            tree("rccl")
            | tree("build")
            | {"rccl.c": tree("c")["rccl.c"], "CMakeLists.txt": "project(rccl)\n"}
        )
        others = {f"projects/{name}/README.md": name for name in ("clr", "hip", "rocminfo")}
        self.single("ROCm/rocm-systems", "develop", under("projects/rccl", rccl) | others)

    def rccl_ofi(self):
        """Only for `releases --check`. The real one is built against real ROCm."""
        self.single("aws/aws-ofi-nccl", "master", {"configure.ac": ""})

    def turbo(self):
        kernels = self.single("ROCm/composable_kernel", "develop", {"CMakeLists.txt": "project(ck)\n"})
        files = {
            **tree("turbo"),
            **build_support(),
            **IGNORED,
            "primus_turbo/__init__.py": "",
            "primus_turbo/jax/__init__.py": "",
            "3rdparty/composable_kernel": Submodule("ROCm/composable_kernel", kernels),
        }
        self.single("AMD-AGI/Primus-Turbo", "feat/jax-grouped-gemm-flydsl-hipblaslt", files)
