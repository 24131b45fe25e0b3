"""MaxText's options as we choose them, each with its source. The user's choices beat our defaults."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rocm_jax_install.base.errors import BadInput
from rocm_jax_install.cluster.variables import Settings
from rocm_jax_install.manifests.record import Installed
from rocm_jax_install.training import configs, corpus, models
from rocm_jax_install.training.corpus import Tokenizer
from rocm_jax_install.training.models import Model

if TYPE_CHECKING:
    from rocm_jax_install.training.recipe import Training

Options = dict[str, object]

COMMAND_LINE = "the command line"
_LONGEST_CHECKPOINT_PERIOD = 250
_CHECKPOINTS_KEPT = 3
# The options of --tiny that are no part of the model's size, so that a config may choose them.
_TINY_DEFAULTS = ("steps", "learning_rate")
# The vocabulary is sharded, so its size should divide by any likely number of devices.
_VOCABULARY_MULTIPLE = 128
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


def _checkpoints(steps: int) -> Options:
    return {
        "checkpoint_period": max(1, min(_LONGEST_CHECKPOINT_PERIOD, steps // 4)),
        "max_num_checkpoints_to_keep": _CHECKPOINTS_KEPT,
    }


def _reading(on_cpu: bool) -> Options:
    """For --data. MaxText would drop all of a document after its first `max_target_length` tokens."""
    # On a CPU a worker takes the trainer's own cores, and ten seconds to start.
    return {"use_truncation": False} | (
        {"grain_worker_count": 0, "grain_worker_count_eval": 0} if on_cpu else {}
    )


def _evaluation(steps: int, tiny: bool) -> Options:
    """For --eval-data. Without padding, the rank whose share ends first would leave the others waiting."""
    return {
        "eval_interval": max(2, min(_LONGEST_CHECKPOINT_PERIOD, steps // 2)),
        "eval_steps": 2 if tiny else 20,
        "generate_padding_batch_eval": True,
    }


def configured_by_user(
    chain: Sequence[Path], shipped: Path, settings: Settings
) -> dict[str, tuple[object, str]]:
    """An empty value, as in a copy of base.yml, is no choice."""
    found: dict[str, tuple[object, str]] = {
        key: (value, str(path))
        for path in reversed(chain)
        if not path.samefile(shipped / "base.yml")
        for key, value in configs.read(path).items()
    }
    known = configs.read(shipped / "base.yml")
    for name, setting in settings.items():
        if name.startswith("M_") and name[2:].lower() in known:
            found[name[2:].lower()] = (configs.parse_value(setting.value), name)
    return {
        key: each for key, each in found.items() if each[0] not in ("", None, "None") and key != "base_config"
    }


def parsed(given: Mapping[str, object]) -> dict[str, Any]:
    return {
        key: configs.parse_value(value) if isinstance(value, str) else value for key, value in given.items()
    }


def choose_data(chosen: Chosen, training: "Training", tokenizer: Tokenizer | None) -> None:
    if training.eval_data and not training.data:
        raise BadInput("--eval-data needs --data")
    for flag, is_given, wanted in (
        ("--data", training.data, corpus.options(training.folder, "train")),
        ("--eval-data", training.eval_data, corpus.options(training.folder, "eval")),
        ("--tokenizer", training.tokenizer, {"tokenizer_path": "", "tokenizer_type": ""}),
    ):
        if is_given and (both := sorted(wanted.keys() & training.overrides.keys())):
            raise BadInput(f"{flag} sets {both[0]} itself", hint=f"Leave out {flag}, or {both[0]}=.")
        if is_given and flag != "--tokenizer":
            chosen.replace(wanted, flag)
    if tokenizer and tokenizer.copy:
        found = {"tokenizer_path": tokenizer.copy, "tokenizer_type": tokenizer.type}
        (chosen.replace if training.tokenizer else chosen.set)(found, f"the tokenizer {tokenizer.name}")
    elif tokenizer:
        chosen.default({"tokenizer_type": tokenizer.type}, f"the tokenizer {tokenizer.name}")


def choose_size(chosen: Chosen, model: Model, tokenizer: Tokenizer | None) -> None:
    tiny = tiny_options(model)
    chosen.default({key: tiny.pop(key) for key in _TINY_DEFAULTS}, "--tiny")
    if tokenizer:
        tiny["vocab_size"] = math.ceil(tokenizer.size / _VOCABULARY_MULTIPLE) * _VOCABULARY_MULTIPLE
    chosen.replace(tiny, "--tiny")


def choose_for_long_run(
    chosen: Chosen, training: "Training", so_far: Mapping[str, Any], on_cpu: bool
) -> None:
    """`so_far` has every option that this MaxText knows. Those that it lacks are left out."""

    def default(wanted: Options, source: str) -> None:
        new = wanted.keys() & so_far.keys() - training.overrides.keys()
        chosen.default({key: value for key, value in wanted.items() if key in new}, source)

    steps = so_far["steps"] if isinstance(so_far.get("steps"), int) and so_far["steps"] > 0 else 10**6
    if training.data or training.restarts:
        source = "--data" if training.data else "--restarts"
        default({"enable_checkpointing": True, **_checkpoints(steps)}, source)
    default(_reading(on_cpu) if training.data else {}, "--data")
    default(_evaluation(steps, training.tiny) if training.eval_data else {}, "--eval-data")
    if {**so_far, **parsed(chosen.values)}.get("enable_checkpointing") is True:
        default({"enable_autocheckpoint": True}, "so that a run saves when it is told to stop")
    elif training.restarts:
        raise BadInput("--restarts needs checkpoints, and enable_checkpointing is off")
