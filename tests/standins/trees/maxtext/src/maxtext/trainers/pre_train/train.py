"""Logs, saves and ends as MaxText 0.2.3 does. It diverges at a learning rate above 1.

Options of its own. A step takes `step_seconds`. At the step that each names:
`hang_at` hangs, `die_at` is killed, `exit_at` exits with 0, `oom_at` runs out of memory, `nan_at` has a NaN
loss, `data_ends_at` finds no batch, and from `disk_full_at` on, saves fail. `only_rank` spares the others.
At step 3 it waits for the file `wait_for`. `lost_gpus` are missing from its devices. `restores=false` ignores
checkpoints, and `loss_jump` is added to the loss after a restore.

If JAX_TEST_CALLS names a file, the first rank adds a line to it for each start.
"""

import json
import math
import os
import re
import signal
import sys
import time
from pathlib import Path

import absl  # noqa: F401
import flax  # noqa: F401
import jax
from maxtext.common import checkpointing
from maxtext.common.data_loader import DataLoader
from maxtext.common.metric_logger import MetricLogger
from maxtext.utils.exceptions import StopTraining

RANK = int(os.environ.get("NODE_RANK", "0"))


class Config(dict):
    __getattr__ = dict.get


def parsed(pairs):
    def value(text):
        try:
            return json.loads(text)
        except ValueError:
            return text

    return {key: value(text) for key, text in pairs}


def announce(config, options):
    # With no GPU behind the stand-in plugin, only JAX_PLATFORMS can tell the backends apart.
    backend = jax.default_backend() if os.environ.get("JAX_PLATFORMS") == "cpu" else "PJRT C API"
    print(f"stand-in MaxText: {json.dumps({'options': options, 'variables': dict(os.environ)})}")
    for name in ("per_device_batch_size", "max_target_length", "quantization", "steps"):
        print(f"Config param {name}: {config.get(name, '')}")
    print(f"System Information: Jax Backend: {backend}")
    devices = int(os.environ.get("GPUS_PER_NODE", "1")) * int(os.environ.get("NNODES", "1"))
    print(f"Num_devices: {devices - config.get('lost_gpus', 0)}")
    if config.get("use_turbo_grouped_gemm") and config.get("quantization"):
        raise ValueError("use_turbo_grouped_gemm is not compatible with quantization.")
    if config.get("attention") == "missing":
        raise ModuleNotFoundError("No module named 'transformer_engine'")


def train_step(config, step, weight):
    """Returns the loss, which comes from the weight before the step, and the weight after it."""
    while step == config.get("hang_at"):
        print("W0101 rendezvous.cc:100] This thread has been waiting and may be stuck")
        time.sleep(0.1)
    while step == 3 and not os.path.exists(config.get("wait_for", "/")):
        time.sleep(0.1)
    if step == config.get("die_at"):
        os.kill(os.getpid(), signal.SIGKILL)
    if step == config.get("exit_at"):
        sys.exit(0)
    if step == config.get("oom_at"):
        raise RuntimeError("RESOURCE_EXHAUSTED: Out of memory while trying to allocate 9 GiB")
    time.sleep(config.get("step_seconds", 0))
    nan_at = 2 if config.get("learning_rate", 0) > 1 else config.get("nan_at")
    return weight, math.nan if step + 1 == nan_at else max(weight - 0.05, 0.5)


def train_loop(config):
    manager = checkpointing.CheckpointManager(config) if config.get("enable_checkpointing") else None
    restored, _ = checkpointing.load_state_if_possible(manager if config.get("restores", True) else None)
    state = restored["items"] if restored else {"step": -1, "weight": 12.0}
    if restored:
        state["weight"] += config.get("loss_jump", 0)
    loader, logger = DataLoader(state["step"] + 1, config.get("data_ends_at")), MetricLogger(config)
    try:
        for step in range(state["step"] + 1, config["steps"]):
            loader.load_next_batch_pre_sharding()
            loss, weight = train_step(config, step, state["weight"])
            state = {"step": step, "weight": weight}
            checkpointing.maybe_save_checkpoint(manager, state, config, None, step)
            if config.get("eval_interval", -1) > 0 and step and not (step + 1) % config["eval_interval"]:
                logger.flush()
                logger.write_metrics({"scalar": {"eval/avg_loss": loss}}, 0, "running_eval")
                logger.write_metrics({"scalar": {"eval/avg_loss": loss}}, step, "eval")
            scalars = {"learning/loss": loss, "learning/current_learning_rate": 1e-4 * step}
            logger.buffer_and_write_metrics({"scalar": scalars}, step)
        if config.get("save_checkpoint_on_completion", True):
            checkpointing.maybe_save_checkpoint(manager, state, config, None)
        if manager:
            manager.wait_until_finished()
    except StopTraining as stop:
        print(f"Training stopped: {stop}")
    finally:
        logger.flush()


def main(path, words):
    given = [word.partition("=")[::2] for word in words]
    own = Path(path).read_text() if os.path.exists(path) else ""
    if RANK == 0 and "JAX_TEST_CALLS" in os.environ:
        texts = {key: text.strip('"') for key, text in given}
        with open(os.environ["JAX_TEST_CALLS"], "a") as calls:
            print(json.dumps({"config": own, "options": texts, "variables": dict(os.environ)}), file=calls)
    base = (Path(__file__).parents[2] / "configs/base.yml").read_text()
    config = parsed([*re.findall(r"^(\w+): (.*)$", f"{base}\n{own}", re.MULTILINE), *given])
    if config.get("only_rank", RANK) != RANK:
        config = {key: value for key, value in config.items() if not key.endswith("_at")}
    announce(config, parsed(given))
    train_loop(Config(config))


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2:])
