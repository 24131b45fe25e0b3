"""Packs a generation for a machine with no network, and opens such a bundle.

A bundle is a plain tar file: bundle.json, its digest, and the part of a cache that the install needs.
"""

import contextlib
import hashlib
import io
import re
import tarfile
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from packaging.version import Version

from rocm_jax_install.base import console, files
from rocm_jax_install.base.console import Step
from rocm_jax_install.base.errors import BadInput, Failure, UnfitHost
from rocm_jax_install.base.text import MIB, format_size
from rocm_jax_install.building.build_context import BuildContext
from rocm_jax_install.building.services import Services
from rocm_jax_install.building.stage import RoutedStage, stages_of
from rocm_jax_install.building.target import Target
from rocm_jax_install.fetching import archive
from rocm_jax_install.host import gpus, interpreter
from rocm_jax_install.install import lookups
from rocm_jax_install.install.request import SOURCE_VARIABLES, Request, choose
from rocm_jax_install.manifests import loader
from rocm_jax_install.manifests.record import Installed, Stored, Versioned, read_stored
from rocm_jax_install.python import lock, site
from rocm_jax_install.stages.rocm import rocm_identity
from rocm_jax_install.state.prefix import Generation

_HEADER, _HEADER_DIGEST = "bundle.json", "bundle.json.sha256"
_LARGEST_HEADER = 32 * MIB
_CACHE_NAME = re.compile(r"files/[0-9a-f]{64}/[^/.][^/]*|notes/[\w-]+\.json")


class Member(Stored):
    sha256: str
    size: int


class Header(Versioned):
    record: Installed
    # The release's manifest and lock, by file name.
    manifest: dict[str, str]
    # The oldest host that can load everything in it.
    glibc: str
    python: str
    has_python: bool
    files: dict[str, Member]


def _oldest_glibc(target: Target, record: Installed, names: list[str]) -> str:
    floors = [
        target.release.host.glibc,
        *(each.settings.get("glibc", "0") for each in record.stages.values()),
    ]
    floors += [stage.description.glibc for stage in stages_of(target)]
    for name in names:
        minors = [int(minor) for minor in re.findall(r"manylinux_2_(\d+)", name)]
        floors += [f"2.{min(minors)}"] if minors else [record.host.glibc] if "-linux_" in name else []
    return max(floors, key=Version)


def _gather(work: BuildContext, record: Installed, step: Step) -> bool:
    """Collect the cache files that an offline install needs. Returns whether Python is among them."""
    target, tools = work.target, work.tools
    resolved = lock.read(work.generation.lock_path)
    archives = {each.name: each.url for each in record.packages if each.origin == "archive" and each.url}
    work.wheelhouse.gather(resolved.packages, archives, step)
    work.resolver.keep(resolved)
    for stage in stages_of(target):
        state = record.stages.get(stage.name)
        entry = tools.store.entry(state.entry) if state and state.entry else None
        if state and state.entry and not entry:
            raise Failure(f"The store entry of {stage.name} is gone", hint="`all` makes it again.")
        if stage.description.checkout:
            work.pristine_checkout(stage.description.checkout, step)
        if entry and not stage.compiles and "digest_source" in entry.facts:
            # It was only unpacked, and its download is far smaller.
            pinned = entry.facts["sha256"] if entry.facts["digest_source"] == "pinned" else None
            tools.downloader.fetch(entry.facts["url"], pinned, step)
        elif entry:
            work.publish(stage, entry)
    downloaded = Path(record.choices.python).is_relative_to(tools.prefix.pythons)
    if downloaded:
        lookups.keep_python(target.python.minor, tools)
    return downloaded


