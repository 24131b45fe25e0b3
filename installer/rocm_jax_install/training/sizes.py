"""How large a model is, from MaxText's options, before or after MaxText has derived the others from them."""

from collections.abc import Mapping
from typing import Any


def _scaled(values: Mapping[str, Any], name: str) -> int:
    return int(values.get(name) or values[f"base_{name}"])


def _attention(values: Mapping[str, Any]) -> int:
    width, heads = _scaled(values, "emb_dim"), _scaled(values, "num_query_heads")
    if values["attention_type"] != "mla":
        return int(2 * width * (heads + _scaled(values, "num_kv_heads")) * values["head_dim"])
    plain, rotary, value = values["qk_nope_head_dim"], values["qk_rope_head_dim"], values["v_head_dim"]
    query_rank, rank, queries = values["q_lora_rank"], values["kv_lora_rank"], heads * (plain + rotary)
    query = query_rank * (width + queries) if query_rank else width * queries
    return int(query + width * (rank + rotary) + rank * heads * (plain + value) + heads * value * width)


def parameters(values: Mapping[str, Any]) -> int:
    """A little under the true count: it has embeddings, attention and feed-forward layers only."""
    width, layers = _scaled(values, "emb_dim"), _scaled(values, "num_decoder_layers")
    dense, hidden = layers, 0
    if values["num_experts"] > 1:
        sparse = layers - values.get("first_num_dense_layers", 0)
        sparse //= max(1, values.get("interleave_moe_layer_step", 1))
        experts = values["num_experts"] + values.get("shared_experts", 0)
        dense, hidden = layers - sparse, sparse * experts * _scaled(values, "moe_mlp_dim")
    hidden += dense * _scaled(values, "mlp_dim")
    feed_forward = (len(values["mlp_activations"]) + 1) * width * hidden
    embeddings = values["vocab_size"] * width * (1 if values["logits_via_embedding"] else 2)
    return int(embeddings + layers * _attention(values) + feed_forward)


def state_bytes(values: Mapping[str, Any]) -> tuple[int, int]:
    """Of the weights, and of the optimiser's moments."""

    def size(dtype: object) -> int:
        return parameters(values) * (2 if "16" in str(dtype) else 4)

    weights, first = size(values["weight_dtype"]), size(values["mu_dtype"] or values["weight_dtype"])
    return weights, {"sgd": 0, "muon": first}.get(values["opt_type"], first + weights)
