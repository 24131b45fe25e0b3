"""What we change in MaxText's training loop, so that it loses no work and keeps no NaN.

Each patch names the function that it wraps and the parameters that it relies on, and these are checked.
"""

import functools
import importlib
import inspect
import itertools
import re
import sys
import traceback
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

Report = Callable[..., None]
Patch = Callable[[Mapping[str, Any], Report], None]
# How TensorStore and Orbax say that a file is missing or damaged. Orbax raises its own error from that one.
_DAMAGE = re.compile(
    "DATA_LOSS|OUT_OF_RANGE|NOT_FOUND|FAILED_PRECONDITION: Error reading|FileNotFoundError|JSONDecodeError"
)
CHECKPOINTING = "maxtext.common.checkpointing"


class UnknownMaxText(Exception):
    pass


def wrap(module: str, name: str, parameters: str, wrapper: Callable[..., Any]) -> None:
    """`wrapper` gets a call of the original, as it was asked for, and its arguments by name."""
    *classes, attribute = name.split(".")
    try:
        owner = functools.reduce(getattr, classes, importlib.import_module(module))
        original = getattr(owner, attribute)
    except (ModuleNotFoundError, AttributeError):
        raise UnknownMaxText(f"{module}.{name}") from None
    signature = inspect.signature(original)
    if not set(parameters.split()) <= signature.parameters.keys():
        raise UnknownMaxText(f"{module}.{name}({parameters.replace(' ', ', ')})")

    @functools.wraps(original)
    def wrapped(*arguments: object, **options: object) -> Any:
        bound = signature.bind(*arguments, **options)
        bound.apply_defaults()
        return wrapper(functools.partial(original, *arguments, **options), bound.arguments)

    setattr(owner, attribute, wrapped)


def wrap_optimizer(start: Callable[..., Any], update: Callable[..., Any]) -> None:
    """Each gets MaxText's optimiser, and then the arguments of its `init` or its `update`."""

    def build(call: Callable[[], Any], _given: Mapping[str, Any]) -> Any:
        optimizer = call()
        parts = functools.partial(start, optimizer), functools.partial(update, optimizer)
        return importlib.import_module("optax").GradientTransformationExtraArgs(*parts)

    wrap("maxtext.optimizers.optimizers", "get_optimizer", "", build)


def name_of(path: Sequence[Any]) -> str:
    """That of a weight, such as decoder/decoder_norm/scale, in Linen's trees and in NNX's."""
    keys = [str(getattr(each, "key", getattr(each, "name", each))) for each in path]
    # Both put a box round each weight.
    if path and hasattr(path[-1], "name"):
        keys.pop()
    return "/".join(itertools.dropwhile(("params", "model").__contains__, keys))


def log(line: str) -> None:
    """As MaxText does, so that it keeps its place among MaxText's lines. Primus hides what is printed."""
    importlib.import_module("maxtext.utils.max_logging").log(line)


@functools.cache
def _search_for_nan() -> Any:
    jax = importlib.import_module("jax")
    return jax.jit(lambda arrays: sum(jax.numpy.any(jax.numpy.isnan(each)) for each in arrays))


def has_nan(state: object) -> bool:
    """An optimiser that is kept in the host's memory is left out."""
    jax = importlib.import_module("jax")
    arrays = [
        leaf
        for leaf in jax.tree.leaves(state)
        if isinstance(leaf, jax.Array)
        and jax.numpy.issubdtype(leaf.dtype, jax.numpy.floating)
        and leaf.sharding.memory_kind != "pinned_host"
    ]
    return bool(_search_for_nan()(arrays))


def never_save_nan(_job: Mapping[str, Any], report: Report) -> None:
    """MaxText sees a NaN two steps late, by when it may have pruned every good checkpoint."""

    def save(call: Callable[[], Any], given: Mapping[str, Any]) -> Any:
        if (given["force"] or given["checkpoint_manager"].should_save(given["step"])) and has_nan(
            given["state"]
        ):
            report("nan-weights", int(given["step"]))
            return False
        return call()

    wrap(CHECKPOINTING, "save_checkpoint", "checkpoint_manager step state force", save)


def report_bad_checkpoint(_job: Mapping[str, Any], report: Report) -> None:
    def restore(call: Callable[[], Any], _given: Mapping[str, Any]) -> Any:
        try:
            restored, weights = call()
        except Exception as error:
            if _DAMAGE.search("".join(traceback.format_exception(error, limit=0))):
                report("bad-checkpoint", "is damaged")
            raise
        if restored and has_nan(restored["items"]):
            report("bad-checkpoint", "holds NaN")
            sys.exit(1)
        return restored, weights

    wrap(CHECKPOINTING, "load_state_if_possible", "", restore)


