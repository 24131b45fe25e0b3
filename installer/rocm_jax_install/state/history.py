"""When each generation stopped being the active one. A job that began before then may still be using it."""

import contextlib
import time
from pathlib import Path

from rocm_jax_install.base.errors import BadInput
from rocm_jax_install.manifests.record import Versioned, read_stored


class History(Versioned):
    # The time of the link `current` when this was written. Another time means a switch that it lacks.
    switched: int
    # By generation, in seconds since the epoch.
    active_until: dict[int, float]


def _path(current: Path) -> Path:
    return current.with_name(".history.json")


def active_until(current: Path, numbers: list[int]) -> dict[int, float]:
    """For each generation, the latest time at which the link `current` can have led to it.

    Older releases switch without a word here. Then any generation may have been active until the last switch.
    """
    try:
        link = current.lstat()
    except FileNotFoundError:
        return dict.fromkeys(numbers, time.time())
    recorded = {}
    with contextlib.suppress(OSError, BadInput):
        history = read_stored(History, _path(current))
        if history.switched == link.st_mtime_ns:
            recorded = history.active_until
    return {number: recorded.get(number, link.st_mtime) for number in numbers}


def record_switch(current: Path, times: dict[int, float]) -> None:
    """A full disk must not fail the switch that has just happened: without this, `clean` only keeps more."""
    with contextlib.suppress(OSError):
        History(switched=current.lstat().st_mtime_ns, active_until=times).write(_path(current))
