"""Causal attention for the tokens of prompts."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from chiasm_kernels import gpus
from chiasm_kernels.attention_metadata import BLOCK_TOKENS, QUERY_BLOCK_TOKENS, AttentionMetadata
from chiasm_kernels.triton_ops.attention.common import attend, block_side, padded
from chiasm_kernels.triton_ops.attention.widening import widen_context
from chiasm_kernels.triton_ops.dependent_launch import await_inputs, pdl_arguments
from chiasm_kernels.triton_ops.fp8_bytes import loadable
from chiasm_kernels.triton_ops.softmax import may_keep_peak, outgrown, softmax_scale


@triton.jit
def _prefill(
    out, queries, keys, values, key_blocks, value_blocks, blocks, query_blocks, q_stride, scale,
    block_stride, HEADS: tl.constexpr, KV_HEADS: tl.constexpr, SIZE: tl.constexpr,
    PADDED: tl.constexpr, BLOCK: tl.constexpr, KEYS: tl.constexpr, QUERIES: tl.constexpr,
    PACKED: tl.constexpr, KEEP_PEAK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """QUERIES tokens of one query block, for PACKED heads that share their keys."""
    await_inputs(PDL)
    entry = query_blocks + 4 * tl.program_id(1)
    skipped = tl.program_id(2) * QUERIES
    count = tl.minimum(tl.load(entry + 3) - skipped, QUERIES)
    if count <= 0:
        return
    table, position = blocks + tl.load(entry + 1), tl.load(entry + 2) + skipped
    members, channels = tl.arange(0, PACKED * QUERIES), tl.arange(0, PADDED)[None, :]
    tokens, heads = members % QUERIES, (tl.program_id(0) * PACKED + members // QUERIES)[:, None]
    rows = (tl.load(entry).to(tl.int64) + skipped + tokens)[:, None]
    inside = (tokens < count)[:, None] & (channels < SIZE)
    q = tl.load(queries + rows * q_stride + heads * SIZE + channels, inside, 0.0)
    total = tl.zeros((PACKED * QUERIES, PADDED), tl.float32)
    mass = tl.zeros((PACKED * QUERIES,), tl.float32)
    peak = tl.full((PACKED * QUERIES,), -float("inf"), tl.float32)
    kv_head, diagonal = tl.program_id(0) * PACKED // (HEADS // KV_HEADS), position // KEYS * KEYS
    sums, stop = (total, mass, peak), position + count
    inputs = (
        q, position + tokens, keys, values, key_blocks, value_blocks, table, kv_head, scale,
        block_stride,
    )  # fmt: skip
    # With the masked loops first and pipelined, ptxas would serialise every product.
    if KEEP_PEAK:
        sums = attend(*sums, *inputs, diagonal, stop, SIZE, PADDED, BLOCK, KEYS, True, True, 1)
        total, mass, peak = attend(
            *sums, *inputs, 0, diagonal, SIZE, PADDED, BLOCK, KEYS, False, False, None
        )
        again = outgrown(mass)
        total, mass, peak = attend(
            tl.where(again, 0.0, total), tl.where(again, 0.0, mass), peak, *inputs, 0,
            tl.where(again, stop, 0), SIZE, PADDED, BLOCK, KEYS, True, True, 1,
        )  # fmt: skip
    else:
        sums = attend(*sums, *inputs, 0, diagonal, SIZE, PADDED, BLOCK, KEYS, False, True, None)
        total, mass, peak = attend(
            *sums, *inputs, diagonal, stop, SIZE, PADDED, BLOCK, KEYS, True, True, None
        )
    tl.store(out + (rows * HEADS + heads) * SIZE + channels, total / mass[:, None], inside)


def prefill_attention(
    q: Tensor, keys: Tensor, values: Tensor, metadata: AttentionMetadata, out: Tensor
) -> None:
    query_blocks = metadata.query_blocks
    if not len(query_blocks):
        return
    if keys.itemsize == 1:
        widened, query_blocks = widen_context(keys, values, metadata, q.dtype)
        _launch(out, q, *widened)
    _launch(out, q, keys, values, metadata.blocks, query_blocks)


def _launch(
    out: Tensor, q: Tensor, keys: Tensor, values: Tensor, blocks: Tensor, query_blocks: Tensor
) -> None:
    (_, heads, size), kv_heads, side = q.shape, keys.shape[1], block_side(q)
    packed, warps, stages = _config(q, heads // kv_heads)
    # Without a kept peak, TMA's barriers would leave shared memory for one program in place of two.
    has_tma = gpus.is_hopper(q.device) and keys.dtype == torch.bfloat16 and size % 8 == 0
    descriptors = [
        TensorDescriptor.from_tensor(x.flatten(1, 2), [1, side, padded(size)]) if has_tma else None
        for x in (keys, values)
    ]
    _prefill[heads // packed, len(query_blocks), QUERY_BLOCK_TOKENS // side](
        out, q, loadable(keys), loadable(values), *descriptors, blocks, query_blocks, q.stride(0),
        softmax_scale(size), keys.stride(0), heads, kv_heads, size, padded(size), BLOCK_TOKENS,
        side, side, packed, may_keep_peak(q), num_warps=warps, num_stages=stages,
        **pdl_arguments(q.device),
    )  # fmt: skip


def _config(q: Tensor, group: int) -> tuple[int, int, int]:
    """Heads in a program, warps, and pipeline stages. Stages need much shared memory."""
    if q.itemsize > 2 or gpus.shared_bytes(q.device) < 160 << 10:
        return 1, 4 if q.shape[2] <= 128 else 8, 1
    if q.shape[2] <= 128:
        return 1, 4, 5
    # Only one program of such heads fits a multiprocessor, so it brings two warpgroups.
    return (2, 8, 3) if group % 2 == 0 and gpus.is_hopper(q.device) else (1, 4, 3)
