"""The options that we choose: for --tiny, for a model without a tuned config, and for a long run."""

import math
from collections.abc import Mapping
from typing import Any

from rocm_jax_install.runs.folder import RunFolder
from rocm_jax_install.training import models
from rocm_jax_install.training.configs import Table
from rocm_jax_install.training.models import Model

KEEP = "max_num_checkpoints_to_keep"
TE_ATTENTION = "cudnn_flash_te"
_LONGEST_CHECKPOINT_PERIOD = 250
_CHECKPOINTS_KEPT = 3
# The options of --tiny that are no part of the model's size, so that a config may choose them.
TINY_DEFAULTS = ("steps", "learning_rate")
# The vocabulary is sharded, so its size should divide by any likely number of devices.
_VOCABULARY_MULTIPLE = 128
TINY_SHAPE: Table = {
    "base_emb_dim": 64,
    "base_mlp_dim": 128,
    "base_num_query_heads": 4,
    "base_num_kv_heads": 4,
    "head_dim": 16,
    "base_num_decoder_layers": 2,
    "vocab_size": 256,
}
# These shrink only in the models that have them.
_TINY_PARTS: Table = {
    "base_moe_mlp_dim": 128,
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "first_num_dense_layers": 1,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 16,
    "v_head_dim": 16,
}
_TINY_RUN: Table = {
    "steps": 10,
    "per_device_batch_size": 1,
    "max_target_length": 64,
    "learning_rate": 0.01,
    "attention": "dot_product",
    "sharding_tolerance": 0.9,
    # Unlike sharded weights, this suits any number of devices.
    "ici_data_parallelism": -1,
    "ici_fsdp_parallelism": 1,
    "ici_expert_parallelism": 1,
}
# MaxText's default kernels for experts are for TPUs.
PLAIN_EXPERTS: Table = {"megablox": False, "sparse_matmul": False}


def tiny_options(model: Model, tokenizer_size: int | None = None) -> Table:
    shape = model.shape()
    options = TINY_SHAPE | {key: value for key, value in _TINY_PARTS.items() if key in shape} | _TINY_RUN
    if "num_experts" in shape:
        options |= PLAIN_EXPERTS
    if tokenizer_size:
        options["vocab_size"] = math.ceil(tokenizer_size / _VOCABULARY_MULTIPLE) * _VOCABULARY_MULTIPLE
    return options


def untuned(model: Model, has_te: bool) -> Table:
    """Modest settings for a model that AMD has no config for."""
    options: Table = {
        "steps": 30,
        "per_device_batch_size": 1,
        "max_target_length": models.LISTED.get(model.name, 4096),
        "attention": "dot_product",
        "enable_checkpointing": False,
    }
    if has_te:
        options |= {"attention": TE_ATTENTION, "max_segments_per_seq": 32}
    if "num_experts" in model.shape():
        options |= PLAIN_EXPERTS | {"capacity_factor": 1.0}
    return options


def in_folder(folder: RunFolder) -> Table:
    """Keeps all that MaxText writes in the run's folder."""
    return {
        "base_output_directory": folder.output,
        "metrics_file": folder.metrics,
        "jax_cache_dir": folder.cache / "jax",
        "dump_hlo_local_dir": folder.cache / "xla_dump",
    }


def planned_steps(values: Mapping[str, Any]) -> int | None:
    """With steps=-1, MaxText trains for the length of the schedule."""
    steps = values.get("learning_rate_schedule_steps") if values.get("steps") == -1 else values.get("steps")
    return steps if isinstance(steps, int) and steps > 0 else None


def _period(values: Mapping[str, Any], times: int) -> int:
    """Short enough to come round so many times in the run."""
    steps = planned_steps(values)
    return min(_LONGEST_CHECKPOINT_PERIOD, steps // times) if steps else _LONGEST_CHECKPOINT_PERIOD


def checkpoints(values: Mapping[str, Any], earlier: Mapping[str, Any] | None) -> Table:
    """`earlier` has the options of the launch that is resumed: what that one kept is not pruned now."""
    options: Table = {"enable_checkpointing": True, "checkpoint_period": max(1, _period(values, 4))}
    keep = _CHECKPOINTS_KEPT if earlier is None else earlier.get(KEEP)
    # We cannot see whose checkpoints a bucket holds.
    if str(keep).isdecimal() and "://" not in str(values["base_output_directory"]):
        options[KEEP] = keep
    return options


def evaluation(values: Mapping[str, Any]) -> Table:
    return {"eval_interval": max(2, _period(values, 2))}
