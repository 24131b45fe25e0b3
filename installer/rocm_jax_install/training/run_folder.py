"""A run's folder: its one launcher, what the run began with, and its checkpoints."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rocm_jax_install.base import console, files
from rocm_jax_install.base.errors import BadInput
from rocm_jax_install.cluster.facts import fingerprint
from rocm_jax_install.manifests.record import Versioned, read_stored
from rocm_jax_install.state import marks
from rocm_jax_install.state.prefix import Generation

_RECORD = "run.json"
_ANOTHER_FOLDER = "Give this run an --output of its own."
# The options that decide what a checkpoint holds.
SHAPE = (
    *("decoder_block", "vocab_size", "base_emb_dim", "base_mlp_dim", "base_num_decoder_layers", "head_dim"),
    *(
        "base_num_query_heads",
        "base_num_kv_heads",
        "num_experts",
        "global_parameter_scale",
        "scan_layers",
        "opt_type",
    ),
)


class Run(Versioned):
    generation: str
    checkpoints: str | None
    # What must stay the same for as long as it resumes, by option or flag.
    fixed: dict[str, Any]


def read(folder: Path) -> Run | None:
    """What the run in this folder began with, if it has a checkpoint to go on from."""
    if not (folder / _RECORD).exists():
        return None
    run = read_stored(
        Run, folder / _RECORD, hint="Delete it: the run then goes on with the active generation."
    )
    return run if run.checkpoints and saved_steps(Path(run.checkpoints)) else None


def remember(
    folder: Path, generation: Generation, checkpoints: Path | None, fixed: Mapping[str, Any]
) -> None:
    if not read(folder):
        place = str(checkpoints) if checkpoints else None
        Run(generation=str(generation.path), checkpoints=place, fixed=dict(fixed)).write(folder / _RECORD)


def keep_generation(folder: Path, generation: Generation, checkpoints: Path | None) -> None:
    """So that `clean` leaves what the run needs in order to resume."""
    if checkpoints:
        marks.keep_for_run(generation, folder / _RECORD, checkpoints)


def release_generation(folder: Path, generation: Generation) -> None:
    marks.release_run(generation, folder / _RECORD)


def generation_for(folder: Path, active: Generation) -> Generation:
    """The one that the run began with, whatever has been installed since."""
    if not (run := read(folder)) or (began := Generation(Path(run.generation))) == active:
        return active
    if began.complete:
        console.say(f"This run stays on the generation that it began with, {began.path}.")
        return began
    if fingerprint(folder) == fingerprint(active.path):
        return active
    raise BadInput(
        f"This run began with {began.path}, which is gone, and the active generation has other contents",
        hint=f"To go on with the active one, delete {folder / _RECORD}.",
    )


def saved_steps(checkpoints: Path | None) -> list[int]:
    """Orbax gives a checkpoint its plain number only once it is whole."""
    return sorted(
        int(path.name) for path in (checkpoints.glob("*") if checkpoints else ()) if path.name.isdecimal()
    )


def latest_step(checkpoints: Path | None) -> int | None:
    return max(saved_steps(checkpoints), default=None)


def refuse_changes(folder: Path, fixed: Mapping[str, Any]) -> None:
    earlier = run.fixed if (run := read(folder)) else {}
    changes = [
        f"{key}: {earlier[key]} then, {value} now"
        for key, value in fixed.items()
        if earlier.get(key, value) != value
    ]
    if changes:
        raise BadInput(
            f"{folder} holds the checkpoints of another model, or of other data",
            details=changes,
            hint=f"{_ANOTHER_FOLDER} load_parameters_path=CHECKPOINT/items starts it from these weights.",
        )


def refuse_other_checkpoints(folder: Path, checkpoints: Path | None, nodes: int) -> None:
    for other in folder.glob("output/*/checkpoints"):
        if other != checkpoints and saved_steps(other):
            if checkpoints:
                raise BadInput(
                    f"{folder} holds the checkpoints of `{other.parent.name}`", hint=_ANOTHER_FOLDER
                )
            raise BadInput(
                f"{folder} holds checkpoints, and this command would train from the start without any",
                hint=f"Repeat the run's own command to resume it. Or: {_ANOTHER_FOLDER}",
            )
    for place in (
        checkpoints.glob(f"{latest_step(checkpoints)}/iter/process_0-of-*.json") if checkpoints else ()
    ):
        if (count := re.findall(r"\d+", place.name)[-1]) != str(nodes):
            raise BadInput(
                f"The checkpoint has its place in the data for {count} nodes, and this command has {nodes}",
                hint="Resume with as many nodes as the run began with.",
            )


def remove_unfinished_checkpoints(folder: Path, checkpoints: Path | None) -> None:
    """Orbax leaves them for good. Our lock covers only those within the run's folder."""
    if checkpoints and checkpoints.is_relative_to(folder):
        for path in checkpoints.glob("*.orbax-checkpoint-tmp*"):
            files.remove(path)
