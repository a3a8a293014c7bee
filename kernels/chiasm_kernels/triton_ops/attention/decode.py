"""Attention for decoding tokens: splits of the keys in parallel, and then their merge."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from chiasm_kernels import gpus
from chiasm_kernels.attention_metadata import (
    BLOCK_TOKENS,
    MAX_RUN_SPLITS,
    MAX_SPLITS,
    RUN_TOKENS,
    AttentionMetadata,
    decode_wave,
)
from chiasm_kernels.triton_ops.attention.common import attend, block_side, padded
from chiasm_kernels.triton_ops.dependent_launch import await_inputs, pdl_arguments
from chiasm_kernels.triton_ops.fp8_bytes import loadable
from chiasm_kernels.triton_ops.softmax import softmax_scale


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
        if keys.dtype.element_ty.primitive_bitwidth == 8 and q.dtype == tl.bfloat16:
            q = q.to(tl.float16)  # FP8 becomes fp16 in one instruction, and bf16 only in several
        total = tl.zeros((ROWS, PADDED), tl.float32)
        mass, peak = tl.zeros((ROWS,), tl.float32), tl.full((ROWS,), -float("inf"), tl.float32)
        total, mass, peak = attend(
            total, mass, peak, q, tl.minimum(length + tokens, stop) - 1, keys, values, None, None,
            table, kv_head, scale, block_stride, start, stop, SIZE, PADDED, BLOCK, KEYS, True, True,
            None,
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
        heads, kv_heads, size, padded(size), BLOCK_TOKENS, block_side(q), rows, each, invariant,
        num_stages=stages, maxnreg=registers, **launch,
    )  # fmt: skip
    arguments = out, parts, log_masses, metadata.decodes, heads, size
    if tokens <= 8 and not invariant:
        _merge_at_once[heads, tokens](*arguments, padded(size), MAX_SPLITS, **launch)
    else:
        _merge_in_turn[triton.cdiv(heads * size, 512), tokens](*arguments, 512, 4, **launch)


def _decode_config(q: Tensor, group: int, run_tokens: int) -> tuple[int, int, int, int | None]:
    """The rows of a product, the tokens in them, pipeline stages, and a cap on registers."""
    size, most_rows = q.shape[2], block_side(q)
    tokens = max(1, min(run_tokens, most_rows // group))
    rows = padded(tokens * group)
    # Capped registers let four programs share a multiprocessor. Larger heads or older GPUs spill.
    is_small = q.itemsize == 2 and size <= 128 and rows == 16
    stages = 2 if 4 * BLOCK_TOKENS * size * q.itemsize < gpus.shared_bytes(q.device) else 1
    return rows, tokens, stages, 128 if is_small and gpus.is_hopper(q.device) else None
