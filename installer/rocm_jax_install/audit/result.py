"""One audit, and its forms: a table, JSON and CSV."""

import csv
import io
import re
from dataclasses import asdict, dataclass, fields
from typing import Any

from rocm_jax_install.audit.compare import Comparison
from rocm_jax_install.audit.drift import Audit, Drift
from rocm_jax_install.audit.inventory import Item, State, take_stock
from rocm_jax_install.base.console import plain
from rocm_jax_install.base.text import format_table, plural, spreadsheet_cell
from rocm_jax_install.manifests.record import Installed, Status
from rocm_jax_install.python import site
from rocm_jax_install.state.prefix import Generation


@dataclass(frozen=True)
class Result:
    generation: Generation
    record: Installed
    deep: bool
    items: list[Item]
    drift: list[Drift]
    users_own: list[Drift]

    @property
    def verdict(self) -> Status:
        """The recorded one, unless the environment has drifted since."""
        record = self.record
        return site.verdict(record, list(site.drift(self.generation.site_packages, record)))

    def verification_of(self, item: Item) -> str:
        """The recorded verdict covers only what has stayed as it was."""
        return self.record.verification.status if item.state == "ok" else "unverified"


def audit(generation: Generation, *, deep: bool = False) -> Result:
    record = generation.record()
    checks = Audit(generation, record, deep)
    drift = checks.drift()
    users_own = checks.users_own(drift)
    states: dict[tuple[str, str], State] = {(each.kind, each.name): "edited" for each in users_own}
    states |= {(each.kind, each.name): "changed" for each in drift}
    return Result(generation, record, deep, take_stock(generation, record, states), drift, users_own)


def as_data(result: Result) -> dict[str, Any]:
    record = result.record.model_dump(
        mode="json", include={"release", "generation", "created", "partial", "arch", "verification"}
    )
    return {
        "format": 1,
        "prefix": str(result.generation.prefix.path),
        **record,
        "deep": result.deep,
        "components": [asdict(item) for item in result.items if item.kind == "component"],
        "packages": [asdict(item) for item in result.items if item.kind == "package"],
        "findings": [asdict(finding) for finding in result.drift],
        "yours": [asdict(finding) for finding in result.users_own],
    }


def _csv(rows: list[list[str | None]]) -> str:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(
        [spreadsheet_cell(cell or "", never_a_number=True) for cell in row] for row in rows
    )
    return text.getvalue().removesuffix("\n")


def as_csv(result: Result) -> str:
    rows = ([*asdict(item).values(), result.verification_of(item)] for item in result.items)
    return _csv([[*(field.name for field in fields(Item)), "verification"], *rows])


def comparison_as_csv(comparison: Comparison) -> str:
    rows = (list(asdict(difference).values()) for difference in comparison.differences)
    return _csv([["kind", "name", "here", "there"], *rows])


def _short(text: str | None) -> str:
    return text[:12] if text and re.fullmatch(r"[0-9a-f]{40,}", text) else text or "-"


def _origin(item: Item) -> str:
    """The server of a download; the whole place of a repository or a folder."""
    scheme, _, place = (item.origin or "").partition("://")
    whole = (item.commit and item.route != "prebuilt") or scheme == "file" or place.endswith(".git")
    return (place.removesuffix(".git") if whole else place.partition("/")[0]) or item.origin or "-"


def _table(result: Result, kind: str) -> str:
    rows = [[kind.upper(), "PINNED", "INSTALLED", "ROUTE", "STATE", "DIGEST", "ORIGIN"]]
    for item in result.items:
        if item.kind == kind:
            digest = f"{item.sha256[:12]} ({item.digest_source})" if item.sha256 else None
            digest = digest or (f"{item.commit[:12]} (commit)" if item.commit else "-")
            versions = [_short(item.pinned), _short(item.installed)]
            rows.append([item.name, *versions, item.route, item.state, digest, _origin(item)])
    return format_table(rows)


def _heading(result: Result) -> str:
    record, verification = result.record, result.record.verification
    passed = sum(check.status == "passed" for check in verification.checks)
    where = (
        f" on {verification.host} at {verification.time}" if verification.host and verification.time else ""
    )
    targets = f" for {', '.join(record.arch)}" if record.arch else ""
    since = "; its packages have changed since" if result.verdict != verification.status else ""
    reason = f": {verification.reason}" if verification.reason else ""
    return (
        f"{record.release}{targets}{' (partial)' if record.partial else ''}, "
        f"installed at {record.created} as {result.generation.path}\n"
        f"Verification: {verification.status}{reason}; {passed} checks passed{where}"
        f"{since}"
    )


def _findings(result: Result) -> list[str]:
    parts = []
    if result.users_own:
        lines = (line for each in result.users_own for line in _described(each))
        parts.append("\n".join(["Yours, and left alone:", *(f"  {line}" for line in lines)]))
    parts += ["drift: " + "\n".join(_described(each)) for each in result.drift]
    if result.drift:
        parts.append(f"The environment has drifted from its record: {plural(len(result.drift), 'finding')}.")
    else:
        parts.append(
            "No drift." if result.deep else "No drift, by versions and file sizes; --deep hashes the files."
        )
    return parts


def _described(finding: Drift) -> list[str]:
    repair = [f"  repair: {finding.repair}"] if finding.repair else []
    return [finding.message, *(f"  | {line}" for line in finding.evidence), *repair]


def as_text(result: Result) -> str:
    """The long table comes first, so that the end of the output is what matters most."""
    tables = [_table(result, "package"), _table(result, "component")]
    return plain("\n\n".join([*tables, _heading(result), *_findings(result)]))


def comparison_as_text(result: Result, comparison: Comparison) -> str:
    differences = comparison.differences
    rows = [[each.name, each.kind, _short(each.here), _short(each.there)] for each in differences]
    only_here, only_there = (
        sum(getattr(each, side) is None for each in differences) for side in ("there", "here")
    )
    tally = (
        f"Against {comparison.other}: {comparison.same} the same, "
        f"{len(rows) - only_here - only_there} different, {only_here} only here, {only_there} only there."
    )
    table = [format_table([["NAME", "KIND", "HERE", "THERE"], *rows])] if rows else []
    return plain("\n\n".join([*table, tally, *(_findings(result) if result.drift else [])]))
