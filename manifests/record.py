"""installed.json: what one generation holds, where each part came from, and whether it computes."""

import json
from pathlib import Path
from typing import Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from rocm_jax_install.base import validation
from rocm_jax_install.base.errors import BadInput
from rocm_jax_install.base.files import write_atomically

# pinned: the release says so. index: the package index says so. first-use: what we got the first time.
DigestSource = Literal["pinned", "index", "first-use", "built"]
Status = Literal["passed", "failed", "unverified"]


class Stored(BaseModel):
    """Unknown keys are kept, so that a later version can add some without a new format."""

    model_config = ConfigDict(extra="allow", frozen=True, defer_build=True)


class Versioned(Stored):
    # A kind of file raises this default when its layout changes, and still reads the older ones.
    format: int = Field(default=1, ge=1)

    def write(self, path: Path, mode: int | None = None) -> None:
        write_atomically(path, self.model_dump_json(indent=2) + "\n", mode)


_V = TypeVar("_V", bound=Versioned)


def read_stored(model: type[_V], path: Path, hint: str | None = None) -> _V:
    """Read one of our own files. One that is damaged or too new is named, never guessed at."""
    try:
        data = json.loads(path.read_bytes())
        found = data.get("format") if isinstance(data, dict) else None
        newest = model.model_fields["format"].default
        if isinstance(found, int) and found > newest:
            raise BadInput(
                f"{path} has format {found}, from a newer rocm-jax-install; this one reads format {newest}",
                hint="Upgrade rocm-jax-install.",
            )
        if found is None:
            raise ValueError("it has no `format`")
        return model.model_validate(data)
    except ValidationError as error:
        cause = validation.describe(error.errors()[0])
    except ValueError as error:
        cause = str(error)
    except RecursionError:
        cause = "it is nested too deeply"
    raise BadInput(f"{path} is damaged: {cause}", hint=hint)


class HostFacts(Stored):
    name: str
    distribution: str
    kernel: str
    machine: str
    glibc: str
    glibcxx: str | None
    gpus: list[str]


class Component(Stored):
    version: str | None = None
    commit: str | None = None
    url: str | None = None
    sha256: str | None = None
    digest_source: DigestSource | None = None
    route: Literal["prebuilt", "source"]
    reason: str | None = None


class Package(Stored):
    name: str
    version: str
    origin: Literal["index", "archive", "built", "editable"]
    url: str | None = None
    sha256: str | None = None
    digest_source: DigestSource | None = None


class Check(Stored):
    name: str
    status: Literal["passed", "failed", "warning", "skipped"]
    detail: str = ""
    device: int | None = None
    metrics: dict[str, float] = {}


class Verification(Stored):
    status: Status
    platform: str
    reason: str | None = None
    host: str | None = None
    time: str | None = None
    checks: list[Check] = []
    # How the packages differed from the record when the checks ran.
    drift: list[str] = []


class Activation(Stored):
    """What env.sh does."""

    fixed: dict[str, str] = {}
    defaults: dict[str, str] = {}
    paths: dict[str, list[str]] = {}
    # Defaults that lie under the cache folder of whoever activates.
    per_user: dict[str, str] = {}
    # Lists that spaces separate. Our word joins those of the user.
    words: dict[str, str] = {}
    unset: list[str] = []
    drops_foreign_rocm: bool = False
    # The site's ROCm that it runs on, whose module's entries are therefore not foreign.
    own_rocm: str = ""
    # Joins LD_LIBRARY_PATH when PRIMUS_JAX_KEEP_ROCM_LD=1.
    build_libraries: list[str] = []

    def variables(self) -> dict[str, str]:
        """The values in a shell that had none of them."""
        paths = {name: ":".join(entries) for name, entries in self.paths.items() if entries}
        per_user = {name: f"~/.cache/{folder}" for name, folder in self.per_user.items()}
        return dict(sorted({**self.defaults, **per_user, **self.words, **self.fixed, **paths}.items()))


class Choices(Stored):
    """What the user asked for. Later runs keep it."""

    # A shipped name, a file's path, or None when only the generation's own copy exists.
    release: str | None
    python: str
    python_libraries: list[str] = []
    # The folder of the site's ROCm, with its links as the user named it.
    rocm: str | None = None
    optional_stages: list[str] = []
    tensorflow: str | None = None
    te_from_source: bool = False
    link_packages: bool = False
    variables: dict[str, str] = {}


class Route(Stored):
    """Which of several ways a stage takes. Decisions rest on the code; the reason is for people."""

    code: str
    reason: str = ""
    # False until a server has said that it is open.
    confirmed: bool = Field(default=True, exclude=True)


class StageState(Stored):
    """Everything that the stage's result depends on, and its store entry if it has one."""

    settings: dict[str, str]
    entry: str | None = None
    route: Route | None = None
    # The component that stands for it.
    component: str | None = None


class CheckCommand(Stored):
    command: list[str]
    needs_gpu: bool = False


class Installed(Versioned):
    release: str
    generation: int
    parent: int | None
    created: str
    installer: str
    prefix: str
    platform: Literal["rocm", "cpu"]
    partial: bool
    arch: list[str]
    host: HostFacts
    choices: Choices
    stages: dict[str, StageState]
    # "REPOSITORY REF" to the commit that it was frozen at.
    commits: dict[str, str]
    components: dict[str, Component]
    packages: list[Package]
    # Excluded names. One of them in the venv means that the user's pip laid it over ours.
    excluded: list[str]
    # Paths inside the generation to their sha256: env.sh, constraints.txt, and what was laid over ROCm.
    files: dict[str, str]
    variables: dict[str, str]
    activation: Activation
    # The modules that verification imports.
    imports: list[str]
    # The commands that verification runs, by stage.
    checks: dict[str, CheckCommand] = {}
    verification: Verification
    # Its bytes on disk when it was made.
    size: int | None = None
