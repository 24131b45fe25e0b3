"""The account of a run: `attempts.json` in its folder, with one entry for each start of the ranks."""

from pathlib import Path
from typing import Literal

from rocm_jax_install.manifests.record import Stored, Versioned, read_stored

FILE = "attempts.json"

EndingKind = Literal["finished", "time-limit", "preempted", "node-lost", "hang", "failed", "stopped"]


class Attempt(Stored):
    """Times are in seconds since the Unix epoch. Steps count from 0, as in MaxText's log."""

    number: int
    # 0 if a person's command began it, else the number of the restart since that command.
    restart: int = 0
    started: float
    ended: float | None = None
    nodes: list[str] = []
    # By rank, relative to the run's folder.
    logs: list[str] = []
    # The step of the checkpoint that it restored.
    resumed_from: int | None = None
    first_step: int | None = None
    last_step: int | None = None
    first_step_at: float | None = None
    # None while it runs, and if its launcher was killed.
    ending: EndingKind | None = None
    reason: str | None = None


class Attempts(Versioned):
    attempts: list[Attempt] = []


def read(folder: Path) -> list[Attempt]:
    """Oldest first. Empty for a folder without the file, such as one of an earlier release."""
    if not (folder / FILE).exists():
        return []
    hint = "Delete it: the checkpoints and the logs do not depend on it."
    return read_stored(Attempts, folder / FILE, hint).attempts


def write(folder: Path, attempts: list[Attempt]) -> None:
    Attempts(attempts=attempts).write(folder / FILE)
