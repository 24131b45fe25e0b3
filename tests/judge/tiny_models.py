"""Usage: python tiny_models.py FOLDER

Runs in the judge's Python. Saves a tiny random model of each kind in shards, and beside it its logits.
"""

import json
import sys
from pathlib import Path

import numpy as np
import tokenizers
import torch
import transformers

TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
COMMON = {"vocab_size": 264, "hidden_size": 32, "intermediate_size": 40, "num_hidden_layers": 3}
COMMON |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 2048}
COMMON |= {"initializer_range": 0.2, "bos_token_id": 256, "eos_token_id": 257}
LLAMA_3 = {"rope_type": "llama3", "rope_theta": 5e5, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA_3 |= {"original_max_position_embeddings": 8192}
LONG = {"max_position_embeddings": 131072}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 512}
DEEPSEEK = {"num_key_value_heads": 4, "kv_lora_rank": 12, "qk_nope_head_dim": 8, "qk_rope_head_dim": 12}
DEEPSEEK |= {"v_head_dim": 6, "first_k_dense_replace": 1, "moe_intermediate_size": 16, "n_routed_experts": 6}
DEEPSEEK |= {"n_shared_experts": 2, "num_experts_per_tok": 2}
QWEN_EXPERTS = {
    "num_experts": 6,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 16,
    "norm_topk_prob": True,
}
MODELS = {
    "llama-2": ("llama", torch.float16, {"num_key_value_heads": 4, "rms_norm_eps": 1e-5}),
    "llama-3.1": (
        "llama",
        torch.float32,
        {**LONG, "head_dim": 24, "rope_parameters": {**LLAMA_3, "factor": 8.0}},
    ),
    "llama-3.2": (
        "llama",
        torch.bfloat16,
        {**LONG, "head_dim": 24, "tie_word_embeddings": True, "rope_parameters": {**LLAMA_3, "factor": 32.0}},
    ),
    "mistral": (
        "mistral",
        torch.bfloat16,
        {"sliding_window": 256, "rope_parameters": {"rope_type": "linear", "rope_theta": 1e6, "factor": 2.0}},
    ),
    "mixtral": ("mixtral", torch.bfloat16, {"num_local_experts": 4}),
    "qwen3": ("qwen3", torch.float32, {"head_dim": 16, "tie_word_embeddings": True, "rope_parameters": YARN}),
    "qwen3-moe": ("qwen3_moe", torch.bfloat16, {**QWEN_EXPERTS, "head_dim": 16}),
    "deepseek-v2-lite": (
        "deepseek_v2",
        torch.bfloat16,
        {
            **DEEPSEEK,
            "q_lora_rank": None,
            "rope_parameters": {**YARN, "mscale": 0.707, "mscale_all_dim": 0.707},
        },
    ),
    "deepseek-narrow-queries": (
        "deepseek_v2",
        torch.bfloat16,
        {**DEEPSEEK, "q_lora_rank": 10, "routed_scaling_factor": 2.5},
    ),
}


def byte_tokenizer():
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({each: at for at, each in enumerate(alphabet)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(["<|start|>", "<|end|>", "<|im_start|>", "<|im_end|>"])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<|start|>", eos_token="<|end|>", chat_template=TEMPLATE
    )


torch.manual_seed(0)
torch.set_grad_enabled(False)
ids, positions = torch.randint(264, (2, 24)), torch.arange(24).repeat(2, 1) * 40
for name, (kind, dtype, values) in MODELS.items():
    folder = Path(sys.argv[1], name)
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(kind, **COMMON | values)
    )
    # Norms begin as ones and some routers as zeros, and then no mistake in them would show.
    for weights in model.parameters():
        weights.normal_(1 if weights.ndim == 1 else 0, 0.2)
    model.to(dtype).save_pretrained(folder, max_shard_size="40KB")
    byte_tokenizer().save_pretrained(folder)
    saved = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    logits = saved(ids, position_ids=positions, attention_mask=torch.ones_like(ids)).logits
    np.savez(
        Path(sys.argv[1], f"{name}.npz"), ids=ids.numpy(), positions=positions.numpy(), logits=logits.numpy()
    )
print(json.dumps(list(MODELS)))
