"""A release: the keys that every manifest has, and a table for each stage, whose schema is the stage's."""

import functools
import graphlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import BeforeValidator, Field, SerializeAsAny, create_model

from rocm_jax_install.manifests import stage_names
from rocm_jax_install.manifests.schema import (
    Environment,
    Estimate,
    Fixups,
    Host,
    Index,
    Name,
    Pin,
    PinTable,
    Python,
    Settings,
    SiteName,
    SiteSettings,
    Table,
    WithPackages,
)

if TYPE_CHECKING:
    from rocm_jax_install.building.stage import Stage

_LAST = ("manifest", "verify")


class Release(Table):
    """One tested combination of the stack."""

    packages: dict[Name, Pin] = Field(default={}, description="Python packages of no other stage")
    format: Literal[1] = 1
    name: Name
    description: str = ""
    platform: Literal["rocm", "cpu"]
    stages: list[Name] = Field(description="What `all` means. Other described stages are optional")
    unconfirmed: dict[str, str] = Field(
        default={}, description="Keys that rest on unconfirmed facts, and how so"
    )
    mirrors: dict[str, str] = Field(default={}, description="As --mirror FROM=TO")
    indexes: dict[Name, Index] = {}
    host: Host
    python: Python = Field(default_factory=Python)
    build: WithPackages = Field(default_factory=WithPackages, description="Tools for the source builds")
    site: dict[SiteName, SiteSettings] = {}
    fixups: Fixups = Field(default_factory=Fixups)
    environment: Environment = Field(default_factory=Environment)
    administrator: dict[str, list[str]] = Field(
        default={}, description="Commands that need root: printed, never run"
    )
    estimates: dict[Name, Estimate] = Field(
        default={}, description="Costs, by stage; also of te_source, rocm_wheels and packages"
    )

    def tables(self) -> dict[str, Settings]:
        """The stages' tables that this release has, by their dotted keys."""
        own = {key: getattr(self, key) for key in _schemas()}
        sites = {f"site.{name}": table for name, table in self.site.items()}
        return {key: table for key, table in (own | sites).items() if table is not None}

    def stage_classes(self) -> dict[str, "type[Stage[Any]]"]:
        """Every stage on offer, each after those that it needs. Raises graphlib.CycleError."""
        tables, found = self.tables(), {}
        for name, stage in stage_names.built_in_stages().items():
            if not stage.table or (stage.table in tables and tables[stage.table].offers(name)):
                found[name] = stage
        last = {name: found.pop(name) for name in _LAST}
        needs = {
            name: (*stage_names.builder(each.build).needs, *each.needs) for name, each in self.site.items()
        }
        for name in graphlib.TopologicalSorter(needs).static_order():
            if table := self.site.get(name):
                found[name] = _site_stage(name, table.build, needs[name])
        return found | last

    def offers(self, stage: str) -> bool:
        return stage in self.stage_classes()

    @property
    def default_stages(self) -> list[str]:
        """What `all` means."""
        return [*self.stages, *(name for name, table in self.site.items() if not table.optional)]

    def pins(self, arch: list[str] | None = None) -> Iterator[tuple[str, str, PinTable]]:
        """Every run-time pin, as (manifest key, package, pin). The key starts with its table's."""
        for name, pin in self.packages.items():
            yield f"packages.{name}", name, pin
        for key, table in self.tables().items():
            for inner, name, pin in table.pins(arch or self.host.targets):
                yield f"{key}.{inner}", name, pin

    def source_pins(self) -> Iterator[tuple[str, str, PinTable]]:
        """The same for the packages that stages fetch themselves, outside the resolution."""
        for key, table in self.tables().items():
            for inner, name, pin in table.source_pins():
                yield f"{key}.{inner}", name, pin


@functools.cache
def _site_stage(name: str, build: str, needs: tuple[str, ...]) -> "type[Stage[Any]]":
    base = stage_names.builder(build)
    own = {"name": name, "table": f"site.{name}", "needs": tuple(dict.fromkeys(needs))}
    return type(base.__name__, (base,), own | {"folder": name if base.installs_tree else None})


@functools.cache
def _schemas() -> dict[str, type[Settings]]:
    return {stage.table: stage.schema for stage in stage_names.built_in_stages().values() if stage.table}


def _site_table(value: object) -> object:
    """Each builder has a schema of its own."""
    build = value.get("build") if isinstance(value, dict) else None
    name = build if isinstance(build, str) else "wheel"
    return stage_names.builder(name).schema.model_validate(value)


@functools.cache
def release_model() -> type[Release]:
    """`Release`, with a field for each stage's table."""
    fields: dict[str, Any] = {key: (schema | None, None) for key, schema in _schemas().items()}
    fields["jax"] = (_schemas()["jax"], ...)
    by_builder = BeforeValidator(_site_table, json_schema_input_type=stage_names.builder("wheel").schema)
    table = Annotated[SerializeAsAny[SiteSettings], by_builder]
    fields["site"] = (dict[SiteName, table], Field(default={}, description="The site's own stages"))
    return create_model("Release", __base__=Release, __doc__=Release.__doc__, **fields)
