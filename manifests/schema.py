"""What a release manifest may say. The descriptions also go into the JSON Schema for editors."""

import re
from collections.abc import Callable, Iterator
from typing import Annotated, Literal

from packaging.version import InvalidVersion, Version
from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, WithJsonSchema

from rocm_jax_install.base.redact import is_secret_name
from rocm_jax_install.manifests.stage_names import StageName

FORMAT = 1
ANY_VERSION = "*"


def _matching(pattern: str, what: str) -> Callable[[str], str]:
    def check(value: str) -> str:
        if not re.fullmatch(pattern, value):
            raise ValueError(f"{value!r} is not {what}")
        return value

    return check


def _version(value: str) -> str:
    try:
        Version(value)
    except InvalidVersion:
        raise ValueError(f'{value!r} is not a version such as "1.2.3"') from None
    return value


def _pinned_version(value: str) -> str:
    return value if value == ANY_VERSION else _version(value)


def _variable_name(name: str) -> str:
    if is_secret_name(name):
        raise ValueError(f"{name} looks like a secret, and env.sh is no place for one: set it in your shell")
    return _matching(r"[A-Za-z][A-Za-z0-9_]*", "a variable name")(name)


VersionText = Annotated[str, AfterValidator(_version)]
Url = Annotated[str, AfterValidator(_matching(r"(https?|file)://\S+", "an http, https or file URL"))]
GitUrl = Annotated[str, AfterValidator(_matching(r"[^-\s].*", "a git URL or path"))]
Ref = Annotated[str, AfterValidator(_matching(r"\w[\w./+@-]*", "a commit, branch or tag"))]
Sha256 = Annotated[str, AfterValidator(_matching(r"[0-9a-f]{64}", "a sha256 in 64 lower-case hex digits"))]
Name = Annotated[str, AfterValidator(_matching(r"[A-Za-z0-9][A-Za-z0-9._-]*", "a plain name"))]
Target = Annotated[str, AfterValidator(_matching(r"gfx[0-9a-f]{3,4}", "a gfx target"))]
InnerPath = Annotated[str, AfterValidator(_matching(r"(?!.*\.\.)\w[\w./-]*", "a path inside the checkout"))]
VariableName = Annotated[str, AfterValidator(_variable_name)]
Value = Annotated[str, AfterValidator(_matching(r"[^\x00]*", "free of NUL"))]
PathEntry = Annotated[str, AfterValidator(_matching(r"[^\x00:]+", "one folder, without ':'"))]


class Table(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, frozen=True, defer_build=True)


class PinTable(Table):
    version: Annotated[str, AfterValidator(_pinned_version)] = Field(description='Exact, or "*" for any')
    index: Name | None = Field(default=None, description="A key of [indexes]; the default index if left out")
    dependencies: bool = Field(
        default=True, description="false installs the package without what it requires"
    )


Pin = Annotated[
    PinTable,
    BeforeValidator(lambda value: value if isinstance(value, dict | PinTable) else {"version": value}),
    WithJsonSchema(
        {
            "type": ["string", "object"],
            "description": 'An exact version, "*", or a table with version, index and dependencies',
            "properties": {
                "version": {"type": "string"},
                "index": {"type": "string"},
                "dependencies": {"type": "boolean"},
            },
            "additionalProperties": False,
        }
    ),
]


class WithPackages(Table):
    packages: dict[Name, Pin] = Field(default={}, description="Python packages that come with this part")


class Source(Table):
    repository: GitUrl
    ref: Ref = Field(description="A commit, or a branch or tag that is frozen at the first install")


class Download(Table):
    url: Url
    sha256: Sha256 | None = Field(
        default=None, description="If left out, recorded at first use and then enforced"
    )


class Index(Table):
    url: Url
    nightly: bool = Field(default=False, description="Its files are pruned after a while")
    retention_days: int | None = Field(default=None, description="How long a nightly is kept, where known")


class Host(Table):
    python: VersionText = Field(description="The version to look for; a newer one may be named by hand")
    machine: str
    glibc: VersionText
    glibcxx: VersionText
    targets: list[Target] = Field(default=[], description="The GPUs that this release has kernels for")


class Python(Table):
    lock: str | None = Field(
        default=None, description="A file of exact versions and hashes, beside the manifest"
    )
    overrides: dict[Name, str] = Field(
        default={}, description="Pins that beat what other packages require, and why"
    )
    excludes: dict[Name, str] = Field(default={}, description="Packages that are never installed, and why")
    reserved: list[str] = Field(
        default=[], description="Name patterns never taken from the default index unpinned"
    )


class Tarball(Download):
    families: dict[Target, Download] = Field(default={}, description="Smaller tarballs, each for one target")


class Distributions(Table):
    names: list[Name] = Field(min_length=1)
    index: Name | None = None


class RocmWheels(Distributions):
    device_prefix: Name = Field(description="Followed by a gfx target, the name of its device package")


class Rocm(WithPackages):
    version: VersionText
    tarball: Tarball | None = None
    wheels: RocmWheels | None = None


class Plugin(Distributions):
    version: VersionText


class Jax(WithPackages):
    version: VersionText = Field(description="Of jax and jaxlib alike")
    plugin: Plugin | None = None


