"""Turns flags, variables and remembered choices into a target, in that order of precedence."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from rocm_jax_install.base import console, validation
from rocm_jax_install.base.errors import BadInput, UnfitHost, did_you_mean
from rocm_jax_install.base.redact import public_url
from rocm_jax_install.building.stage import RoutedStage, stages_of
from rocm_jax_install.building.target import Target
from rocm_jax_install.env import child_env
from rocm_jax_install.host import gpus, interpreter
from rocm_jax_install.host.interpreter import Interpreter
from rocm_jax_install.install import site_rocm_choice
from rocm_jax_install.manifests import loader
from rocm_jax_install.manifests.loader import Manifest
from rocm_jax_install.manifests.record import Choices, Installed
from rocm_jax_install.manifests.release import Release
from rocm_jax_install.manifests.stage_names import STAGE_NAMES, STAGE_WORDS, TE_SOURCE, TENSORFLOW_VARIANTS
from rocm_jax_install.stages.maxtext import MaxText
from rocm_jax_install.stages.rocm import is_the_sites
from rocm_jax_install.state.prefix import Prefix

# AMD's variables that choose a source, and the manifest key that each replaces.
SOURCE_VARIABLES = {
    "THEROCK_TARBALL": "rocm.tarball",
    "MAXTEXT_BRANCH": "maxtext.source.ref",
    "MAXTEXT_DEVICE": "maxtext.requirements",
    "TE_SOURCE_COMMIT": "te.source.ref",
    "PRIMUS_COMMIT": "primus.source.ref",
    "PRIMUS_TURBO_BRANCH": "turbo.source.ref",
}
_ALWAYS: tuple[str, ...] = ("venv", "manifest", "verify")


@dataclass(frozen=True)
class Request:
    """The command line of an install."""

    prefix: Prefix
    words: tuple[str, ...] = ()
    release: str | None = None
    arch: str | None = None
    python: str | None = None
    jobs: int | None = None
    cache: Path | None = None
    mirrors: Mapping[str, str] = field(default_factory=dict)
    offline: bool = False
    force: bool = False
    update: bool = False
    te_from_source: bool | None = None
    accepted_digests: tuple[str, ...] = ()
    carry_over: bool = True
    verify: bool = True
    train: bool = False
    verify_timeout: int = 1800
    link_packages: bool | None = None
    rocm: str | None = None

    def __post_init__(self) -> None:
        if set(TENSORFLOW_VARIANTS) <= set(self.words):
            raise BadInput("tf_source and tf_cpu_fix are two ways to get TensorFlow: name one")
        if TE_SOURCE in self.words and self.te_from_source is False:
            raise BadInput("te_source and --auto contradict each other")

    @property
    def named(self) -> set[str]:
        """The stages named on the command line, without `all`."""
        words = {"te" if word == TE_SOURCE else word for word in self.words if word != "all"}
        return words | ({"te"} if self.te_from_source is not None else set())


def load_manifest(request: Request, baseline: Installed | None) -> tuple[Manifest, str | None]:
    """The manifest, and the reference by which a later run finds it again."""
    reference = request.release or (baseline.choices.release if baseline else loader.DEFAULT_RELEASE)
    if request.rocm and not request.release and not (baseline and baseline.choices.rocm):
        reference = loader.SYSTEM_RELEASE
    shipped = reference in loader.shipped_names()
    if baseline and not request.release and not shipped and not os.path.exists(reference or ""):
        if reference:
            console.warn(f"{reference} is gone; using the copy that the active generation keeps")
        return loader.load(str(request.prefix.generation(baseline.generation).manifest_path)), reference
    assert reference is not None
    manifest = loader.load(reference)
    return manifest, reference if shipped else str(manifest.path)


def _source_variables(
    prefix: Prefix, environ: Mapping[str, str], remembered: Mapping[str, str]
) -> dict[str, str]:
    """An empty value removes the remembered one."""
    values = {**remembered, **{name: environ[name] for name in SOURCE_VARIABLES if name in environ}}
    if (tarball := values.get("THEROCK_TARBALL")) and "://" not in tarball:
        values["THEROCK_TARBALL"] = Path(tarball).resolve().as_uri()
    if "MAXTEXT_DIR" in environ:
        folder = Path(os.path.realpath(environ["MAXTEXT_DIR"] or prefix.current))
        ours = any(folder.is_relative_to(path) for path in (prefix.checkouts, prefix.path / "generations"))
        values["MAXTEXT_DIR"] = str(folder) if folder.is_dir() and not ours else ""
    return {name: value for name, value in values.items() if value}


def _with_variables(manifest: Manifest, variables: Mapping[str, str]) -> Manifest:
    for name in variables.keys() & SOURCE_VARIABLES.keys():
        data = manifest.release.model_dump()
        *parents, last = SOURCE_VARIABLES[name].split(".")
        table: Any = data
        for parent in parents:
            table = table and table[parent]
        if not table or not table[last]:
            console.warn(f"{name} is set, but means nothing to the release {manifest.release.name}")
            continue
        value: Any = variables[name]
        if name == "THEROCK_TARBALL":
            value = table[last] if value == table[last]["url"] else {"url": value}
        elif name == "MAXTEXT_DEVICE":
            value = f"{os.path.dirname(table[last])}/{value}-requirements.txt"
        table[last] = value
        try:
            manifest = replace(manifest, release=type(manifest.release).model_validate(data))
        except ValidationError as error:
            raise BadInput(f"{name}: {validation.complaint(error.errors()[0])}") from None
    return manifest


def _arch(
    request: Request, release: Release, baseline: Installed | None, environ: Mapping[str, str]
) -> list[str]:
    supported = release.host.targets
    if release.platform == "cpu":
        if request.arch:
            raise BadInput(f"--arch: the release {release.name} uses no GPU")
        return []
    if request.arch is not None:
        return gpus.parse_targets(request.arch, supported, "--arch")
    if environ.get("PYTORCH_ROCM_ARCH"):
        return gpus.parse_targets(environ["PYTORCH_ROCM_ARCH"], supported, "PYTORCH_ROCM_ARCH")
    if baseline and baseline.arch:
        return gpus.parse_targets(",".join(baseline.arch), supported, "The prefix's own targets")
    found = sorted({gpu.arch for gpu in gpus.detect(environ)})
    if usable := [target for target in found if target in supported]:
        return usable
    problem = f"This host's GPUs are {', '.join(found)}" if found else "No AMD GPU was found on this host"
    raise UnfitHost(
        f"{problem}; {release.name} is for {' and '.join(supported)}",
        hint=gpus.release_for(found)
        or f"Add --arch {supported[0]} (or mi300x, mi355x, ...) to install for other nodes, "
        "or --cpu to install for this one.",
    )


def _python(
    request: Request, minor: str, baseline: Installed | None, environ: Mapping[str, str]
) -> Interpreter:
    remembered = baseline.choices if baseline else None
    env = child_env.clean(environ)
    env = child_env.prepend(env, "LD_LIBRARY_PATH", remembered.python_libraries if remembered else [])
    for source, command in (("--python", request.python), ("PRIMUS_PYTHON", environ.get("PRIMUS_PYTHON"))):
        if command:
            return interpreter.named(command, source, minor, env)
    first = [Path(remembered.python)] if remembered and remembered.python else []
    return interpreter.find(
        minor, [*first, *interpreter.downloaded(request.prefix.pythons, minor)], env, environ
    )


def _stages(request: Request, release: Release, baseline: Installed | None) -> tuple[list[str], str | None]:
    """What the prefix had, plus what is named, plus what those need; and the chosen TensorFlow."""
    offered = release.stage_classes()
    for name in sorted(request.named - offered.keys()):
        if name not in STAGE_NAMES:
            raise BadInput(f"Unknown stage `{name}`", hint=did_you_mean(name, [*STAGE_WORDS, *release.site]))
        raise BadInput(
            f"The release {release.name} has no stage `{name}`", hint=f"It has: {', '.join(offered)}."
        )
    wanted = {*_ALWAYS, *request.named, *(release.default_stages if "all" in request.words else ())}
    if baseline:
        # A stage that was there by default goes when a new release no longer has it by default.
        kept = {*release.stages, *release.site, *TENSORFLOW_VARIANTS, *baseline.choices.optional_stages}
        wanted |= baseline.stages.keys() & kept
    variants: list[str | None] = [name for name in TENSORFLOW_VARIANTS if name in request.named]
    variants += [baseline.choices.tensorflow] if baseline else []
    chosen = next((name for name in variants if name in offered), None)
    if wanted & set(TENSORFLOW_VARIANTS):
        default = next((name for name in TENSORFLOW_VARIANTS if name in release.stages), "tf_cpu_fix")
        wanted = wanted - set(TENSORFLOW_VARIANTS) | {chosen or default}
    wanted &= offered.keys()
    for name, stage in reversed(offered.items()):
        if name in wanted:
            wanted |= (offered.keys() & stage.needs) - (set(stage.optional_needs) - set(release.stages))
    if set(TENSORFLOW_VARIANTS) <= wanted:
        raise BadInput("One stage needs tf_source, and another choice tf_cpu_fix: only one can be installed")
    return [name for name in offered if name in wanted], chosen


def choose(
    request: Request,
    manifest: Manifest,
    reference: str | None,
    baseline: Installed | None,
    environ: Mapping[str, str],
) -> Target:
    """`baseline` gives the defaults: it is the active generation's record, or a bundle's."""
    prefix, rocm_place, site_rocm = request.prefix, None, None
    if is_the_sites(manifest.release):
        earlier_place = baseline.choices.rocm if baseline else None
        if request.release and environ.get("ROCM_PATH"):
            earlier_place = None
        rocm_place = site_rocm_choice.choose_place(request.rocm, earlier_place, environ)
        manifest, site_rocm = site_rocm_choice.settle(manifest, rocm_place, prefix, environ)
    elif request.rocm:
        raise BadInput(
            f"--rocm: the release {manifest.release.name} does not run on a site's ROCm",
            hint=f'Leave out --release, or write extends = "{loader.SYSTEM_RELEASE}" in your manifest.',
        )
    release = manifest.release
    stages, tensorflow = _stages(request, release, baseline)
    prefix.check_name(release.platform)
    remembered = baseline.choices.variables if baseline else {}
    if baseline and baseline.release != release.name:
        remembered = {name: value for name, value in remembered.items() if name not in SOURCE_VARIABLES}
    variables = _source_variables(prefix, environ, remembered)
    if not ((maxtext := MaxText.spec_in(release)) and maxtext.source):
        variables.pop("MAXTEXT_DIR", None)
    manifest = _with_variables(manifest, variables)
    arch = _arch(request, release, baseline, environ)
    python = _python(request, release.host.python, baseline, environ)
    from_source = True if TE_SOURCE in request.words else request.te_from_source
    was_linked = bool(baseline and baseline.choices.link_packages)
    choices = Choices(
        release=reference,
        python=str(python.path or ""),
        python_libraries=list(python.library_folders),
        rocm=rocm_place.path if rocm_place else None,
        optional_stages=[
            name for name in stages if name not in (*release.default_stages, *_ALWAYS, *TENSORFLOW_VARIANTS)
        ],
        tensorflow=tensorflow,
        te_from_source=bool(baseline and baseline.choices.te_from_source)
        if from_source is None
        else from_source,
        link_packages=was_linked if request.link_packages is None else request.link_packages,
        variables={name: public_url(value) for name, value in variables.items()},
    )
    commits = {} if request.update else {**prefix.state().commits, **(baseline.commits if baseline else {})}
    target = Target(prefix, manifest, python, arch, stages, choices, commits, site_rocm=site_rocm)
    earlier, reconsider = baseline.stages if baseline else {}, request.update or from_source is False
    routes = {
        stage.name: stage.choose_route(earlier.get(stage.name), reconsider=reconsider)
        for stage in stages_of(target)
        if isinstance(stage, RoutedStage)
    }
    return replace(target, routes=routes)
