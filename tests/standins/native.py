"""The prebuilt shared libraries, compiled with the host's gcc."""

import subprocess

from .archives import TREES


class Libraries:
    """Each holds its ROCm's version, so that a mix of two releases shows."""

    def __init__(self, folder, version):
        self.folder = folder
        folder.mkdir()
        (folder / "stamp.c").write_text(f'const char built_for[] = "{version}";\n')
        self.numa = self.compile("numa", "librocm_sysdeps_numa.so.1")
        self.hsa = self.compile("hsa", "libhsa-runtime64.so.1")
        self.comgr = self.compile("comgr", "libamd_comgr.so.3")
        hip_needs = ["librocm_sysdeps_numa.so.1", "libhsa-runtime64.so.1", "libamd_comgr.so.3"]
        self.hip = self.compile("hip", "libamdhip64.so.7", hip_needs, "$ORIGIN:$ORIGIN/rocm_sysdeps/lib")
        self.rccl = self.on_hip("rccl", "librccl.so.1", "$ORIGIN:$ORIGIN/../../_rocm_sdk_core/lib", "stock")

    def compile(self, source, soname, needs=(), runpath=None, origin=""):
        command = ["gcc", "-shared", "-fPIC", "-s", TREES / f"c/{source}.c", "stamp.c", "-o", soname, *needs]
        command += [f"-I{TREES}/rocm/include", f'-DORIGIN="{origin}"', f"-Wl,-soname,{soname}"]
        if runpath:
            command.append(f"-Wl,--enable-new-dtags,-rpath,{runpath}")
        subprocess.run(command, cwd=self.folder, check=True)
        return (self.folder / soname).read_bytes()

    def on_hip(self, source, soname, runpath, origin="", needs=()):
        return self.compile(source, soname, ["libamdhip64.so.7", *needs], runpath, origin)


def runpath_of(release, site_packages):
    """A prebuilt wheel's RUNPATH, given the way from its library up to site-packages."""
    packages = ("_rocm_sdk_core", "_rocm_sdk_libraries") if release.rocm_index else ()
    return ":".join(
        ["$ORIGIN", *(f"$ORIGIN/{site_packages}/{name}/lib" for name in packages), "/opt/rocm/lib"]
    )
