"""What a generation holds now, beside what its release pinned and its record says."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from packaging.utils import canonicalize_name

from rocm_jax_install.base import console
from rocm_jax_install.base.errors import BadInput
from rocm_jax_install.base.redact import public_url
from rocm_jax_install.manifests import loader
from rocm_jax_install.manifests.record import Installed
from rocm_jax_install.manifests.release import Release
from rocm_jax_install.manifests.schema import ANY_VERSION, Source
from rocm_jax_install.python import site
from rocm_jax_install.state.prefix import Generation

State = Literal["ok", "changed", "removed", "added", "edited"]


@dataclass(frozen=True)
class Item:
    """A component of the stack, or one Python package. `installed` is None for what is gone."""

    kind: Literal["component", "package"]
    name: str
    pinned: str | None
    installed: str | None
    route: Literal["built", "prebuilt", "checkout", "editable", "user"]
    state: State = "ok"
    origin: str | None = None
    commit: str | None = None
    sha256: str | None = None
    digest_source: str | None = None
    # For a component that is installed as one Python package, that package.
    package: str | None = None

    @property
    def reference(self) -> str:
        """Its name in a bill of materials. A component that is just a package goes by the package's."""
        return f"package:{self.package}" if self.package and not self.commit else f"{self.kind}:{self.name}"


def _component_pin(release: Release, name: str, from_source: bool) -> str | None:
    part = release.site.get(name) or release.tables().get(name)
    source, version = getattr(part, "source", None), getattr(part, "version", None)
    if name == "python":
        return release.host.python
    return source.ref if isinstance(source, Source) and (from_source or not version) else version


def recorded_items(record: Installed, release: Release | None = None) -> Iterator[Item]:
    listed = release.pins(record.arch) if release else ()
    pins: dict[str, str] = {
        canonicalize_name(name): pin.version for _, name, pin in listed if pin.version != ANY_VERSION
    }
    by_digest = {package.sha256: package.name for package in record.packages if package.sha256}
    for name, part in record.components.items():
        built = part.route == "source"
        in_store = name in record.stages and record.stages[name].entry
        package = by_digest.get(part.sha256 or "") or (name if name in pins else None)
        yield Item(
            "component",
            name,
            (_component_pin(release, name, built) if release else None) or pins.get(package or ""),
            part.version or part.commit or part.sha256,
            "prebuilt" if not built else "built" if part.sha256 or part.version or in_store else "checkout",
            origin=part.url,
            commit=part.commit,
            sha256=part.sha256,
            digest_source=part.digest_source,
            package=package,
        )
    for each in record.packages:
        yield Item(
            "package",
            each.name,
            pins.get(each.name),
            each.version,
            "built" if each.origin == "built" else "editable" if each.origin == "editable" else "prebuilt",
            origin=each.url,
            sha256=each.sha256,
            digest_source=each.digest_source,
        )


def _origin_of(distribution: site.Distribution) -> str | None:
    return public_url(distribution.direct_url["url"]) if distribution.direct_url else None


def release_of(generation: Generation) -> Release | None:
    """Raises BadInput if its builders come from a package that only the administrator has."""
    return loader.load(str(generation.manifest_path)).release if generation.manifest_path.exists() else None


def take_stock(generation: Generation, record: Installed, states: dict[tuple[str, str], State]) -> list[Item]:
    """`states` holds, by kind and name, what is not as recorded. A replaced package loses its digest."""
    try:
        release = release_of(generation)
    except BadInput as problem:
        console.warn(f"The pins are not shown. {problem.summary}")
        release = None
    present = {each.name: each for each in site.distributions(generation.site_packages)}
    items = []
    for item in recorded_items(record, release):
        package = item.name if item.kind == "package" else item.package
        if package and package not in present:
            item = replace(item, installed=None, state="removed")
        elif package and states.get(("package", package)) == "changed":
            now = present[package]
            item = replace(item, state="changed", sha256=None, digest_source=None)
            if now.version != item.installed or now.installer != "uv":
                item = replace(item, installed=now.version, route="user", origin=_origin_of(now), commit=None)
        else:
            item = replace(item, state=states.get((item.kind, item.name), "ok"))
        items.append(item)
    for each in site.added_by_user(generation.site_packages, record):
        items.append(Item("package", each.name, None, each.version, "user", "added", _origin_of(each)))
    return items


def licences(folder: Path) -> dict[str, str]:
    """Each package's licence, as its metadata names it."""
    from importlib.metadata import PathDistribution

    found = {}
    for each in site.distributions(folder):
        if not (each.info / "METADATA").is_file():
            continue
        metadata = PathDistribution(each.info).metadata
        names = [*metadata.get_all("License-Expression", []), *metadata.get_all("License", [])]
        names += [
            c.rpartition(":: ")[2] for c in metadata.get_all("Classifier", []) if c.startswith("License ::")
        ]
        # Some packages put the whole text in the field.
        if short := [
            name for name in names if name and len(name) <= 100 and "\n" not in name and name != "UNKNOWN"
        ]:
            found[each.name] = short[0]
    return found