class Te(WithPackages):
    version: VersionText
    glibc: VersionText = Field(description="The oldest that loads the prebuilt core")
    glibcxx: VersionText
    python: VersionText
    core: Distributions
    extension: Name = Field(description="The JAX part: a wheel, or an sdist that is compiled here")
    extension_index: Name
    source: Source
    source_note: str = Field(default="", description="Said whenever TransformerEngine is built from source")


class TensorFlow(WithPackages):
    version: VersionText
    source: Source | None = None
    bazelisk: Download | None = None
    llvm_repository: Url | None = Field(default=None, description="Where the llvm_archive fix-up finds LLVM")
    llvm_sha256: Sha256 | None = Field(
        default=None, description="The LLVM that a branch must still pin, or the build is refused"
    )


class MaxText(WithPackages):
    source: Source | None = None
    requirements: InnerPath | None = Field(default=None, description="The file of floors, in the checkout")
    archives: list[InnerPath] = Field(default=[], description="Files that list `name @ URL`, in the checkout")
    version: VersionText | None = Field(default=None, description="Take this wheel in place of a checkout")
    extra: Name | None = None


class Primus(Table):
    source: Source
    submodules: list[InnerPath] = []
    folders: list[InnerPath] = Field(default=[], description="Check out only these; all if left out")
    requirements: InnerPath


class Rccl(Table):
    source: Source
    directory: InnerPath


class Turbo(WithPackages):
    source: Source


class Autotools(Table):
    version: VersionText
    archive: Download
    configure: list[str] = Field(default=[], description="Further arguments for ./configure")


class Fixups(Table):
    """Work-arounds for upstream faults. docs/stages.md describes each."""

    plugin_names: bool = False
    single_comgr: bool = False
    te_core_name: bool = False
    llvm_archive: bool = False
    te_all_targets: bool = False
    flaxlib_source: bool = False
    maxtext_tensorflow: bool = False


class Environment(Table):
    """Values may use {rocm}, {maxtext}, {ucx}, {openmpi}, {prefix}, {arch} and {arch_commas}."""

    fixed: dict[VariableName, Value] = Field(default={}, description="Always set")
    defaults: dict[VariableName, Value] = Field(default={}, description="Set unless the user has set them")
    paths: dict[VariableName, list[PathEntry]] = Field(
        default={}, description="Put before the user's entries"
    )
    build_paths: dict[VariableName, list[PathEntry]] = Field(
        default={}, description="The same, in builds only"
    )
    unset: list[VariableName] = []


class Release(WithPackages):
    """One tested combination of the stack."""

    format: Literal[1] = 1
    name: Name
    description: str = ""
    platform: Literal["rocm", "cpu"]
    stages: list[StageName] = Field(description="What `all` means. Other described stages are optional")
    unconfirmed: dict[str, str] = Field(
        default={}, description="Keys that rest on unconfirmed facts, and how so"
    )
    mirrors: dict[str, str] = Field(default={}, description="As --mirror FROM=TO")
    indexes: dict[Name, Index] = {}
    host: Host
    python: Python = Field(default_factory=Python)
    build: WithPackages = Field(default_factory=WithPackages, description="Tools for the source builds")
    rocm: Rocm | None = None
    maxtext: MaxText | None = None
    tensorflow: TensorFlow | None = None
    jax: Jax
    te: Te | None = None
    primus: Primus | None = None
    turbo: Turbo | None = None
    jaxreqs: WithPackages | None = None
    rccl: Rccl | None = None
    ucx: Autotools | None = None
    openmpi: Autotools | None = None
    fixups: Fixups = Field(default_factory=Fixups)
    environment: Environment = Field(default_factory=Environment)
    administrator: dict[str, list[str]] = Field(
        default={}, description="Commands that need root: printed, never run"
    )

    def offers(self, stage: StageName) -> bool:
        if stage == "tf_source":
            return self.tensorflow is not None and self.tensorflow.source is not None
        if stage == "tf_cpu_fix":
            return self.tensorflow is not None
        return stage in ("venv", "manifest", "verify") or getattr(self, stage) is not None

    def pins(self, arch: list[str] | None = None) -> Iterator[tuple[str, str, PinTable]]:
        """Every run-time pin, as (manifest key, package, pin). The key's first word is its part."""
        for name, pin in self.packages.items():
            yield f"packages.{name}", name, pin
        for part in ("rocm", "maxtext", "tensorflow", "jax", "te", "turbo", "jaxreqs"):
            for name, pin in getattr(getattr(self, part), "packages", {}).items():
                yield f"{part}.packages.{name}", name, pin
        for name in ("jax", "jaxlib"):
            yield "jax.version", name, PinTable(version=self.jax.version)
        if self.tensorflow:
            yield "tensorflow.version", "tensorflow-cpu", PinTable(version=self.tensorflow.version)
        if self.maxtext and self.maxtext.version:
            yield "maxtext.version", "maxtext", PinTable(version=self.maxtext.version)
        if plugin := self.jax.plugin:
            for name in plugin.names:
                yield "jax.plugin", name, PinTable(version=plugin.version, index=plugin.index)
        if self.te:
            for name in self.te.core.names:
                yield "te.core", name, PinTable(version=self.te.version, index=self.te.core.index)
        if self.rocm and (wheels := self.rocm.wheels):
            devices = [wheels.device_prefix + target for target in arch or self.host.targets]
            for name in (*wheels.names, *devices):
                yield "rocm.wheels", name, PinTable(version=self.rocm.version, index=wheels.index)
