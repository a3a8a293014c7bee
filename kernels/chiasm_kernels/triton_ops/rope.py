"""Rotary embeddings: the decoder's, fused with the write into the KV cache, and the tower's."""

import triton
import triton.language as tl
from torch import Tensor

from chiasm_kernels.attention_metadata import BLOCK_TOKENS
from chiasm_kernels.triton_ops.dependent_launch import await_inputs, pdl_arguments
from chiasm_kernels.triton_ops.fp8_bytes import loadable, narrow

_HEADS_AT_ONCE = 16


@triton.jit
def _store(source, keys, values, offset, rotated, original, is_query, is_key, is_value, inside):
    rotated = rotated.to(source.dtype.element_ty)
    tl.store(source, rotated, inside & is_query)
    tl.store(keys + offset, narrow(rotated, keys.dtype.element_ty), inside & is_key)
    tl.store(values + offset, narrow(original, keys.dtype.element_ty), inside & is_value)


@triton.jit
def _rope_and_store(
    qkv, positions, slots, angles, axes, keys, values, qk_norm, eps, qkv_stride, block_stride,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, SIZE: tl.constexpr, HALF: tl.constexpr,
    PADDED_HALF: tl.constexpr, PADDED: tl.constexpr, BLOCK_TOKENS: tl.constexpr,
    BLOCK_HEADS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """A head is two halves that turn together, then any channels that are not rotated."""
    await_inputs(PDL)
    token = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
    channel, exists = tl.arange(0, PADDED_HALF)[None, :], head < HEADS + 2 * KV_HEADS
    inside, source = exists & (channel < HALF), qkv + token * qkv_stride + head * SIZE
    first = tl.load(source + channel, inside, 0.0).to(tl.float32)
    second = tl.load(source + HALF + channel, inside, 0.0).to(tl.float32)
    if 2 * HALF < SIZE:
        others = tl.arange(0, PADDED)[None, :]
        is_other = exists & (others >= 2 * HALF) & (others < SIZE)
        rest = tl.load(source + others, is_other, 0.0).to(tl.float32)
        c = rest
    if axes is None:
        position = tl.load(positions + token)
    else:
        position = tl.load(positions + 3 * token + tl.load(axes + channel, channel < HALF, 0))
    angle = angles + position.to(tl.int64) * (2 * HALF) + channel
    cos, sin = tl.load(angle, channel < HALF), tl.load(angle + HALF, channel < HALF)
    is_query, a, b = head < HEADS, first, second
    if qk_norm is not None:
        squares = tl.sum(a * a + b * b, 1, keep_dims=True)
        if 2 * HALF < SIZE:
            squares += tl.sum(c * c, 1, keep_dims=True)
        shrink, gain = tl.rsqrt(squares / SIZE + eps), qk_norm + tl.where(is_query, 0, SIZE)
        a *= shrink * tl.load(gain + channel, inside, 0.0)
        b *= shrink * tl.load(gain + HALF + channel, inside, 0.0)
        if 2 * HALF < SIZE:
            c *= shrink * tl.load(gain + others, is_other, 0.0)
    a, b = a * cos - b * sin, b * cos + a * sin

    slot = tl.load(slots + token).to(tl.int64)
    is_value = (head >= HEADS + KV_HEADS) & (slot >= 0)
    is_key = (head >= HEADS) & (head < HEADS + KV_HEADS) & (slot >= 0)
    kv_head = tl.where(is_value, head - HEADS - KV_HEADS, head - HEADS)
    at = slot // BLOCK_TOKENS * block_stride + (kv_head * BLOCK_TOKENS + slot % BLOCK_TOKENS) * SIZE
    # Threads may hold copies of one element, so all must have read before any overwrites it.
    tl.debug_barrier()
    later = channel + HALF
    _store(
        source + channel, keys, values, at + channel, a, first, is_query, is_key, is_value, inside
    )
    _store(source + later, keys, values, at + later, b, second, is_query, is_key, is_value, inside)
    if 2 * HALF < SIZE:
        _store(
            source + others,
            keys,
            values,
            at + others,
            c,
            rest,
            is_query,
            is_key,
            is_value,
            is_other,
        )


def rope_and_store(
    qkv: Tensor,
    positions: Tensor,
    slots: Tensor,
    angles: Tensor,
    keys: Tensor,
    values: Tensor,
    qk_norm: Tensor | None = None,
    eps: float = 0.0,
    axes: Tensor | None = None,
) -> Tensor:
    tokens, all_heads, size = qkv.shape
    kv_heads, half, padded = keys.shape[1], angles.shape[1] // 2, triton.next_power_of_2
    heads = all_heads - 2 * kv_heads
    _rope_and_store[tokens, triton.cdiv(all_heads, _HEADS_AT_ONCE)](
        qkv, positions, slots, angles, axes, loadable(keys), loadable(values), qk_norm, eps,
        qkv.stride(0), keys.stride(0), heads, kv_heads, size, half, padded(half), padded(size),
        BLOCK_TOKENS, _HEADS_AT_ONCE, **pdl_arguments(qkv.device),
    )  # fmt: skip
    return qkv[:, :heads]


@triton.jit
def _rotate_heads(
    qkv, angles, HEADS: tl.constexpr, HALF: tl.constexpr, PADDED_HALF: tl.constexpr,
    BLOCK_HEADS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    await_inputs(PDL)
    token = tl.program_id(0).to(tl.int64)
    head, channel = tl.arange(0, BLOCK_HEADS)[:, None], tl.arange(0, PADDED_HALF)[None, :]
    inside = (head < 2 * HEADS) & (channel < HALF)
    at = qkv + (token * 3 * HEADS + head) * (2 * HALF) + channel
    a, b = tl.load(at, inside).to(tl.float32), tl.load(at + HALF, inside).to(tl.float32)
    angle = angles + token * (2 * HALF) + channel
    cos, sin = tl.load(angle, channel < HALF), tl.load(angle + HALF, channel < HALF)
    tl.debug_barrier()
    tl.store(at, a * cos - b * sin, inside)
    tl.store(at + HALF, b * cos + a * sin, inside)


def rotate_heads(qkv: Tensor, angles: Tensor) -> None:
    assert qkv.is_contiguous() and angles.is_contiguous()
    (tokens, _, heads, size), padded = qkv.shape, triton.next_power_of_2
    _rotate_heads[(tokens,)](
        qkv, angles, heads, size // 2, padded(size // 2), padded(2 * heads),
        **pdl_arguments(qkv.device),
    )  # fmt: skip
