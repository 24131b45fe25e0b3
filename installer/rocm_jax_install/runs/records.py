"""What a run's folder records about the run. Steps count from 0, as in MaxText's log."""

from typing import Any, Literal

from rocm_jax_install.manifests.record import Stored, Versioned

FORMAT = 2
# "failed" is any other crash: the logs say why.
Ending = Literal[
    "finished",
    "stopped",
    "time-limit",
    "preempted",
    "node-lost",
    "hang",
    "killed",
    "nan",
    "out-of-data",
    "save-failed",
    "failed",
]


class StackGroup(Stored):
    """Ranks that were in the same place when their job hung."""

    ranks: list[int]
    # "stopped" by a signal, or "blocked" in the kernel.
    state: str | None = None
    # Those of the main thread, innermost first.
    frames: list[str] = []


class Attempt(Stored):
    """One start of the ranks. Times are in seconds since the Unix epoch."""

    number: int
    # 0 if a person's command began it, else the number of the restart since that command.
    restart: int = 0
    started: float
    ended: float | None = None
    nodes: list[str] = []
    # Of all nodes together. The other three describe the first GPU.
    devices: int | None = None
    gpu: str | None = None
    architecture: str | None = None
    compute_units: int | None = None
    # By rank, relative to the run's folder.
    logs: list[str] = []
    planned_steps: int | None = None
    # On each GPU: what the step was predicted to take, and what JAX was expected to have.
    predicted_gib: float | None = None
    allowed_gib: float | None = None
    # The step of the checkpoint that it restored.
    resumed_from: int | None = None
    first_step: int | None = None
    last_step: int | None = None
    first_step_at: float | None = None
    # None while it runs, and if its launcher was killed.
    ending: Ending | None = None
    # A sentence for people. Programs have the fields below.
    reason: str | None = None
    failed_rank: int | None = None
    # After a hang. The likeliest cause comes first.
    stacks: list[StackGroup] = []
    # The first step whose loss was NaN or infinite.
    diverged_at: int | None = None
    # Before its first step, and after its last.
    evaluation_loss_before: float | None = None
    evaluation_loss_after: float | None = None
    # Whether that reached `target_eval_loss`. `planned_steps` then ends with that step.
    reached_target: bool = False
    # The last good checkpoint, and its size, by which a later loss of its files is noticed.
    checkpoint: int | None = None
    checkpoint_bytes: int | None = None
    # Whether that checkpoint holds every step that was trained. None if checkpoints are off, or out of sight.
    saved: bool | None = None
    # A checkpoint that the ranks found to be damaged as they restored it.
    bad_checkpoint: int | None = None


class Attempts(Versioned):
    """attempts.json, oldest first."""

    format: int = FORMAT
    attempts: list[Attempt] = []


class Command(Stored):
    """What the user asked for, without secrets. Paths are absolute."""

    # None if it is not known well enough to be repeated.
    model: str | None = None
    # The options of `train`, by the names of its parameters.
    flags: dict[str, Any] = {}
    # From KEY=VALUE; and from the user's config and M_ variables.
    overrides: dict[str, Any] = {}
    configured: dict[str, Any] = {}
    # The names of the secrets that were left out.
    withheld: list[str] = []


class Origin(Stored):
    """What a copy in the run's folder was made from, and what it held."""

    sources: list[str]
    column: str | None = None
    contents: dict[str, Any] = {}


class RunRecord(Versioned):
    """run.json: the run as it was last launched."""

    format: int = FORMAT
    id: str
    generation: str
    # Where the folder lay, and where the command was given. With these, paths can follow a move.
    folder: str
    directory: str | None = None
    # Relative to the run's folder, if they lie in it. None if they are off.
    checkpoints: str | None = None
    command: Command = Command()
    # MaxText's options as they took effect, with `model`, `nodes` and `devices`.
    options: dict[str, Any] = {}
    # By the copy's path in the run's folder.
    copies: dict[str, Origin] = {}


class Copy(Versioned):
    """copy.json, in each copy. `asked` is a key for the user's arguments, and `stamp` for their files."""

    # From 2, a corpus is token ids. Before, it was text in ArrayRecord files.
    format: int = 2
    asked: str
    stamp: str
    answer: dict[str, Any]
    # The size of each file that we wrote. The first release did not list them.
    files: dict[str, int] | None = None


class Owner(Versioned):
    """Beside checkpoints that lie outside their run's folder."""

    id: str
    folder: str
