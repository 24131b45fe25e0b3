"""The environment that a run aims for, with every choice made."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from rocm_jax_install.base.redact import public_url
from rocm_jax_install.fetching.git import is_commit, source_key
from rocm_jax_install.host.interpreter import Interpreter
from rocm_jax_install.manifests.loader import Manifest
from rocm_jax_install.manifests.record import Choices, Route
from rocm_jax_install.manifests.schema import Release, Source
from rocm_jax_install.manifests.stage_names import StageName
from rocm_jax_install.state.prefix import Prefix

NOT_LOOKED_UP = "(not looked up yet)"


@dataclass(frozen=True)
class Target:
    prefix: Prefix
    manifest: Manifest
    python: Interpreter
    arch: list[str]
    stages: list[StageName]
    choices: Choices
    # Branches, tags and short ids, frozen.
    commits: Mapping[str, str]
    # Why TransformerEngine is built from source; None for the prebuilt one.
    te_source_reason: str | None = None
    # Whether the index has yet to confirm that it still lists the prebuilt one.
    te_undecided: bool = False
    # From a bundle: the exact version of every package.
    versions: Mapping[str, str] | None = None
    routes: Mapping[str, Route] = field(default_factory=dict)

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

    @property
    def rocm_from_wheels(self) -> bool:
        return bool(self.release.rocm and self.release.rocm.wheels)

    def commit(self, source: Source) -> str:
        return source.ref if is_commit(source.ref) else self.commits.get(source_key(source), NOT_LOOKED_UP)

    def rocm_identity(self) -> str:
        """Which ROCm a build links against. The GPU families of one tarball count as the same."""
        rocm = self.release.rocm
        assert rocm is not None
        if rocm.tarball is None:
            return f"{rocm.version} from wheels, for {self.python.abi}"
        return f"{rocm.version} from {public_url(rocm.tarball.url)} {rocm.tarball.sha256 or ''}".strip()
