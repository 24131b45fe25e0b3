"""Each device's two layers behave as the next word of $ATTENTION says: fused, unfused, wrong, changed, or
leaky, which lets a token of a packed row see the document before its own.
"""

import os

import jax

from .sharding import resources

behaviours = iter([word for word in os.environ["ATTENTION"].split() for _layout in ("whole", "packed")])


def attend(q, k, v, segments):
    same = segments[:, None, :, None] == segments[:, None, None, :]
    output = jax.nn.dot_product_attention(q, k, v, mask=same, is_causal=True)
    return output * (segments > 0)[:, :, None, None]


# A jitted function's name appears in the HLO, as a custom call's would.
@jax.jit
def te_fused_attn_forward_ffi(q, k, v, segments):
    return attend(q, k, v, segments)


@jax.jit
def te_fused_attn_backward_ffi(q, k, v, segments, upstream):
    return jax.vjp(lambda *operands: attend(*operands, segments), q, k, v)[1](upstream)


class DotProductAttention:
    def __init__(
        self,
        *,
        head_dim,
        num_attention_heads,
        num_gqa_groups,
        attn_mask_type,
        transpose_batch_sequence,
        qkv_layout="BSHD_BSHD_BSHD",
        max_segments_per_seq=1,
    ):
        self.behaviour, self.is_packed = next(behaviours), qkv_layout == "THD_THD_THD"
        if self.behaviour == "changed":
            raise TypeError("got an unexpected keyword argument 'transpose_batch_sequence'")
        assert attn_mask_type == ("padding_causal" if self.is_packed else "causal")
        assert num_gqa_groups == num_attention_heads and not transpose_batch_sequence
        assert (max_segments_per_seq > 1) == self.is_packed
        self.shape = (num_attention_heads, head_dim)

    def apply(self, variables, q, k, v, sequence_descriptor=None):
        assert resources, "Global mesh resource is not set"
        assert q.shape[2:] == self.shape
        segments = sequence_descriptor.segment_ids if self.is_packed else jax.numpy.ones(q.shape[:2], int)
        if self.behaviour == "leaky":
            segments = segments.clip(max=3)
        if self.behaviour == "unfused":
            return attend(q, k, v, segments)

        def backward(operands, upstream):
            dq, dk, dv = te_fused_attn_backward_ffi(*operands, upstream)
            return dq, dk, dv * 1.1 if self.behaviour == "wrong" else dv, None

        fused = jax.custom_vjp(attend)
        fused.defvjp(lambda *operands: (te_fused_attn_forward_ffi(*operands), operands), backward)
        return fused(q, k, v, segments)
