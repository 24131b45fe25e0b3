import click

from rocm_jax_install.base import console
from rocm_jax_install.commands._options import find_prefix, json_option, prefix_option
from rocm_jax_install.install import generations
from rocm_jax_install.state import prefix_lock


@click.command("rollback", short_help="Activate an earlier generation.")
@click.argument("number", type=click.IntRange(1), required=False)
@prefix_option
@json_option
def command(number: int | None, prefix: str | None, as_json: bool) -> None:
    """Activate generation NUMBER, or the one before the active one, with all of its choices.

    Running jobs and activated shells keep the generation that they have.
    """
    place = find_prefix(prefix, changes_it=True)
    if not place.generations():
        place.require_active()
    with prefix_lock.writing(place):
        record = generations.roll_back(place, number)
    if as_json:
        console.emit_json(record.model_dump(include={"generation", "release"}))
    console.say(
        f"Generation {record.generation} ({record.release}, {record.verification.status}) is now active."
    )
    console.say(f"\n  source {place.path / 'env.sh'}")
