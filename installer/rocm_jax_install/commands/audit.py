"""`audit`: what is installed, and has it drifted?"""

from dataclasses import asdict
from pathlib import Path

import click

from rocm_jax_install.base import console
from rocm_jax_install.base.errors import BadInput
from rocm_jax_install.commands import _options


@click.command()
@_options.prefix_option
@click.option("--deep", is_flag=True, help="Hash every file.")
@click.option(
    "--against",
    metavar="OTHER",
    help="Compare with a generation's number, a prefix, an installed.json, or a saved pip list or freeze.",
)
@click.option(
    "--format",
    "form",
    type=click.Choice(["table", "json", "csv", "cyclonedx"], case_sensitive=False),
    help="[default: table]",
)
@_options.json_option
def command(prefix: str | None, deep: bool, against: str | None, form: str | None, as_json: bool) -> int:
    """List what is installed and where it came from, and find drift.

    Changes nothing. Exits with 1 if the environment has drifted from its record.
    """
    from rocm_jax_install.audit import compare, dependencies, inventory, result, sbom

    if as_json and form not in (None, "json"):
        raise BadInput(f"--json and --format {form} name two formats")
    if against is not None and form == "cyclonedx":
        raise BadInput("A bill of materials describes one environment, so it cannot go with --against")
    form = "json" if as_json else form or "table"
    place = _options.find_prefix(prefix)
    generation = place.require_active()
    theirs = None
    if against is not None:
        other = compare.other_generation(against, place)
        theirs = result.audit(other).items if other else compare.read_listing(Path(against))
    if deep:
        with console.step("audit", "hashing every file"):
            ours = result.audit(generation, deep=True)
    else:
        ours = result.audit(generation)
    comparison = None if theirs is None else compare.compare(ours.items, theirs, str(against))
    if form == "json":
        console.emit_json(result.as_data(ours) | ({"against": asdict(comparison)} if comparison else {}))
    elif form == "table":
        console.emit(result.comparison_as_text(ours, comparison) if comparison else result.as_text(ours))
    else:
        if form == "csv":
            console.emit(result.comparison_as_csv(comparison) if comparison else result.as_csv(ours))
        else:
            licences = inventory.licences(generation.site_packages)
            graph = dependencies.graph(generation, ours.record, ours.items)
            console.emit_json(sbom.bill_of_materials(ours.record, ours.items, licences, graph, ours.verdict))
        for finding in ours.drift:
            console.say(f"drift: {finding.message}. Repair: {finding.repair}")
    return 1 if ours.drift else 0
