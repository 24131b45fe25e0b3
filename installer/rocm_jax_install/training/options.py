"""MaxText's options as we choose them, each with its source. The user's choices beat our defaults."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from rocm_jax_install.manifests.record import Installed
from rocm_jax_install.training import models
from rocm_jax_install.training.models import Model

Options = dict[str, object]

COMMAND_LINE = "the command line"
_LONGEST_CHECKPOINT_PERIOD = 250
_CHECKPOINTS_KEPT = 3
TINY_SHAPE: Options = {
    "base_emb_dim": 64,
    "base_mlp_dim": 128,
    "base_num_query_heads": 4,
    "base_num_kv_heads": 4,
    "head_dim": 16,
    "base_num_decoder_layers": 2,
    "vocab_size": 256,
}
# These shrink only in the models that have them.
_TINY_PARTS: Options = {
    "base_moe_mlp_dim": 128,
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "first_num_dense_layers": 1,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 16,
    "v_head_dim": 16,
}
_TINY_RUN: Options = {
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
_PLAIN_EXPERTS: Options = {"megablox": False, "sparse_matmul": False}


@dataclass
class Chosen:
    """The options that go on MaxText's command line, which beats the user's config."""

    # What the user's config and M_ variables set, and where.
    configured: Mapping[str, tuple[object, str]]
    values: Options = field(default_factory=dict)
    sources: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def set(self, options: Mapping[str, object], source: str) -> None:
        self.values |= options
        self.sources |= dict.fromkeys(options, source)

    def default(self, options: Mapping[str, object], source: str) -> None:
        """Set those that the user's config does not."""
        self.set({key: value for key, value in options.items() if key not in self.configured}, source)

    def replace(self, options: Mapping[str, object], source: str) -> None:
        """Set them all, and note which of the user's config are lost."""
        lost = [
            f"{key}: {value} ({Path(where).name})"
            for key, (value, where) in self.configured.items()
            if key in options and options[key] != value
        ]
        self.notes += [f"Replaced because of {source}: {', '.join(lost)}."] * bool(lost)
        self.set(options, source)


def tiny_options(model: Model) -> Options:
    shape = model.shape()
    parts = {key: value for key, value in _TINY_PARTS.items() if key in shape}
    return TINY_SHAPE | parts | _TINY_RUN | (_PLAIN_EXPERTS if "num_experts" in shape else {})


def untuned(model: Model, record: Installed) -> Options:
    """Modest settings for a model that AMD has no config for."""
    options: Options = {
        "steps": 30,
        "per_device_batch_size": 1,
        "max_target_length": models.LISTED.get(model.name, 4096),
        "attention": "dot_product",
    }
    if "te" in record.stages:
        options |= {"attention": "cudnn_flash_te", "max_segments_per_seq": 32}
    if "num_experts" in model.shape():
        options |= _PLAIN_EXPERTS | {"capacity_factor": 1.0}
    return options | {"enable_checkpointing": False}


def in_folder(folder: Path) -> Options:
    """Keeps all that MaxText writes in the run's folder."""
    return {
        "base_output_directory": folder / "output",
        "metrics_file": folder / "metrics.jsonl",
        "jax_cache_dir": folder / "cache/jax",
        "dump_hlo_local_dir": folder / "cache/xla_dump",
    }


def checkpoints(steps: int) -> Options:
    return {
        "checkpoint_period": max(1, min(_LONGEST_CHECKPOINT_PERIOD, steps // 4)),
        "max_num_checkpoints_to_keep": _CHECKPOINTS_KEPT,
    }


def reading(on_cpu: bool) -> Options:
    """For --data. MaxText would drop all of a document after its first `max_target_length` tokens."""
    # On a CPU a worker takes the trainer's own cores, and ten seconds to start.
    return {"use_truncation": False} | (
        {"grain_worker_count": 0, "grain_worker_count_eval": 0} if on_cpu else {}
    )


def evaluation(steps: int, tiny: bool) -> Options:
    """For --eval-data. Without padding, the rank whose share ends first would leave the others waiting."""
    return {
        "eval_interval": max(2, min(_LONGEST_CHECKPOINT_PERIOD, steps // 2)),
        "eval_steps": 2 if tiny else 20,
        "generate_padding_batch_eval": True,
    }
