"""A few steps of real MaxText on a tiny model."""

import importlib.util
import json
import math
import tempfile
from pathlib import Path

from .child import run_python
from .report import GPU_TAKEN, CheckResult, GpusUnavailable
from .spec import Spec

STEPS = 10
TINY_RUN = {
    "run_name": "verify",
    "steps": STEPS,
    "dataset_type": "synthetic",
    "attention": "dot_product",
    "skip_jax_distributed_system": "true",
    "enable_checkpointing": "false",
    # Unlike sharded weights, this suits any number of devices.
    "ici_data_parallelism": -1,
    "ici_fsdp_parallelism": 1,
    "per_device_batch_size": 1,
    "max_target_length": 64,
    "base_emb_dim": 64,
    "base_mlp_dim": 128,
    "base_num_query_heads": 4,
    "base_num_kv_heads": 4,
    "head_dim": 16,
    "base_num_decoder_layers": 2,
    "vocab_size": 256,
    "learning_rate": 0.01,
}


def check_training(spec: Spec) -> CheckResult:
    package = importlib.util.find_spec("maxtext")
    if package is None or not package.submodule_search_locations:
        return CheckResult("failed", "MaxText is not installed")
    config = Path(next(iter(package.submodule_search_locations)), "configs", "base.yml")
    folder = Path(tempfile.mkdtemp(prefix="train-", dir=Path.cwd()))
    metrics = folder / "metrics.jsonl"
    settings = TINY_RUN | {
        "hardware": "gpu" if spec.on_gpu else "cpu",
        "base_output_directory": folder,
        "metrics_file": metrics,
        "jax_cache_dir": folder / "jax_cache",
        "dump_hlo_local_dir": folder / "xla_dump",
    }
    trainer = run_python(
        *("-m", "maxtext.trainers.pre_train.train", str(config)),
        *(f"{key}={value}" for key, value in settings.items()),
        variables={"JAX_PLATFORMS": spec.jax_platforms, "HOME": str(folder)},
    )
    if trainer.code and spec.on_gpu and GPU_TAKEN.search(trainer.cause):
        raise GpusUnavailable(trainer.cause)
    if trainer.code:
        return CheckResult("failed", f"MaxText stopped: {trainer.cause}")
    steps = map(json.loads, metrics.read_text().splitlines()) if metrics.exists() else ()
    return judge_losses([float(step["learning/loss"]) for step in steps if "learning/loss" in step])


def judge_losses(losses: list[float]) -> CheckResult:
    if len(losses) < 2:
        return CheckResult("failed", f"MaxText exited after {len(losses)} of {STEPS} steps")
    metrics = {"steps": len(losses), "first_loss": losses[0], "last_loss": losses[-1]}
    for step, loss in enumerate(losses):
        if not math.isfinite(loss):
            return CheckResult("failed", f"the loss is {loss} at step {step}", metrics)
    change = f"from {losses[0]:.3f} to {losses[-1]:.3f} in {len(losses)} steps"
    if losses[-1] >= losses[0]:
        return CheckResult("failed", f"the loss did not fall: {change}", metrics)
    return CheckResult("passed", f"the loss fell {change}", metrics)
