"""RoPE, fused with the write into the KV cache."""

import triton
import triton.language as tl
from torch import Tensor

from chiasm_kernels.attention_metadata import BLOCK_TOKENS
from chiasm_kernels.triton_ops.dependent_launch import await_inputs, pdl_arguments


@triton.jit
def _rope_and_store(
    qkv, positions, slots, angles, keys, values, qk_norm, eps,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, HALF: tl.constexpr, PADDED_HALF: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr, BLOCK_HEADS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    await_inputs(PDL)
    token = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
    channel = tl.arange(0, PADDED_HALF)[None, :]
    inside = (head < HEADS + 2 * KV_HEADS) & (channel < HALF)
    is_query, is_value = head < HEADS, head >= HEADS + KV_HEADS

    source = qkv + (token * (HEADS + 2 * KV_HEADS) + head) * (2 * HALF) + channel
    first = tl.load(source, inside, 0.0).to(tl.float32)
    second = tl.load(source + HALF, inside, 0.0).to(tl.float32)
    slot = tl.load(slots + token).to(tl.int64)
    angle = angles + tl.load(positions + token).to(tl.int64) * (2 * HALF) + channel
    cos, sin = tl.load(angle, channel < HALF), tl.load(angle + HALF, channel < HALF)
    a, b = first, second
    if qk_norm is not None:
        shrink = tl.rsqrt(tl.sum(a * a + b * b, 1, keep_dims=True) / (2 * HALF) + eps)
        gain = qk_norm + tl.where(is_query, 0, 2 * HALF) + channel
        a *= shrink * tl.load(gain, inside)
        b *= shrink * tl.load(gain + HALF, inside)
    a, b = a * cos - b * sin, b * cos + a * sin
    tl.store(source, a, inside & is_query)
    tl.store(source + HALF, b, inside & is_query)

    kv_head = tl.where(is_value, head - HEADS - KV_HEADS, head - HEADS)
    at = ((slot // BLOCK_TOKENS) * KV_HEADS + kv_head) * BLOCK_TOKENS + slot % BLOCK_TOKENS
    at = at * (2 * HALF) + channel
    cached = inside & (head >= HEADS) & (slot >= 0)
    tl.store(keys + at, a, cached & ~is_value)
    tl.store(keys + at + HALF, b, cached & ~is_value)
    tl.store(values + at, first, cached & is_value)
    tl.store(values + at + HALF, second, cached & is_value)


def rope_and_store(
    qkv: Tensor,
    positions: Tensor,
    slots: Tensor,
    angles: Tensor,
    keys: Tensor,
    values: Tensor,
    qk_norm: Tensor | None = None,
    eps: float = 0.0,
) -> Tensor:
    assert qkv.is_contiguous()
    tokens, all_heads, head_size = qkv.shape
    kv_heads, half = keys.shape[1], head_size // 2
    heads = all_heads - 2 * kv_heads
    _rope_and_store[tokens, triton.cdiv(all_heads, 16)](
        qkv, positions, slots, angles, keys, values, qk_norm, eps,
        heads, kv_heads, half, triton.next_power_of_2(half), BLOCK_TOKENS, 16,
        **pdl_arguments(qkv.device),
    )  # fmt: skip
    return qkv[:, :heads]
