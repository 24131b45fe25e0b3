"""What every builder shares: the manifest's table, the source, the store key and the checks."""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, TypeVar

from pydantic import BeforeValidator, Field

from rocm_jax_install.base import files
from rocm_jax_install.base.console import Step
from rocm_jax_install.base.errors import Failure, did_you_mean
from rocm_jax_install.base.redact import public_url
from rocm_jax_install.building import variables
from rocm_jax_install.building.stage import Description, Provided, Stage, short_ref
from rocm_jax_install.host.preflight import Needs
from rocm_jax_install.manifests.record import Activation, CheckCommand, Component
from rocm_jax_install.manifests.schema import (
    Download,
    InnerPath,
    ModuleName,
    Name,
    Pin,
    SiteSettings,
    Source,
    Table,
    Value,
    VariableName,
)
from rocm_jax_install.stages.rocm import Rocm, rocm_identity
from rocm_jax_install.state.store import Entry, Facts, Inputs

if TYPE_CHECKING:
    from rocm_jax_install.building.build_context import BuildContext
    from rocm_jax_install.manifests.release import Release


def _archive_or_repository(value: object) -> object:
    """Left to itself, pydantic would complain of both forms at once."""
    is_archive = isinstance(value, Download) or (isinstance(value, dict) and value.keys() & {"url", "sha256"})
    if not is_archive and isinstance(value, dict) and "repository" not in value:
        raise ValueError("must be { repository, ref } or { url, sha256 }")
    source = (Download if is_archive else Source).model_validate(value)
    if isinstance(source, Source) and ":" not in source.repository and not source.repository.startswith("/"):
        raise ValueError("`repository` must be a URL or an absolute path")
    return source


class Check(Table):
    imports: list[ModuleName] = Field(default=[], description="Modules that must import")
    command: list[Value] = Field(default=[], description="A program and its arguments; it must exit with 0")
    needs_gpu: bool = Field(default=False, description="Skip the command on a machine without a GPU")


class BuildSettings(SiteSettings):
    source: Annotated[Source | Download, BeforeValidator(_archive_or_repository)]
    version: str | None = Field(default=None, description="For the record; a wheel knows its own")
    subdirectory: InnerPath | None = Field(default=None, description="Where the project lies in the source")
    arguments: list[Value] = Field(
        default=[], description="For configure or cmake; a wheel's KEY=VALUE settings"
    )
    build_packages: dict[Name, Pin] = Field(
        default={}, description="Python packages that only the build needs"
    )
    build_variables: dict[VariableName, Value] = Field(default={}, description="Set during the build")
    variables: dict[VariableName, Value] = Field(default={}, description="Set by env.sh, unless the user has")
    check: Check = Field(default_factory=Check)

    def contradictions(self, release: Release) -> Iterator[tuple[str, str]]:
        for name in self.variables.keys() & {"PATH", "LD_LIBRARY_PATH"}:
            yield f"variables.{name}", "a search path goes under [environment.paths]"
        folders = [name for name, stage in release.stage_classes().items() if stage.folder]
        known = ["prefix", "arch", "arch_commas", *folders]
        texts = {"arguments": self.arguments, "variables": list(self.variables.values())}
        for key, values in (texts | {"build_variables": list(self.build_variables.values())}).items():
            for name in re.findall(r"(?<!\$)\{([A-Za-z][\w-]*)\}", "\n".join(values)):
                if name not in known:
                    yield key, f"this release has no placeholder {{{name}}}. {did_you_mean(name, known)}"


B = TypeVar("B", bound=BuildSettings)


