"""Gated DeltaNet. `recurrent.py` describes the state and the tables.

A decode step reads and writes each state once, in one kernel. Prefill uses the chunked form of the
delta rule (Yang et al., 2024): `_convolve` and `_solve` prepare every chunk in parallel, `_scan`
carries the state from chunk to chunk, and `_normalize` finishes the output.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from chiasm_kernels import gpus
from chiasm_kernels.recurrent import CHUNK_TOKENS, DeltaNetWeights, StateCache, StateMetadata
from chiasm_kernels.triton_ops.dependent_launch import await_inputs, pdl_arguments

_DECODE_WARPS = 4
_CONVOLVED_TOKENS = 16


@dataclass(frozen=True)
class _Layout:
    """The sizes that the kernels are compiled for."""

    heads: int
    key_heads: int
    key_size: int
    value_size: int
    # Of the convolution: all channels, its taps, and the channels that one record keeps.
    channels: int
    width: int
    padded_width: int
    history: int
    # Records in a block, fp32 words in a record, and convolution inputs in a word.
    per_block: int
    record_words: int
    per_word: int
    # Of the products that invert a chunk. Its entries are near 1, where fp16 is finer than bf16.
    solve_type: tl.dtype
    chunk: int = CHUNK_TOKENS
    chunk_bits: int = CHUNK_TOKENS.bit_length() - 1

    def __post_init__(self) -> None:
        """Triton takes an attribute for a constant only if it is marked as one."""
        vars(self).update({name: tl.constexpr(value) for name, value in vars(self).items()})


@triton.jit
def _locate(matrices, histories, blocks, table, record, block_words, L: tl.constexpr):
    """A record's matrix and convolution inputs. With a negative `table`, they must not be read."""
    block = tl.load(blocks + table + record // L.per_block, table >= 0, 0).to(tl.int64)
    at = block * block_words + record % L.per_block * L.record_words
    return matrices + at, histories + (at + L.key_size * L.value_size) * L.per_word


@triton.jit
def _part(head, PART: tl.constexpr, L: tl.constexpr):
    """A value head's query (0), key (1) or value (2): its channels, and its places in a record."""
    if PART < 2:
        within = tl.arange(0, L.key_size)
        first = (PART * L.key_heads + head // (L.heads // L.key_heads)) * L.key_size
    else:
        within = tl.arange(0, L.value_size)
        first = 2 * L.key_heads * L.key_size + head * L.value_size
    return within + first, within + PART * L.key_size


@triton.jit
def _gates(gates, rates, dt_bias, head, inside, L: tl.constexpr):
    """Beta and the log decay. Both are 0 outside, which leaves the state as it is."""
    beta = tl.sigmoid(tl.load(gates + head, inside, 0.0).to(tl.float32))
    a = tl.load(gates + L.heads + head, inside, 0.0).to(tl.float32) + tl.load(dt_bias + head)
    # Softplus. The series keeps small values, which 1 + exp(a) would round away.
    small = tl.exp(-tl.abs(a))
    series = small * (1.0 - small * (0.5 - small / 3.0))
    softplus = tl.maximum(a, 0.0) + tl.where(small < 0.01, series, tl.log(1.0 + small))
    return tl.where(inside, beta, 0.0), tl.where(inside, tl.load(rates + head) * softplus, 0.0)


@triton.jit
def _silu(x):
    return x * tl.sigmoid(x)


@triton.jit
def _load_taps(conv, history, has_history, head, PART: tl.constexpr, L: tl.constexpr):
    """The convolution's weights, and the inputs that earlier steps left for it."""
    channels, places = _part(head, PART, L)
    weights, earlier = (), ()
    for tap in tl.static_range(L.width):
        weights += (tl.load(conv + tap * L.channels + channels),)  # type: ignore[assignment]
        if tap < L.width - 1:
            kept = tl.load(history + tap * L.history + places, has_history, 0.0)
            earlier += (kept,)  # type: ignore[assignment]
    return weights, earlier


@triton.jit
def _convolve_token(taps, new, L: tl.constexpr):
    weights, earlier = taps
    total = new.to(tl.float32) * weights[L.width - 1].to(tl.float32)
    for tap in tl.static_range(L.width - 1):
        total += earlier[tap].to(tl.float32) * weights[tap].to(tl.float32)
    return _silu(total)


@triton.jit
def _shift_history(history, taps, new, head, PART: tl.constexpr, L: tl.constexpr):
    _channels, places = _part(head, PART, L)
    for tap in tl.static_range(L.width - 2):
        tl.store(history + tap * L.history + places, taps[1][tap + 1])
    tl.store(history + (L.width - 2) * L.history + places, new)


@triton.jit(do_not_specialize=["first_record"])
def _decode(
    out, qkvz, gates, conv, rates, dt_bias, norm, matrices, histories, blocks, decodes,
    x_stride, gate_stride, block_words, first_record, eps, L: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Every load comes before the first reduction, since none can move across its barrier."""
    head, row = tl.program_id(0), tl.program_id(1)
    real = tl.load(decodes + 4 * row) > 0
    source, target = tl.load(decodes + 4 * row + 1), tl.load(decodes + 4 * row + 2)
    record, resumes = first_record + head, real & (source >= 0)
    matrix, history = _locate(matrices, histories, blocks, source, record, block_words, L)
    saved, inputs = _locate(matrices, histories, blocks, target, record, block_words, L)
    columns = tl.arange(0, L.value_size)
    cells = tl.arange(0, L.key_size)[:, None] * L.value_size + columns[None, :]
    # An earlier step wrote the state, so it can load while the projection still runs.
    state = tl.load(matrix + cells, resumes, 0.0, eviction_policy="evict_first")
    q_taps = _load_taps(conv, history, resumes, head, 0, L)
    k_taps = _load_taps(conv, history, resumes, head, 1, L)
    v_taps = _load_taps(conv, history, resumes, head, 2, L)
    gain = tl.load(norm + columns).to(tl.float32)
    await_inputs(PDL)
    if not real:
        return
    x = qkvz + row * x_stride
    new_q, new_k = tl.load(x + _part(head, 0, L)[0]), tl.load(x + _part(head, 1, L)[0])
    new_v = tl.load(x + _part(head, 2, L)[0])
    z = tl.load(x + L.channels + head * L.value_size + columns).to(tl.float32)
    beta, decay = _gates(gates + row * gate_stride, rates, dt_bias, head, real, L)
    q, k = _convolve_token(q_taps, new_q, L), _convolve_token(k_taps, new_k, L)
    v, gain = _convolve_token(v_taps, new_v, L), gain * _silu(z)
    tl.debug_barrier()  # the record is usually updated in place
    _shift_history(inputs, q_taps, new_q, head, 0, L)
    _shift_history(inputs, k_taps, new_k, head, 1, L)
    _shift_history(inputs, v_taps, new_v, head, 2, L)

    k *= tl.rsqrt(tl.sum(k * k) + 1e-6)
    state *= tl.exp(decay)
    state += k[:, None] * (beta * (v - tl.sum(state * k[:, None], 0)))[None, :]
    tl.store(saved + cells, state, eviction_policy="evict_first")
    result = tl.sum(state * q[:, None], 0) * tl.rsqrt((tl.sum(q * q) + 1e-6) * L.key_size)
    result *= tl.rsqrt(tl.sum(result * result) / L.value_size + eps) * gain
    tl.store(out + (row * L.heads + head) * L.value_size + columns, result)


@triton.jit
def _convolve_part(
    mixed, x, stride, tokens, count, before, conv, state, head, PART: tl.constexpr, L: tl.constexpr
):  # fmt: skip
    """`x` is the chunk's first token, after `before` others of its sequence in this step."""
    channels, places = _part(head, PART, L)
    channels, places, real = channels[None, :], places[None, :], tokens < count
    total = tl.zeros((tokens.shape[0], channels.shape[1]), tl.float32)
    for tap in tl.static_range(L.width):
        rows = tokens + (tap + 1 - L.width)
        value = tl.load(x + rows * stride + channels, real & (rows + before >= 0), 0.0)
        total += value.to(tl.float32) * tl.load(conv + tap * L.channels + channels).to(tl.float32)
    matrices, histories, blocks, source, first_record, block_words = state
    if (source >= 0) & (before < L.width - 1):
        record = first_record + head
        history = _locate(matrices, histories, blocks, source, record, block_words, L)[1]
        for tap in tl.static_range(L.width - 1):
            kept = tokens + before + tap
            old = tl.load(history + kept * L.history + places, real & (kept < L.width - 1), 0.0)
            total += old.to(tl.float32) * tl.load(conv + tap * L.channels + channels).to(tl.float32)
    total = _silu(total)
    if PART < 2:
        total *= tl.rsqrt(
            (tl.sum(total * total, 1, keep_dims=True) + 1e-6) * (1 if PART else L.key_size)
        )
    tl.store(mixed + tokens * L.channels + channels, total)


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
    tokens = tl.program_id(2) * TOKENS + tl.arange(0, TOKENS)[:, None]
    # A key head's earlier inputs come from the record of its first value head.
    sharer = group % L.key_heads * (L.heads // L.key_heads)
    if group < L.key_heads:
        _convolve_part(own, x, x_stride, tokens, count, before, conv, state, sharer, 0, L)
    elif group < 2 * L.key_heads:
        _convolve_part(own, x, x_stride, tokens, count, before, conv, state, sharer, 1, L)
    else:
        head = group - 2 * L.key_heads
        _convolve_part(own, x, x_stride, tokens, count, before, conv, state, head, 2, L)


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
    return tl.load(mixed + rows[:, None] * L.channels + _part(head, PART, L)[0][None, :])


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
    beta, decay = _gates(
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
    channels, places = _part(head, PART, L)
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
    matrix, history = _locate(matrices, histories, blocks, source, record, block_words, L)
    tokens = tl.arange(0, L.chunk)[None, :]
    columns = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[:, None]
    cells = tl.arange(0, L.key_size)[None, :] * L.value_size + columns
    values = mixed + 2 * L.key_heads * L.key_size + head * L.value_size + columns
    square = tokens * L.chunk + tl.arange(0, L.chunk)[:, None]
    state = tl.load(matrix + cells, source >= 0, 0.0)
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
        saved, inputs = _locate(matrices, histories, blocks, target, record, block_words, L)
        tl.store(saved + cells, state)
        if tl.program_id(0) == 0:
            for part in tl.static_range(3):
                _save_history(
                    inputs, history, source >= 0, qkvz, x_stride, first_row, stop, head, part, L
                )


@triton.jit
def _normalize(out, qkvz, norm, chunks, x_stride, eps, L: tl.constexpr, PDL: tl.constexpr):
    await_inputs(PDL)
    head, entry = tl.program_id(0), chunks + 4 * tl.program_id(1)
    tokens, columns = tl.arange(0, L.chunk)[:, None], tl.arange(0, L.value_size)[None, :]
    rows, inside = tl.load(entry).to(tl.int64) + tokens, tokens < tl.load(entry + 1)
    at = out + (rows * L.heads + head) * L.value_size + columns
    x = tl.load(at, inside, 0.0).to(tl.float32)
    z = tl.load(qkvz + rows * x_stride + L.channels + head * L.value_size + columns, inside, 0.0)
    x *= tl.rsqrt(tl.sum(x * x, 1) / L.value_size + eps)[:, None] * tl.load(norm + columns)
    tl.store(at, x * _silu(z.to(tl.float32)), inside)


def deltanet(
    qkvz: Tensor,
    gates: Tensor,
    weights: DeltaNetWeights,
    cache: StateCache,
    metadata: StateMetadata,
) -> Tensor:
    layout, launch, heads = _layout(weights, cache), pdl_arguments(qkvz.device), weights.value_heads
    out = qkvz.new_empty(len(qkvz), heads * weights.value_size)
    parameters = weights.conv, weights.rates, weights.dt_bias
    state = cache.matrices, cache.histories, metadata.blocks
    x_stride, place = qkvz.stride(0), (cache.matrices.stride(0), cache.first_record)
    if len(metadata.decodes):
        _decode[heads, len(metadata.decodes)](
            out, qkvz, gates, *parameters, weights.norm, *state, metadata.decodes, x_stride,
            gates.stride(0), *place, weights.eps, layout, num_warps=_DECODE_WARPS, **launch,
        )  # fmt: skip
    if chunks := len(metadata.chunks):
        mixed = qkvz.new_empty(chunks, CHUNK_TOKENS, weights.conv.shape[1])
        solves, scores = qkvz.new_empty(2, chunks, heads, CHUNK_TOKENS, CHUNK_TOKENS)
        solved = solves, scores, qkvz.new_empty(chunks, heads, 2, CHUNK_TOKENS, dtype=torch.float32)
        columns, warps, stages = _prefill_config(qkvz, weights.value_size)
        _convolve[2 * weights.key_heads + heads, chunks, CHUNK_TOKENS // _CONVOLVED_TOKENS](
            mixed, qkvz, weights.conv, *state, metadata.chunks, x_stride, *place, layout,
            _CONVOLVED_TOKENS, **launch,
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
    return out


def _prefill_config(x: Tensor, value_size: int) -> tuple[int, int, int]:
    """The value columns of one scan program, the warps of a product, and its pipeline stages."""
    if x.itemsize > 2 or not gpus.has_tensor_cores(x.device):
        return 16, 16, 1
    return min(64, value_size), 4, 3 if gpus.shared_bytes(x.device) >= 200 << 10 else 1


def _layout(weights: DeltaNetWeights, cache: StateCache) -> _Layout:
    (width, channels), (_, per_block, record_words) = weights.conv.shape, cache.matrices.shape
    return _Layout(
        heads=weights.value_heads,
        key_heads=weights.key_heads,
        key_size=weights.key_size,
        value_size=weights.value_size,
        channels=channels,
        width=width,
        padded_width=triton.next_power_of_2(width),
        history=2 * weights.key_size + weights.value_size,
        per_block=per_block,
        record_words=record_words,
        per_word=4 // cache.histories.itemsize,
        solve_type=tl.float16 if cache.histories.itemsize == 2 else tl.float32,
    )
