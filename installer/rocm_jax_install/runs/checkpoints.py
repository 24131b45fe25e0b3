"""A run's checkpoints: which are good, and whose they are."""

import contextlib
from dataclasses import dataclass, field
from pathlib import Path

from rocm_jax_install.base import files
from rocm_jax_install.base.errors import BadInput
from rocm_jax_install.manifests.record import read_stored
from rocm_jax_install.runs.folder import RunFolder, set_aside
from rocm_jax_install.runs.records import Attempt, Owner

_OWNER_FILE = "rocm-jax-run.json"


@dataclass(frozen=True)
class Survey:
    """The newest good checkpoint, and what is wrong with each that is newer."""

    good: int | None = None
    damaged: dict[int, str] = field(default_factory=dict)
    diverged: list[int] = field(default_factory=list)

    def faults(self) -> dict[int, str]:
        return dict.fromkeys(self.diverged, "is from the steps in which the loss became NaN") | self.damaged


def saved_steps(checkpoints: Path | None) -> list[int]:
    """Orbax gives a checkpoint its plain number only once it is whole."""
    if checkpoints is None:
        return []
    return sorted(int(path.name) for path in checkpoints.glob("*") if path.name.isdecimal())


def size_of(checkpoints: Path | None, step: int | None) -> int | None:
    if checkpoints is None or step is None:
        return None
    return sum(path.stat().st_size for path in (checkpoints / str(step)).rglob("*") if path.is_file())


def survey(checkpoints: Path | None, latest: Attempt | None) -> Survey:
    """Reads no weights. Damage that does not show here is found by the ranks, as they restore."""
    steps, damaged, diverged = saved_steps(checkpoints), dict[int, str](), list[int]()
    for step in reversed(steps):
        assert checkpoints
        if latest and _has_diverged(step, latest):
            diverged.append(step)
        elif not any(path.stat().st_size for path in (checkpoints / str(step)).rglob("_METADATA")):
            damaged[step] = "has been emptied"
        elif latest and step == latest.checkpoint and _has_shrunk(checkpoints, latest):
            damaged[step] = "has lost files, or has been cut short"
        elif latest and step == latest.bad_checkpoint and step != steps[0]:
            damaged[step] = "could not be restored"
        else:
            return Survey(step, damaged, diverged)
    return Survey(None, damaged, diverged)


def _has_diverged(step: int, latest: Attempt) -> bool:
    """A loss comes from the weights of the step before. What the attempt restored was not its own doing."""
    return latest.diverged_at is not None and step >= latest.diverged_at - 1 and step != latest.resumed_from


def _has_shrunk(checkpoints: Path, latest: Attempt) -> bool:
    return (size_of(checkpoints, latest.checkpoint) or 0) < (latest.checkpoint_bytes or 0)


def clear_the_way(checkpoints: Path, found: Survey) -> None:
    """MaxText restores the newest, so the bad ones move. Orbax would leave its unfinished ones for good."""
    for step in found.faults():
        place = checkpoints.with_name("bad-checkpoints")
        place.mkdir(exist_ok=True)
        set_aside(checkpoints / str(step), place / str(step))
    for path in checkpoints.glob("*.orbax-checkpoint-tmp*"):
        files.remove(path)


def claim(folder: RunFolder, run_id: str, checkpoints: Path) -> None:
    """Mark checkpoints outside the run's folder as its own. Only the nodes may be able to write there."""
    if not checkpoints.is_relative_to(folder.path):
        with contextlib.suppress(OSError):
            checkpoints.parent.mkdir(parents=True, exist_ok=True)
            Owner(id=run_id, folder=str(folder.path)).write(checkpoints.with_name(_OWNER_FILE))


def refuse_another_runs(folder: RunFolder, checkpoints: Path) -> None:
    """MaxText would resume from them, and then prune them."""
    steps, owner = saved_steps(checkpoints), _other_owner(folder, checkpoints)
    if (steps and (owner or checkpoints != folder.checkpoints())) or (owner and owner.is_locked()):
        hint = "Choose another run_name or base_output_directory."
        if owner:
            hint += f" To resume that run: rocm-jax-install train --output {owner.path}"
        elif steps:
            hint += f" load_full_state_path={checkpoints}/{steps[-1]}/items then goes on from its weights."
        raise BadInput(f"{checkpoints} holds the checkpoints of another run", hint=hint)


def _other_owner(folder: RunFolder, checkpoints: Path) -> RunFolder | None:
    mark, record = checkpoints.with_name(_OWNER_FILE), folder.record()
    if not mark.exists():
        return None
    owner = read_stored(Owner, mark)
    theirs = RunFolder(Path(owner.folder))
    if not record or record.id != owner.id:
        return theirs
    # The same run in another place has been moved, unless it is still there too.
    original = theirs.record() if theirs != folder else None
    return theirs if original and original.id == owner.id else None
