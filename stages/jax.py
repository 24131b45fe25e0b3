"""jax and jaxlib, and the plugin that puts them on ROCm."""

from __future__ import annotations

from typing import TYPE_CHECKING

from rocm_jax_install.building.stage import Stage
from rocm_jax_install.manifests.loader import canonical
from rocm_jax_install.manifests.record import Component
from rocm_jax_install.stages import fixups
from rocm_jax_install.state.store import Entry

if TYPE_CHECKING:
    from rocm_jax_install.building.build_context import BuildContext


class Jax(Stage):
    name = "jax"
    summary = "jax, jaxlib, flax and, for GPUs, the ROCm plugin"
    needs = ("venv", "rocm")
    part = "jax"

    def _plugin_packages(self) -> list[str]:
        names = self.release.jax.plugin.names if self.release.jax.plugin else []
        return [canonical(name).replace("-", "_") for name in names if name.endswith("plugin")]

    def settings(self) -> dict[str, str]:
        return super().settings() | fixups.setting(self.release, "plugin_names", "flaxlib_source")

    def finish(self, work: BuildContext, entry: Entry | None) -> None:
        site_packages, switched_on = work.generation.site_packages, self.release.fixups
        if switched_on.plugin_names or switched_on.flaxlib_source:
            with work.tools.step(self.name, "applying fix-ups") as step:
                for package in self._plugin_packages() if switched_on.plugin_names else []:
                    fixups.plugin_names(site_packages, package, step)
                if switched_on.flaxlib_source:
                    fixups.flaxlib_source(site_packages, step)

    def imports(self) -> list[str]:
        # Only the extension's own import says which library it lacks; jax would hide that.
        extensions = [f"{package}.rocm_plugin_extension" for package in self._plugin_packages()]
        return ["jax", *(["flax"] if "flax" in self.pins() else []), *extensions]

    def components(self, work: BuildContext, entry: Entry | None) -> dict[str, Component]:
        names = ["jax", "jaxlib", *(self.release.jax.plugin.names if self.release.jax.plugin else [])]
        return {canonical(name): work.package_component(name) for name in names}
