"""Decides what a run will do, and why. It reads the prefix, and changes nothing."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

from rocm_jax_install.base import files
from rocm_jax_install.building.stage import Stage, stages_of
from rocm_jax_install.building.target import Target
from rocm_jax_install.host.preflight import Needs
from rocm_jax_install.manifests.estimates import estimate_of
from rocm_jax_install.manifests.record import Installed
from rocm_jax_install.manifests.schema import Size
from rocm_jax_install.manifests.stage_names import PACKAGES
from rocm_jax_install.state.prefix import Generation
from rocm_jax_install.state.store import Entry, Inputs, Store

# keep: as it is. install: changes, with nothing to build. reuse: from the store. restore: from the cache.
Verb = Literal["keep", "install", "reuse", "restore", "build"]
# Truthy if the cache has this stage's build. A dry run only looks; a real one also checks the digest.
CacheLookup = Callable[[str, Inputs], object]
_SHOWN_CHANGES = 4


@dataclass(frozen=True)
class Action:
    stage: Stage[Any]
    verb: Verb
    reason: str
    entry: Entry | None = None
    # For `restore`: the inputs under which the cache has it.
    cached: Inputs | None = None
    forced: bool = False

    def needs(self, *, builds: bool = True) -> Needs:
        """The stage's own, with the sizes that the manifest estimates."""
        description, building = self.stage.description, builds and self.verb == "build"
        own = (building and description.build_host) or description.host
        sizes = self.sizes(builds=builds)
        count = estimate_of(self.stage.release, self.stage.estimate_key).files
        return replace(
            own,
            files=count.count if count and self.verb not in ("keep", "reuse") else 0,
            disk_gb=sizes["disk"].gb if "disk" in sizes else own.disk_gb,
            scratch_gb=sizes["scratch"].gb if "scratch" in sizes else own.scratch_gb,
            memory_gb=sizes["memory"].gb if "memory" in sizes else own.memory_gb,
        )

    def sizes(self, *, builds: bool = True) -> dict[str, Size]:
        """Those of the manifest's figures for disk, scratch and memory that apply to this action."""
        estimate = estimate_of(self.stage.release, self.stage.estimate_key)
        sizes = {} if self.verb in ("keep", "reuse") else {"disk": estimate.disk}
        if self.verb == "install" or (builds and self.verb == "build"):
            sizes |= {"scratch": estimate.scratch, "memory": estimate.memory}
        return {kind: size for kind, size in sizes.items() if size}


@dataclass(frozen=True)
class Plan:
    target: Target
    actions: list[Action]
    removed: list[str]
    # The record of the generation that was active when the plan was made.
    active: Installed | None = None

    @property
    def makes_generation(self) -> bool:
        return bool(self.removed) or any(action.verb != "keep" for action in self.actions)

    def host_needs(self, *, builds: bool = True) -> dict[str, Needs]:
        """`builds` is false when a bundle, not yet unpacked, will bring every build."""
        needs = {each.stage.name: each.needs(builds=builds) for each in self.actions if each.verb != "keep"}
        if self.makes_generation and (venv := estimate_of(self.target.release, PACKAGES).files):
            needs[PACKAGES] = Needs(files=venv.count)
        return needs


def _short(value: str | None) -> str:
    if not value:
        return "nothing"
    is_digest = len(value) >= 40 and value.isalnum()
    return value[:12] if is_digest else value.partition(" from http")[0][:70]


def describe_change(old: Mapping[str, str], new: Mapping[str, str]) -> str:
    changes = []
    for name in dict.fromkeys([*new, *old]):
        if (before := old.get(name)) != (after := new.get(name)):
            shown = (_short(before), _short(after)) if _short(before) != _short(after) else (before, after)
            changes.append(f"{name}: {shown[0]} -> {shown[1]}")
    more = len(changes) - _SHOWN_CHANGES
    return "; ".join(changes[:_SHOWN_CHANGES]) + (f"; and {more} more" if more > 0 else "")


def _is_intact(stage: Stage[Any], entry: Entry) -> bool:
    """Whether a store entry may go into a new generation. An edit through a hard link damages it."""
    digested = stage.description.digested_file
    if not all(
        (entry.tree / name).exists() for name in filter(None, (*stage.description.essential_files, digested))
    ):
        return False
    return not digested or files.sha256_of(entry.tree / digested) == entry.facts["sha256"]


def _damage(stage: Stage[Any], generation: Generation, record: Installed) -> str | None:
    is_gone = stage.folder and not (generation.path / stage.folder).exists()
    if is_gone and (stage.description.checkout or stage.installs_tree):
        return "its files are gone" if stage.installs_tree else "its checkout is gone"
    return stage.check(generation, record)


def _plan_stage(
    stage: Stage[Any],
    active: tuple[Generation, Installed] | None,
    store: Store,
    in_cache: CacheLookup,
    forced: bool,
) -> Action:
    settings, fitting = stage.settings(), list(stage.fitting_inputs())
    state = active[1].stages.get(stage.name) if active else None
    if forced:
        return Action(stage, "build" if fitting else "install", "--force", forced=True)
    if not active or state is None:
        reason = "not installed"
    elif state.settings not in ({**inputs, **settings} for inputs in fitting or [{}]):
        reason = describe_change(state.settings, {**(stage.inputs() or {}), **settings})
    else:
        entry = store.entry(state.entry) if state.entry else None
        damage = "its store entry is gone" if state.entry and not entry else _damage(stage, *active)
        if damage is None:
            return Action(stage, "keep", "up to date", entry)
        reason = damage
    if not fitting:
        return Action(stage, "install", reason)
    for inputs in fitting:
        entry = store.find(stage.name, inputs)
        if entry and _is_intact(stage, entry):
            return Action(stage, "reuse", reason, entry)
    for inputs in fitting:
        if in_cache(stage.name, inputs):
            return Action(stage, "restore", reason, cached=inputs)
    return Action(stage, "build", reason)


def make(
    target: Target, record: Installed | None, in_cache: CacheLookup, forced: Collection[str] = ()
) -> Plan:
    """`record` is that of the active generation."""
    active = (target.prefix.generation(record.generation), record) if record else None
    store = Store(target.prefix.store)
    stages = [stage for stage in stages_of(target) if stage.name != "verify"]
    return Plan(
        target,
        [_plan_stage(stage, active, store, in_cache, stage.name in forced) for stage in stages],
        [name for name in record.stages if name not in target.stages] if record else [],
        record,
    )
