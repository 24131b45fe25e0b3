"""The base class of stages. A stage describes and builds; only the assembler writes a generation."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Generic, TypeVar, cast

from packaging.utils import canonicalize_name

from rocm_jax_install.base.console import Step
from rocm_jax_install.base.redact import public_url
from rocm_jax_install.building.checkout import Checkout
from rocm_jax_install.building.target import Target
from rocm_jax_install.fetching.git import is_commit
from rocm_jax_install.host.preflight import Needs
from rocm_jax_install.manifests.record import (
    Activation,
    CheckCommand,
    Component,
    Installed,
    Route,
    StageState,
)
from rocm_jax_install.manifests.release import Release
from rocm_jax_install.manifests.schema import Download, PinTable, Settings, SiteSettings, Source
from rocm_jax_install.state.prefix import Generation
from rocm_jax_install.state.store import Entry, Facts, Inputs, with_older_glibcs

if TYPE_CHECKING:
    # Planning loads every stage, and must not wait for the network libraries.
    from rocm_jax_install.building.build_context import BuildContext
    from rocm_jax_install.fetching.download import Downloader
    from rocm_jax_install.python.requirements import Wanted

S = TypeVar("S", bound=Settings)


@dataclass(frozen=True)
class Description:
    """What the planner knows of a stage, beside its inputs."""

    # Whatever else shapes its part of a generation. A change makes a new generation, but no new build.
    settings: Mapping[str, str] = field(default_factory=dict)
    # Repositories whose refs are frozen before it runs.
    sources: Sequence[Source] = ()
    # A repository that the user gets as a checkout, at the stage's `folder`.
    checkout: Checkout | None = None
    # What it needs of the host: to be installed, and to be built.
    host: Needs = field(default_factory=Needs)
    build_host: Needs | None = None
    # The oldest glibc that loads its prebuilt parts.
    glibc: str = "0"
    # Pins of its table that it does without.
    unused_pins: Sequence[str] = ()
    # The inputs of other builds that would serve as well.
    other_inputs: Sequence[Inputs] = ()
    # A store entry is damaged if it lacks one of these files, or if that one has not its `sha256` fact.
    essential_files: Sequence[str] = ()
    digested_file: str | None = None
    # The rest is only shown in the plan. Its key under [estimates] is its name, unless given here.
    version: str = ""
    estimate: str = ""
    # Files of which it downloads one, beside its pins and its checkout.
    archives: Sequence[Download] = ()
    # Whether it compiles only a small part of what it installs.
    mostly_prebuilt: bool = False
    # What to know before it is installed, and the quicker way if it has to be built.
    note: str = ""
    quicker: str = ""
    # What happens if its nightly is gone, where it has a way out of its own.
    if_pruned: str = ""


@dataclass(frozen=True)
class Provided:
    """What a stage has given a generation."""

    # For the record and `audit`. The first one stands for the stage in the summary.
    components: Mapping[str, Component] = field(default_factory=dict)
    # What it adds to env.sh.
    activation: Activation = field(default_factory=Activation)
    # Verification imports these modules, and runs this command.
    imports: Sequence[str] = ()
    check: CheckCommand | None = None
    # Files outside any Python package, whose digests `audit` compares.
    files: Sequence[Path] = ()
    # What its {placeholder} stands for, if not its `folder`.
    path: Path | None = None


class Stage(Generic[S]):
    """Most stages define `inputs`, `build` and `provide`, or only the last. See docs/site-stages.md.

    The methods stand in the order in which a run calls them. Those before `requirements` use no network.
    """

    name: ClassVar[str]
    summary: ClassVar[str] = "A stage of this site"
    # More for its --help.
    explanation: ClassVar[str] = ""
    # The stages before it, as far as the release has them.
    needs: ClassVar[tuple[str, ...]] = ("venv",)
    # Those of its needs that it brings along only in a release whose `all` has them.
    optional_needs: ClassVar[tuple[str, ...]] = ()
    # The manifest's table of its settings, and that table's schema.
    table: ClassVar[str] = ""
    schema: ClassVar[type[Settings]] = SiteSettings
    # Its folder in a generation, if it has one. {NAME} in a manifest then stands for that path.
    folder: ClassVar[str | None] = None
    # Whether its store entry, with bin/ and lib/, becomes that folder. Wheels in an entry are installed.
    installs_tree: ClassVar[bool] = False
    # Whether `build` takes the whole machine, and its result is worth sharing.
    compiles: ClassVar[bool] = False
    # What its `build` does, for the messages.
    activity: ClassVar[str] = "building"
    # Whether its build tool copes with the files that a killed compiler leaves.
    resumes_after_kill: ClassVar[bool] = False

    def __init__(self, target: Target) -> None:
        self.target, self.release = target, target.release

    def inputs(self) -> Inputs | None:
        """What its build depends on: the store key. Never a job count, a mirror or our own version."""
        return None

    def describe(self) -> Description:
        return Description()

    def check(self, generation: Generation, record: Installed) -> str | None:
        """Cheaply: what is wrong with its part of an installed generation, if anything."""
        return None

    def requirements(self, context: "BuildContext") -> "Wanted | None":
        """The Python packages that it wants beyond its pins."""
        return None

    def fetch(self, context: "BuildContext", step: Step) -> None:
        """Get what `build` needs. No compile starts before every stage has done so."""

    def build(self, context: "BuildContext", step: Step, out: Path) -> Facts:
        """Write the store entry to `out`, and touch nothing else but scratch. Returns facts about it."""
        raise NotImplementedError

    def place(self, context: "BuildContext", entry: Entry | None) -> None:
        """Put its part into the new generation early, for the builds that need it."""

    def provide(self, context: "BuildContext", entry: Entry | None) -> Provided:
        """Finish its part, once every package is installed, and say what that is."""
        return Provided()

    # The rest is worked out from the above, and is not for overriding.

    @classmethod
    def spec_in(cls, release: Release) -> S | None:
        return cast("S | None", release.tables().get(cls.table))

    @property
    def spec(self) -> S:
        """Its table in the manifest."""
        return cast(S, self.release.tables()[self.table])

    @property
    def is_sites(self) -> bool:
        """Whether a manifest's [site.NAME] made it."""
        return self.table.startswith("site.")

    @cached_property
    def description(self) -> Description:
        return self.describe()

    @property
    def estimate_key(self) -> str:
        return self.description.estimate or self.name

    def pins(self) -> dict[str, PinTable]:
        start = f"{self.table or self.name}." if self.name != "venv" else "packages."
        own = {
            canonicalize_name(name): pin
            for key, name, pin in self.release.pins(self.target.arch)
            if key.startswith(start)
        }
        return {name: pin for name, pin in own.items() if name not in self.description.unused_pins}

    def settings(self) -> dict[str, str]:
        """All but its inputs that the record keeps, to tell whether it is up to date."""
        indexes = self.release.indexes
        pins = {
            name: pin.version
            + (f" from {public_url(indexes[pin.index].url)}" if pin.index else "")
            + ("" if pin.dependencies else " alone")
            for name, pin in self.pins().items()
        }
        return {**self.description.settings, **pins}

    def fitting_inputs(self) -> Iterator[Inputs]:
        """The inputs of every build that would serve, the best first."""
        if (inputs := self.inputs()) is not None:
            yield from with_older_glibcs(inputs)
            yield from self.description.other_inputs

    def needed_stages(self) -> list["Stage[Any]"]:
        """The stages that it needs, directly or not, in the order of the install."""
        offered, names = self.release.stage_classes(), set(self.needs)
        for name in reversed(offered):
            names.update(offered[name].needs if name in names else ())
        return [stage(self.target) for name, stage in offered.items() if name in names]


class RoutedStage(Stage[S]):
    """A stage that can be made in several ways, and keeps to the one that has worked."""

    def recorded_route(self, state: StageState) -> Route | None:
        return state.route

    def choose_route(self, earlier: StageState | None, *, reconsider: bool) -> Route:
        """Choose offline. A route that is not `confirmed` goes to `confirm_route` before any work."""
        raise NotImplementedError

    def confirm_route(self, downloader: "Downloader") -> Route:
        raise NotImplementedError


def short_ref(source: Source) -> str:
    return source.ref[:9] if is_commit(source.ref) else source.ref


def stages_of(target: Target) -> list[Stage[Any]]:
    offered = target.release.stage_classes()
    return [offered[name](target) for name in target.stages]
