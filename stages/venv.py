"""The venv itself, and the packages that belong to no other stage."""

from __future__ import annotations

from typing import TYPE_CHECKING

from rocm_jax_install.base import files
from rocm_jax_install.base.text import MIB, read_text
from rocm_jax_install.building.stage import Description, Provided, Stage
from rocm_jax_install.manifests.record import Activation, Component, Installed
from rocm_jax_install.manifests.schema import (
    Settings,
)
from rocm_jax_install.python import site
from rocm_jax_install.state.prefix import Generation
from rocm_jax_install.state.store import Entry

if TYPE_CHECKING:
    from rocm_jax_install.building.build_context import BuildContext


class Venv(Stage[Settings]):
    name = "venv"
    summary = "Python, pip and the manifest's own [packages]"
    explanation = (
        "Makes the virtual environment that every other stage installs into. It uses --python, else a "
        "fitting Python of this host, else downloads one. Every run includes it."
    )
    needs = ()

    def describe(self) -> Description:
        python, lock = self.target.python, self.target.manifest.lock_path
        rules = [self.release.python.model_dump(exclude={"lock"}), lock and read_text(lock, 16 * MIB)]
        settings = {
            "Python": f"{python.minor} at {python.path or '(to be downloaded)'}",
            "prefix": str(self.target.prefix.path),
            "resolution rules": files.key_of(rules),
            **({"linked packages": "on"} if self.target.choices.link_packages else {}),
        }
        return Description(
            settings,
            version=f"Python {python.version if python.path else python.minor}",
            note=""
            if python.path
            else "no fitting Python was found, so it is fetched. --python names your own",
        )

    def check(self, generation: Generation, record: Installed) -> str | None:
        if not generation.python.exists():
            return "its Python is gone"
        if self.target.versions not in (None, {package.name: package.version for package in record.packages}):
            return "the bundle has other versions"
        changes = list(site.drift(generation.site_packages, record))
        return "; ".join(changes[:3]) + ("; and more" if changes[3:] else "") or None

    def provide(self, context: BuildContext, entry: Entry | None) -> Provided:
        generation, python = context.generation, self.target.python
        libraries = list(python.library_folders)
        activation = Activation(
            fixed={
                "PRIMUS_JAX_BASE": str(self.target.prefix.path),
                "VENV_DIR": str(generation.venv),
                "VIRTUAL_ENV": str(generation.venv),
                "WORKSPACE_DIR": str(generation.path),
            },
            paths={
                "PATH": [str(generation.venv / "bin")],
                **({"LD_LIBRARY_PATH": libraries} if libraries else {}),
            },
            # As a URL, since both tools split the variable at spaces.
            words=dict.fromkeys(("PIP_CONSTRAINT", "UV_CONSTRAINT"), generation.constraints_path.as_uri()),
            unset=["PYTHONHOME"],
        )
        assert python.path is not None
        origin = (
            "downloaded by uv"
            if python.path.is_relative_to(self.target.prefix.pythons)
            else "found on the host"
        )
        found = Component(version=python.version, url=python.path.as_uri(), route="prebuilt", reason=origin)
        return Provided({"python": found}, activation)
