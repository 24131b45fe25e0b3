"""A plan and its cost, as text of 100 columns and as JSON. The dry run and a real run show the same."""

import re
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict

from rocm_jax_install.base import console
from rocm_jax_install.base.text import format_size, format_table, plural
from rocm_jax_install.building.target import Target
from rocm_jax_install.host.preflight import GB
from rocm_jax_install.install import advice, forecast
from rocm_jax_install.install.advice import Advice
from rocm_jax_install.install.forecast import Forecast, Row
from rocm_jax_install.install.plan import Plan
from rocm_jax_install.install.request import Request
from rocm_jax_install.manifests.schema import Size
from rocm_jax_install.manifests.stage_names import PACKAGES

WIDTH = 100
_LONGEST_VERSION = 20
_LABEL = 10
_HOW = {"cache": "from cache", "bundle": "from bundle", "local": "local file", "store": "reuse"}
_GLUE = "\N{NO-BREAK SPACE}"


def rough_time(least: float, most: float) -> str:
    """Seconds, to about two digits."""
    unit, size = ("s", 1) if most < 100 else ("min", 60) if most < 6000 else ("h", 3600)
    ends = (round(each / size, 1 if each < 10 * size and size > 1 else None) for each in (least, most))
    return f"{'-'.join(dict.fromkeys(f'{each:g}' for each in ends))} {unit}" if most >= 1 else "1 s"


def _rough_bytes(size: float, *, at_most: bool = False) -> str:
    return f"{'up to ' if at_most else '~'}{re.sub(r'[.]0 |[.][0-9] (?=[kM])', ' ', format_size(size))}"


def rough_size(size: Size) -> str:
    return _rough_bytes(size.gb * GB, at_most=size.at_most)


def _labelled(label: str, text: str, hanging: int = 0) -> str:
    """Wrapped under its label. A `command` and a path are never broken."""
    glued = re.sub(r"`.*?`", lambda command: command[0].replace(" ", _GLUE), text)
    return textwrap.fill(
        glued,
        WIDTH,
        initial_indent=label.ljust(_LABEL),
        subsequent_indent=" " * (_LABEL + hanging),
        break_long_words=False,
        break_on_hyphens=False,
    ).replace(_GLUE, " ")


def _version(row: Row) -> str:
    return row.stage.description.version if row.stage else ""


def _cells(row: Row) -> list[str]:
    version, time, download = _version(row), "-", "-"
    if row.time:
        rough = rough_time(row.time.least, row.time.most)
        time = f"{rough}*" if row.time.recorded else f"~{rough}"
    elif row.time_key:
        time = "unknown"
    if row.downloads:
        download = rough_size(row.download) if row.download else "unknown"
    action = _HOW.get(row.how, row.how) if row.how else row.verb
    if action == "compile" and row.stage and row.stage.description.mostly_prebuilt:
        action = "compile part"
    if len(version) > _LONGEST_VERSION:
        version = f"{version[: _LONGEST_VERSION - 3]}..."
    return [row.name, version or "-", action, time, download]


def _table(rows: Sequence[Row]) -> Iterator[str]:
    """What does not fit of a reason goes below its row, a clause to a line."""
    heading = ["STAGE", "VERSION", "ACTION", "TIME", "DOWNLOAD", "WHY"]
    first, *lines = format_table([heading, *([*_cells(row), ""] for row in rows)]).splitlines()
    yield first
    for line, row in zip(lines, rows, strict=True):
        start, clauses = line.ljust(first.index("WHY")), row.reason.split("; ")
        fitting = max(
            n for n in range(len(clauses) + 1) if not n or len(start + "; ".join(clauses[:n])) <= WIDTH
        )
        yield (start + "; ".join(clauses[:fitting])).rstrip()
        yield from (_labelled("", clause) for clause in clauses[fitting:])


def _unknown_time(expected: Forecast) -> list[str]:
    return [row.name for row in expected.rows if row.time_key and not row.time]


def _unknown_download(expected: Forecast) -> list[str]:
    return [row.name for row in expected.rows if row.downloads and not row.download]


def _unknown_size(expected: Forecast, kind: str) -> list[str]:
    return [row.name for row in expected.rows if row.how == "compile" and kind not in row.sizes]


def _seconds(expected: Forecast) -> tuple[float, float]:
    """Compiles run one at a time, and little else overlaps with them."""
    times = [row.time for row in expected.rows if row.time]
    return sum(each.least for each in times), sum(each.most for each in times)


def _download(expected: Forecast) -> tuple[int, bool]:
    """The bytes, and whether some of them are only an upper bound."""
    sizes = [row.download for row in expected.rows if row.download]
    return round(sum(each.gb for each in sizes) * GB), any(each.at_most for each in sizes)


def _total(known: str | None, unknown: Sequence[str]) -> str:
    if not unknown:
        return known or "none"
    return f"{known}, plus an unknown amount for {', '.join(unknown)}" if known else "unknown"


