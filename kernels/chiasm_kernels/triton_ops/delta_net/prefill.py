"""DeltaNet's prefill kernels, in the chunked form of the delta rule (Yang et al., 2024).

`_convolve` and `_solve` prepare every chunk in parallel, `_scan` carries the state from chunk to
chunk, and `_normalize` finishes the output.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from chiasm_kernels import gpus
from chiasm_kernels.recurrent import CHUNK_TOKENS, DeltaNetWeights, StateCache, StateMetadata
from chiasm_kernels.triton_ops.delta_net.common import (
    head_part,
    layout_of,
    load_gates,
    locate_counts,
    locate_record,
    locate_update,
    silu,
)
from chiasm_kernels.triton_ops.dependent_launch import await_inputs, pdl_arguments

# A program convolves this many tokens at a time. More take longer on an H200.
_CONVOLVED_TOKENS = 16


@triton.jit
def _convolve_tokens(
    mixed, x, stride, first, count, before, taps, history, head, PART: tl.constexpr,
    L: tl.constexpr, TOKENS: tl.constexpr,
):  # fmt: skip
    """`history` is None if the tokens need no input from an earlier step."""
    channels, places = head_part(head, PART, L)
    tokens, channels = first + tl.arange(0, TOKENS)[:, None], channels[None, :]
    total, real = tl.zeros((TOKENS, channels.shape[1]), tl.float32), tokens < count
    # The taps are summed in one order, wherever the prompt was cut.
    for tap in tl.static_range(L.width):
        rows = tokens + (tap + 1 - L.width)
        value = tl.load(x + rows * stride + channels, real & (rows + before >= 0), 0.0)
        if history is not None and tap < L.width - 1:
            kept = history + (tokens + before + tap) * L.history + places[None, :]
            value += tl.load(kept, real & (rows + before < 0), 0.0)
        total = tl.fma(value.to(tl.float32), taps[tap], total)
    total = silu(total)
    if PART < 2:
        squares = tl.sum(total * total, 1, keep_dims=True)
        total *= tl.rsqrt((squares + 1e-6) * (1 if PART else L.key_size))
    tl.store(mixed + tokens * L.channels + channels, total)


@triton.jit
def _convolve_part(
    mixed, x, stride, count, before, conv, state, head, PART: tl.constexpr, L: tl.constexpr,
    TOKENS: tl.constexpr,
):  # fmt: skip
    """`x` is the chunk's first token, after `before` others of its sequence in this step."""
    channels, taps = head_part(head, PART, L)[0][None, :], ()
    for tap in tl.static_range(L.width):
        taps += (tl.load(conv + tap * L.channels + channels).to(tl.float32),)  # type: ignore[assignment]
    matrices, histories, blocks, source, first_record, block_words = state
    start = 0
    if source >= 0 and before < L.width - 1:
        history = locate_record(
            matrices, histories, blocks, source, first_record + head, block_words, L
        )[1]
        _convolve_tokens(mixed, x, stride, 0, count, before, taps, history, head, PART, L, TOKENS)
        start = TOKENS
    for first in range(start, L.chunk, TOKENS):
        _convolve_tokens(mixed, x, stride, first, count, before, taps, None, head, PART, L, TOKENS)


