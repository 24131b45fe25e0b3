"""A ROCm that the site has installed: its version, where its parts lie, and whether it has changed."""

import os
import re
import shlex
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from rocm_jax_install.base import files
from rocm_jax_install.host.system import is_rocm_library
from rocm_jax_install.manifests.record import Installed

DEFAULT_PLACE = "/opt/rocm"
_LIBRARY_FOLDERS = ("lib", "lib64", f"lib/{os.uname().machine}-linux-gnu")
_HIP_RUNTIME = "libamdhip64.so.*"
# AMD's, TheRock's and Debian's. Of several LLVMs, the newest serves.
_BITCODE = (
    "amdgcn/bitcode",
    "lib/llvm/amdgcn/bitcode",
    "lib/llvm*/lib/clang/*/lib/amdgcn/bitcode",
    "lib/llvm*/lib/clang/*/amdgcn/bitcode",
)
# ROCm's own programs, headers and data, in a folder that it shares with other software.
_OWN_NAME = re.compile(r"hip|roc(?!k)|rccl|hsa|amd(_|-smi|clang|flang|gpu-arch|lld|llvm)|AMDDevice|miopen")
# RCCL opens it by this name, which Debian ships only with the headers.
_HSA_RUNTIME = "libhsa-runtime64.so"


@dataclass(frozen=True)
class SiteRocm:
    # With links resolved, so that pointing /opt/rocm elsewhere changes no running job.
    root: Path
    libraries: Path
    version: str

    @property
    def series(self) -> str:
        """7.2 for 7.2.4. A plugin fits one series."""
        return series_of(self.version)

    @property
    def is_shared(self) -> bool:
        """Whether other software lies in the same folders, as under /usr."""
        return self.root in (Path("/usr"), Path("/usr/local")) or not (self.root / ".info/version").exists()

    @cached_property
    def _library_files(self) -> list[Path]:
        names = sorted(filter(is_rocm_library, os.listdir(self.libraries)))
        return [self.libraries / name for name in names if (self.libraries / name).exists()]

    @property
    def build(self) -> str:
        """Tells AMD's build of a version from a distribution's."""
        return max(path.resolve().name for path in self.libraries.glob(_HIP_RUNTIME))

    @property
    def fingerprint(self) -> str:
        """Of the libraries' names and sizes. Their times may differ from node to node."""
        return files.key_of([(path.name, path.stat().st_size) for path in self._library_files])

    def settings(self) -> dict[str, str]:
        """What a record keeps of it."""
        return {"version": self.version, "folder": str(self.root), "libraries": self.fingerprint}

    def lacks_kernels(self, library: str, targets: Iterable[str]) -> list[str]:
        """The targets for which rocblas or hipblaslt lists no kernels. None, if it has no such list."""
        patterns = (f"{library}/library/TensileLibrary_lazy_*", f"{library}/*/library/TensileLibrary_lazy_*")
        lists = [path.name for pattern in patterns for path in self.libraries.glob(pattern)]
        return [target for target in targets if lists and not any(target in name for name in lists)]

    def in_amds_layout(self) -> dict[str, Path]:
        """Each place in AMD's layout, and the file or folder of this ROCm that belongs there."""
        if self.is_shared:
            places = self._own_files()
        else:
            places = {path.name: path for path in self.root.iterdir()} | {"lib": self.libraries}
        found = (_newest(self.root.glob(pattern)) for pattern in _BITCODE)
        if bitcode := next(filter(None, found), None):
            places.setdefault("amdgcn", bitcode.parent)
        compilers = [self.root / "llvm", self.root / "lib/llvm"]
        if bitcode:
            compilers += [folder for folder in bitcode.parents if folder.name.startswith("llvm")]
        if llvm := next((folder for folder in compilers if (folder / "bin").is_dir()), None):
            places.setdefault("llvm", llvm)
        return {place: path for place, path in places.items() if os.path.exists(path)}

    def _own_files(self) -> dict[str, Path]:
        places = {f"lib/{path.name}": path for path in self._library_files}
        if runtime := places.get(f"lib/{_HSA_RUNTIME}.1"):
            places.setdefault(f"lib/{_HSA_RUNTIME}", runtime)
        folders = {name: self.root / name for name in ("bin", "include", "share")} | {"lib": self.libraries}
        # CMake's files find ROCm by counting folders upwards. Under /usr, CMake needs no help.
        if self.libraries == self.root / "lib":
            folders["lib/cmake"] = self.libraries / "cmake"
        for name, folder in folders.items():
            for path in folder.glob("*"):
                if _OWN_NAME.match(path.name):
                    places[f"{name}/{path.name}"] = path
        return places


