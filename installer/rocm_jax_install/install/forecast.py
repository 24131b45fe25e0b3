"""What a plan will cost on this host. It reads the manifest and the cache, and changes nothing."""

import functools
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from packaging.utils import canonicalize_name, canonicalize_version

from rocm_jax_install.base.redact import public_url
from rocm_jax_install.base.text import plural
from rocm_jax_install.building.stage import Stage
from rocm_jax_install.env import child_env
from rocm_jax_install.fetching import mirrors
from rocm_jax_install.fetching.cache import Cache
from rocm_jax_install.host import gpus, preflight, resources
from rocm_jax_install.install import before_lock, options, timings
from rocm_jax_install.install.plan import Action, Plan
from rocm_jax_install.install.request import Request
from rocm_jax_install.manifests.estimates import estimate_of
from rocm_jax_install.manifests.schema import ANY_VERSION, Download, Size
from rocm_jax_install.manifests.stage_names import PACKAGES

# Where a stage comes from. local: a file on this host. store: the prefix has it unpacked already.
How = Literal["download", "compile", "cache", "bundle", "local", "store"]
_DISTRIBUTION = re.compile(r"(.+?)-(\d[^-]*?)(?:-.+\.whl|\.tar\.gz|\.zip)")


@dataclass(frozen=True)
class Time:
    least: float
    most: float
    # Whether this site's cache gave it, rather than the manifest.
    recorded: bool
    source: str


@dataclass(frozen=True)
class Row:
    name: str
    verb: str
    reason: str
    stage: Stage[Any] | None = None
    # None where nothing is fetched or built.
    how: How | None = None
    # Set if it takes time of its own: the key that this is recorded under. Other work counts as `packages`.
    time_key: Mapping[str, object] | None = None
    # These two are None where unknown.
    time: Time | None = None
    download: Size | None = None
    downloads: bool = False
    # Disk, scratch and memory, as far as they are known.
    sizes: Mapping[str, Size] = field(default_factory=dict)


@dataclass(frozen=True)
class Forecast:
    plan: Plan
    rows: list[Row]
    jobs: int
    cache: Cache
    scratch: Path
    space: preflight.Space
    from_bundle: bool


