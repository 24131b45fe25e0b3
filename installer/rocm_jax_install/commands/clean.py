import contextlib
from dataclasses import asdict

import click

from rocm_jax_install.base import console, files
from rocm_jax_install.base.errors import BadInput
from rocm_jax_install.base.text import format_size
from rocm_jax_install.commands._options import absolute, find_prefix, json_option, prefix_option
from rocm_jax_install.env.child_env import user_variables
from rocm_jax_install.install import generations
from rocm_jax_install.state import holders, prefix_lock


@click.command("clean", short_help="Delete old generations, or prune a shared cache.")
@prefix_option
@click.option(
    "--keep", type=click.IntRange(0), default=0, metavar="N", help="Keep N generations beside the active one."
)
@click.option("--downloads", is_flag=True, help="Also empty the prefix's own cache.")
@click.option("--force", is_flag=True, help="Also delete what is in use. That breaks the jobs that use it.")
@click.option(
    "--cache",
    metavar="DIR",
    type=click.Path(),
    help="Show what fills this shared cache, instead of a prefix.",
)
@click.option(
    "--unused-days",
    type=click.FloatRange(1),
    metavar="N",
    help="Delete from the cache what N days left unused.",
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
    cache: str | None = None,
    unused_days: float | None = None,
    max_size: str | None = None,
    force: bool = False,
) -> None:
    """Delete the generations that are not active, the builds that only they use, and scratch.

    What a job, an unfinished training run or a process on this host uses is kept.
    Checkouts are yours, and are never deleted.

    With --cache, it lists a shared cache, and with a limit prunes it, the least recently used first.
    That is safe while others install.
    """
    if cache:
        if prefix or keep or downloads or force:
            raise BadInput(
                "--cache does not go with --prefix, --keep, --downloads or --force",
                hint="Clean each by itself.",
            )
        from rocm_jax_install.commands._cache import clean_cache

        clean_cache(absolute(cache), unused_days, max_size, dry_run=dry_run, as_json=as_json)
        return
    if unused_days or max_size:
        raise BadInput("--unused-days and --max-size need --cache DIR")
    place = find_prefix(prefix, changes_it=True)
    if not place.state_path.exists():
        place.check_ours()
        place.require_active()
    with contextlib.nullcontext() if dry_run else prefix_lock.writing(place):
        garbage = generations.find_garbage(place, user_variables(), keep=keep, cache=downloads, force=force)
        size = garbage.size()
        for path in [] if dry_run else garbage.paths:
            files.discard(path)
        if not dry_run:
            holders.forget_stale(place)
    if as_json:
        held = [asdict(each) for listed in garbage.held.values() for each in listed]
        console.emit_json(
            {"paths": list(map(str, garbage.paths)), "bytes": size, "deleted": not dry_run, "in_use": held}
        )
    elif garbage.paths:
        console.emit("\n".join(map(str, garbage.paths)))
    for generation in garbage.spared:
        console.say(f"{generation.path} stays, as it holds files of yours.")
    for number, listed in garbage.held.items():
        lines = (f"\n  {line}" for line in holders.describe(listed))
        console.say(f"Generation {number} stays, as it is in use by:{''.join(lines)}")
    if garbage.held:
        console.say("Clean again when those have ended, or add --force to delete it under them.")
    freed = f"{'Would free' if dry_run else 'Freed'} {format_size(size)}."
    console.say(freed if garbage.paths else "Nothing to clean.")
