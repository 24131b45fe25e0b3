"""Gives MaxText's training loop the batches of --data and --eval-data, in place of its own input pipeline."""

import functools
import importlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from .batches import COLUMNS, Batches
from .patches import wrap


class Feed:
    """Each node reads only the rows of its own devices. MaxText trains on the first rows that it loads."""

    def __init__(self, batches: Batches, shape: tuple[int, int], mesh: Any, steps: int | None) -> None:
        self._jax = importlib.import_module("jax")
        self._sharding = self._jax.NamedSharding(mesh, self._jax.sharding.PartitionSpec(mesh.axis_names))
        self._batches, self._shape, self._steps = batches, shape, steps
        self.step = 0

    def reset(self) -> None:
        self.step = 0

    def __iter__(self) -> "Feed":
        return self

    def __next__(self) -> dict[str, Any]:
        if self.step == self._steps:
            raise StopIteration
        read = functools.cache(functools.partial(self._batches.read, self.step))
        self.step += 1

        def share(column: str, index: tuple[slice, ...]) -> Any:
            return read(range(self._shape[0])[index[0]])[column]

        make = functools.partial(self._jax.make_array_from_callback, self._shape, self._sharding)
        return {column: make(functools.partial(share, column)) for column in COLUMNS}


def steps_done(state: Any) -> int:
    step = state.optimizer.step if hasattr(state, "optimizer") else state.step
    return int(step.get_value() if hasattr(step, "get_value") else step)


def apply(copies: Mapping[str, Any]) -> None:
    feeds: list[Feed] = []

    def create(_call: Callable[[], Any], given: Mapping[str, Any]) -> tuple[Feed, Feed | None]:
        config, mesh = given["config"], given["mesh"]
        length, size = config.max_target_length, config.global_batch_size_to_train_on
        if size != copies["global_batch"]:
            raise ValueError(
                f"MaxText's global batch is {size} sequences on {mesh.size} devices, "
                f"and the run's steps were planned for {copies['global_batch']}. Set --gpus-per-node."
            )
        seed = config.data_shuffle_seed if config.enable_data_shuffling else None
        batches = Batches(Path(copies["train"]), size, length, seed)
        feeds[:] = [Feed(batches, (config.global_batch_size_to_load, length), mesh, steps=None)]
        if "eval" not in copies or config.eval_interval <= 0:
            return feeds[0], None
        # The seed is fixed, so that `eval_steps` takes the same sample in every run.
        held_out = Batches(Path(copies["eval"]), config.global_batch_size_to_eval_on, length, seed=0)
        shape = (config.global_batch_size_to_load_eval, length)
        return feeds[0], Feed(held_out, shape, mesh, held_out.steps_per_epoch)

    def set_up(call: Callable[[], Any], _given: Mapping[str, Any]) -> Any:
        """The state, which comes last, has been restored by now."""
        parts = call()
        if not feeds:
            raise RuntimeError("This MaxText did not ask create_data_iterator for its batches")
        feeds.pop().step = steps_done(parts[-1])
        return parts

    wrap("maxtext.input_pipeline.input_pipeline_interface", "create_data_iterator", "config mesh", create)
    wrap("maxtext.utils.train_utils", "setup_train_loop", "", set_up)
