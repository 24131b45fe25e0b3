import contextlib

import click

from rocm_jax_install.base import console
from rocm_jax_install.base.errors import BadInput
from rocm_jax_install.commands._options import find_prefix, json_option, prefix_option
from rocm_jax_install.env.shells import source_command
from rocm_jax_install.install import generations
from rocm_jax_install.python import site
from rocm_jax_install.state import prefix_lock
from rocm_jax_install.state.prefix import Generation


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
        before = Generation(place.current.resolve())
        record = generations.roll_back(place, number)
    generation, left = place.generation(record.generation), []
    with contextlib.suppress(BadInput, OSError):  # A damaged generation is a reason to roll back.
        left = [f"{each.name}=={each.version}" for each in generations.left_behind(before, generation)]
    if as_json:
        console.emit_json({**record.model_dump(include={"generation", "release"}), "left_behind": left})
    verdict = site.verdict(record, list(site.drift(generation.site_packages, record)))
    console.say(f"Generation {record.generation} ({record.release}, {verdict}) is now active.")
    if left:
        console.say(f"It lacks what you added to generation {before.number}: {' '.join(left)}")
    console.say(f"\n  {source_command(place.path)}")
