"""A model's config.json as MaxText's options, and back. What one side cannot compute is refused."""

import importlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn

from rocm_jax_install.base.errors import BadInput
from rocm_jax_install.base.text import read_text

from .readers import one_line

Table = dict[str, Any]
CONFIG = "config.json"


@dataclass(frozen=True)
class Family:
    architecture: str
    # The options that the family always has.
    options: Table
    # For each option, its key in config.json.
    keys: Mapping[str, str]
    # Keys whose other values MaxText cannot reproduce.
    needs: Table = field(default_factory=dict)


_SHAPE = {
    "base_emb_dim": "hidden_size",
    "base_mlp_dim": "intermediate_size",
    "base_num_decoder_layers": "num_hidden_layers",
    "base_num_query_heads": "num_attention_heads",
    "base_num_kv_heads": "num_key_value_heads",
    "vocab_size": "vocab_size",
    "normalization_layer_epsilon": "rms_norm_eps",
    "logits_via_embedding": "tie_word_embeddings",
}
_HEADS = {**_SHAPE, "head_dim": "head_dim"}
_ROUTED = {"num_experts_per_tok": "num_experts_per_tok", "base_moe_mlp_dim": "moe_intermediate_size"}
_LATENT = ("q_lora_rank", "kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim")
FAMILIES = {
    "llama": Family("LlamaForCausalLM", {"decoder_block": "llama2"}, _HEADS),
    "mistral": Family("MistralForCausalLM", {"decoder_block": "mistral"}, _HEADS),
    "mixtral": Family(
        "MixtralForCausalLM",
        {"decoder_block": "mixtral"},
        {**_HEADS, **_ROUTED, "base_moe_mlp_dim": "intermediate_size", "num_experts": "num_local_experts"},
    ),
    "qwen3": Family(
        "Qwen3ForCausalLM",
        {"decoder_block": "qwen3", "use_qk_norm": True},
        _HEADS,
        {"use_sliding_window": False},
    ),
    "qwen3_moe": Family(
        "Qwen3MoeForCausalLM",
        {"decoder_block": "qwen3_moe", "use_qk_norm": True},
        {**_HEADS, **_ROUTED, "base_mlp_dim": "moe_intermediate_size", "num_experts": "num_experts"},
        {
            "use_sliding_window": False,
            "norm_topk_prob": True,
            "decoder_sparse_step": 1,
            "mlp_only_layers": [],
        },
    ),
    "deepseek_v2": Family(
        "DeepseekV2ForCausalLM",
        {
            "decoder_block": "deepseek",
            "attention_type": "mla",
            "routed_score_func": "softmax",
            "norm_topk_prob": False,
        },
        {
            **_SHAPE,
            **_ROUTED,
            **{key: key for key in (*_LATENT, "routed_scaling_factor")},
            "num_experts": "n_routed_experts",
            "shared_experts": "n_shared_experts",
            "first_num_dense_layers": "first_k_dense_replace",
        },
        {
            "topk_method": "greedy",
            "scoring_func": "softmax",
            "norm_topk_prob": False,
            "moe_layer_freq": 1,
            # DeepSeek's latent norms have this whatever the config says. MaxText has one value for all.
            "rms_norm_eps": 1e-6,
        },
    ),
}
_ALL_NEED: Table = {"hidden_act": "silu", "attention_bias": False, "mlp_bias": False}
_ALL_HAVE: Table = {
    "mlp_activations": ["silu", "linear"],
    "attention_type": "global",
    "use_qk_norm": False,
    "num_experts": 1,
}
# Of Llama 3.1, as MaxText has them in its code.
_LLAMA_3_SCALING: Table = {
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}


def read(folder: Path, title: str) -> Any:
    """transformers' own config, which knows the defaults. No code of the folder's is run."""
    if (folder / "adapter_config.json").exists() and not (folder / CONFIG).exists():
        raise BadInput(f"{title} is an adapter, not a whole model", hint="Merge it into its model first.")
    if not (folder / CONFIG).exists():
        raise BadInput(f"{title} has no {CONFIG}, so it is no model for transformers, and no run")
    return parse(read_json(folder / CONFIG), title)


def read_json(path: Path) -> Table:
    try:
        table = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise BadInput(f"{path} is not JSON: {one_line(error)}") from None
    if not isinstance(table, dict):
        raise BadInput(f"{path} must hold a JSON object, {{...}}")
    return table


def parse(table: Table, title: str) -> Any:
    if str(table.get("model_type")) not in FAMILIES:
        raise BadInput(
            f"{title} has the architecture `{table.get('model_type')}`, which cannot be converted",
            hint=f"These can: {', '.join(FAMILIES)}.",
        )
    if table.get("quantization_config"):
        raise BadInput(f"{title} has quantised weights", hint="Take the model from which it was made.")
    try:
        config = importlib.import_module("transformers").AutoConfig.for_model(**table)
    except Exception as error:
        raise BadInput(f"{title}: transformers refuses its {CONFIG}: {one_line(error)}") from None
    if not getattr(config, "head_dim", None):
        config.head_dim = config.hidden_size // config.num_attention_heads
    return config


def rope_of(config: Any) -> Table:
    """transformers 4 and 5 spell it differently."""
    rope = dict(getattr(config, "rope_parameters", None) or getattr(config, "rope_scaling", None) or {})
    rope.setdefault("rope_theta", getattr(config, "rope_theta", None))
    rope.setdefault("rope_type", rope.get("type", "default"))
    if rope["rope_type"] != "default":
        rope.setdefault("original_max_position_embeddings", config.max_position_embeddings)
    return rope


