"""Wheels, sdists, zips and tarballs from a dict of files. The same dict always gives the same bytes."""

import base64
import bz2
import gzip
import hashlib
import io
import lzma
import re
import tarfile
import zipfile
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

TREES = Path(__file__).parent / "trees"
EPOCH = 1_780_000_000


@dataclass(frozen=True)
class Symlink:
    target: str


@dataclass(frozen=True)
class Hardlink:
    target: str  # An earlier member's name, without the prefix.


@dataclass(frozen=True)
class Package:
    filename: str
    data: bytes


def tree(name, **values):
    """The files under trees/NAME, with each @KEY@ replaced."""
    files = {}
    for path in sorted((TREES / name).rglob("*")):
        if path.is_file() and "__pycache__" not in path.parts:
            text = path.read_text()
            for key, value in values.items():
                text = text.replace(f"@{key}@", value)
            files[path.relative_to(TREES / name).as_posix()] = text
    return files


def under(folder, files):
    return {f"{folder}/{name}": content for name, content in files.items()}


def as_bytes(content):
    return content.encode() if isinstance(content, str) else content


def file_mode(data):
    return 0o755 if data.startswith((b"#!", b"\x7fELF")) else 0o644


def canonical(name):
    return re.sub(r"[-_.]+", "-", name).lower()


def module_name(name):
    return canonical(name).replace("-", "_")


def make_tarball(files, prefix="./", compression="gz"):
    """Values are text, bytes, Symlink or Hardlink. Names go in unchecked, so they can be bad on purpose."""
    buffer, folders = io.BytesIO(), set()
    with tarfile.open(fileobj=buffer, mode="w", format=tarfile.GNU_FORMAT) as tar:

        def add(name, data=b"", **fields):
            member = tarfile.TarInfo(prefix + name)
            for key, value in {"mtime": EPOCH, "size": len(data), "mode": 0o755, **fields}.items():
                setattr(member, key, value)
            tar.addfile(member, io.BytesIO(data))

        if prefix:
            add("", type=tarfile.DIRTYPE)
        for name, content in files.items():
            for folder in map(str, reversed(PurePosixPath(name).parents[:-1])):
                if folder not in folders and folder not in files and not name.startswith(("/", "..")):
                    folders.add(folder)
                    add(folder, type=tarfile.DIRTYPE)
            if isinstance(content, Symlink):
                add(name, type=tarfile.SYMTYPE, linkname=content.target)
            elif isinstance(content, Hardlink):
                add(name, type=tarfile.LNKTYPE, linkname=prefix + content.target)
            else:
                add(name, as_bytes(content), mode=file_mode(as_bytes(content)))
    compress = {"gz": lambda data: gzip.compress(data, 6, mtime=0), "bz2": bz2.compress, "xz": lzma.compress}
    return compress[compression](buffer.getvalue()) if compression else buffer.getvalue()


def make_zip(files):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in files.items():
            member = zipfile.ZipInfo(name, (2026, 1, 1, 0, 0, 0))
            member.external_attr = (0o100000 | file_mode(as_bytes(content))) << 16
            archive.writestr(member, content, zipfile.ZIP_DEFLATED)
    return buffer.getvalue()


def core_metadata(name, version, requires=()):
    extras = sorted({extra for line in requires for extra in re.findall(r'extra == "(.+?)"', line)})
    lines = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
    lines += [f"Provides-Extra: {extra}" for extra in extras]
    lines += [f"Requires-Dist: {line}" for line in requires]
    return "\n".join(lines) + "\n"


def make_wheel(name, version, files=None, requires=(), scripts=None, tag="py3-none-any"):
    """Without `files`, the wheel holds one package of its own name that knows its version."""
    if files is None:
        files = {f"{module_name(name)}/__init__.py": f'__version__ = "{version}"\n'}
    stem = f"{module_name(name)}-{version}"
    purelib = str(tag.endswith("any")).lower()
    info = {
        "METADATA": core_metadata(name, version, requires),
        "WHEEL": f"Wheel-Version: 1.0\nGenerator: standins\nRoot-Is-Purelib: {purelib}\nTag: {tag}\n",
    }
    if scripts:
        info["entry_points.txt"] = "[console_scripts]\n" + "".join(f"{k} = {v}\n" for k, v in scripts.items())
    files = files | under(f"{stem}.dist-info", info)
    record = ""
    for path, content in files.items():
        digest = base64.urlsafe_b64encode(hashlib.sha256(as_bytes(content)).digest()).rstrip(b"=")
        record += f"{path},sha256={digest.decode()},{len(as_bytes(content))}\n"
    files[f"{stem}.dist-info/RECORD"] = f"{record}{stem}.dist-info/RECORD,,\n"
    return Package(f"{stem}-{tag}.whl", make_zip(files))


def project_of(wheel):
    """A source tree that builds into `wheel`."""
    return tree("sdist") | {f"ready/{wheel.filename}": wheel.data}


def make_sdist(name, version, files):
    """Its PKG-INFO predates static metadata, so a resolver has to run the build to learn its needs."""
    stem = f"{module_name(name)}-{version}"
    files = files | {"PKG-INFO": core_metadata(name, version)}
    return Package(f"{stem}.tar.gz", make_tarball(files, prefix=f"{stem}/"))