class SourceBuild(Stage[B]):
    """Fetches a repository or an archive. A subclass adds `build`, and ends it with `self.facts()`."""

    schema = BuildSettings
    compiles = True
    build_tools: ClassVar[Needs] = Needs()

    def inputs(self) -> Inputs:
        spec, target = self.spec, self.target
        source = spec.source
        inputs = {
            "source": target.commit(source)
            if isinstance(source, Source)
            else source.sha256 or public_url(source.url),
            "glibc": target.python.glibc,
            "recipe": "1",
        }
        # Whatever a builder's own schema adds counts too. These keys shape no build, or are above.
        own = spec.model_dump(
            exclude={"source", "version", "variables", "check", "optional"}, exclude_defaults=True
        )
        inputs |= {key: str(value) for key, value in own.items()}
        used = {"arch": ";".join(target.arch), "prefix": str(target.prefix.path)}
        inputs |= {name: value for name, value in used.items() if "{" + name in str(own)}
        for stage in self.needed_stages():
            inputs |= {f"{stage.name} {key}": value for key, value in _identity(stage).items()}
        return inputs

    def describe(self) -> Description:
        spec = self.spec
        check = [*spec.check.imports, *spec.check.command]
        if spec.check.needs_gpu:
            check.append("(GPU)")
        settings = {f"${name}": value for name, value in spec.variables.items()}
        return Description(
            settings | {"check": " ".join(check), "version": spec.version or ""},
            sources=[spec.source] if isinstance(spec.source, Source) else [],
            build_host=self.build_tools,
            version=spec.version or (short_ref(spec.source) if isinstance(spec.source, Source) else ""),
            archives=[spec.source] if isinstance(spec.source, Download) else [],
        )

    def fetch(self, context: BuildContext, step: Step) -> None:
        source, folder = self.spec.source, context.folder(self) / "source"
        if isinstance(source, Source):
            context.fetch_source(self, source, step, submodules=True)
            self._facts = context.source_facts(source)
        elif folder.exists():
            self._facts = context.tools.downloader.fetch(source.url, source.sha256, step).facts()
        else:
            with files.staged(folder) as temporary:
                self._facts = context.tools.downloader.unpack(
                    source.url, source.sha256, temporary, step
                ).facts()

    def facts(self) -> Facts:
        """Where the source came from."""
        return dict(self._facts)

    def project(self, context: BuildContext, *markers: str) -> Path:
        """The project's folder in the source, which must hold one of the `markers`."""
        top = context.folder(self) / "source"
        entries = list(top.iterdir())
        top = entries[0] if len(entries) == 1 and entries[0].is_dir() else top
        folder = top / (self.spec.subdirectory or "")
        if markers and not any((folder / marker).exists() for marker in markers):
            where = self.spec.subdirectory or "its top folder"
            raise Failure(
                f"{self._facts['url']} has no {' or '.join(markers)} in {where}",
                hint=f"Check `build` and `subdirectory` under [{self.table}].",
            )
        return folder

    def filled(self, context: BuildContext, values: list[str]) -> list[str]:
        """The values, with the paths that their {placeholders} have during the build."""
        filled = variables.fill(self.target, context.build_paths(self), values)
        if len(filled) < len(values):
            raise Failure(f"[{self.table}] has a {{placeholder}} of a stage that is not among its `needs`")
        return filled

    def environment(self, context: BuildContext) -> dict[str, str]:
        own = self.spec.build_variables
        return context.build_variables(self) | dict(
            zip(own, self.filled(context, list(own.values())), strict=True)
        )

    def provide(self, context: BuildContext, entry: Entry | None) -> Provided:
        assert entry is not None
        spec = self.spec
        facts = {
            "version": spec.version,
            **entry.facts,
            "route": "source",
            "reason": f"built by [{self.table}]",
        }
        return Provided(
            {self.name: Component.model_validate(facts)},
            Activation(defaults=spec.variables),
            spec.check.imports,
            CheckCommand(command=spec.check.command, needs_gpu=spec.check.needs_gpu)
            if spec.check.command
            else None,
        )


def _identity(stage: Stage[Any]) -> dict[str, str]:
    """What a build against this stage depends on. The venv's settings name the prefix, and do not count."""
    if isinstance(stage, Rocm):
        return {"is": rocm_identity(stage.target), "targets": ";".join(stage.target.arch)}
    if (inputs := stage.inputs()) is not None:
        return {"build": files.key_of({key: value for key, value in inputs.items() if key != "glibc"})}
    return {} if stage.name == "venv" else stage.settings()
