import click

from rocm_jax_install.base import console
from rocm_jax_install.base.errors import BadInput
from rocm_jax_install.base.text import format_table
from rocm_jax_install.commands._options import find_prefix, json_option, prefix_option
from rocm_jax_install.install import generations
from rocm_jax_install.state import prefix_lock
from rocm_jax_install.state.prefix import Generation, Prefix


def _facts(prefix: Prefix, generation: Generation, active: Generation | None) -> dict[str, object]:
    facts: dict[str, object] = {"generation": generation.number, "active": generation == active}
    try:
        record = generation.record()
    except (BadInput, FileNotFoundError):
        if generation == active:
            raise
    else:
        facts |= record.model_dump(include={"release", "arch", "created", "partial"})
        facts |= {"stages": list(record.stages), "verification": record.verification.status}
    return {**facts, "problem": generations.obstacle(prefix, generation)}


def _row(facts: dict[str, object]) -> list[str]:
    arch = facts.get("arch")
    return [
        f"{'*' if facts['active'] else ' '} {facts['generation']}",
        f"{facts.get('release', '-')}{' (partial)' if facts.get('partial') else ''}",
        ",".join(arch) if isinstance(arch, list) and arch else "-",
        str(facts.get("created", "-")),
        str(facts.get("verification", "-")),
        str(facts["problem"] or ""),
    ]


@click.command("status", short_help="List a prefix's generations.")
@prefix_option
@json_option
def command(prefix: str | None, as_json: bool) -> None:
    """List the generations of a prefix. `*` marks the active one."""
    place = find_prefix(prefix)
    active = place.active() if place.generations() else place.require_active()
    place.state()
    listed = [_facts(place, generation, active) for generation in place.generations()]
    writer = prefix_lock.holder(place)
    if as_json:
        facts = {"prefix": str(place.path), "active": active.number if active else None, "writer": writer}
        console.emit_json({**facts, "generations": listed})
        return
    heading = ["GENERATION", "RELEASE", "GPUS", "CREATED", "VERIFICATION", ""]
    console.emit(format_table([heading, *map(_row, listed)]))
    if writer:
        console.say(f"An install is running, or was killed: {writer}")
    if not active or generations.obstacle(place, active):
        console.say(f"No sound generation is active. Run: rocm-jax-install all --prefix {place.path}")
