"""Chooses the release or environment that the host is checked against, and runs its preflight."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from rocm_jax_install.base import files
from rocm_jax_install.base.errors import UnfitHost
from rocm_jax_install.env import child_env
from rocm_jax_install.host import gpus, interpreter, preflight, resources, site_rocm
from rocm_jax_install.host.interpreter import Interpreter
from rocm_jax_install.host.preflight import Finding, Needs
from rocm_jax_install.host.site_rocm import SiteRocm
from rocm_jax_install.install.request import Request, load_manifest
from rocm_jax_install.manifests import loader
from rocm_jax_install.manifests.record import Installed
from rocm_jax_install.manifests.release import Release
from rocm_jax_install.state.prefix import Generation, Prefix

_NO_PREFIX = Prefix(Path("/nonexistent"))
_KERNEL_COMPILES = {"TransformerEngine's first attention call": Needs(("g++",), ("C++ headers",))}


@dataclass(frozen=True)
class Disk:
    use: str
    path: str
    file_system: str | None
    free_bytes: int


@dataclass(frozen=True)
class Subject:
    """An installed environment, or an install that is yet to be made."""

    release: Release
    # Whether the targets were named, so that this host need not have a GPU of its own.
    for_other_nodes: bool
    generation: Generation | None = None
    record: Installed | None = None
    python: Interpreter | None = None
    site_rocm: SiteRocm | None = None
    disks: list[Disk] = field(default_factory=list)
    preflight: list[Finding] = field(default_factory=list)


def find_subject(
    prefix: Prefix | None,
    release: str | None,
    arch: str | None,
    python: str | None,
    rocm: str | None,
    *,
    on_this_host: bool,
) -> Subject:
    """The prefix's active generation, unless there is none or another release or ROCm is named."""
    environ = child_env.user_variables()
    request = Request(prefix or _NO_PREFIX, ("all",), release, arch, python, rocm=rocm)
    generation = request.prefix.active()
    record = generation.record() if generation else None
    if generation and record and release in (None, record.release) and rocm in (None, record.choices.rocm):
        wanted = loader.load(str(generation.manifest_path)).release
    else:
        generation, record, wanted = None, None, load_manifest(request, record)[0].release
    if arch is not None and wanted.host.targets:
        gpus.parse_targets(arch, wanted.host.targets, "--arch")
    subject = Subject(wanted, bool(arch or environ.get("PYTORCH_ROCM_ARCH")), generation, record)
    if not on_this_host:
        return subject
    home = files.nearest_existing(prefix.path if prefix else Path(environ.get("HOME") or "/").absolute())
    scratch = files.nearest_existing(child_env.scratch_path(request.prefix, environ))
    disks = [
        Disk(use, str(path), resources.file_system_type(path), files.free_bytes(path))
        for use, path in (("prefix" if prefix else "home", home), ("scratch", scratch))
    ]
    subject = dataclasses.replace(subject, disks=disks)
    if not (generation and record):
        return _for_installing(request, subject, environ, home, scratch)
    found, findings = _for_running(generation, record, wanted, environ)
    return dataclasses.replace(
        subject, python=found, site_rocm=site_rocm.of_record(record), preflight=findings
    )


def _for_installing(
    request: Request, subject: Subject, environ: Mapping[str, str], home: Path, scratch: Path
) -> Subject:
    from rocm_jax_install.install.before_lock import make_plan

    targets = subject.release.host.targets
    if targets and not subject.for_other_nodes:
        # A missing or unsupported GPU is a finding of its own, and must not hide the rest.
        detected = [gpu.arch for gpu in gpus.from_kfd() if gpu.arch in targets]
        request = dataclasses.replace(request, arch=",".join(detected or targets[:1]))
    try:
        planned = make_plan(request, environ)
    except UnfitHost as problem:
        return dataclasses.replace(subject, preflight=[Finding("error", problem.summary, problem.hint)])
    python, needs = planned.target.python, planned.host_needs()
    env = child_env.clean(environ)
    findings = preflight.check_install(subject.release.host, python, needs, env, home, scratch)
    if python.path is None:
        fix = "An install downloads one from GitHub. If that is out of reach, name one with --python."
        findings.append(Finding("note", f"No Python {python.minor} was found", fix))
    return dataclasses.replace(subject, python=python, site_rocm=planned.target.site_rocm, preflight=findings)


def _for_running(
    generation: Generation, record: Installed, release: Release, environ: Mapping[str, str]
) -> tuple[Interpreter | None, list[Finding]]:
    env = child_env.prepend(child_env.clean(environ), "LD_LIBRARY_PATH", record.choices.python_libraries)
    if (python := interpreter.describe(generation.python, env)) is None:
        return None, []
    tools = preflight.check_tools(_KERNEL_COMPILES if "te" in record.stages else {}, python, env)
    warnings = (dataclasses.replace(finding, severity="warning") for finding in tools)
    return python, [*preflight.check_platform(release.host, python), *warnings]
