"""Logs and saves as MaxText does. It diverges at a learning rate above 1.

Options of its own: a step takes `step_seconds`; at the step `hang_at` it hangs, at `die_at` it is killed,
and at `data_ends_at` its data runs out.
"""

import contextlib
import json
import os
import signal
import sys
import time
from pathlib import Path

import absl  # noqa: F401
import flax  # noqa: F401
import jax


class Checkpoints:
    def __init__(self, options):
        self.folder = Path(options["base_output_directory"], str(options["run_name"]), "checkpoints")
        self.period, self.preempted = options.get("checkpoint_period", 10_000), False
        steps = [int(path.name) for path in self.folder.glob("*") if path.name.isdecimal()]
        self.latest = max(steps, default=-1)
        if steps:
            print(f"restoring from this run's directory step {self.latest}")
        if options.get("enable_autocheckpoint"):
            signal.signal(signal.SIGTERM, lambda *_: setattr(self, "preempted", True))

    def save(self, step, is_last):
        """Returns whether training must stop."""
        preempted = self.preempted
        if (preempted or is_last or not step % self.period) and os.environ.get("NODE_RANK", "0") == "0":
            unfinished = self.folder / f"{step}.orbax-checkpoint-tmp"
            (unfinished / "items").mkdir(parents=True)
            unfinished.rename(self.folder / str(step))
        return preempted


def train(options):
    # With no GPU behind the stand-in plugin, only JAX_PLATFORMS can tell the backends apart.
    backend = jax.default_backend() if os.environ.get("JAX_PLATFORMS") == "cpu" else "PJRT C API"
    print(f"stand-in MaxText: {json.dumps({'options': options, 'variables': dict(os.environ)})}")
    steps = options.get("steps", 10)
    print(f"Config param steps: {steps}")
    print(f"System Information: Jax Backend: {backend}")
    if options.get("use_turbo_grouped_gemm") and options.get("quantization"):
        raise ValueError("use_turbo_grouped_gemm is not compatible with quantization.")
    if options.get("attention") == "missing":
        raise ModuleNotFoundError("No module named 'transformer_engine'")
    checkpoints = Checkpoints(options) if options.get("enable_checkpointing") else None
    for step in range(checkpoints.latest + 1 if checkpoints else 0, steps):
        while step == options.get("hang_at"):
            print("W0101 rendezvous.cc:100] This thread has been waiting and may be stuck")
            time.sleep(0.1)
        if step == options.get("die_at"):
            os.kill(os.getpid(), signal.SIGKILL)
        if step == options.get("data_ends_at"):
            print(
                "Training stopped: You may have run out of training data. "
                "Received <class 'StopIteration'> exception: ()"
            )
            return
        time.sleep(options.get("step_seconds", 0))
        # As in MaxText, the step at which it is told to stop is saved, but never logged.
        if checkpoints and checkpoints.save(step, step == steps - 1):
            print("Training stopped: Job is preempted.")
            return
        loss = float("nan") if step > 1 and options.get("learning_rate", 0) > 1 else 6 / (step + 1)
        print(f"completed step: {step}, seconds: 0.500, Tokens/s/device: 128.000, loss: {loss:.3f}")


if __name__ == "__main__":
    given = dict(word.partition("=")[::2] for word in sys.argv[2:])
    for key, text in given.items():
        with contextlib.suppress(ValueError):
            given[key] = json.loads(text)
    train(given)
