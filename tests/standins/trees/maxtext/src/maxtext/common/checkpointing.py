"""Saves, prunes and restores as MaxText 0.2.3 does with Orbax. The state is a step and one weight."""

import json
import math
import os
import shutil
import signal
from pathlib import Path
from types import SimpleNamespace

import jax
from maxtext.utils.exceptions import StopTraining

# As much of JAX as it takes to look for a NaN among the weights.
jax.Array, jax.jit = type("Array", (float,), {"dtype": float}), lambda function: function
jax.Array.sharding = SimpleNamespace(memory_kind="device")
jax.tree = SimpleNamespace(leaves=lambda state: [jax.Array(state["weight"])])
jax.numpy = SimpleNamespace(floating=float, issubdtype=issubclass, isnan=math.isnan, any=bool)

DISK_FULL = 'RESOURCE_EXHAUSTED: Error writing "{}": Failed to write to file 16: No space left on device'


class CheckpointManager:
    def __init__(self, config):
        self.config, self.preempted, self.error = config, False, None
        self.directory = Path(config["base_output_directory"], str(config["run_name"]), "checkpoints")
        self.directory.mkdir(parents=True, exist_ok=True)
        self.steps = sorted(int(path.name) for path in self.directory.iterdir() if path.name.isdecimal())
        if config.get("enable_autocheckpoint"):
            signal.signal(signal.SIGTERM, lambda *_: setattr(self, "preempted", True))

    def should_save(self, step):
        return self.preempted or not step % self.config.get("checkpoint_period", 10_000)

    def wait_until_finished(self):
        """A save runs in the background, so its error is raised only by whoever waits for it."""
        error, self.error = self.error, None
        if error:
            raise ValueError(error)

    def save(self, step, state):
        self.wait_until_finished()
        self.steps.append(step)
        if os.environ.get("NODE_RANK", "0") != "0":
            return
        unfinished = self.directory / f"{step}.orbax-checkpoint-tmp"
        (unfinished / "items/d").mkdir(parents=True)
        if step >= self.config.get("disk_full_at", math.inf):
            self.error = DISK_FULL.format(unfinished)
            print(f"E0101 future.py:359] _SignalingThread.run() raised an exception: {self.error}")
            return
        (unfinished / "items/_METADATA").write_text("{}")
        (unfinished / "items/d/0").write_text(json.dumps(state))
        unfinished.rename(self.directory / str(step))
        print("[sync] Finished save in 11.09 seconds")
        keep = self.config.get("max_num_checkpoints_to_keep")
        while isinstance(keep, int) and len(self.steps) > keep:
            shutil.rmtree(self.directory / str(self.steps.pop(0)))


def load_state_if_possible(checkpoint_manager, data_iterator=None):
    if not checkpoint_manager or not checkpoint_manager.steps:
        return None, None
    step = checkpoint_manager.steps[-1]
    print(f"restoring from this run's directory step {step}")
    try:
        state = json.loads((checkpoint_manager.directory / f"{step}/items/d/0").read_text())
    except ValueError:
        cause = ValueError('OUT_OF_RANGE: Error reading "params/c/0": Requested byte range is not valid')
        raise Exception("Encountered error while reading array index") from cause
    print("/jax/orbax/read/gbytes_per_sec: 1 GiB/s (time elapsed: 6.18 s) (per-host)")
    return {"items": state}, None


def save_checkpoint(checkpoint_manager, step, state, config=None, data_iterator=None, force=False):
    if force or checkpoint_manager.should_save(step):
        checkpoint_manager.save(step, state)


def maybe_save_checkpoint(checkpoint_manager, state, config, data_iterator, step=None):
    """Without a step, it is the last save."""
    if checkpoint_manager is None or state["step"] in checkpoint_manager.steps:
        return
    preempted = checkpoint_manager.preempted
    try:
        save_checkpoint(checkpoint_manager, state["step"], state, config, data_iterator, step is None)
    except ValueError as error:
        raise StopTraining(f"Checkpointing failed. {error}") from error
    if step is None or preempted:
        checkpoint_manager.wait_until_finished()
    if preempted:
        raise StopTraining("Job is preempted.")
