"""What AMD builds on ROCm: the JAX plugin pair and TransformerEngine. Each comes with its index."""

from .archives import make_sdist, make_wheel, tree, under
from .native import runpath_of
from .releases import NIGHTLY_INDEXES

MANYLINUX = "manylinux_2_27_x86_64"
TE_LIBRARIES = "transformer_engine/wheel_lib"
NEWER_NIGHTLY = "2.22.0.dev0+rocm10.4.0a20261220.0000aaa"


def plugin_pair(release, libraries):
    sources, stem = tree("plugin"), f"jax_rocm{release.major}"
    lists_names = release.major == "7" or release.needs_plugin_names_fix
    loader = sources["pjrt_listing.py" if lists_names else "pjrt_deriving.py"]
    # As in the real pair, only this library needs RCCL, and nothing opens it before JAX looks for devices.
    compiler = libraries.on_hip(
        "plugin", "xla_rocm_plugin.so", runpath_of(release, "../.."), needs=["librccl.so.1"]
    )
    files = under(
        f"jax_plugins/xla_rocm{release.major}", {"__init__.py": loader, "xla_rocm_plugin.so": compiler}
    )
    yield release.plugin_index, make_wheel(f"{stem}_pjrt", release.plugin, files, tag=f"py3-none-{MANYLINUX}")

    extension = libraries.on_hip("kernels", "_extension.so", runpath_of(release, ".."))
    files = {
        f"{stem}_plugin/__init__.py": "",
        f"{stem}_plugin/rocm_plugin_extension.py": sources["rocm_plugin_extension.py"],
        f"{stem}_plugin/_extension.so": extension,
    }
    requires = [f"jax-rocm{release.major}-pjrt=={release.plugin}"]
    wheel = make_wheel(f"{stem}_plugin", release.plugin, files, requires, tag=f"cp312-cp312-{MANYLINUX}")
    yield release.plugin_index, wheel


def build_support():
    return tree("build") | {"kernels.c": tree("c")["kernels.c"]}


def te_python_files(version):
    return tree("te", VERSION=version, MINOR=version.split(".")[1])


def transformer_engine(release, libraries):
    core = f"transformer_engine_rocm{release.major}"
    library = libraries.on_hip("kernels", "libtransformer_engine.so", runpath_of(release, "../.."), "wheel")
    for version in (release.te, NEWER_NIGHTLY) if release.te_index in NIGHTLY_INDEXES else (release.te,):
        files = te_python_files(version) | {f"{TE_LIBRARIES}/libtransformer_engine.so": library}
        if release.te_forgets_rocm10:
            common = "transformer_engine/common/__init__.py"
            files[common] = files[common].replace(', "transformer-engine-rocm10"', "")
        requires = ["pydantic", "importlib-metadata>=1.0", "packaging"]
        wheel = make_wheel(core, version, files, requires, tag="py3-none-manylinux_2_28_x86_64")
        yield release.te_core_index, wheel
        if release.te_has_meta_package:
            yield release.te_core_index, make_wheel("transformer_engine", version, {})
        yield release.te_index, te_extension(release, version, core, library)


def te_extension(release, version, core, library):
    name = "transformer_engine_rocm_jax"
    if not release.te_extension_is_wheel:
        return make_sdist(name, version, tree("te_sdist", VERSION=version, CORE=core) | build_support())
    files = {f"{TE_LIBRARIES}/transformer_engine_jax.cpython-312-x86_64-linux-gnu.so": library}
    requires = ["jax", "flax>=0.7.1", f"{core}=={version}"]
    return make_wheel(name, version, files, requires, tag="cp312-cp312-linux_x86_64")
