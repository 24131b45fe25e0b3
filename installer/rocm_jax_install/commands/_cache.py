"""`clean --cache`: what fills a shared cache, and pruning it."""

import time
from pathlib import Path

from rocm_jax_install.base import console
from rocm_jax_install.base.text import format_size, format_table
from rocm_jax_install.base.validation import parse_size
from rocm_jax_install.fetching import pruning
from rocm_jax_install.fetching.pruning import Item

_LARGEST_SHOWN = 10


def _total(items: list[Item]) -> int:
    return sum(item.size for item in items)


def _day(item: Item) -> str:
    return time.strftime("%Y-%m-%d", time.localtime(item.last_used))


def _table(items: list[Item], title: str) -> str:
    largest = sorted(items, key=lambda item: -item.size)[:_LARGEST_SHOWN]
    rows = [[console.plain(item.name), item.kind, format_size(item.size), _day(item)] for item in largest]
    if more := len(items) - len(largest):
        rows.append([f"{more} more", "", format_size(_total(items) - _total(largest)), ""])
    return format_table([[title, "KIND", "SIZE", "LAST USED"], *rows])


def _summary(items: list[Item]) -> str:
    kinds = {kind: [item for item in items if item.kind == kind] for kind in {item.kind for item in items}}
    ordered = sorted(kinds.items(), key=lambda pair: -_total(pair[1]))
    rows = [[kind, str(len(some)), format_size(_total(some))] for kind, some in ordered]
    return format_table([["KIND", "ITEMS", "SIZE"], *rows])


def clean_cache(
    root: Path, unused_days: float | None, max_size: str | None, *, dry_run: bool, as_json: bool
) -> None:
    limit = None if max_size is None else parse_size(max_size, "--max-size", "200GB or 1.5TiB")
    items = pruning.list_items(root)
    chosen = pruning.choose(items, unused_days=unused_days, max_size=limit)
    gone = chosen if dry_run else pruning.delete(chosen)
    left = _total(items) - _total(gone)
    if as_json:
        listed = [vars(item) | {"path": str(item.path)} for item in items]
        paths = [str(item.path) for item in gone]
        console.emit_json({"items": listed, "paths": paths, "bytes": _total(gone), "deleted": not dry_run})
    if unused_days is None and limit is None:
        if items and not as_json:
            console.emit(f"{_summary(items)}\n\n{_table(items, 'LARGEST')}")
        console.say(f"{root} holds {format_size(left)}. Add --unused-days N or --max-size SIZE to prune it.")
        return
    if gone and not as_json:
        console.emit(_table(gone, "TO DELETE" if dry_run else "DELETED"))
    console.say(
        f"{'Would free' if dry_run else 'Freed'} {format_size(_total(gone))}, leaving {format_size(left)}."
    )
    if kept := len(chosen) - len(gone):
        console.warn(f"{kept} more stay: they are not yours to delete, or an install has just taken them")
    elif limit is not None and left > limit:
        console.warn(f"That is over {max_size}. What was used in the last day stays, as installs may need it")
