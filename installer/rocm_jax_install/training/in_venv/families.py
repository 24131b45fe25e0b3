"""Where each tensor of a Hugging Face model lies in MaxText's weights. Import and export share this table."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

Options = Mapping[str, Any]
Shape = tuple[int, ...]
# What holds the routed experts: its name there and in MaxText, and the names of gate, up and down.
_PLAIN = ("gate_proj", "up_proj", "down_proj")
_EXPERTS = {
    "mixtral": ("block_sparse_moe", "MoeBlock_0", ("w1", "w3", "w2")),
    "qwen3_moe": ("mlp", "moe_block", _PLAIN),
    "deepseek": ("mlp", "DeepSeekMoeBlock_0/MoeBlock_0", _PLAIN),
}


@dataclass(frozen=True)
class Rule:
    """One array of MaxText's. It holds a tensor of each layer, or of each expert in each layer."""

    theirs: str
    ours: str
    outputs: Shape
    # A linear layer's. Its tensor is [outputs, inputs], and MaxText's array [*inputs, *outputs].
    inputs: Shape = ()
    layers: range | None = None
    experts: int = 0
    # MaxText keeps attention's 1/√head_dim in the queries of some families.
    scale: float = 1.0
    # Whether MaxText rotates neighbours in a head, where transformers rotates its halves.
    interleaves: bool = False

    @property
    def their_shape(self) -> Shape:
        return (math.prod(self.outputs), math.prod(self.inputs)) if self.inputs else self.outputs

    @property
    def stack(self) -> Shape:
        """The axes before those of one tensor, with the layers first."""
        if self.layers is None:
            return ()
        return (len(self.layers), self.experts) if self.experts else (len(self.layers),)

    def tensors(self) -> Iterator[tuple[Shape, str]]:
        """Each one's place in the stack, and its name."""
        for place in np.ndindex(*self.stack):
            numbers = (self.layers[place[0]], *place[1:]) if self.layers else ()
            yield place, f"{self.theirs.format(*numbers)}.weight"

    def to_maxtext(self, tensor: Any) -> Any:
        array = tensor.T.reshape(self.inputs + self.outputs) if self.inputs else tensor
        if self.interleaves:
            array = _transpose_each_head(array, (2, -1))
        return array if self.scale == 1 else array.astype(np.float32) * np.float32(self.scale)

    def from_maxtext(self, array: Any) -> Any:
        if self.scale != 1:
            array = array.astype(np.float32) / np.float32(self.scale)
        if self.interleaves:
            array = _transpose_each_head(array, (-1, 2))
        return array.reshape(self.their_shape[::-1]).T if self.inputs else array


def _transpose_each_head(array: Any, grid: Shape) -> Any:
    return array.reshape(*array.shape[:-1], *grid).swapaxes(-1, -2).reshape(array.shape)


def _norm(theirs: str, ours: str, size: int) -> Rule:
    return Rule(theirs, f"{ours}/scale", (size,))


def _linear(theirs: str, ours: str, inputs: Shape, outputs: Shape) -> Rule:
    return Rule(theirs, f"{ours}/kernel", outputs, inputs)


def _within(theirs: str, ours: str, rules: list[Rule]) -> list[Rule]:
    return [replace(rule, theirs=f"{theirs}.{rule.theirs}", ours=f"{ours}/{rule.ours}") for rule in rules]


def _attention(options: Options) -> list[Rule]:
    width, size = (options["base_emb_dim"],), options["head_dim"]
    heads, shared = (options["base_num_query_heads"], size), (options["base_num_kv_heads"], size)
    scale = 1.0 if options["use_qk_norm"] else size**-0.5
    interleaves = options["rope_type"] == "llama3.1"
    rules = [
        replace(_linear("q_proj", "query", width, heads), interleaves=interleaves, scale=scale),
        replace(_linear("k_proj", "key", width, shared), interleaves=interleaves),
        _linear("v_proj", "value", width, shared),
        _linear("o_proj", "out", heads, width),
    ]
    if options["use_qk_norm"]:
        norms = [_norm("q_norm", "query_norm", size), _norm("k_norm", "key_norm", size)]
        rules += [replace(rule, interleaves=interleaves) for rule in norms]
    return rules


