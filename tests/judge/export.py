"""Usage: python export.py CHECKPOINT FOLDER

Runs in the generation's Python. Writes a Llama that MaxText trained as a folder for transformers.
"""

import json
import sys
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp
from safetensors.numpy import save_file

checkpoint, folder = map(Path, sys.argv[1:])
reader = ocp.PyTreeCheckpointer()
shapes = reader.metadata(checkpoint / "items").item_metadata.tree
as_numpy = jax.tree.map(lambda _: ocp.RestoreArgs(restore_type=np.ndarray), shapes)
params = reader.restore(checkpoint / "items", restore_args=as_numpy)["params"]["params"]
decoder, layers = params["decoder"], params["decoder"]["layers"]
width, depth, heads, head_size = layers["self_attention"]["query"]["kernel"].shape

weights = {
    "model.embed_tokens": params["token_embedder"]["embedding"],
    "model.norm": decoder["decoder_norm"]["scale"],
    "lm_head": decoder["logits_dense"]["kernel"].T,
}
for number in range(depth):
    attention, mlp = (
        {name: each["kernel"][:, number] for name, each in layers[part].items() if "kernel" in each}
        for part in ("self_attention", "mlp")
    )
    layer = {
        "input_layernorm": layers["pre_self_attention_layer_norm"]["scale"][:, number],
        "post_attention_layernorm": layers["post_self_attention_layer_norm"]["scale"][:, number],
        # MaxText keeps attention's scale in the queries.
        "self_attn.q_proj": attention["query"].reshape(width, -1).T * head_size**0.5,
        "self_attn.k_proj": attention["key"].reshape(width, -1).T,
        "self_attn.v_proj": attention["value"].reshape(width, -1).T,
        "self_attn.o_proj": attention["out"].reshape(-1, width).T,
        "mlp.gate_proj": mlp["wi_0"].T,
        "mlp.up_proj": mlp["wi_1"].T,
        "mlp.down_proj": mlp["wo"].T,
    }
    weights |= {f"model.layers.{number}.{name}": each for name, each in layer.items()}

folder.mkdir()
save_file(
    {f"{name}.weight": np.ascontiguousarray(each) for name, each in weights.items()},
    folder / "model.safetensors",
)
config = {
    "model_type": "llama",
    "vocab_size": len(weights["lm_head"]),
    "hidden_size": width,
    "intermediate_size": len(weights["model.layers.0.mlp.up_proj"]),
    "num_hidden_layers": depth,
    "num_attention_heads": heads,
    "head_dim": head_size,
    # Those of MaxText's llama3-8b.
    "rms_norm_eps": 1e-5,
    "rope_theta": 500_000,
    "tie_word_embeddings": False,
}
(folder / "config.json").write_text(json.dumps(config))