def _save_now(last_step: Mapping[str, Any]) -> None:
    if manager := last_step.get("checkpoint_manager"):
        checkpointing = sys.modules[CHECKPOINTING]
        checkpointing.maybe_save_checkpoint(**{**last_step, "step": None})
        getattr(checkpointing, "wait_until_finished", lambda each: each.wait_until_finished())(manager)


def save_at_an_early_end(job: Mapping[str, Any], _report: Report) -> None:
    """MaxText saves nothing when it reaches `target_eval_loss`, or when the data ends.

    A save needs every rank, and their shares of the data end at different steps. So all stop with the first.
    """
    # By loader, and gone with it: Grain's iterators fail to close if they live until Python exits.
    last_steps = weakref.WeakKeyDictionary[object, Mapping[str, Any]]()

    def note(call: Callable[[], Any], given: Mapping[str, Any]) -> Any:
        last_steps.update(dict.fromkeys(last_steps, given))
        return call()

    def load(call: Callable[[], Any], given: Mapping[str, Any]) -> Any:
        stop_training = sys.modules["maxtext.utils.exceptions"].StopTraining
        last_step, batch, stop = last_steps.setdefault(given["self"], {}), None, None
        try:
            batch = call()
        except stop_training as error:
            stop = error
        if job["ranks_share_data"]:
            gather = importlib.import_module("jax.experimental.multihost_utils").process_allgather
            if gather(stop is not None).any() and stop is None:
                stop = stop_training("Another rank has stopped reading its data.")
        if stop is None:
            return batch
        _save_now(last_step)
        raise stop

    def write_metrics(call: Callable[[], Any], _given: Mapping[str, Any]) -> Any:
        try:
            return call()
        except sys.modules["maxtext.utils.exceptions"].StopTraining as stop:
            if str(stop).startswith("Target loss"):
                _save_now(next(iter(last_steps.values()), {}))
            raise

    wrap(CHECKPOINTING, "maybe_save_checkpoint", "checkpoint_manager step", note)
    wrap("maxtext.common.data_loader", "DataLoader.load_next_batch_pre_sharding", "", load)
    if job["has_target"]:
        wrap("maxtext.common.metric_logger", "MetricLogger.buffer_and_write_metrics", "", write_metrics)


def wake_exhausted_workers(_job: Mapping[str, Any], _report: Report) -> None:
    """Grain's state marks a worker whose data ended, which then stays idle even if num_epoch is raised."""

    def restore(call: Callable[[], Any], given: Mapping[str, Any]) -> Any:
        restored, weights = call()
        iterator: Any = getattr(given["data_iterator"], "local_iterator", None)
        state = iterator.get_state() if restored and hasattr(iterator, "get_state") else None
        if isinstance(state, dict) and any(state.get("exhausted", ())):
            iterator.set_state({**state, "exhausted": [0 for _ in state["exhausted"]]})
        return restored, weights

    wrap(CHECKPOINTING, "load_state_if_possible", "data_iterator", restore)


def replay_data(_job: Mapping[str, Any], _report: Report) -> None:
    """Only MaxText's Grain pipeline saves its place. The others must read past what was trained on."""

    def set_up(call: Callable[[], Any], _given: Mapping[str, Any]) -> Any:
        parts = call()
        manager = next(part for part in parts if hasattr(part, "should_save"))
        # From 0.2.5, the manager is Orbax's new Checkpointer, which has no such method.
        saved = getattr(sys.modules[CHECKPOINTING], "latest_step", lambda each: each.latest_step())(manager)
        loader = next(part for part in parts if hasattr(part, "load_next_batch_pre_sharding"))
        done = 0 if saved is None else saved + 1
        for step in range(done):
            if not step % 1000:
                log(f"Reading past the batches that were trained on: {step} of {done}")
            loader.load_next_batch_pre_sharding()
        return parts

    wrap("maxtext.utils.train_utils", "setup_train_loop", "", set_up)


def apply(job: Mapping[str, Any], report: Report) -> None:
    """Training on the wrong data is an error. A guard that does not fit this MaxText is a warning."""
    if job["replays_data"]:
        replay_data(job, report)
    guards: dict[Patch, str] = {}
    if job["keeps_checkpoints"]:
        guards[never_save_nan] = "a checkpoint may hold NaN"
        guards[report_bad_checkpoint] = "a damaged checkpoint ends the run"
        guards[save_at_an_early_end] = "nothing is saved when the data runs out"
    if job["keeps_checkpoints"] and not job["replays_data"]:
        guards[wake_exhausted_workers] = "a run whose data has ended may not go on"
    apply_or_warn(guards, job, report)


def apply_or_warn(patches: Mapping[Patch, str], job: Mapping[str, Any], report: Report) -> None:
    """`patches` says of each what follows if it does not fit."""
    for patch, risk in patches.items():
        try:
            patch(job, report)
        except UnknownMaxText as missing:
            report("warning", f"This MaxText has no {missing}, so {risk}.")
