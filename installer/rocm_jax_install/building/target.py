"""The environment that a run aims for, with every choice made."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from rocm_jax_install.fetching.git import is_commit, source_key
from rocm_jax_install.host.interpreter import Interpreter
from rocm_jax_install.host.site_rocm import SiteRocm
from rocm_jax_install.manifests.loader import Manifest
from rocm_jax_install.manifests.record import Choices, Route
from rocm_jax_install.manifests.release import Release
from rocm_jax_install.manifests.schema import Source
from rocm_jax_install.state.prefix import Prefix

NOT_LOOKED_UP = "(not looked up yet)"


@dataclass(frozen=True)
class Target:
    prefix: Prefix
    manifest: Manifest
    python: Interpreter
    arch: list[str]
    stages: list[str]
    choices: Choices
    # Branches, tags and short ids, frozen.
    commits: Mapping[str, str]
    # From a bundle: the exact version of every package.
    versions: Mapping[str, str] | None = None
    # For the stages that can be made in several ways.
    routes: Mapping[str, Route] = field(default_factory=dict)
    # For a release that brings no ROCm of its own.
    site_rocm: SiteRocm | None = None

    @property
    def release(self) -> Release:
        return self.manifest.release

    @property
    def own_maxtext(self) -> Path | None:
        """The user's own checkout, which is used as it is."""
        folder = self.choices.variables.get("MAXTEXT_DIR")
        return Path(folder) if folder else None

    @property
    def site_packages(self) -> str:
        """Its place in a generation."""
        return f"venv/lib/python{self.python.minor}/site-packages"

    def commit(self, source: Source) -> str:
        return source.ref if is_commit(source.ref) else self.commits.get(source_key(source), NOT_LOOKED_UP)
