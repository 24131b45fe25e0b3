"""Causal attention, forward and backward, by JAX and by TransformerEngine, against NumPy."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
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


def reference_head(q: Array, k: Array, v: Array, upstream: Array) -> Array:
    """The output and the three gradients of one head, from [sequence, width] operands."""
    scale = q.shape[-1] ** -0.5
    scores = np.where(np.tri(len(q), dtype=bool), q @ k.T * scale, -np.inf)
    weights = np.exp(scores - scores.max(axis=1, keepdims=True))
    weights /= weights.sum(axis=1, keepdims=True)
    output = weights @ v
    d_scores = weights * (upstream @ v.T - (upstream * output).sum(axis=1, keepdims=True)) * scale
    return np.stack([output, d_scores @ k, d_scores.T @ q, weights.T @ upstream])


@cache
def problem(on_gpu: bool) -> tuple[Array, Array]:
    """q, k, v and the output's gradient in bf16, and RESULTS in float64: each [1, sequence, heads, width]."""
    sequence, heads, width = GPU_SHAPE if on_gpu else (128, 2, 64)
    operands = np.random.default_rng(0).standard_normal((4, 1, sequence, heads, width)).astype(jnp.bfloat16)
    by_head = [reference_head(*operands[:, 0, :, head].astype(np.float64)) for head in range(heads)]
    return operands, np.stack(by_head, axis=2)[:, np.newaxis]


def with_gradients(attend: Callable[..., Array]) -> Any:
    def both_passes(q: Array, k: Array, v: Array, upstream: Array) -> tuple[Array, ...]:
        output, backward = jax.vjp(attend, q, k, v)
        return output, *backward(upstream.astype(output.dtype))

    return jax.jit(both_passes)


def run_and_judge(kernel: Callable[..., Any], device: Device, on_gpu: bool) -> CheckResult:
    operands, references = problem(on_gpu)
    results, seconds = timed(kernel, *jax.device_put(list(operands), device), on_gpu=on_gpu)
    errors = [worst_error(*pair, axis=(1, 3)) for pair in zip(results, references, strict=True)]
    worst = int(np.argmax(errors))  # NaN counts as the largest.
    _, sequence, heads, width = operands[0].shape
    # Two products forward and four backward, of which the causal mask leaves half.
    flops = 6 * heads * sequence**2 * width
    what = f"{heads} heads × {sequence} tokens, worst in {RESULTS[worst]}"
    return judge(what, errors[worst], TOLERANCE, tflops=flops / seconds / 1e12)


def jax_attention() -> Any:
    return with_gradients(partial(jax.nn.dot_product_attention, is_causal=True, implementation="xla"))


def check_jax_attention(device: Device, on_gpu: bool) -> CheckResult:
    return run_and_judge(jax_attention(), device, on_gpu)


def lower_fused_attention(device: Device, on_gpu: bool) -> Any:
    from transformer_engine.jax.flax import DotProductAttention
    from transformer_engine.jax.sharding import MeshResource, global_shard_guard

    operands, _ = problem(on_gpu)
    _, _, heads, width = operands[0].shape
    layer = DotProductAttention(
        head_dim=width,
        num_attention_heads=heads,
        num_gqa_groups=heads,
        attn_mask_type="causal",
        transpose_batch_sequence=False,
    )
    with global_shard_guard(MeshResource()):
        return with_gradients(partial(layer.apply, {})).lower(*jax.device_put(list(operands), device))


def check_fused_attention(device: Device, on_gpu: bool) -> CheckResult:
    """Trouble up to lowering may be our use of an unconfirmed API, and warns. A kernel's fault fails."""
    try:
        lowered = lower_fused_attention(device, on_gpu)
    except Exception as error:
        return CheckResult("warning", f"TransformerEngine's attention could not be called: {describe(error)}")
    outcome = run_and_judge(lowered.compile(), device, on_gpu)
    hlo = lowered.as_text()
    missing = " or ".join(call for call in FUSED_CALLS if call not in hlo)
    if missing and outcome.status == "passed":
        detail = (
            f"TransformerEngine fell back to unfused attention (no {missing} in the HLO); {outcome.detail}"
        )
        return replace(outcome, status="warning", detail=detail)
    return outcome
