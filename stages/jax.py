"""jax and jaxlib, and the plugin that puts them on ROCm."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from packaging.utils import canonicalize_name
from packaging.version import Version
from pydantic import Field

from rocm_jax_install.building.stage import Description, Provided, Stage
from rocm_jax_install.manifests.release import Release
from rocm_jax_install.manifests.schema import (
    Distributions,
    Pins,
    PinTable,
    VersionText,
    WithPackages,
)
from rocm_jax_install.stages import fixups
from rocm_jax_install.state.store import Entry

if TYPE_CHECKING:
    from rocm_jax_install.building.build_context import BuildContext


class Plugin(Distributions):
    version: VersionText


class JaxSettings(WithPackages):
    version: VersionText = Field(description="Of jax and jaxlib alike")
    plugin: Plugin | None = None

    def pins(self, arch: list[str]) -> Pins:
        yield from (("version", name, PinTable(version=self.version)) for name in ("jax", "jaxlib"))
        yield from super().pins(arch)
        if plugin := self.plugin:
            yield from (
                ("plugin", name, PinTable(version=plugin.version, index=plugin.index))
                for name in plugin.names
            )

    def contradictions(self, release: Release) -> Iterator[tuple[str, str]]:
        if self.plugin and Version(self.plugin.version).release != Version(self.version).release:
            yield "version", f"jax {self.version} conflicts with jax.plugin.version {self.plugin.version}"


class Jax(Stage[JaxSettings]):
    name = table = "jax"
    schema = JaxSettings
    summary = "jax, jaxlib, flax and, for GPUs, the ROCm plugin"
    explanation = (
        "All of them are prebuilt wheels. Naming this stage alone gives a working JAX without the long "
        "builds."
    )
    needs = ("venv", "rocm")

    def describe(self) -> Description:
        # The version comes first in the plan's reasons.
        own = fixups.setting(self.release, "plugin_names", "flaxlib_source")
        return Description({"jax": self.spec.version, **own}, version=self.spec.version)

    def provide(self, context: BuildContext, entry: Entry | None) -> Provided:
        site_packages, switched_on = context.generation.site_packages, self.release.fixups
        names = [canonicalize_name(name) for name in (self.spec.plugin.names if self.spec.plugin else [])]
        plugins = [name.replace("-", "_") for name in names if name.endswith("plugin")]
        if switched_on.plugin_names or switched_on.flaxlib_source:
            with context.tools.step(self.name, "applying fix-ups") as step:
                for package in plugins if switched_on.plugin_names else []:
                    fixups.plugin_names(site_packages, package, step)
                if switched_on.flaxlib_source:
                    fixups.flaxlib_source(site_packages, step)
        # Only the extension's own import says which library it lacks; jax would hide that.
        extensions = [f"{package}.rocm_plugin_extension" for package in plugins]
        return Provided(
            {name: context.package_component(name) for name in ("jax", "jaxlib", *names)},
            imports=["jax", *(["flax"] if "flax" in self.pins() else []), *extensions],
        )
