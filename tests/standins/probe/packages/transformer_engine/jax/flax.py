"""Each new layer behaves as the next word of $ATTENTION says: fused, unfused, wrong or changed."""

import os
from functools import partial

import jax

from .sharding import resources

behaviours = iter(os.environ["ATTENTION"].split())
attend = partial(jax.nn.dot_product_attention, is_causal=True)


# A jitted function's name appears in the HLO, as a custom call's would.
@jax.jit
def te_fused_attn_forward_ffi(q, k, v):
    return attend(q, k, v)


@jax.jit
def te_fused_attn_backward_ffi(operands, upstream):
    return jax.vjp(attend, *operands)[1](upstream)


class DotProductAttention:
    def __init__(
        self, *, head_dim, num_attention_heads, num_gqa_groups, attn_mask_type, transpose_batch_sequence
    ):
        self.behaviour = next(behaviours)
        if self.behaviour == "changed":
            raise TypeError("got an unexpected keyword argument 'transpose_batch_sequence'")
        assert (attn_mask_type, transpose_batch_sequence) == ("causal", False)
        assert num_gqa_groups == num_attention_heads
        self.shape = (num_attention_heads, head_dim)

    def apply(self, variables, q, k, v):
        assert resources, "Global mesh resource is not set"
        assert q.shape[2:] == self.shape
        if self.behaviour == "unfused":
            return attend(q, k, v)

        def backward(operands, upstream):
            dq, dk, dv = te_fused_attn_backward_ffi(operands, upstream)
            return dq, dk, dv * 1.1 if self.behaviour == "wrong" else dv

        fused = jax.custom_vjp(attend)
        fused.defvjp(lambda *operands: (te_fused_attn_forward_ffi(*operands), operands), backward)
        return fused(q, k, v)
