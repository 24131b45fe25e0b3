"""Causal attention, forward and backward, by JAX and by TransformerEngine, also packed, against NumPy."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from itertools import pairwise, product
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .measure import Array, Device, judge, timed, worst_error
from .report import CheckResult, describe

TOLERANCE = 3e-2
# The sequence, the heads and their width.
GPU_SHAPE = (2048, 16, 128)
RESULTS = ("output", "dq", "dk", "dv")
FUSED_CALLS = ("te_fused_attn_forward", "te_fused_attn_backward")
# Where each document of a packed row ends, as a part of the row: none at a tile's edge. The rest is padding.
DOCUMENT_ENDS = (0.29, 0.31, 0.68, 0.9)
# As in AMD's configs.
MAX_SEGMENTS = 32


def reference_head(q: Array, k: Array, v: Array, upstream: Array) -> Array:
    """The output and the three gradients of one head, from [sequence, width] operands."""
    scale = q.shape[-1] ** -0.5
    scores = np.where(np.tri(len(q), dtype=bool), q @ k.T * scale, -np.inf)
    weights = np.exp(scores - scores.max(axis=1, keepdims=True))
    weights /= weights.sum(axis=1, keepdims=True)
    output = weights @ v
    d_scores = weights * (upstream @ v.T - (upstream * output).sum(axis=1, keepdims=True)) * scale
    return np.stack([output, d_scores @ k, d_scores.T @ q, weights.T @ upstream])


def documents(sequence: int, packed: bool) -> list[slice]:
    ends = [int(part * sequence) for part in DOCUMENT_ENDS] if packed else [sequence]
    return [slice(start, end) for start, end in pairwise([0, *ends])]


@cache
def problem(on_gpu: bool, packed: bool) -> tuple[Array, Array]:
    """q, k, v and the output's gradient in bf16, and RESULTS in float64: each [1, sequence, heads, width]."""
    sequence, heads, width = GPU_SHAPE if on_gpu else (128, 2, 64)
    operands = np.random.default_rng(0).standard_normal((4, 1, sequence, heads, width)).astype(jnp.bfloat16)
    references = np.zeros(operands.shape)
    for document, head in product(documents(sequence, packed), range(heads)):
        references[:, 0, document, head] = reference_head(*operands[:, 0, document, head].astype(np.float64))
    # No loss comes from padding.
    operands[3, :, documents(sequence, packed)[-1].stop :] = 0
    return operands, references


def with_gradients(attend: Callable[..., Array]) -> Any:
    def both_passes(q: Array, k: Array, v: Array, upstream: Array) -> tuple[Array, ...]:
        output, backward = jax.vjp(attend, q, k, v)
        return output, *backward(upstream.astype(output.dtype))

    return jax.jit(both_passes)


def run_and_judge(kernel: Callable[..., Any], device: Device, packed: bool, on_gpu: bool) -> CheckResult:
    operands, references = problem(on_gpu, packed)
    _, sequence, heads, width = operands[0].shape
    lengths = [each.stop - each.start for each in documents(sequence, packed)]
    (output, *gradients), seconds = timed(kernel, *jax.device_put(list(operands), device), on_gpu=on_gpu)
    # Padding may have any finite output. Its gradients reach the weights, so they must be 0.
    output = np.asarray(output).astype(np.float64)
    output[:, sum(lengths) :] *= 0
    errors = [worst_error(*pair, axis=(1, 3)) for pair in zip([output, *gradients], references, strict=True)]
    worst = int(np.argmax(errors))  # NaN counts as the largest.
    # Two products forward and four backward, of which the causal mask leaves half.
    flops = 6 * heads * sum(length**2 for length in lengths) * width
    tokens = f"{len(lengths)} packed documents" if packed else f"{sequence} tokens"
    what = f"{heads} heads × {tokens}, worst in {RESULTS[worst]}"
    return judge(what, errors[worst], TOLERANCE, tflops=flops / seconds / 1e12)


def jax_attention() -> Any:
    return with_gradients(partial(jax.nn.dot_product_attention, is_causal=True, implementation="xla"))


def check_jax_attention(device: Device, on_gpu: bool) -> CheckResult:
    return run_and_judge(jax_attention(), device, False, on_gpu)


def describe_packing(sequence: int) -> Any:
    """As MaxText's `cudnn_flash_attention` does: segments count from 1, and 0 is padding."""
    from transformer_engine.jax.attention import SequenceDescriptor

    segments: Array = np.zeros((1, sequence), np.int32)
    positions = segments.copy()
    for number, document in enumerate(documents(sequence, packed=True), 1):
        segments[0, document], positions[0, document] = number, np.arange(document.stop - document.start)
    given = {"segment_ids": jnp.asarray(segments), "segment_pos": jnp.asarray(positions)}
    try:
        return SequenceDescriptor.from_segment_ids_and_pos(
            **given, is_thd=True, is_segment_ids_reordered=False
        )
    except TypeError:
        # Only some versions take those two.
        return SequenceDescriptor.from_segment_ids_and_pos(**given)


def lower_fused_attention(device: Device, on_gpu: bool, packed: bool) -> Any:
    from transformer_engine.jax.flax import DotProductAttention
    from transformer_engine.jax.sharding import MeshResource, global_shard_guard

    operands, _ = problem(on_gpu, packed)
    _, sequence, heads, width = operands[0].shape
    packing = {"qkv_layout": "THD_THD_THD", "max_segments_per_seq": MAX_SEGMENTS} if packed else {}
    layer = DotProductAttention(
        head_dim=width,
        num_attention_heads=heads,
        num_gqa_groups=heads,
        attn_mask_type="padding_causal" if packed else "causal",
        transpose_batch_sequence=False,
        **packing,
    )

    def attend(q: Array, k: Array, v: Array) -> Array:
        return layer.apply({}, q, k, v, sequence_descriptor=describe_packing(sequence) if packed else None)

    with global_shard_guard(MeshResource()):
        return with_gradients(attend).lower(*jax.device_put(list(operands), device))


def check_one_layout(device: Device, on_gpu: bool, packed: bool) -> CheckResult:
    """Trouble up to lowering may be our use of an unconfirmed API, and warns. A kernel's fault fails."""
    try:
        lowered = lower_fused_attention(device, on_gpu, packed)
    except Exception as error:
        what = "packed attention" if packed else "attention"
        return CheckResult("warning", f"TransformerEngine's {what} could not be called: {describe(error)}")
    outcome = run_and_judge(lowered.compile(), device, packed, on_gpu)
    hlo = lowered.as_text()
    missing = " or ".join(call for call in FUSED_CALLS if call not in hlo)
    if missing and outcome.status == "passed":
        detail = (
            f"TransformerEngine fell back to unfused attention (no {missing} in the HLO); {outcome.detail}"
        )
        return replace(outcome, status="warning", detail=detail)
    return outcome


def check_fused_attention(device: Device, on_gpu: bool) -> CheckResult:
    """Real data is packed, and takes other kernels than a benchmark's whole rows do."""
    whole, packed = (check_one_layout(device, on_gpu, packed) for packed in (False, True))
    if whole.status == packed.status == "passed":
        return replace(whole, detail=f"{whole.detail}; packed: error {packed.metrics['error']:.1e}")
    return min(whole, packed, key=lambda outcome: ("failed", "warning", "passed").index(outcome.status))
