"""The options that follow from --from and --lora."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any

from rocm_jax_install.base.errors import BadInput, did_you_mean
from rocm_jax_install.base.text import MIB, format_count
from rocm_jax_install.state.prefix import Generation
from rocm_jax_install.training import defaults, learning, models
from rocm_jax_install.training.configs import Table
from rocm_jax_install.training.layers import USERS, Layer, Options
from rocm_jax_install.training.models import Model
from rocm_jax_install.training.paths import STARTING_WEIGHTS
from rocm_jax_install.training.target import Target

if TYPE_CHECKING:
    from rocm_jax_install.training.recipe import Training

# As a run's record names them among its options.
LORA_FLAGS = {
    "rank": "--lora",
    "alpha": "--lora-alpha",
    "dropout": "--lora-dropout",
    "targets": "--lora-targets",
}
# With any other value, MaxText computes what transformers does not, or lays its weights out differently.
_ARITHMETIC: Table = {
    **dict.fromkeys(("fused_qkv", "fused_mlp", "attention_bias", "mlp_bias", "use_random_routing"), False),
    **dict.fromkeys(("use_untrainable_positional_embedding", "enable_diloco"), False),
    **dict.fromkeys(("final_logits_soft_cap", "attn_logits_soft_cap", "mtp_num_layers"), 0),
    **dict.fromkeys(("global_parameter_scale", "rope_min_timescale"), 1),
    **dict.fromkeys(("ici_pipeline_parallelism", "dcn_pipeline_parallelism"), 1),
    "trainable_position_size": -1,
    "scan_layers": True,
}
_SIZES = ("decoder_block", "base_emb_dim", "base_mlp_dim", "base_num_decoder_layers", "num_experts")
_SIZES_OF_HEADS = ("base_num_query_heads", "base_num_kv_heads", "head_dim")
# The usual rate suits models of this width and more. A narrower one needs more, as from random weights.
_LORA_RATE, _USUAL_WIDTH, _HIGHEST_LORA_RATE = 2e-4, 4096, 1e-3
_CPU_LENGTH = 512
# AMD's batches would go through a small data set in a few steps.
_ENOUGH_STEPS, _TOO_FEW_STEPS = 100, 20
# `export` holds one chunk of a checkpoint in memory.
_CHUNK_BYTES = 256 * MIB


@dataclass(frozen=True)
class Base:
    """The model of --from. `in_venv/weights.py` describes it."""

    name: str
    options: Table
    rope_scaling: Table | None
    # The longest sequence that it was made for, and the tokens that its attention sees.
    context: int
    window: int | None
    parameters: int
    lora_targets: Mapping[str, int]
    commit: str | None


@dataclass(frozen=True)
class Lora:
    rank: int
    alpha: float
    dropout: float
    targets: Sequence[str]


def lora_of(training: "Training") -> Lora | None:
    """With its defaults. None also until the model is known."""
    flags, base = training.flags, training.base
    if not (base and (rank := flags.get("lora"))):
        return None
    named = (flags.get("lora_targets") or "").replace(",", " ").split()
    for name in named:
        if name not in base.lora_targets:
            hint = did_you_mean(name, list(base.lora_targets))
            raise BadInput(f"--lora-targets: {base.name} has no `{name}` that LoRA can adapt", hint=hint)
    targets = [name for name in base.lora_targets if name in named or not named]
    return Lora(rank, flags.get("lora_alpha") or 2.0 * rank, flags.get("lora_dropout") or 0.0, targets)


def for_the_step(training: "Training") -> Table | None:
    """What `in_venv/published.py` needs."""
    if not (base := training.base):
        return None
    lora = lora_of(training)
    return {"options": base.options, "rope_scaling": base.rope_scaling, "lora": lora and asdict(lora)}


def lora_parameters(training: "Training") -> int | None:
    if not (training.base and (lora := lora_of(training))):
        return None
    return lora.rank * sum(training.base.lora_targets[name] for name in lora.targets)


def refuse_mixed_flags(training: "Training") -> None:
    flags = training.flags
    for name in ("lora_alpha", "lora_dropout", "lora_targets"):
        if flags.get(name) is not None and not flags.get("lora"):
            raise BadInput(f"--{name.replace('_', '-')} needs --lora RANK")
        if isinstance(flags.get(name), float) and math.isnan(flags[name]):
            raise BadInput(f"--{name.replace('_', '-')} must be a number")
    if flags.get("lora") and not training.source:
        raise BadInput("--lora needs --from", hint="It adapts weights that have been trained.")
    if training.source and training.tiny:
        raise BadInput("--tiny does not go with --from, which sets the model's shape")


def refuse_other_arithmetic(values: Mapping[str, Any], subject: str) -> None:
    for key, needed in _ARITHMETIC.items():
        if values.get(key) not in (needed, None):
            raise BadInput(f"{subject} needs {key}={str(needed).lower()}, and this run has {values[key]}")


def tuned_like(generation: Generation, base: Base) -> Model | None:
    """The model of this shape that AMD has settings for."""
    own, is_scaled = base.options, base.options["rope_type"] == "llama3.1"

    def is_alike(model: Model) -> bool:
        shape = {"num_experts": 1, **model.shape()}
        # MaxText scales RoPE by this name, whatever the options say.
        if model.name.startswith("llama3.1") and not is_scaled:
            return False
        # A few added tokens change nothing.
        has_vocabulary = math.isclose(shape.get("vocab_size", 0), own["vocab_size"], rel_tol=0.01)
        return has_vocabulary and all(shape.get(key) == own.get(key) for key in (*_SIZES, *_SIZES_OF_HEADS))

    known = models.catalogue(generation).values()
    plain = (model for model in known if model.preset and model.preset.stem == model.name)
    alike = [model for model in plain if (model.primus or model.name in models.LISTED) and is_alike(model)]
    return max(alike, key=lambda model: bool(model.primus), default=None)


def add_shape(options: Options, base: Base, target: Target, like: Model | None, is_direct: bool) -> list[str]:
    """Also the length of a sequence. Returns lines for the user."""
    for key in (*STARTING_WEIGHTS, "model_name"):
        if options.is_from(key, *USERS) and options[key] != "default":
            raise BadInput(f"{key} does not go with --from, which names the model and its weights")
    for key, value in base.options.items():
        if options.is_from(key, Layer.COMMAND_LINE) and options[key] != value:
            raise BadInput(
                f"{key}={options[key]} does not go with --from: {base.name} has {value}",
                hint="To change the model, edit config.json in a copy of its folder.",
            )
    options.add(Layer.FLAG, "--from", base.options)
    refuse_other_arithmetic(options, "--from")
    if is_direct:
        options.add(Layer.DEFAULT, "our default, untuned", defaults.untuned(like or Model(""), target.has_te))
        if base.options["num_experts"] > 1:
            options.add(Layer.DEFAULT, "MaxText's kernels for experts are for TPUs", defaults.PLAIN_EXPERTS)
    if target.on_cpu:
        modest = {"dtype": "float32", "max_target_length": _CPU_LENGTH, "per_device_batch_size": 1}
        options.add(Layer.DEFAULT, "--from, on a CPU", modest)
    length, longest = options.get("max_target_length"), min(base.context, base.window or base.context)
    if isinstance(length, int) and length > longest:
        if not options.is_from("max_target_length", *USERS):
            options.add(Layer.DEFAULT, f"the longest that {base.name} takes", {"max_target_length": longest})
        elif base.window and length > base.window:
            raise BadInput(
                f"{base.name} sees only the last {base.window:,} tokens, which MaxText cannot reproduce",
                hint=f"Set max_target_length={base.window} or less.",
            )
    if isinstance(length := options.get("max_target_length"), int) and length < 64:
        options.add(Layer.DEFAULT, "no more than max_target_length", {"max_prefill_predict_length": length})
    return [f"Settings: AMD's for {like.name}, which has this shape."] if like and not is_direct else []


def limit_batch(options: Options, training: "Training", devices: int) -> None:
    key, corpus = "per_device_batch_size", training.corpus
    if not corpus or training.resumes or options.is_from(key, *USERS) or options.is_from("steps", *USERS):
        return
    largest = max(1, int(corpus.rows * (training.epochs or 1) / (devices * _ENOUGH_STEPS)))
    if largest < options[key]:
        options.add(Layer.DEFAULT, f"so that the data makes {_ENOUGH_STEPS} steps", {key: largest})


def add_learning(options: Options, training: "Training") -> list[str]:
    """On top of the settings for real data. Returns lines for the user."""
    assert training.base
    values: Table = {"learning_rate": learning.TUNING_RATE}
    values["checkpoint_storage_target_data_file_size_bytes"] = _CHUNK_BYTES
    if training.base.options["num_experts"] > 1:
        # A trained router is uneven, and its model has learned with no token dropped.
        values["capacity_factor"] = -1.0
    options.add(Layer.DEFAULT, "--from", values)
    notes = []
    if lora := lora_of(training):
        narrowness = max(1, _USUAL_WIDTH / training.base.options["base_emb_dim"])
        values = {
            "learning_rate": min(_HIGHEST_LORA_RATE, round(_LORA_RATE * narrowness, 5)),
            # Frozen weights are only ever used in this type. The adapters are float32.
            "weight_dtype": options["dtype"],
            "mu_dtype": "float32",
            "load_balance_loss_weight": 0.0,
            "enable_dropout": lora.dropout > 0,
            # Half of each adapter has no axis along which the weights are sharded.
            "sharding_tolerance": 0.9,
        }
        options.add(Layer.DEFAULT, "--lora", values)
        notes.append(
            f"LoRA: rank {lora.rank}, alpha {lora.alpha:g}, dropout {lora.dropout:g}, "
            f"on {', '.join(lora.targets)}; {format_count(lora_parameters(training) or 0)} parameters learn"
        )
    if training.corpus and options.is_from("steps", Layer.DEFAULT) and options["steps"] < _TOO_FEW_STEPS:
        notes.append("So few steps may teach little. --epochs N, or a lower max_target_length, makes more.")
    return notes
