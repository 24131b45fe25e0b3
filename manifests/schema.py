"""What a release manifest may say. The descriptions also go into the JSON Schema for editors."""

import re
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Annotated

from packaging.version import InvalidVersion, Version
from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, WithJsonSchema

from rocm_jax_install.base.redact import is_secret_name

if TYPE_CHECKING:
    from rocm_jax_install.manifests.release import Release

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
        raise ValueError("this looks like a secret, and env.sh is no place for one: set it in your shell")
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
Value = Annotated[
    str,
    BeforeValidator(lambda value: str(value) if type(value) in (int, float) else value, str | float),
    AfterValidator(_matching(r"[^\x00]*", "free of NUL")),
]
SiteName = Annotated[str, AfterValidator(_matching(r"[a-z][a-z0-9_-]{0,39}", "a name of a-z, 0-9, _ and -"))]
ModuleName = Annotated[str, AfterValidator(_matching(r"[^\W\d]\w*(\.[^\W\d]\w*)*", "a module's name"))]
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


# A key inside a stage's table, a package, and its pin.
Pins = Iterator[tuple[str, str, PinTable]]


class Settings(Table):
    """A stage's table in a manifest."""

    def offers(self, stage: str) -> bool:
        """For a table that several stages share."""
        return True

    def pins(self, arch: list[str]) -> Pins:
        """The Python packages that it puts into the resolution."""
        yield from ()

    def source_pins(self) -> Pins:
        """Those that its stage fetches from an index by itself."""
        yield from ()

    def contradictions(self, release: "Release") -> Iterator[tuple[str, str]]:
        """Each key of its own that is wrong in this release, and how. "" stands for the table."""
        yield from ()


class WithPackages(Settings):
    packages: dict[Name, Pin] = Field(default={}, description="Python packages that come with this part")

    def pins(self, arch: list[str]) -> Pins:
        return ((f"packages.{name}", name, pin) for name, pin in self.packages.items())


class SiteSettings(WithPackages):
    build: str = Field(description="wheel, cmake, autotools, or a builder that an installed package supplies")
    needs: list[Name] = Field(default=[], description="The stages that it is built against")
    optional: bool = Field(default=False, description="true leaves it out of `all`, until it is named")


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


class Distributions(Table):
    names: list[Name] = Field(min_length=1)
    index: Name | None = None


class Fixups(Table):
    """Work-arounds for upstream faults. docs/manifests.md describes each."""

    plugin_names: bool = False
    single_comgr: bool = False
    te_core_name: bool = False
    llvm_archive: bool = False
    te_all_targets: bool = False
    flaxlib_source: bool = False
    maxtext_tensorflow: bool = False


class Environment(Table):
    """Values may use {prefix}, {arch}, {arch_commas}, and a stage with a folder, such as {rocm}."""

    fixed: dict[VariableName, Value] = Field(default={}, description="Always set")
    defaults: dict[VariableName, Value] = Field(default={}, description="Set unless the user has set them")
    paths: dict[VariableName, list[PathEntry]] = Field(
        default={}, description="Put before the user's entries"
    )
    build_paths: dict[VariableName, list[PathEntry]] = Field(
        default={}, description="The same, in builds only"
    )
    unset: list[VariableName] = []


class Figure(Table):
    source: str = Field(min_length=1, description="Where the figure comes from. The dry run shows it")


class Size(Figure):
    gb: float = Field(ge=0, le=1e6)
    at_most: bool = Field(default=False, description="true if only an upper bound is known")


def _ascending(values: list[float]) -> list[float]:
    if values != sorted(values):
        raise ValueError("must be [LEAST, MOST], in that order")
    return values


class Duration(Figure):
    minutes: Annotated[
        list[Annotated[float, Field(ge=0, le=1e6)]],
        Field(min_length=1, max_length=2, description="[ABOUT] or [LEAST, MOST]"),
        AfterValidator(_ascending),
    ]
    jobs: int | None = Field(
        default=None, ge=1, le=100_000, description="The compile jobs that it holds for; others scale it"
    )


class Count(Figure):
    count: int = Field(ge=0, le=10**9)


class Estimate(Table):
    """What a stage costs. It informs the plan and the preflight, and never causes a rebuild."""

    time: Duration | None = None
    download: Size | None = None
    disk: Size | None = Field(default=None, description="What it adds to the prefix")
    files: Count | None = Field(default=None, description="The files and folders that it adds to the prefix")
    scratch: Size | None = Field(default=None, description="What its build needs under SRC_DIR")
    memory: Size | None = None
