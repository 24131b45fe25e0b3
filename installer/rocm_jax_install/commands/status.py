from collections.abc import Iterator, Sequence
from dataclasses import asdict

import click

from rocm_jax_install.base import console
from rocm_jax_install.base.text import format_size, format_table
from rocm_jax_install.commands._options import find_prefix, json_option, prefix_option
from rocm_jax_install.host import site_rocm
from rocm_jax_install.install import generations, overview
from rocm_jax_install.install.overview import Overview
from rocm_jax_install.python import site
from rocm_jax_install.state import holders, prefix_lock

_SHOWN = 4


def _facts(each: Overview) -> dict[str, object]:
    facts: dict[str, object] = {"generation": each.generation.number, "active": each.is_active}
    if record := each.record:
        facts |= record.model_dump(include={"release", "arch", "created", "partial", "size"})
        facts |= {"stages": list(record.stages), "verification": site.verdict(record, each.drift)}
        facts |= {
            name: getattr(each, name)
            for name in ("compared_with", "changes", "drift", "added", "rocm_change")
        }
    return {**facts, "in_use": list(map(asdict, each.holders)), "problem": each.problem}


def _row(each: Overview) -> list[str]:
    facts = ["-"] * 5
    if record := each.record:
        verdict = site.verdict(record, each.drift)
        facts = [
            f"{record.release} (partial)" if record.partial else record.release,
            ",".join(record.arch) or "-",
            record.created,
            format_size(record.size) if record.size else "-",
            verdict if verdict == record.verification.status and not each.rocm_change else "drifted",
        ]
    number = f"{'*' if each.is_active else ' '} {each.generation.number}"
    return [number, *facts, "yes" if each.holders else "no", each.problem or ""]


def _some(items: Sequence[str]) -> str:
    more = len(items) - _SHOWN
    shown = console.plain(", ".join(items[:_SHOWN]))
    return f"{shown}, and {more} more" if more > 0 else shown


def _notes(each: Overview) -> Iterator[str]:
    if each.compared_with:
        yield f"since {each.compared_with}: {_some(each.changes) or 'the same versions'}"
    if each.drift:
        yield f"changed after the install: {_some(each.drift)}"
    if each.rocm_change:
        yield console.plain(each.rocm_change)
    if each.added:
        yield f"you added: {_some(each.added)}"
    yield from (f"in use by {line}" for line in holders.describe(each.holders))


@click.command("status", short_help="List a prefix's generations.")
@prefix_option
@json_option
def command(prefix: str | None, as_json: bool) -> None:
    """List the generations of a prefix, what changed in each, and who uses it. `*` marks the active one."""
    place = find_prefix(prefix)
    active = place.active() if place.generations() else place.require_active()
    place.state()
    listed, writer = overview.survey(place, active), prefix_lock.holder(place)
    if as_json:
        facts = {"prefix": str(place.path), "active": active.number if active else None, "writer": writer}
        console.emit_json({**facts, "generations": list(map(_facts, listed))})
        return
    columns = ["GENERATION", "RELEASE", "GPUS", "CREATED", "SIZE", "VERIFICATION", "IN USE", ""]
    heading, *rows = format_table([columns, *map(_row, listed)]).split("\n")
    console.emit(heading)
    for row, each in zip(rows, listed, strict=True):
        console.emit("\n      ".join([row, *_notes(each)]))
    if writer:
        console.say(f"An install is running, or was killed: {writer}")
    if not active or generations.obstacle(place, active):
        console.say(f"No sound generation is active. Run: rocm-jax-install all --prefix {place.path}")
    elif any(each.is_active and each.rocm_change for each in listed):
        console.say(f"To go on with the ROCm that is there now: {site_rocm.repair(active.record())}")
    elif any(each.is_active and each.drift for each in listed):
        console.say("`all` restores the pinned packages. `verify` checks them as they are.")
