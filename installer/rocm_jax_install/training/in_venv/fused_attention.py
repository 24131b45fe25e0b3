"""In place of TransformerEngine's attention, which asks the GPU for its kernels while it is traced.

It reads, keeps and returns arrays of the same shapes, and computes nothing of use. The barriers stop XLA from
fusing those arrays away, as a call into a library would.
"""

import importlib
from typing import Any

jax: Any = importlib.import_module("jax")
checkpoint_name: Any = importlib.import_module("jax.ad_checkpoint").checkpoint_name
barrier: Any = jax.lax.optimization_barrier
# Each array is [batch, position, head, width]. Heads and widths may differ between them.
HEADS, WIDTH = 2, 3


def forward(query: Any, key: Any, value: Any) -> tuple[Any, Any]:
    q, k, v = barrier((query, key, value))
    mixed = q.sum(WIDTH, keepdims=True) + k.sum((HEADS, WIDTH), keepdims=True) + v.sum(HEADS, keepdims=True)
    # MaxText's policies for rematerialisation know TransformerEngine's output by this name.
    output = checkpoint_name(barrier(mixed.astype(query.dtype)), "context")
    return output, (query, key, value, output)


def backward(kept: Any, gradient: Any) -> Any:
    *inputs, output, gradient = barrier((*kept, gradient))
    change = (gradient * output).sum((HEADS, WIDTH), keepdims=True)
    return barrier(tuple(each * change.astype(each.dtype) for each in inputs))


def stand_in() -> None:
    attention = jax.custom_vjp(lambda query, key, value: forward(query, key, value)[0])
    attention.defvjp(forward, backward)
    operation = importlib.import_module("maxtext.layers.attention_op").AttentionOp
    operation.cudnn_flash_attention = lambda _, query, key, value, *__, **___: attention(query, key, value)