def create(request: Request, generation: Generation, tools: Services, output: Path) -> Header:
    record = generation.record()
    if record.verification.status == "failed":
        raise BadInput(f"Generation {generation.number} failed its verification, so it is not packed")
    manifest = loader.load(str(generation.manifest_path))
    if "MAXTEXT_DIR" in record.choices.variables:
        raise BadInput(
            "This environment uses your own MaxText checkout, which a bundle cannot pin",
            hint="Name your fork and commit in a manifest, and install with MAXTEXT_DIR set to nothing.",
        )
    target = choose(request, manifest, None, _as_baseline(record), {})
    if added := site.added_by_user(generation.site_packages, record):
        console.warn(f"Packages that you added are not packed: {', '.join(each.name for each in added)}")
    with tools.step("bundle", "gathering") as step:
        tools.cache.used.clear()
        has_python = _gather(BuildContext(target, tools, generation, jobs=1), record, step)
    paths = dict(sorted(tools.cache.used.items()))
    members = {
        name: Member(
            sha256=name.split("/")[1] if name.startswith("files/") else files.sha256_of(path),
            size=path.stat().st_size,
        )
        for name, path in paths.items()
    }
    header = Header(
        record=record,
        manifest=manifest.files(),
        glibc=_oldest_glibc(target, record, list(members)),
        python=target.python.minor,
        has_python=has_python,
        files=members,
    )
    with tools.step("bundle", f"writing {output}") as step:
        _write(header, paths, output, step)
    return header


def _write(header: Header, paths: Mapping[str, Path], output: Path, step: Step) -> None:
    text = header.model_dump_json(indent=2).encode()
    step.count(total=sum(member.size for member in header.files.values()))
    with files.atomic_file(output) as file, tarfile.open(fileobj=file, mode="w") as tar:
        tar.copybufsize = MIB  # type: ignore[attr-defined]
        for name, data in ((_HEADER, text), (_HEADER_DIGEST, hashlib.sha256(text).hexdigest().encode())):
            member = tarfile.TarInfo(name)
            member.size = len(data)
            tar.addfile(member, io.BytesIO(data))
        for name, path in paths.items():
            member = tarfile.TarInfo(name)
            member.size = header.files[name].size
            with path.open("rb") as source:
                tar.addfile(member, source)
            step.count(done=member.size)


def _as_baseline(record: Installed) -> Installed:
    """The manifest's own copy has AMD's variables applied already."""
    return record.model_copy(update={"choices": record.choices.model_copy(update={"variables": {}})})


@dataclass(frozen=True)
class Bundle:
    path: Path
    header: Header
    manifest: loader.Manifest

    def target(self, request: Request, active: Installed | None, environ: Mapping[str, str]) -> Target:
        """What the bundle holds, if this host can run it."""
        header, record = self.header, self.header.record
        if request.release or request.force or request.update or request.words != ("all",):
            raise BadInput(
                "--bundle installs what the bundle holds: give `all`, and no --release, --force or --update"
            )
        baseline = _as_baseline(record)
        here = active.choices if active else None
        local = {
            "python": here.python if here else "",
            "python_libraries": here.python_libraries if here else [],
            "link_packages": bool(here and here.link_packages),
            # Where the ROCm lay on the machine that packed it is only a last guess.
            "rocm": (here and here.rocm) or (None if environ.get("ROCM_PATH") else record.choices.rocm),
        }
        baseline = baseline.model_copy(update={"choices": baseline.choices.model_copy(update=local)})
        ignored = {*SOURCE_VARIABLES, "MAXTEXT_DIR", "PYTORCH_ROCM_ARCH"}
        environ = {name: value for name, value in environ.items() if name not in ignored}
        host = self.manifest.release.host.model_copy(update={"python": header.python})
        looked_for = replace(self.manifest, release=self.manifest.release.model_copy(update={"host": host}))
        chosen = choose(replace(request, words=(), arch=None), looked_for, None, baseline, environ)
        versions = {package.name: package.version for package in record.packages}
        target = replace(chosen, manifest=self.manifest, versions=versions)
        own_python = not (
            request.python
            or environ.get("PRIMUS_PYTHON")
            or interpreter.downloaded(request.prefix.pythons, header.python)
        )
        if header.has_python and own_python:
            target = replace(target, python=replace(target.python, path=None, has_headers=True))
        if misfits := list(self._misfits(target, request, environ)):
            raise UnfitHost(f"{self.path} does not fit this host", details=[f"- {each}" for each in misfits])
        return target

    def _misfits(self, target: Target, request: Request, environ: Mapping[str, str]) -> Iterator[str]:
        header, python, arch = self.header, target.python, self.header.record.arch
        if Version(python.glibc) < Version(header.glibc):
            yield f"it needs glibc {header.glibc}, and this host has {python.glibc}"
        else:
            for stage in (each for each in stages_of(target) if isinstance(each, RoutedStage)):
                packed, here = (
                    stage.recorded_route(header.record.stages[stage.name]),
                    target.routes[stage.name],
                )
                if packed and packed.code != here.code:
                    yield f"its {type(stage).__name__} cannot load here: {here.reason}"
        if target.site_rocm:
            yield from self._built_for_another_rocm(target)
        if python.minor != header.python or (python.path is None and not header.has_python):
            yield f"it needs a Python {header.python}, which it does not bring; name one with --python"
        wanted = {gpu.arch for gpu in gpus.detect(environ)} if arch and not request.arch else set()
        wanted |= (
            set(gpus.parse_targets(request.arch, target.release.host.targets, "--arch"))
            if request.arch
            else set()
        )
        if not wanted <= set(arch):
            yield f"it was built for {', '.join(arch)}, not for {', '.join(sorted(wanted - set(arch)))}"

    def _built_for_another_rocm(self, target: Target) -> Iterator[str]:
        here = rocm_identity(target)
        for name, state in self.header.record.stages.items():
            if (there := state.settings.get("rocm") or state.settings.get("rocm is", here)) != here:
                yield f"its {name} was built against ROCm {there}, and this host has {here}"

    def unpack(self, tools: Services) -> None:
        """Move its files into the prefix's cache, and only once every digest holds."""
        cache = tools.cache
        folder = files.temporary_name(cache.folder(root=cache.own) / "bundle")
        try:
            with tools.step("bundle", "unpacking and checking") as step:
                try:
                    archive.unpack(step.counting(self.path), folder, str(self.path))
                except archive.BadArchive as refusal:
                    raise _damaged(self.path, refusal.cause) from None
                for name, member in self.header.files.items():
                    if not (folder / name).is_file() or files.sha256_of(folder / name) != member.sha256:
                        raise _damaged(self.path, f"{name} does not match its digest")
                for name, member in self.header.files.items():
                    if name.startswith("files/"):
                        cache.add(folder / name, member.sha256, Path(name).name, root=cache.own)
                    else:
                        (folder / name).replace(cache.folder("notes", root=cache.own) / Path(name).name)
        finally:
            files.remove(folder)


