import contextlib
import math
import time
from dataclasses import asdict

import click

from rocm_jax_install.base import console, files
from rocm_jax_install.base.errors import BadInput
from rocm_jax_install.base.text import format_size
from rocm_jax_install.commands._options import absolute, find_prefix, json_option, prefix_option
from rocm_jax_install.env.child_env import user_variables
from rocm_jax_install.install import generations
from rocm_jax_install.install.generations import Garbage
from rocm_jax_install.state import holders, prefix_lock


@click.command("clean", short_help="Delete old generations, or prune a shared cache.")
@prefix_option
@click.option(
    "--keep", type=click.IntRange(0), default=0, metavar="N", help="Keep N generations beside the active one."
)
@click.option("--downloads", is_flag=True, help="Also empty the prefix's own cache.")
@click.option("--force", is_flag=True, help="Also delete what is or may be in use. That breaks its jobs.")
@click.option(
    "--cache",
    metavar="DIR",
    type=click.Path(),
    help="Show what fills this shared cache, instead of a prefix.",
)
@click.option(
    "--unused-days",
    type=click.FloatRange(0, 36500),
    metavar="N",
    help=f"Delete only what N days left unused. [default for a prefix: {generations.DEFAULT_UNUSED_DAYS}]",
)
@click.option("--max-size", metavar="SIZE", help="Shrink the cache to SIZE, such as 200GB.")
@click.option("--dry-run", is_flag=True, help="Only show what would go.")
@json_option
def command(
    prefix: str | None,
    keep: int,
    downloads: bool,
    dry_run: bool,
    as_json: bool,
    cache: str | None,
    unused_days: float | None,
    max_size: str | None,
    force: bool,
) -> None:
    """Delete the generations that are not active, the builds that only they use, and scratch.

    What a job, an unfinished training run or a process on this host uses is kept. Other nodes' shells
    cannot be seen, so a generation also stays for --unused-days after it was last active or used.
    Checkouts are yours, and are never deleted.

    With --cache, it lists a shared cache, and with a limit prunes it, the least recently used first.
    That is safe while others install.
    """
    if unused_days is not None and math.isnan(unused_days):
        raise BadInput("--unused-days needs a number")
    if cache:
        if prefix or keep or downloads or force:
            raise BadInput(
                "--cache does not go with --prefix, --keep, --downloads or --force",
                hint="Clean each by itself.",
            )
        from rocm_jax_install.commands._cache import clean_cache

        clean_cache(absolute(cache), unused_days, max_size, dry_run=dry_run, as_json=as_json)
        return
    if max_size:
        raise BadInput("--max-size needs --cache DIR")
    days = generations.DEFAULT_UNUSED_DAYS if unused_days is None else unused_days
    place = find_prefix(prefix, changes_it=True)
    if not place.state_path.exists():
        place.check_ours()
        place.require_active()
    with contextlib.nullcontext() if dry_run else prefix_lock.writing(place):
        garbage = generations.find_garbage(
            place, user_variables(), keep=keep, unused_days=days, downloads=downloads, force=force
        )
        size = garbage.size()
        if not dry_run:
            for path in garbage.paths:
                files.discard(path)
            holders.forget_stale(place)
    if as_json:
        console.emit_json({**_as_data(garbage, days), "bytes": size, "deleted": not dry_run})
    elif garbage.paths:
        console.emit("\n".join(map(str, garbage.paths)))
    _say_what_stays(garbage, days)
    if garbage.paths:
        console.say(f"{'Would free' if dry_run else 'Freed'} {format_size(size)}.")
    else:
        console.say("Nothing to clean.")


def _date(seconds: float) -> str:
    return time.strftime("%Y-%m-%d", time.localtime(seconds))


def _as_data(garbage: Garbage, days: float) -> dict[str, object]:
    return {
        "paths": list(map(str, garbage.paths)),
        "in_use": [asdict(each) for listed in garbage.held.values() for each in listed],
        "recent": [
            {"generation": number, "last_used": used, "kept_until": used + days * generations.DAY}
            for number, used in garbage.recent.items()
        ],
    }


def _say_what_stays(garbage: Garbage, days: float) -> None:
    for generation in garbage.spared:
        console.say(f"{generation.path} stays, as it holds files of yours.")
    for number, listed in garbage.held.items():
        console.say(f"Generation {number} stays, as it is in use by:")
        for line in holders.describe(listed):
            console.say(f"  {line}")
    if garbage.held:
        console.say("Clean again when those have ended, or add --force to delete it under them.")
    for number, used in garbage.recent.items():
        until = _date(used + days * generations.DAY)
        console.say(f"Generation {number} stays until {until}: it may have been in use on {_date(used)}.")
    if garbage.recent:
        console.say("Not every shell and job can be seen from here. If none is left, add --unused-days 0.")