@triton.jit(do_not_specialize=["first_record"])
def _convolve(
    mixed, qkvz, conv, matrices, histories, blocks, chunks, x_stride, block_words, first_record,
    L: tl.constexpr, TOKENS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Fills `mixed` [chunks, chunk, channels] with unit queries, unit keys and values, or zeros."""
    await_inputs(PDL)
    group, entry = tl.program_id(0), chunks + 4 * tl.program_id(1)
    row, count = tl.load(entry).to(tl.int64), tl.load(entry + 1)
    before, source = tl.load(entry + 2), tl.load(entry + 3)
    if count == 0:
        return
    state = matrices, histories, blocks, source, first_record, block_words
    own, x = mixed + tl.program_id(1) * (L.chunk * L.channels), qkvz + row * x_stride
    # A key head's earlier inputs come from the record of its first value head.
    sharer = group % L.key_heads * (L.heads // L.key_heads)
    if group < L.key_heads:
        _convolve_part(own, x, x_stride, count, before, conv, state, sharer, 0, L, TOKENS)
    elif group < 2 * L.key_heads:
        _convolve_part(own, x, x_stride, count, before, conv, state, sharer, 1, L, TOKENS)
    else:
        head = group - 2 * L.key_heads
        _convolve_part(own, x, x_stride, count, before, conv, state, head, 2, L, TOKENS)


@triton.jit
def _invert(lower, L: tl.constexpr):
    """(I + lower)^-1 for a strictly lower triangle, by doubling the inverted diagonal blocks."""
    i, j = tl.arange(0, L.chunk)[:, None], tl.arange(0, L.chunk)[None, :]
    inverse = tl.where(i == j, 1.0, tl.where(i // 2 == j // 2, -lower, 0.0))
    for level in range(1, L.chunk_bits):
        joining = tl.where((i ^ j) >> level == 1, lower, 0.0).to(L.solve_type)
        rounded = inverse.to(L.solve_type)
        half = tl.dot(rounded, joining, input_precision="ieee")
        inverse = tl.dot((-half).to(L.solve_type), rounded, inverse, input_precision="ieee")
    return inverse


@triton.jit
def _load_mixed(mixed, chunk, head, PART: tl.constexpr, L: tl.constexpr):
    rows = chunk * L.chunk + tl.arange(0, L.chunk)
    return tl.load(mixed + rows[:, None] * L.channels + head_part(head, PART, L)[0][None, :])


@triton.jit
def _solve(
    solves, scores, fades, mixed, gates, rates, dt_bias, chunks, gate_stride, L: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    """With S the state before a chunk, and each token's decay since then in fades[0], the updates
    are U = solves @ (v - fades[0] * k @ S), and the outputs fades[0] * q @ S + scores @ U. fades[1]
    is the decay from each token to the chunk's end.
    """
    await_inputs(PDL)
    head, chunk = tl.program_id(0), tl.program_id(1)
    row, count = tl.load(chunks + 4 * chunk).to(tl.int64), tl.load(chunks + 4 * chunk + 1)
    if count == 0:
        return
    q, k = _load_mixed(mixed, chunk, head, 0, L), _load_mixed(mixed, chunk, head, 1, L)
    tokens, index = tl.arange(0, L.chunk), chunk * L.heads + head
    beta, decay = load_gates(
        gates + (row + tokens) * gate_stride, rates, dt_bias, head, tokens < count, L
    )
    since_start = tl.cumsum(decay, 0)
    tl.store(fades + 2 * index * L.chunk + tokens, tl.exp(since_start))
    tl.store(fades + (2 * index + 1) * L.chunk + tokens, tl.exp(tl.min(since_start) - since_start))
    i, j = tokens[:, None], tokens[None, :]
    between = tl.exp(tl.minimum(since_start[:, None] - since_start[None, :], 0.0))
    cells = (index * L.chunk + i) * L.chunk + j
    tl.store(
        scores + cells, tl.where(i >= j, tl.dot(q, k.T, input_precision="ieee") * between, 0.0)
    )
    overlaps = tl.dot(k, k.T, input_precision="ieee") * between * beta[:, None]
    tl.store(solves + cells, _invert(tl.where(i > j, overlaps, 0.0), L) * beta[None, :])


@triton.jit
def _save_history(
    target, history, has_history, qkvz, stride, first_row, stop, head, PART: tl.constexpr,
    L: tl.constexpr,
):  # fmt: skip
    """The last inputs before row `stop`. Those before the sequence's first row are in `history`."""
    channels, places = head_part(head, PART, L)
    channels, places, taps = (
        channels[None, :],
        places[None, :],
        tl.arange(0, L.padded_width)[:, None],
    )
    rows, real = stop - (L.width - 1) + taps, taps < L.width - 1
    new = tl.load(qkvz + rows.to(tl.int64) * stride + channels, real & (rows >= first_row), 0.0)
    kept = rows - first_row + (L.width - 1)
    old = tl.load(history + kept * L.history + places, real & has_history & (rows < first_row), 0.0)
    tl.debug_barrier()
    tl.store(target + taps * L.history + places, tl.where(rows >= first_row, new, old), real)


@triton.jit(do_not_specialize=["first_record"])
def _scan(
    out, solves, scores, fades, mixed, qkvz, matrices, histories, blocks, sequences, segments,
    x_stride, block_words, first_record, L: tl.constexpr, COLUMNS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """One sequence, one head, and COLUMNS of its values, which evolve independently.

    All is transposed: each result is then the left factor of the next product, and stays in
    registers.
    """
    await_inputs(PDL)
    head, entry = tl.program_id(1), sequences + 4 * tl.program_id(2)
    first_segment, end, source = tl.load(entry), tl.load(entry + 1), tl.load(entry + 2)
    if end == 0:
        return
    record = first_record + head
    dtype: tl.constexpr = out.dtype.element_ty
    matrix, history = locate_record(matrices, histories, blocks, source, record, block_words, L)
    tokens = tl.arange(0, L.chunk)[None, :]
    columns = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[:, None]
    cells = tl.arange(0, L.key_size)[None, :] * L.value_size + columns
    values = mixed + 2 * L.key_heads * L.key_size + head * L.value_size + columns
    square = tokens * L.chunk + tl.arange(0, L.chunk)[:, None]
    state = tl.load(matrix + cells, source >= 0, 0.0)
    deferred = tl.load(locate_counts(matrix, L) + tl.program_id(0) * COLUMNS, source >= 0, 0.0)
    for update in range(deferred.to(tl.int32)):
        key, change, faded = locate_update(matrix, update, L)
        outer = tl.load(change + columns) * tl.load(key + tl.arange(0, L.key_size)[None, :])
        state = state * tl.load(faded) + outer
    first_row = tl.load(segments + 4 * first_segment + 1)
    for segment in range(first_segment, end):
        first_chunk, start = tl.load(segments + 4 * segment), tl.load(segments + 4 * segment + 1)
        stop, target = tl.load(segments + 4 * segment + 2), tl.load(segments + 4 * segment + 3)
        for chunk in range(first_chunk, first_chunk + tl.cdiv(stop - start, L.chunk)):
            index, rounded = chunk * L.heads + head, state.to(dtype)
            q, k = _load_mixed(mixed, chunk, head, 0, L), _load_mixed(mixed, chunk, head, 1, L)
            fade = fades + 2 * index * L.chunk
            since_start, to_end = tl.load(fade + tokens), tl.load(fade + L.chunk + tokens)
            errors = tl.load(values + (chunk * L.chunk + tokens) * L.channels).to(tl.float32)
            errors -= tl.dot(rounded, k.T, input_precision="ieee") * since_start
            solve = tl.load(solves + index * (L.chunk * L.chunk) + square)
            updates = tl.dot(errors.to(dtype), solve, input_precision="ieee")
            state *= tl.load(fade + L.chunk - 1)
            state = tl.dot((updates * to_end).to(dtype), k, state, input_precision="ieee")
            result = tl.dot(rounded, q.T, input_precision="ieee") * since_start
            own = tl.load(scores + index * (L.chunk * L.chunk) + square)
            result = tl.dot(updates.to(dtype), own, result, input_precision="ieee")
            rows = (start + (chunk - first_chunk) * L.chunk + tokens).to(tl.int64)
            tl.store(out + (rows * L.heads + head) * L.value_size + columns, result, rows < stop)
        saved, inputs = locate_record(matrices, histories, blocks, target, record, block_words, L)
        tl.store(saved + cells, state)
        tl.store(locate_counts(saved, L) + columns, 0.0)
        if tl.program_id(0) == 0:
            for part in tl.static_range(3):
                _save_history(
                    inputs, history, source >= 0, qkvz, x_stride, first_row, stop, head, part, L
                )


@triton.jit
def _normalize(out, qkvz, norm, chunks, x_stride, eps, L: tl.constexpr, PDL: tl.constexpr):
    await_inputs(PDL)
    head, entry = tl.program_id(0), chunks + 4 * tl.program_id(1)
    row, count = tl.load(entry).to(tl.int64), tl.load(entry + 1)
    if count == 0:
        return
    tokens, columns = tl.arange(0, L.chunk)[:, None], tl.arange(0, L.value_size)[None, :]
    rows, inside = row + tokens, tokens < count
    at = out + (rows * L.heads + head) * L.value_size + columns
    x = tl.load(at, inside, 0.0).to(tl.float32)
    z = tl.load(qkvz + rows * x_stride + L.channels + head * L.value_size + columns, inside, 0.0)
    x *= tl.rsqrt(tl.sum(x * x, 1) / L.value_size + eps)[:, None] * tl.load(norm + columns)
    tl.store(at, x * silu(z.to(tl.float32)), inside)


def prefill(
    out: Tensor,
    qkvz: Tensor,
    gates: Tensor,
    weights: DeltaNetWeights,
    cache: StateCache,
    metadata: StateMetadata,
) -> None:
    layout, launch, heads = (
        layout_of(weights, cache),
        pdl_arguments(qkvz.device),
        weights.value_heads,
    )
    state = cache.matrices, cache.histories, metadata.blocks
    x_stride, place = qkvz.stride(0), (cache.matrices.stride(0), cache.first_record)
    chunks = len(metadata.chunks)
    mixed = qkvz.new_empty(chunks, CHUNK_TOKENS, weights.conv.shape[1])
    solves, scores = qkvz.new_empty(2, chunks, heads, CHUNK_TOKENS, CHUNK_TOKENS)
    solved = solves, scores, qkvz.new_empty(chunks, heads, 2, CHUNK_TOKENS, dtype=torch.float32)
    columns, warps, stages = _prefill_config(qkvz, weights.value_size)
    _convolve[2 * weights.key_heads + heads, chunks](
        mixed, qkvz, weights.conv, *state, metadata.chunks, x_stride, *place, layout,
        _CONVOLVED_TOKENS, num_stages=1, **launch,
    )  # fmt: skip
    _solve[heads, chunks](
        *solved, mixed, gates, weights.rates, weights.dt_bias, metadata.chunks, gates.stride(0),
        layout, num_warps=warps, num_stages=1, **launch,
    )  # fmt: skip
    _scan[weights.value_size // columns, heads, len(metadata.sequences)](
        out, *solved, mixed, qkvz, *state, metadata.sequences, metadata.segments, x_stride,
        *place, layout, columns, num_warps=warps, num_stages=stages, **launch,
    )  # fmt: skip
    _normalize[heads, chunks](
        out,
        qkvz,
        weights.norm,
        metadata.chunks,
        x_stride,
        weights.eps,
        layout,
        num_warps=8,
        **launch,
    )


def _prefill_config(x: Tensor, value_size: int) -> tuple[int, int, int]:
    """The value columns of one scan program, the warps of a product, and its pipeline stages."""
    if x.itemsize > 2 or not gpus.has_tensor_cores(x.device):
        return 16, 16, 1
    return min(64, value_size), 4, 3 if gpus.shared_bytes(x.device) >= 200 << 10 else 1
