"""The inventory as a CycloneDX 1.6 bill of materials."""

import re
import uuid
from collections.abc import Mapping, Sequence
from datetime import datetime, timezone
from urllib.parse import quote

from rocm_jax_install import __version__
from rocm_jax_install.audit.dependencies import Graph, reached_from
from rocm_jax_install.audit.inventory import Item
from rocm_jax_install.manifests.record import Installed, Status

_TOOL = "rocm-jax-install"
_ROOT = "environment"


def _properties(**values: object) -> list[dict[str, str]]:
    return [
        {"name": f"{_TOOL}:{name.replace('_', '-')}", "value": str(value)}
        for name, value in values.items()
        if value
    ]


def _package_url(item: Item) -> str:
    """The origin is part of it: PyPI has unrelated projects under some of AMD's names."""
    repository = re.fullmatch(r"https://github\.com/([\w.-]+/[\w.-]+?)(?:\.git)?/?", item.origin or "")
    if repository and item.commit:
        return f"pkg:github/{repository[1].lower()}@{item.commit}"
    kind = "pypi" if item.kind == "package" else "generic"
    version = f"@{quote(item.installed, safe='')}" if item.installed else ""
    origin = (
        f"?{'vcs' if item.commit else 'download'}_url={quote(item.origin, safe=':')}" if item.origin else ""
    )
    return f"pkg:{kind}/{quote(item.name, safe='')}{version}{origin}"


def _component(item: Item, licence: str | None) -> dict[str, object]:
    origin = quote(item.origin or "", safe="%/:+@=~,")
    fields = {
        "type": "library" if item.kind == "package" else "framework",
        "bom-ref": item.reference,
        "name": item.name,
        "version": item.installed,
        "purl": _package_url(item),
        "hashes": item.sha256 and [{"alg": "SHA-256", "content": item.sha256}],
        "licenses": licence and [{"license": {"name": licence}}],
        "externalReferences": origin and [{"type": "vcs" if item.commit else "distribution", "url": origin}],
        "pedigree": item.commit and {"commits": [{"uid": item.commit}]},
        "properties": _properties(
            route=item.route, state=item.state, pinned=item.pinned, digest_source=item.digest_source
        ),
    }
    return {name: value for name, value in fields.items() if value}


def _dependencies(items: Sequence[Item], graph: Graph) -> list[dict[str, object]]:
    """The environment depends on what the release names, and on whatever nothing else leads to."""
    direct = {item.reference for item in items if item.kind == "component" or item.pinned} & graph.keys()
    direct |= graph.keys() - {other for others in graph.values() for other in others}
    # Packages that only require each other.
    direct |= graph.keys() - reached_from(graph, direct)
    return [{"ref": one, "dependsOn": sorted(others)} for one, others in {_ROOT: direct, **graph}.items()]


def bill_of_materials(
    record: Installed,
    items: Sequence[Item],
    licences: Mapping[str, str],
    graph: Graph | None = None,
    verdict: Status | None = None,
) -> dict[str, object]:
    """It lists what is there now: the user's packages too, and none that were removed.

    A component that is just a package is listed once, as the package. Without `graph`, the environment
    depends on everything, and nothing else is said.
    """
    present = {
        (item.kind, item.name): item
        for item in items
        if item.state != "removed" and (item.commit or not item.package)
    }.values()
    components = [
        _component(item, licences.get(item.name) if item.kind == "package" else None) for item in present
    ]
    flat = [{"ref": _ROOT, "dependsOn": [item.reference for item in present]}]
    return {
        "bomFormat": "CycloneDX",
        "specVersion": "1.6",
        "serialNumber": uuid.uuid4().urn,
        "version": 1,
        "metadata": {
            "timestamp": datetime.now(timezone.utc).isoformat(timespec="seconds"),
            "tools": {"components": [{"type": "application", "name": _TOOL, "version": __version__}]},
            "component": {
                "type": "platform",
                "bom-ref": _ROOT,
                "name": "rocm-jax-stack",
                "version": record.release,
                "properties": _properties(
                    prefix=record.prefix,
                    generation=record.generation,
                    arch=",".join(record.arch),
                    verification=verdict or record.verification.status,
                ),
            },
        },
        "components": components,
        "dependencies": _dependencies(items, graph) if graph else flat,
    }