def _latent_attention(options: Options) -> list[Rule]:
    width, heads = (options["base_emb_dim"],), options["base_num_query_heads"]
    plain, rotary, value = options["qk_nope_head_dim"], options["qk_rope_head_dim"], options["v_head_dim"]
    rank, query_rank = options["kv_lora_rank"], options["q_lora_rank"]
    queries = [_linear("q_proj", "query", width, (heads, plain + rotary))]
    if query_rank:
        queries = [
            _linear("q_a_proj", "wq_a", width, (query_rank,)),
            _norm("q_a_layernorm", "q_norm", query_rank),
            _linear("q_b_proj", "wq_b", (query_rank,), (heads, plain + rotary)),
        ]
    return [
        *queries,
        _linear("kv_a_proj_with_mqa", "wkv_a", width, (rank + rotary,)),
        _norm("kv_a_layernorm", "kv_norm", rank),
        _linear("kv_b_proj", "wkv_b", (rank,), (heads, plain + value)),
        _linear("o_proj", "out", (heads, value), width),
    ]


def _mlp(width: int, hidden: int, names: tuple[str, ...] = _PLAIN) -> list[Rule]:
    gate, up, down = names
    return [
        _linear(gate, "wi_0", (width,), (hidden,)),
        _linear(up, "wi_1", (width,), (hidden,)),
        _linear(down, "wo", (hidden,), (width,)),
    ]


def _experts(options: Options) -> list[Rule]:
    width, count, hidden = options["base_emb_dim"], options["num_experts"], options["base_moe_mlp_dim"]
    theirs, ours, names = _EXPERTS[options["decoder_block"]]
    routed = [
        replace(rule, theirs=f"experts.{{}}.{rule.theirs}", ours=rule.ours.split("/")[0], experts=count)
        for rule in _mlp(width, hidden, names)
    ]
    rules = _within(theirs, ours, [_linear("gate", "gate", (width,), (count,)), *routed])
    if options["decoder_block"] == "deepseek":
        shared = _mlp(width, hidden * options["shared_experts"])
        rules += _within("mlp.shared_experts", "DeepSeekMoeBlock_0/shared_experts", shared)
    return rules


def _layers(options: Options, ours: str, numbers: range, feed_forward: list[Rule]) -> list[Rule]:
    attention = _latent_attention if options["attention_type"] == "mla" else _attention
    rules = [
        _norm("input_layernorm", "pre_self_attention_layer_norm", options["base_emb_dim"]),
        *_within("self_attn", "self_attention", attention(options)),
        _norm("post_attention_layernorm", "post_self_attention_layer_norm", options["base_emb_dim"]),
        *feed_forward,
    ]
    return [replace(rule, layers=numbers) for rule in _within("model.layers.{}", f"decoder/{ours}", rules)]


def rules_for(options: Options) -> list[Rule]:
    """`options` are MaxText's."""
    width, vocabulary = options["base_emb_dim"], options["vocab_size"]
    rules = [
        Rule("model.embed_tokens", "token_embedder/embedding", (vocabulary, width)),
        _norm("model.norm", "decoder/decoder_norm", width),
    ]
    if not options["logits_via_embedding"]:
        rules.append(_linear("lm_head", "decoder/logits_dense", (width,), (vocabulary,)))
    numbers = range(options["base_num_decoder_layers"])
    dense = _within("mlp", "mlp", _mlp(width, options["base_mlp_dim"]))
    if options["decoder_block"] == "deepseek":
        first = options["first_num_dense_layers"]
        rules += _layers(options, "dense_layers", numbers[:first], dense)
        return rules + _layers(options, "moe_layers", numbers[first:], _experts(options))
    has_experts = options["decoder_block"] in _EXPERTS
    return rules + _layers(options, "layers", numbers, _experts(options) if has_experts else dense)


def lora_targets(options: Options) -> dict[str, list[Rule]]:
    """The layers that can take an adapter, by PEFT's names. With experts, only attention's can."""
    parts = (".self_attn.",) if options["decoder_block"] in _EXPERTS else (".self_attn.", ".mlp.")
    targets: dict[str, list[Rule]] = {}
    for rule in rules_for(options):
        if rule.inputs and any(part in rule.theirs for part in parts):
            targets.setdefault(rule.theirs.rpartition(".")[2], []).append(rule)
    return targets
