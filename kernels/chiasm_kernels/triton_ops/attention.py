"""Attention over the paged KV cache.

No slot past a sequence's end is ever loaded. A reused block may hold its last owner's NaN, and
masking the scores would not stop 0 * NaN.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from chiasm_kernels import gpus
from chiasm_kernels.attention_metadata import (
    BLOCK_TOKENS,
    MAX_RUN_SPLITS,
    MAX_SPLITS,
    QUERY_BLOCK_TOKENS,
    RUN_TOKENS,
    AttentionMetadata,
    decode_wave,
)
from chiasm_kernels.triton_ops.dependent_launch import await_inputs, pdl_arguments
from chiasm_kernels.triton_ops.fp8_bytes import loadable, widen
from chiasm_kernels.triton_ops.softmax import may_keep_peak, outgrown, softmax_scale, weigh

_TMA, _EDGE = True, 1


@triton.jit
def _for_products(q, keys):
    """FP8 keys become fp16 in one instruction, but bf16 only in several."""
    return q.to(tl.float16) if keys.dtype.element_ty.primitive_bitwidth == 8 and q.dtype != tl.float32 else q


@triton.jit
def _attend(
    total, mass, peak, q, last_visible, keys, values, key_blocks, value_blocks, table, kv_head, scale, block_stride,
    start, stop, SIZE: tl.constexpr, PADDED: tl.constexpr, BLOCK: tl.constexpr,
    KEYS: tl.constexpr, MASKED: tl.constexpr, FOLLOW: tl.constexpr, STAGES: tl.constexpr = None,
):  # fmt: skip
    """Folds positions start..stop into the running softmax. Unless MASKED, all are visible."""
    tokens, channels = tl.arange(0, KEYS), tl.arange(0, PADDED)
    within = tokens[:, None] * SIZE + channels[None, :]
    for index in tl.range(start // KEYS, tl.cdiv(stop, KEYS), num_stages=STAGES):
        block, positions = tl.load(table + index // (BLOCK // KEYS)), index * KEYS + tokens
        first = (kv_head * BLOCK + index % (BLOCK // KEYS) * KEYS)
        at = block.to(tl.int64) * block_stride + first * SIZE
        if MASKED:
            inside = (positions < stop)[:, None] & (channels < SIZE)[None, :]
            k = tl.load(keys + at + within, inside, 0.0)
            v = tl.load(values + at + within, inside, 0.0)
        elif key_blocks is not None:
            k = key_blocks.load([block, first, 0]).reshape(KEYS, PADDED)
            v = value_blocks.load([block, first, 0]).reshape(KEYS, PADDED)
        elif PADDED != SIZE:
            k = tl.load(keys + at + within, (channels < SIZE)[None, :], 0.0)
            v = tl.load(values + at + within, (channels < SIZE)[None, :], 0.0)
        else:
            k, v = tl.load(keys + at + within), tl.load(values + at + within)
        k, v = widen(k, q.dtype), widen(v, q.dtype)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee")
        if MASKED:
            scores = tl.where(positions[None, :] <= last_visible[:, None], scores, -float("inf"))
        weights, fade, mass, peak = weigh(scores, scale, mass, peak, FOLLOW)
        total = tl.dot(weights.to(v.dtype), v, total * fade, input_precision="ieee")
    return total, mass, peak


@triton.jit
def _prefill(
    out, queries, keys, values, key_blocks, value_blocks, blocks, query_blocks, q_stride, scale, block_stride,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, SIZE: tl.constexpr, PADDED: tl.constexpr,
    BLOCK: tl.constexpr, KEYS: tl.constexpr, QUERIES: tl.constexpr, PACKED: tl.constexpr,
    KEEP_PEAK: tl.constexpr, EDGE: tl.constexpr, PDL: tl.constexpr,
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
    q = _for_products(q, keys)
    total = tl.zeros((PACKED * QUERIES, PADDED), tl.float32)
    mass = tl.zeros((PACKED * QUERIES,), tl.float32)
    peak = tl.full((PACKED * QUERIES,), -float("inf"), tl.float32)
    kv_head, diagonal = tl.program_id(0) * PACKED // (HEADS // KV_HEADS), position // KEYS * KEYS
    sums, stop = (total, mass, peak), position + count
    inputs = q, position + tokens, keys, values, key_blocks, value_blocks, table, kv_head, scale, block_stride
    if KEEP_PEAK:
        sums = _attend(*sums, *inputs, diagonal, stop, SIZE, PADDED, BLOCK, KEYS, True, True, EDGE)
        total, mass, peak = _attend(
            *sums, *inputs, 0, diagonal, SIZE, PADDED, BLOCK, KEYS, False, False
        )
        again = outgrown(mass)
        total, mass, peak = _attend(
            tl.where(again, 0.0, total), tl.where(again, 0.0, mass), peak, *inputs, 0,
            tl.where(again, stop, 0), SIZE, PADDED, BLOCK, KEYS, True, True, EDGE,
        )  # fmt: skip
    else:
        sums = _attend(*sums, *inputs, 0, diagonal, SIZE, PADDED, BLOCK, KEYS, False, True)
        total, mass, peak = _attend(
            *sums, *inputs, diagonal, stop, SIZE, PADDED, BLOCK, KEYS, True, True
        )
    tl.store(out + (rows * HEADS + heads) * SIZE + channels, total / mass[:, None], inside)


@triton.jit
def _attend_split(
    out, parts, log_masses, queries, keys, values, blocks, decodes, split, q_stride, scale,
    block_stride, HEADS: tl.constexpr, KV_HEADS: tl.constexpr, SIZE: tl.constexpr,
    PADDED: tl.constexpr, BLOCK: tl.constexpr, KEYS: tl.constexpr, ROWS: tl.constexpr,
    TOKENS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """The query heads of one KV head, for TOKENS tokens, form the rows of one product."""
    GROUP: tl.constexpr = HEADS // KV_HEADS
    kv_head, skipped = tl.program_id(0), tl.program_id(2) * TOKENS
    row, count = tl.load(split).to(tl.int64), tl.load(split + 1)
    start, stop = tl.load(split + 2), tl.load(split + 3)
    entry = decodes + 4 * row
    length, table = tl.load(entry), blocks + tl.load(entry + 1)
    first_part, splits = tl.load(entry + 2), tl.load(entry + 3)
    await_inputs(PDL)
    if skipped < count:
        members, channels = tl.arange(0, ROWS), tl.arange(0, PADDED)[None, :]
        heads, tokens = kv_head * GROUP + members % GROUP, skipped + members // GROUP
        is_member = tokens < tl.minimum(count, skipped + TOKENS)
        rows, inside = (row + tokens)[:, None], is_member[:, None] & (channels < SIZE)
        q = tl.load(queries + rows * q_stride + heads[:, None] * SIZE + channels, inside, 0.0)
        q = _for_products(q, keys)
        total = tl.zeros((ROWS, PADDED), tl.float32)
        mass, peak = tl.zeros((ROWS,), tl.float32), tl.full((ROWS,), -float("inf"), tl.float32)
        total, mass, peak = _attend(
            total, mass, peak, q, tl.minimum(length + tokens, stop) - 1, keys, values, None, None, table,
            kv_head, scale, block_stride, start, stop, SIZE, PADDED, BLOCK, KEYS, True, True,
        )  # fmt: skip
        result = total / mass[:, None]
        if splits == 1:
            tl.store(out + (rows * HEADS + heads[:, None]) * SIZE + channels, result, inside)
        else:
            number = tl.where(stop >= length, splits - 1, start // (stop - start))
            at = (first_part + tokens * splits + number) * HEADS + heads
            tl.store(parts + at[:, None] * SIZE + channels, result, inside)
            tl.store(log_masses + at, peak + tl.log2(mass), is_member)


@triton.jit(do_not_specialize=["table_rows"])
def _decode(
    out, parts, log_masses, queries, keys, values, blocks, decodes, splits, table_rows, q_stride,
    scale, block_stride, HEADS: tl.constexpr, KV_HEADS: tl.constexpr, SIZE: tl.constexpr,
    PADDED: tl.constexpr, BLOCK: tl.constexpr, KEYS: tl.constexpr, ROWS: tl.constexpr,
    TOKENS: tl.constexpr, LOOP: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """One split, or with LOOP every so many. That spares a mostly empty table its idle programs."""
    index = tl.program_id(1)
    if LOOP:
        await_inputs(PDL)
        while tl.load(splits + 4 * index + 1, index < table_rows, 0) > 0:
            _attend_split(
                out, parts, log_masses, queries, keys, values, blocks, decodes, splits + 4 * index,
                q_stride, scale, block_stride, HEADS, KV_HEADS, SIZE, PADDED, BLOCK, KEYS, ROWS,
                TOKENS, False,
            )  # fmt: skip
            index += tl.num_programs(1)
    else:
        _attend_split(
            out, parts, log_masses, queries, keys, values, blocks, decodes, splits + 4 * index,
            q_stride, scale, block_stride, HEADS, KV_HEADS, SIZE, PADDED, BLOCK, KEYS, ROWS,
            TOKENS, PDL,
        )  # fmt: skip


@triton.jit
def _merge_at_once(
    out, parts, log_masses, decodes,
    HEADS: tl.constexpr, SIZE: tl.constexpr, PADDED: tl.constexpr, SPLITS: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    """Joins all splits of one head. A few sequences have many splits each."""
    head, row = tl.program_id(0), tl.program_id(1)
    first, count = tl.load(decodes + 4 * row + 2), tl.load(decodes + 4 * row + 3)
    await_inputs(PDL)
    if count <= 1:
        return
    splits, channels = tl.arange(0, SPLITS), tl.arange(0, PADDED)
    at, real = (first + splits) * HEADS + head, splits < count
    log_mass = tl.load(log_masses + at, real, -float("inf"))
    inside = real[:, None] & (channels < SIZE)[None, :]
    part = tl.load(parts + at[:, None] * SIZE + channels[None, :], inside, 0.0)
    weights = tl.exp2(log_mass - tl.max(log_mass))
    merged = tl.sum(weights[:, None] * part, 0) / tl.sum(weights)
    tl.store(out + (row * HEADS + head) * SIZE + channels, merged, channels < SIZE)


@triton.jit
def _merge_in_turn(
    out, parts, log_masses, decodes,
    HEADS: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr, AHEAD: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    """Many sequences have few splits each, so a thread joins its own channels and talks to none."""
    row, channels = tl.program_id(1), tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    first, count = tl.load(decodes + 4 * row + 2), tl.load(decodes + 4 * row + 3)
    await_inputs(PDL)
    if count <= 1:
        return
    inside = channels < HEADS * SIZE
    total, mass = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
    peak = tl.full((BLOCK,), -float("inf"), tl.float32)
    for start in range(first, first + count, AHEAD):
        for ahead in tl.static_range(AHEAD):
            split = start + ahead
            real = inside & (split < first + count)
            log_mass = tl.load(log_masses + split * HEADS + channels // SIZE, real, -float("inf"))
            part = tl.load(parts + split * (HEADS * SIZE) + channels, real, 0.0)
            new_peak = tl.maximum(peak, log_mass)
            weight, fade = tl.exp2(log_mass - new_peak), tl.exp2(peak - new_peak)
            mass, total, peak = mass * fade + weight, total * fade + weight * part, new_peak
    tl.store(out + row * (HEADS * SIZE) + channels, total / mass, inside)


def prefill_attention(
    q: Tensor, keys: Tensor, values: Tensor, metadata: AttentionMetadata, out: Tensor
) -> None:
    if not len(metadata.query_blocks):
        return
    (_, heads, size), kv_heads = q.shape, keys.shape[1]
    packed, warps, stages = _prefill_config(q, heads // kv_heads)
    side = _block_side(q)
    sources = [TensorDescriptor.from_tensor(x.flatten(1, 2), [1, side, _padded(size)]) if _TMA and gpus.is_hopper(q.device) and q.itemsize == 2 else None for x in (keys, values)]
    _prefill[heads // packed, len(metadata.query_blocks), QUERY_BLOCK_TOKENS // side](
        out, q, loadable(keys), loadable(values), *sources, metadata.blocks, metadata.query_blocks,
        q.stride(0), softmax_scale(size), keys.stride(0), heads, kv_heads, size, _padded(size),
        BLOCK_TOKENS, side, side, packed, may_keep_peak(q) and keys.itemsize > 1, _EDGE,
        num_warps=warps, num_stages=stages,
        **pdl_arguments(q.device),
    )  # fmt: skip


def decode_attention(
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    metadata: AttentionMetadata,
    out: Tensor,
    *,
    invariant: bool = False,
) -> None:
    """If `invariant`, the tables must have fixed splits, and the batch then chooses no kernel."""
    if not (tokens := len(metadata.decodes)):
        return
    (_, heads, size), kv_heads, splits = q.shape, keys.shape[1], len(metadata.splits)
    run_tokens = RUN_TOKENS if metadata.has_runs or invariant else 1
    room = MAX_RUN_SPLITS * tokens + (0 if invariant else splits)
    parts = q.new_empty(min(room, run_tokens * splits), heads, size, dtype=torch.float32)
    log_masses, launch = parts.new_empty(parts.shape[:2]), pdl_arguments(q.device)
    rows, each, stages, registers = _decode_config(q, heads // kv_heads, run_tokens)
    programs = min(splits, 2 * decode_wave(q.device, kv_heads, size)) if invariant else splits
    _decode[kv_heads, programs, triton.cdiv(run_tokens, each)](
        out, parts, log_masses, q, loadable(keys), loadable(values), metadata.blocks,
        metadata.decodes, metadata.splits, splits, q.stride(0), softmax_scale(size), keys.stride(0),
        heads, kv_heads, size, _padded(size), BLOCK_TOKENS, _block_side(q), rows, each, invariant,
        num_stages=stages, maxnreg=registers, **launch,
    )  # fmt: skip
    arguments = out, parts, log_masses, metadata.decodes, heads, size
    if tokens <= 8 and not invariant:
        _merge_at_once[heads, tokens](*arguments, _padded(size), MAX_SPLITS, **launch)
    else:
        _merge_in_turn[triton.cdiv(heads * size, 512), tokens](*arguments, 512, 4, **launch)


def _decode_config(q: Tensor, group: int, run_tokens: int) -> tuple[int, int, int, int | None]:
    """The rows of a product, the tokens in them, pipeline stages, and a cap on registers."""
    size, most_rows = q.shape[2], _block_side(q)
    tokens = max(1, min(run_tokens, most_rows // group))
    rows = _padded(tokens * group)
    # Capped registers let four programs share a multiprocessor. Larger heads or older GPUs spill.
    is_small = q.itemsize == 2 and size <= 128 and rows == 16
    stages = 2 if 4 * BLOCK_TOKENS * size * q.itemsize < gpus.shared_bytes(q.device) else 1
    return rows, tokens, stages, 128 if is_small and gpus.is_hopper(q.device) else None


def _padded(size: int) -> int:
    """`tl.dot` takes powers of two, from 16."""
    return max(16, 1 << (size - 1).bit_length())


def _block_side(q: Tensor) -> int:
    """Queries and keys in one product. Without tensor cores, a larger one would spill."""
    return BLOCK_TOKENS if q.itemsize == 2 and gpus.has_tensor_cores(q.device) else 16


def _prefill_config(q: Tensor, group: int) -> tuple[int, int, int]:
    """Heads in a program, warps, and pipeline stages. Stages need much shared memory."""
    if q.itemsize > 2 or gpus.shared_bytes(q.device) < 160 << 10:
        return 1, 4 if q.shape[2] <= 128 else 8, 1
    if q.shape[2] <= 128:
        return 1, 4, 5
    # Only one program of such heads fits a multiprocessor, so it brings two warpgroups.
    return (2, 8, 3) if group % 2 == 0 and gpus.is_hopper(q.device) else (1, 4, 3)
