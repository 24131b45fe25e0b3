"""The model as transformers defines it, in NumPy and float32. It knows nothing of MaxText or of `families`.

It judges each conversion, and it answers `sample`.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from .model_config import rope_of

# The keys and the values so far, by layer. Each is [head, position, width].
Cache = dict[int, tuple[Any, Any]]


def softmax(scores: Any) -> Any:
    powers = np.exp(scores - scores.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def _yarn_gain(factor: float, weight: float) -> float:
    return 1 + 0.1 * weight * math.log(factor)


def _frequencies(rope: dict[str, Any], size: int) -> Any:
    plain = rope["rope_theta"] ** -(np.arange(0, size, 2) / size)
    if rope["rope_type"] == "default":
        return plain
    slow, context = plain / rope["factor"], rope["original_max_position_embeddings"]
    if rope["rope_type"] == "linear":
        return slow
    if rope["rope_type"] == "llama3":
        turns = context * plain / (2 * math.pi)
        kept = np.interp(turns, [rope["low_freq_factor"], rope["high_freq_factor"]], [0, 1])
        return kept * plain + (1 - kept) * slow
    first, last = (
        size * math.log(context / (2 * math.pi * turns)) / (2 * math.log(rope["rope_theta"]))
        for turns in (rope.get("beta_fast") or 32, rope.get("beta_slow") or 1)
    )
    if rope.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, size - 1)
    kept = np.interp(np.arange(size // 2), [first, max(last, first + 1e-3)], [1, 0])
    return kept * plain + (1 - kept) * slow


class Model:
    def __init__(self, config: Any, read: Callable[[str], Any]) -> None:
        """`read` gives a tensor in float32."""
        self._config, self._read = config, read
        self._is_latent, rope = config.model_type == "deepseek_v2", rope_of(config)
        self._frequencies = _frequencies(
            rope, config.qk_rope_head_dim if self._is_latent else config.head_dim
        )
        self._rotary_gain = self._attention_gain = 1.0
        if rope["rope_type"] == "yarn" and rope.get("mscale_all_dim"):
            self._attention_gain = _yarn_gain(rope["factor"], rope["mscale_all_dim"]) ** 2
        elif rope["rope_type"] == "yarn":
            self._rotary_gain = _yarn_gain(rope["factor"], 1)

    def hidden(self, ids: Any, positions: Any, cache: Cache) -> Any:
        """The last layer's output for these tokens, which follow those in the cache."""
        x = self._read("model.embed_tokens.weight")[ids]
        for number in range(self._config.num_hidden_layers):
            layer = f"model.layers.{number}"
            x = x + self._attention(self._norm(x, f"{layer}.input_layernorm"), number, positions, cache)
            x = x + self._feed_forward(self._norm(x, f"{layer}.post_attention_layernorm"), number)
        return x

    def logits(self, hidden: Any) -> Any:
        head = "model.embed_tokens" if self._config.tie_word_embeddings else "lm_head"
        return self._linear(self._norm(hidden, "model.norm"), head)

    def _linear(self, x: Any, name: str) -> Any:
        return x @ self._read(f"{name}.weight").T

    def _norm(self, x: Any, name: str) -> Any:
        size = np.sqrt((x * x).mean(-1, keepdims=True) + self._config.rms_norm_eps)
        return x / size * self._read(f"{name}.weight")

    def _heads(self, x: Any, name: str, count: int) -> Any:
        return self._linear(x, name).reshape(len(x), count, -1).swapaxes(0, 1)

    def _rotate(self, x: Any, positions: Any) -> Any:
        angles = np.outer(positions, self._frequencies)
        cos, sin = ((self._rotary_gain * each(angles)).astype(np.float32) for each in (np.cos, np.sin))
        first, second = (x[..., 0::2], x[..., 1::2]) if self._is_latent else np.split(x, 2, -1)
        return np.concatenate([first * cos - second * sin, second * cos + first * sin], -1)

    def _project(self, x: Any, name: str, positions: Any) -> tuple[Any, Any, Any]:
        config = self._config
        query = self._heads(x, f"{name}.q_proj", config.num_attention_heads)
        key, value = (self._heads(x, f"{name}.{each}_proj", config.num_key_value_heads) for each in "kv")
        if config.model_type.startswith("qwen3"):
            query, key = self._norm(query, f"{name}.q_norm"), self._norm(key, f"{name}.k_norm")
        return self._rotate(query, positions), self._rotate(key, positions), value

    def _project_latent(self, x: Any, name: str, positions: Any) -> tuple[Any, Any, Any]:
        config = self._config
        heads, plain = config.num_attention_heads, config.qk_nope_head_dim
        if config.q_lora_rank:
            narrow = self._norm(self._linear(x, f"{name}.q_a_proj"), f"{name}.q_a_layernorm")
            query = self._heads(narrow, f"{name}.q_b_proj", heads)
        else:
            query = self._heads(x, f"{name}.q_proj", heads)
        latent, rotary = np.split(self._linear(x, f"{name}.kv_a_proj_with_mqa"), [config.kv_lora_rank], -1)
        both = self._heads(self._norm(latent, f"{name}.kv_a_layernorm"), f"{name}.kv_b_proj", heads)
        query = np.concatenate([query[..., :plain], self._rotate(query[..., plain:], positions)], -1)
        key = np.concatenate([both[..., :plain], np.stack([self._rotate(rotary, positions)] * heads)], -1)
        return query, key, both[..., plain:]

    def _attention(self, x: Any, number: int, positions: Any, cache: Cache) -> Any:
        name = f"model.layers.{number}.self_attn"
        query, key, value = (self._project_latent if self._is_latent else self._project)(x, name, positions)
        if number in cache:
            key, value = (np.concatenate(pair, 1) for pair in zip(cache[number], (key, value), strict=True))
        cache[number] = key, value
        groups = query.reshape(len(key), -1, *query.shape[1:])
        scores = groups @ key[:, None].swapaxes(-1, -2) * (self._attention_gain / math.sqrt(key.shape[-1]))
        places = np.arange(key.shape[1])
        distance = places[-len(x) :, None] - places
        is_seen = (distance >= 0) & (distance < (getattr(self._config, "sliding_window", None) or math.inf))
        mixed = softmax(np.where(is_seen, scores, -np.inf)) @ value[:, None]
        return self._linear(np.moveaxis(mixed, 2, 0).reshape(len(x), -1), f"{name}.o_proj")

    def _mlp(self, x: Any, name: str) -> Any:
        is_mixtral = self._config.model_type == "mixtral"
        gate, up, down = ("w1", "w3", "w2") if is_mixtral else ("gate_proj", "up_proj", "down_proj")
        opening = self._linear(x, f"{name}.{gate}")
        silu = opening * (1 + np.tanh(opening / 2)) / 2
        return self._linear(silu * self._linear(x, f"{name}.{up}"), f"{name}.{down}")

    def _feed_forward(self, x: Any, number: int) -> Any:
        config = self._config
        name = f"model.layers.{number}.{'block_sparse_moe' if config.model_type == 'mixtral' else 'mlp'}"
        count = getattr(config, "num_experts_per_tok", None)
        if not count or number < getattr(config, "first_k_dense_replace", 0):
            return self._mlp(x, name)
        chances = softmax(self._linear(x, f"{name}.gate"))
        chosen = np.argsort(-chances, kind="stable")[:, :count]
        shares = np.take_along_axis(chances, chosen, -1)
        if self._is_latent:
            shares, total = shares * config.routed_scaling_factor, self._mlp(x, f"{name}.shared_experts")
        else:
            shares, total = shares / shares.sum(-1, keepdims=True), np.zeros_like(x)
        for expert in np.unique(chosen):
            tokens, places = np.nonzero(chosen == expert)
            total[tokens] += shares[tokens, places, None] * self._mlp(x[tokens], f"{name}.experts.{expert}")
        return total