def rope_scaling(config: Any) -> Table | None:
    """The figures for `published.scale_rope`."""
    rope = rope_of(config)
    return {key: rope[key] for key in _LLAMA_3_SCALING} if rope["rope_type"] == "llama3" else None


def _refuse(title: str, key: str, value: object, instead: str) -> NoReturn:
    raise BadInput(f"{title} has {key}={value}, which MaxText cannot reproduce: it {instead}")


def _rope_options(config: Any, title: str) -> Table:
    rope, is_latent = rope_of(config), config.model_type == "deepseek_v2"
    kinds = ("default", "yarn") if is_latent else ("default", "linear", "llama3", "yarn")
    if (kind := rope["rope_type"]) not in kinds:
        _refuse(title, "rope_type", kind, f"has {', '.join(kinds)}")
    if (share := rope.get("partial_rotary_factor", getattr(config, "partial_rotary_factor", 1))) != 1:
        _refuse(title, "partial_rotary_factor", share, "rotates all of a head")

    def whole(key: str, default: int | None = None) -> int:
        if not isinstance(value := rope.get(key) or default, int | float) or value % 1:
            _refuse(title, key, value, "needs a whole number")
        return int(value)

    options: Table = {"rope_max_timescale": whole("rope_theta")}
    if kind == "llama3":
        return options | {"rope_type": "llama3.1", "rope_use_scale": True}
    if kind != "yarn" and not is_latent:
        return options | {"rope_type": "default", "rope_linear_scaling_factor": float(rope.get("factor", 1))}
    # DeepSeek scales all of attention by mscale_all_dim, and the others only what they rotate.
    mscale = (rope.get("mscale_all_dim") or 0) if is_latent else 0
    for key, needed in (("attention_factor", 0), ("mscale", mscale), ("mscale_all_dim", mscale)):
        if (rope.get(key) or 0) != needed:
            _refuse(title, key, rope.get(key), f"needs {needed or 'none'}")
    factor, original = whole("factor", 1), whole("original_max_position_embeddings", 4096)
    return options | {
        "rope_type": "yarn",
        "rope_factor": factor,
        "original_max_position_embeddings": original,
        "max_position_embeddings": max(config.max_position_embeddings, factor * original),
        "beta_fast": whole("beta_fast", 32),
        "beta_slow": whole("beta_slow", 1),
        "rope_truncate": rope.get("truncate", True),
        "rope_interleave": is_latent,
        "rope_attention_scaling": not mscale,
        **({"mscale": float(mscale)} if is_latent else {}),
    }


def options_of(config: Any, title: str) -> Table:
    family = FAMILIES[config.model_type]
    for key, needed in (_ALL_NEED | family.needs).items():
        if (value := getattr(config, key, None)) not in (needed, None):
            _refuse(title, key, value, f"needs {needed}")
    options = {option: getattr(config, key) or 0 for option, key in family.keys.items()}
    for option, key in family.keys.items():
        if options[option] <= 0 and option not in ("logits_via_embedding", "q_lora_rank"):
            _refuse(title, key, getattr(config, key), "needs more than 0")
    if is_tied := bool(options["logits_via_embedding"]):
        options["normalize_embedding_logits"] = False
    options["logits_via_embedding"] = is_tied
    return _ALL_HAVE | family.options | options | _rope_options(config, title)


def _rope_config(options: Mapping[str, Any]) -> Table | None:
    if options["rope_type"] == "llama3.1":
        return {"rope_type": "llama3", **_LLAMA_3_SCALING}
    if options["rope_type"] == "yarn":
        rope = {key: float(options[key]) for key in ("beta_fast", "beta_slow")}
        if options["attention_type"] == "mla":
            rope |= {"mscale": options["mscale"], "mscale_all_dim": options["mscale"]}
        original = {"original_max_position_embeddings": options["original_max_position_embeddings"]}
        return {"rope_type": "yarn", "factor": float(options["rope_factor"]), **original, **rope}
    factor = options["rope_linear_scaling_factor"]
    return None if factor == 1 else {"rope_type": "linear", "factor": float(factor)}


def config_of(options: Mapping[str, Any], title: str) -> Table:
    """For a run from random weights. Its keys are those that transformers 4 and 5 both read."""
    names = {each.options["decoder_block"]: name for name, each in FAMILIES.items()}
    if not (name := names.get(options["decoder_block"])):
        raise BadInput(
            f"{title} has decoder_block={options['decoder_block']}, which cannot be converted",
            hint=f"These can: {', '.join(names)}.",
        )
    family, scaling = FAMILIES[name], _rope_config(options)
    table = {"architectures": [family.architecture], "model_type": name, **_ALL_NEED, **family.needs}
    table |= {key: options[option] for option, key in family.keys.items()}
    table |= {"rope_theta": float(options["rope_max_timescale"]), "rope_scaling": scaling}
    table["max_position_embeddings"] = options["max_target_length"]
    if scaling and "original_max_position_embeddings" in scaling:
        table["max_position_embeddings"] = int(
            scaling["factor"] * scaling["original_max_position_embeddings"]
        )
    if name == "mistral":
        table["sliding_window"] = None
    if "q_lora_rank" in table:
        table["q_lora_rank"] = table["q_lora_rank"] or None
    for option, value in options_of(parse(table, title), title).items():
        if option != "max_position_embeddings" and options.get(option, value) != value:
            raise BadInput(f"{title} has {option}={options[option]}, and transformers' {name} only {value}")
    return table
