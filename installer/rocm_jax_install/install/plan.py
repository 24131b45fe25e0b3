"""Decides what a run will do, and why. It reads the prefix, and changes nothing."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Literal

from rocm_jax_install.building.stage import Stage
from rocm_jax_install.building.target import Target
from rocm_jax_install.host.preflight import Needs
from rocm_jax_install.manifests.record import Installed
from rocm_jax_install.manifests.stage_names import StageName
from rocm_jax_install.stages import STAGES
from rocm_jax_install.state.prefix import Generation
from rocm_jax_install.state.store import Entry, Inputs, Store

# keep: as it is. install: changes, with nothing to build. reuse: from the store. restore: from the cache.
Verb = Literal["keep", "install", "reuse", "restore", "build"]
# Truthy if the cache has this stage's build. A dry run only looks; a real one also checks the digest.
CacheLookup = Callable[[str, Inputs], object]
_SHOWN_CHANGES = 4


@dataclass(frozen=True)
class Action:
    stage: Stage
    verb: Verb
    reason: str
    entry: Entry | None = None
    # For `restore`: the inputs under which the cache has it.
    cached: Inputs | None = None
    forced: bool = False


@dataclass(frozen=True)
class Plan:
    target: Target
    actions: list[Action]
    removed: list[StageName]

    @property
    def makes_generation(self) -> bool:
        return bool(self.removed) or any(action.verb != "keep" for action in self.actions)

    def host_needs(self, *, builds: bool = True) -> dict[str, Needs]:
        """`builds` is false when a bundle, not yet unpacked, will bring every build."""
        changing = (action for action in self.actions if action.verb != "keep")
        return {
            each.stage.name: each.stage.host_needs(building=builds and each.verb == "build")
            for each in changing
        }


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


def _plan_stage(
    stage: Stage,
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
        damage = "its store entry is gone" if state.entry and not entry else stage.check(*active)
        if damage is None:
            return Action(stage, "keep", "up to date", entry)
        reason = damage
    if not fitting:
        return Action(stage, "install", reason)
    for inputs in fitting:
        entry = store.find(stage.name, inputs)
        if entry and stage.is_intact(entry):
            return Action(stage, "reuse", reason, entry)
    for inputs in fitting:
        if stage.compiles and in_cache(stage.name, inputs):
            return Action(stage, "restore", reason, cached=inputs)
    return Action(stage, "build", reason)


def make(
    target: Target, record: Installed | None, in_cache: CacheLookup, forced: Collection[str] = ()
) -> Plan:
    """`record` is that of the active generation."""
    active = (target.prefix.generation(record.generation), record) if record else None
    store = Store(target.prefix.store)
    stages = [STAGES[name](target) for name in target.stages if name != "verify"]
    return Plan(
        target,
        [_plan_stage(stage, active, store, in_cache, stage.name in forced) for stage in stages],
        [name for name in record.stages if name not in target.stages] if record else [],
    )