def _damaged(path: Path, cause: str) -> BadInput:
    return BadInput(
        f"The bundle {path} is damaged: {cause}", hint="Copy it again; nothing of it was installed."
    )


def _header_text(path: Path) -> bytes:
    texts = []
    try:
        with tarfile.open(path, "r:") as tar:
            for name in (_HEADER, _HEADER_DIGEST):
                member = tar.next()
                file = tar.extractfile(member) if member and member.isreg() and member.name == name else None
                if not (member and file) or member.size > _LARGEST_HEADER:
                    raise BadInput(f"{path} is not a bundle, or is damaged: it does not start with {name}")
                texts.append(file.read())
    except tarfile.TarError as error:
        raise BadInput(f"{path} is not a bundle, or is truncated or damaged: {error}") from None
    except OSError as error:
        raise BadInput(f"--bundle: cannot read {path}: {error.strerror}") from None
    if hashlib.sha256(texts[0]).hexdigest().encode() != texts[1]:
        raise _damaged(path, f"{_HEADER} does not match its digest")
    return texts[0]


@contextlib.contextmanager
def opened(path: Path) -> Iterator[Bundle]:
    """Reads the header only, so that a bundle that does not fit is refused at once."""
    with tempfile.TemporaryDirectory(prefix="rocm-jax-bundle-") as name:
        folder = Path(name)
        (folder / _HEADER).write_bytes(_header_text(path))
        try:
            header = read_stored(Header, folder / _HEADER)
        except BadInput as problem:
            problem.summary = problem.summary.replace(str(folder / _HEADER), f"The bundle {path}")
            raise
        odd = [name for name in header.files if not _CACHE_NAME.fullmatch(name)]
        if odd := odd + sorted(header.manifest.keys() - {loader.OWN_COPY, loader.OWN_LOCK}):
            raise _damaged(path, f"{odd[0]!r} does not belong in a bundle")
        size, needed = path.stat().st_size, sum(member.size for member in header.files.values())
        if size < needed:
            raise _damaged(path, f"it is truncated, to {format_size(size)} of {format_size(needed)}")
        for file_name, text in header.manifest.items():
            (folder / file_name).write_text(text)
        yield Bundle(path, header, loader.load(str(folder / loader.OWN_COPY)))
