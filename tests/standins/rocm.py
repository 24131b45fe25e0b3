"""ROCm itself: TheRock's tarballs, and the `rocm-sdk` wheels."""

import json
import posixpath
import random

from .archives import Hardlink, Symlink, make_sdist, make_tarball, make_wheel, project_of, tree, under

TARBALL = "https://repo.amd.com/rocm/tarball-multi-arch/therock-dist-linux-{family}-7.14.0.tar.gz"
ARCHES = ("gfx942", "gfx950")
FAMILIES = {"multiarch": ARCHES, "gfx94X-dcgpu": ("gfx942",), "gfx950-dcgpu": ("gfx950",)}
COMPILERS = ("amdclang", "amdclang++", "amdclang-cl", "amdclang-cpp", "amdflang", "amdlld")
PADDING_BYTES = 3_000_000
PLATFORM = "py3-none-linux_x86_64"


def core_files(version, libraries):
    return tree("rocm", VERSION=version) | {
        ".info/version": version.split("a")[0] + "\n",
        "share/therock/therock_manifest.json": json.dumps({"rocm_version": version}),
        "lib/cmake/hip/hip-config.cmake": "",
        "lib/pkgconfig/libhsakmt.pc": "",
        "lib/llvm/amdgcn/bitcode/ocml.bc": "BC",
        "lib/rocm_sysdeps/lib/librocm_sysdeps_numa.so.1": libraries.numa,
        "lib/libhsa-runtime64.so.1": libraries.hsa,
        "lib/libamd_comgr.so.3": libraries.comgr,
        "lib/libamdhip64.so.7": libraries.hip,
        "libexec/rocm-core/README": "",
    }


def links():
    targets = {
        "llvm": "lib/llvm",
        "amdgcn": "lib/llvm/amdgcn",
        "lib/llvm/bin/ld.lld": "lld",
        "lib/libamdhip64.so": "libamdhip64.so.7",
        "lib/libhsa-runtime64.so": "libhsa-runtime64.so.1",
        "lib/librccl.so": "librccl.so.1",
    }
    targets |= {f"lib/llvm/bin/{name}": "amdllvm" for name in COMPILERS}
    targets |= {f"bin/{name}": f"../lib/llvm/bin/{name}" for name in (*COMPILERS, "amdllvm")}
    return {name: Symlink(target) for name, target in targets.items()}


def tarballs(libraries):
    for family, arches in FAMILIES.items():
        files = core_files("7.14.0", libraries) | links()
        files["lib/libamdhip64.so.7.14.0"] = files["lib/libamdhip64.so.7"]
        files["lib/libamdhip64.so.7"] = Symlink("libamdhip64.so.7.14.0")
        files["bin/hipcc.bin"] = Hardlink("bin/hipcc")
        # Padding precedes RCCL and the kernels, so half an archive holds a plausible but broken tree.
        files["share/padding.bin"] = random.Random(family).randbytes(PADDING_BYTES)
        files["lib/librccl.so.1.0"] = libraries.rccl
        files["lib/librccl.so.1"] = Symlink("librccl.so.1.0")
        files |= {f".kpack/blas_lib_{arch}.kpack": arch for arch in arches}
        yield TARBALL.format(family=family), make_tarball(files)


def from_devel(package, name):
    return posixpath.relpath(f"/{package}/{name}", posixpath.dirname(f"/_rocm_sdk_devel/{name}"))


def packages(release, libraries):
    version = release.rocm
    devel = {"__init__.py": ""} | links()
    for part, files in (
        ("core", core_files(version, libraries)),
        ("libraries", {"lib/librccl.so.1": libraries.rccl}),
    ):
        package = f"_rocm_sdk_{part}"
        devel |= {name: Symlink(from_devel(package, name)) for name in files}
        yield make_wheel(
            f"rocm-sdk-{part}", version, under(package, files | {"__init__.py": ""}), tag=PLATFORM
        )
    if release.comgr_is_copied:
        devel["lib/libamd_comgr.so.3"] = libraries.comgr
    files = {"__init__.py": "", "_devel.tar.xz": make_tarball(devel, "_rocm_sdk_devel/", "xz")}
    yield make_wheel("rocm-sdk-devel", version, under("rocm_sdk_devel", files), tag=PLATFORM)

    for arch in ARCHES:
        kernels = f".kpack/blas_lib_{arch}.kpack"
        listing = {"links": [{"relpath": kernels, "target": from_devel("_rocm_sdk_libraries", kernels)}]}
        files = under(
            "_rocm_sdk_libraries", {kernels: arch, f".devel_links/{arch}.json": json.dumps(listing)}
        )
        yield make_wheel(
            f"rocm-sdk-device-{arch}", version, files, [f"rocm-sdk-libraries=={version}"], tag=PLATFORM
        )

    extras = ("libraries", "devel", *(f"device-{arch}" for arch in ARCHES))
    requires = [f"rocm-sdk-core=={version}", *(f'rocm-sdk-{x}=={version}; extra == "{x}"' for x in extras)]
    scripts = {"rocm-sdk": "rocm_sdk.__main__:main"}
    wheel = make_wheel("rocm", version, tree("rocm_sdk", VERSION=version), requires, scripts)
    yield make_sdist("rocm", version, project_of(wheel))
    yield make_wheel("rocm-bootstrap", "0.3.0" if "a" in version else "0.1.0")
