"""What a stage is. Stages describe and build; only the assembler decides what a generation holds."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

from rocm_jax_install.base.console import Step
from rocm_jax_install.base.redact import public_url
from rocm_jax_install.building.target import Target
from rocm_jax_install.host.preflight import Needs
from rocm_jax_install.manifests.loader import canonical
from rocm_jax_install.manifests.record import Activation, Component, Installed
from rocm_jax_install.manifests.schema import Download, PinTable, Source
from rocm_jax_install.manifests.stage_names import StageName
from rocm_jax_install.state.prefix import Generation
from rocm_jax_install.state.store import Entry, Facts, Inputs, with_older_glibcs

if TYPE_CHECKING:
    from rocm_jax_install.building.build_context import BuildContext
    from rocm_jax_install.python.requirements import Wanted


class Stage:
    """The methods stand in the order in which a run calls them. Those before `prepare` use no network."""

    name: ClassVar[StageName]
    summary: ClassVar[str]
    # The stages before it, as far as the release has them.
    needs: ClassVar[tuple[StageName, ...]] = ("venv",)
    # Those of its needs that it brings along only in a release whose `all` has them.
    optional_needs: ClassVar[tuple[StageName, ...]] = ()
    # The manifest table whose pins it installs.
    part: ClassVar[str] = ""
    # Whether `build` takes the whole machine, and its result is worth sharing.
    compiles: ClassVar[bool] = False
    # Whether its build tool copes with the files that a killed compiler leaves.
    resumes_after_kill: ClassVar[bool] = False

    def __init__(self, target: Target) -> None:
        self.target, self.release = target, target.release

    def pins(self) -> dict[str, PinTable]:
        own = (each for each in self.release.pins(self.target.arch) if each[0].partition(".")[0] == self.part)
        return {canonical(name): pin for _, name, pin in own}

    def sources(self) -> list[Source]:
        """The repositories that it needs, whose refs are frozen before planning."""
        return []

    def downloads(self) -> list[Download]:
        return []

    def inputs(self) -> Inputs | None:
        """What its build depends on: the store key. Never a job count, a mirror or our own version."""
        return None

    def fitting_inputs(self) -> Iterator[Inputs]:
        """The inputs of every build that would serve, the best first."""
        if (inputs := self.inputs()) is not None:
            yield from with_older_glibcs(inputs)

    def settings(self) -> dict[str, str]:
        """What else shapes its part of a generation."""
        indexes = self.release.indexes
        return {
            name: pin.version
            + (f" from {public_url(indexes[pin.index].url)}" if pin.index else "")
            + ("" if pin.dependencies else " alone")
            for name, pin in self.pins().items()
        }

    def host_needs(self, *, building: bool) -> Needs:
        return Needs()

    def check(self, generation: Generation, record: Installed) -> str | None:
        """Cheaply: what is wrong with its part of an installed generation, if anything."""
        return None

    def is_intact(self, entry: Entry) -> bool:
        """Whether a store entry may go into a new generation. An edit through a hard link damages it."""
        return True

    def prepare(self, work: "BuildContext") -> "Wanted | None":
        """Get the little that the resolution needs from it, and say what it wants beyond its pins."""
        return None

    def fetch(self, work: "BuildContext", step: Step) -> None:
        """Get what `build` needs. No compile starts before every stage has done so."""

    def build(self, work: "BuildContext", step: Step, out: Path) -> Facts:
        """Write the store entry to `out`, and touch nothing else but scratch."""
        raise NotImplementedError

    def place(self, work: "BuildContext", entry: Entry | None) -> None:
        """Put its part into the candidate, for the builds that need it. The locked packages are there."""

    def finish(self, work: "BuildContext", entry: Entry | None) -> None:
        """Change the candidate once every package is in it."""

    def places(self, generation: Generation) -> dict[str, str]:
        """Values for the manifest's {placeholders}."""
        return {}

    def activation(self, generation: Generation, entry: Entry | None) -> Activation:
        """What it adds to env.sh, beside the manifest's variables."""
        return Activation()

    def imports(self) -> list[str]:
        """The modules that must import."""
        return []

    def components(self, work: "BuildContext", entry: Entry | None) -> dict[str, Component]:
        return {}

    def export(self, work: "BuildContext", step: Step, entry: Entry | None) -> None:
        """Make the cache hold whatever an offline install of it needs, for a bundle."""
        if entry:
            work.publish(self, entry)