class _Forecaster:
    def __init__(self, request: Request, planned: Plan, environ: Mapping[str, str]) -> None:
        self._request, self._plan, self._user, self._target = request, planned, environ, planned.target
        self.cache, self.jobs = options.cache_for(request), options.jobs_for(request, environ)
        self._mirrors = options.mirrors_for(request, planned.target.release.mirrors)
        self.from_bundle = planned.target.versions is not None

    @functools.cached_property
    def _cached_packages(self) -> set[tuple[str, str]]:
        """Each name with its version, and with the wildcard."""
        found = filter(None, map(_DISTRIBUTION.fullmatch, self.cache.file_names()))
        return {
            (canonicalize_name(match[1]), version)
            for match in found
            for version in (canonicalize_version(match[2]), ANY_VERSION)
        }

    def _archive(self, archive: Download) -> How:
        note = None if archive.sha256 else self.cache.note("url", public_url(archive.url))
        if self.cache.has(archive.sha256 or (note.facts.get("sha256") if note else None)):
            return "cache"
        return self._fetched(archive.url)

    def _fetched(self, url: str) -> How:
        return "local" if mirrors.rewrite(url, self._mirrors).startswith(("file://", "/")) else "download"

    def _parts(self, stage: Stage[Any]) -> Iterator[How]:
        """Where each thing that the stage names comes from. What those require is not known offline."""
        description, target = stage.description, self._target
        for name, pin in stage.pins().items():
            cached = (name, canonicalize_version(pin.version)) in self._cached_packages
            yield "cache" if cached else "download"
        if description.archives:
            yield min(map(self._archive, description.archives), key=["cache", "local", "download"].index)
        if checkout := description.checkout:
            kept = checkout.path(target).exists() or self.cache.note("checkout", checkout.cache_key(target))
            yield "cache" if kept else self._fetched(checkout.source.repository)
        if stage.name == "venv" and target.python.path is None:
            yield "cache" if self.cache.note("python", target.python.minor) else "download"

    def _origin(self, action: Action) -> How | None:
        stage = action.stage
        if action.verb in ("reuse", "restore"):
            return "store" if action.verb == "reuse" else "cache"
        parts = set(self._parts(stage))
        if not parts and estimate_of(stage.release, stage.estimate_key).download:
            # Its packages are listed in the checkout of a stage that it needs.
            parts = {part for need in stage.needed_stages() for part in self._parts(need)}
        if self.from_bundle and (action.verb == "build" or "download" in parts):
            return "bundle"
        order: tuple[How, ...] = ("download", "local", "cache")
        return next((how for how in order if how in parts), None)

    def _time(self, estimate: str, key: Mapping[str, object], *, scales: bool = False) -> Time | None:
        """A compile's time is taken to be in inverse proportion to its jobs."""
        jobs = resources.busy_processors(self.jobs)
        if recorded := timings.nearest(self.cache, key, jobs):
            then, least, most = recorded[0], recorded[1], recorded[1]
            source = "Recorded in the cache"
        elif figure := estimate_of(self._target.release, estimate).time:
            then, least, most = figure.jobs or jobs, figure.minutes[0] * 60, figure.minutes[-1] * 60
            source = figure.source
        else:
            return None
        if scales and then != jobs:
            source += f"; scaled from {plural(then, 'job')} to {jobs}"
            least, most = least * then / jobs, most * then / jobs
        return Time(least, most, recorded is not None, source)

    def _stage_row(self, action: Action) -> Row:
        stage, target = action.stage, self._target
        row = Row(stage.name, action.verb, action.reason, stage)
        if action.verb == "keep":
            return row
        if (route := target.routes.get(stage.name)) and route.reason:
            row = replace(row, reason=f"{row.reason}; from source: {route.reason}")
        how, builds = self._origin(action), action.verb == "build"
        downloads = how == "download"
        if builds and stage.compiles and not self.from_bundle:
            # Repositories are cloned afresh for each build.
            clones = [self._fetched(source.repository) for source in stage.description.sources]
            how, downloads = "compile", downloads or "download" in clones
        row = replace(row, how=how, downloads=downloads, sizes=self._sizes(action))
        if downloads:
            row = replace(row, download=estimate_of(target.release, stage.estimate_key).download)
        if builds and how != "bundle":
            # Not its inputs: a build with the same ones would be in the cache, and need no time.
            key = {"stage": stage.estimate_key, "how": how, "targets": (stage.inputs() or {}).get("targets")}
            row = replace(
                row, time_key=key, time=self._time(stage.estimate_key, key, scales=how == "compile")
            )
        return row

    def _sizes(self, action: Action) -> dict[str, Size]:
        needs = action.needs(builds=not self.from_bundle)
        own = {"disk": needs.disk_gb, "scratch": needs.scratch_gb, "memory": needs.memory_gb}
        sizes = {kind: Size(gb=gb, source="The builder's allowance") for kind, gb in own.items() if gb}
        return sizes | action.sizes(builds=not self.from_bundle)

    def _packages_row(self, stages: list[Row]) -> Row:
        work = {row.name: row.how for row in stages if row.verb != "keep" and not row.time_key}
        key = {"stage": PACKAGES, "release": self._target.release.name, "work": work}
        reason = "the Python packages of all stages"
        return Row(PACKAGES, "install", reason, time_key=key, time=self._time(PACKAGES, key))

    def _verify_row(self) -> Row:
        request, record, target = self._request, self._plan.active, self._target
        if not request.verify:
            return Row("verify", "skip", "--no-verify")
        if self._plan.makes_generation or not record:
            reason = "for every new generation"
        else:
            reason = f"generation {record.generation}: {record.verification.status}"
            if not before_lock.wants_verification(request, record, self._user):
                return Row("verify", "keep", reason)
        key = {"stage": "verify", "release": target.release.name, "stages": target.stages}
        like = {**key, "gpus": len(gpus.from_kfd()), "train": request.train}
        time = self._time("verify", like)
        # The manifest's figure is for a verification without training.
        known = time if time and (time.recorded or not request.train) else None
        return Row("verify", "run", reason, time_key=like, time=known)

    def rows(self) -> list[Row]:
        rows = list(map(self._stage_row, self._plan.actions))
        packages = [self._packages_row(rows)] if self._plan.makes_generation else []
        removed = [Row(name, "remove", "no longer part of this environment") for name in self._plan.removed]
        return [*rows, *removed, *packages, self._verify_row()]


def make(request: Request, planned: Plan, environ: Mapping[str, str]) -> Forecast:
    forecaster, prefix = _Forecaster(request, planned, environ), planned.target.prefix
    scratch = child_env.scratch_path(prefix, environ)
    needs = planned.host_needs(builds=not forecaster.from_bundle)
    space = preflight.measure_space(needs, prefix.path, scratch, environ)
    return Forecast(
        planned, forecaster.rows(), forecaster.jobs, forecaster.cache, scratch, space, forecaster.from_bundle
    )