def series_of(version: str) -> str:
    return ".".join(version.split(".")[:2])


def _newest(paths: Iterable[Path]) -> Path | None:
    return max(paths, key=lambda path: list(map(int, re.findall(r"\d+", str(path)))), default=None)


def _read(path: Path) -> str:
    return path.read_text("utf-8-sig", errors="replace") if path.is_file() else ""


def _version(root: Path, libraries: Path) -> str | None:
    if stated := re.match(r"\s*(\d+\.\d+(\.\d+)?)", _read(root / ".info/version")):
        return stated[1]
    # Debian has no such file. 70204 in this library's name is 7.2.4.
    core = _newest(libraries.glob("librocm-core.so.*.*.*"))
    if core and (number := core.suffix[1:]).isdecimal() and len(number) >= 5:
        return f"{int(number[:-4])}.{int(number[-4:-2])}.{int(number[-2:])}"
    hip = dict(re.findall(r"HIP_VERSION_(MAJOR|MINOR)=(\d+)", _read(root / "share/hip/version")))
    return f"{hip['MAJOR']}.{hip['MINOR']}" if len(hip) == 2 else None


def find(place: str) -> SiteRocm | None:
    """None unless the folder has a HIP runtime and says which version it is."""
    root = Path(os.path.realpath(place))
    try:
        # A folder that only links to the parts of a ROCm stands for that ROCm.
        if ((root / "lib").resolve().parent / ".info/version").exists():
            root = (root / "lib").resolve().parent
        for libraries in (root / name for name in _LIBRARY_FOLDERS):
            has_runtime = any(path.exists() for path in libraries.glob(_HIP_RUNTIME))
            if has_runtime and (version := _version(root, libraries)):
                return SiteRocm(root, libraries, version)
    except PermissionError:
        pass
    return None


def on_this_host(env: Mapping[str, str]) -> list[SiteRocm]:
    """Those in the usual places, to offer in a message."""
    places = [env.get("ROCM_PATH"), *sorted(map(str, Path("/opt").glob("rocm*"))), "/usr"]
    found = (find(place) for place in places if place)
    return list({each.root: each for each in found if each}.values())


def of_record(record: Installed) -> SiteRocm | None:
    """What is now in the folder that a generation runs on."""
    state = record.stages.get("rocm")
    return find(state.settings["folder"]) if record.choices.rocm and state else None


@dataclass(frozen=True)
class Change:
    message: str
    # Whether the generation's plugin can no longer load.
    breaks_it: bool


def repair(record: Installed) -> str:
    """The command that makes a generation for the ROCm that is there now."""
    return f"rocm-jax-install {'manifest' if record.partial else 'all'} --prefix {shlex.quote(record.prefix)}"


def change_since(record: Installed) -> Change | None:
    """How the site's ROCm differs, on this host, from the one that a generation was made on."""
    state = record.stages.get("rocm")
    if not (record.choices.rocm and state):
        return None
    folder, version = state.settings["folder"], state.settings["version"]
    now = of_record(record)
    if now is None:
        return Change(f"The site's ROCm {version} is no longer in {folder} on this host", True)
    if now.version != version:
        message = f"The site's ROCm in {folder} has changed from {version} to {now.version}"
        return Change(message, now.series != series_of(version))
    if now.fingerprint != state.settings["libraries"]:
        return Change(f"Libraries of the site's ROCm {version} in {folder} have changed", False)
    named = find(record.choices.rocm)
    if named and named.root != now.root:
        message = f"{record.choices.rocm} now leads to ROCm {named.version} in {named.root}"
        return Change(f"{message}, while this environment keeps to {version} in {folder}", False)
    return None


def real_folders(rocm: Path) -> list[Path]:
    """Where the libraries of a generation's `rocm` really lie, as that may be made of links."""
    linked = [path.resolve().parent for path in rocm.glob("lib/lib*.so*") if path.is_symlink()]
    folders = {rocm.resolve(), (rocm / "lib").resolve(), (rocm / "llvm").resolve(), *linked}
    return sorted(folder for folder in folders if folders.isdisjoint(folder.parents))