def _totals(expected: Forecast) -> Iterator[str]:
    space, rows = expected.space, expected.rows
    time = f"~{rough_time(*_seconds(expected))}" if any(row.time for row in rows) else None
    if time and any(row.how == "compile" for row in rows):
        time += f" with {plural(expected.jobs, 'job')}"
    yield _labelled("Time", _total(time, _unknown_time(expected)))
    size, at_most = _download(expected)
    download = _rough_bytes(size, at_most=at_most) if size else None
    yield _labelled("Download", _total(download, _unknown_download(expected)))
    shared = ""
    if space.same_disk and space.disk and space.scratch:
        shared = f", which is the prefix's disk: {_rough_bytes(space.disk + space.scratch)} in all"
    memory = f"{format_size(space.memory_free or 0)} free of {format_size(space.memory_limit or 0)}"
    for kind, needed, free in (
        ("disk", space.disk, f"{format_size(space.disk_free)} free in {expected.plan.target.prefix.path}"),
        (
            "scratch",
            space.scratch,
            f"{format_size(space.scratch_free)} free in {expected.scratch.parent}{shared}",
        ),
        ("memory", space.memory, memory if space.memory_limit else "what is free cannot be read"),
    ):
        unknown = _unknown_size(expected, kind)
        if needed or unknown or kind != "scratch":
            need = (
                _total(_rough_bytes(needed) if needed else None, unknown)
                if needed or unknown
                else "no estimate"
            )
            yield _labelled(kind.capitalize(), f"{need}; {free}")
    if space.files:
        room = "no limit is known" if space.files_free is None else f"room for {space.files_free:,} more"
        yield _labelled("Files", f"~{space.files:,} in the prefix; {room}")


def _sources(rows: Sequence[Row]) -> Iterator[str]:
    """Each source once, after the figures that rest on it."""
    by_source: dict[str, dict[str, list[str]]] = {}
    for row in rows:
        for kind, figure in {"time": row.time, "download": row.download, **row.sizes}.items():
            if figure:
                by_source.setdefault(figure.source, {}).setdefault(row.name, []).append(kind)
    for number, (source, stages) in enumerate(by_source.items()):
        by_kinds: dict[str, list[str]] = {}
        for name, kinds in stages.items():
            by_kinds.setdefault(", ".join(kinds), []).append(name)
        figures = "; ".join(f"{kinds} of {', '.join(names)}" for kinds, names in by_kinds.items())
        yield _labelled("" if number else "Sources", f"- {source} ({figures})", hanging=2)


def _advice(notes: Sequence[Advice]) -> Iterator[str]:
    for kind in dict.fromkeys(note.kind for note in notes):
        texts = [note.text for note in notes if note.kind == kind]
        for number, text in enumerate(texts):
            yield _labelled("" if number else kind.capitalize(), f"- {text}", hanging=2)


def as_text(expected: Forecast, notes: Sequence[Advice], *, sources: bool) -> str:
    blocks = [list(_table(expected.rows))]
    if expected.plan.makes_generation:
        legend = "~ is an estimate" + ("" if sources else ", whose source --dry-run shows")
        if any(row.time and row.time.recorded for row in expected.rows):
            legend += "; * is from a time that this site recorded"
        blocks += [[*_totals(expected), f"{legend}."], list(_advice(notes))]
        blocks += [list(_sources(expected.rows))] if sources else []
    return "\n\n".join("\n".join(block) for block in blocks if block)


def _size_data(size: Size | None) -> dict[str, object] | None:
    return {"bytes": round(size.gb * GB), "at_most": size.at_most, "source": size.source} if size else None


def _row_data(row: Row) -> dict[str, object]:
    time = row.time and {
        "seconds": [round(row.time.least, 1), round(row.time.most, 1)],
        "recorded": row.time.recorded,
        "source": row.time.source,
    }
    sizes = {kind: _size_data(row.sizes.get(kind)) for kind in ("disk", "scratch", "memory")}
    facts = {"stage": row.name, "action": row.verb, "reason": row.reason, "version": _version(row) or None}
    return {**facts, "how": row.how, "time": time, "download": _size_data(row.download), **sizes}


def as_data(expected: Forecast, notes: Sequence[Advice]) -> dict[str, object]:
    space, (size, at_most) = expected.space, _download(expected)
    places: dict[str, dict[str, object]] = {
        "disk": {"bytes": space.disk, "free": space.disk_free, "path": str(expected.plan.target.prefix.path)},
        "scratch": {
            "bytes": space.scratch,
            "free": space.scratch_free,
            "path": str(expected.scratch.parent),
            "same_disk": space.same_disk,
        },
        "memory": {"bytes": space.memory, "free": space.memory_free, "limit": space.memory_limit},
        "files": {"count": space.files, "free": space.files_free},
    }
    return {
        # Programs take each of these for a stage, and `packages` is none.
        "actions": [_row_data(row) for row in expected.rows if row.name != PACKAGES],
        PACKAGES: next((_row_data(row) for row in expected.rows if row.name == PACKAGES), None),
        "estimates": {
            "time": {
                "seconds": [round(each, 1) for each in _seconds(expected)],
                "unknown": _unknown_time(expected),
            },
            "download": {"bytes": size, "at_most": at_most, "unknown": _unknown_download(expected)},
            **{kind: {**facts, "unknown": _unknown_size(expected, kind)} for kind, facts in places.items()},
        },
        "notes": list(map(asdict, notes)),
    }


def aim(target: Target) -> str:
    gpus = f" for {', '.join(target.arch)}" if target.arch else ""
    return f"{target.release.name}{gpus} in {target.prefix.path}"


def _compiles(expected: Forecast) -> set[str]:
    return {row.stage.estimate_key for row in expected.rows if row.stage and row.how == "compile"}


def announce(
    request: Request, planned: Plan, environ: Mapping[str, str], earlier: Forecast | None = None
) -> Forecast:
    """Show the plan of a real run. After an `earlier` one, only if the look-ups changed what compiles."""
    if earlier and earlier.from_bundle:
        # Once unpacked, the bundle would pass for a cache.
        return earlier
    expected = forecast.make(request, planned, environ)
    if planned.makes_generation and not (earlier and _compiles(earlier) == _compiles(expected)):
        text = as_text(expected, advice.notes(request, expected, environ), sources=False)
        title = "The plan has changed:" if earlier else f"Plan: {aim(planned.target)}"
        console.say(f"{title}\n\n{text}\n")
    return expected
