"""Gated DeltaNet. `recurrent.py` describes the state and the tables.

A decode step reads and writes each state once, in one kernel. Prefill uses the chunked form of the
delta rule (Yang et al., 2024): `_prepare` solves every chunk in parallel as if it began from a zero
state, `_scan` carries the state from chunk to chunk, and `_normalize` finishes the output.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from chiasm_kernels import gpus
from chiasm_kernels.recurrent import CHUNK_TOKENS, DeltaNetWeights, StateCache, StateMetadata
from chiasm_kernels.triton_ops.dependent_launch import await_inputs, pdl_arguments

_DECODE_WARPS, _PREPARE_WARPS = 4, 4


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
    # Of the fp32 products that invert a chunk.
    precision: str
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
        key_head, within = head // (L.heads // L.key_heads), tl.arange(0, L.key_size)[None, :]
        first = (PART * L.key_heads + key_head) * L.key_size
    else:
        within = tl.arange(0, L.value_size)[None, :]
        first = 2 * L.key_heads * L.key_size + head * L.value_size
    return first + within, PART * L.key_size + within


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
def _convolve_token(x, conv, history, has_history, head, PART: tl.constexpr, L: tl.constexpr):
    """The activated result, and the window of inputs [taps, channels] that gave it."""
    channels, places = _part(head, PART, L)
    taps = tl.arange(0, L.padded_width)[:, None]
    earlier = tl.load(history + taps * L.history + places, has_history & (taps < L.width - 1), 0.0)
    window = tl.where(taps == L.width - 1, tl.load(x + channels), earlier)
    weights = tl.load(conv + taps * L.channels + channels, taps < L.width, 0.0)
    return _silu(tl.sum(window.to(tl.float32) * weights.to(tl.float32), 0)), window


@triton.jit
def _save_window(history, window, head, PART: tl.constexpr, L: tl.constexpr):
    _channels, places = _part(head, PART, L)
    taps = tl.arange(0, L.padded_width)[:, None]
    tl.store(history + (taps - 1) * L.history + places, window, (taps > 0) & (taps < L.width))


@triton.jit(do_not_specialize=["first_record"])
def _decode(
    out, qkvz, gates, conv, rates, dt_bias, norm, matrices, histories, blocks, decodes,
    x_stride, gate_stride, block_words, first_record, eps, L: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    head, row = tl.program_id(0), tl.program_id(1)
    real, source = tl.load(decodes + 4 * row) > 0, tl.load(decodes + 4 * row + 1)
    record, resumes = first_record + head, real & (source >= 0)
    matrix, history = _locate(matrices, histories, blocks, source, record, block_words, L)
    columns = tl.arange(0, L.value_size)
    cells = tl.arange(0, L.key_size)[:, None] * L.value_size + columns[None, :]
    # An earlier step wrote the state, so it can load while the projection still runs.
    state = tl.load(matrix + cells, resumes, 0.0, eviction_policy="evict_first")
    await_inputs(PDL)
    if not real:
        return
    x = qkvz + row * x_stride
    q, q_window = _convolve_token(x, conv, history, resumes, head, 0, L)
    k, k_window = _convolve_token(x, conv, history, resumes, head, 1, L)
    v, v_window = _convolve_token(x, conv, history, resumes, head, 2, L)
    beta, decay = _gates(gates + row * gate_stride, rates, dt_bias, head, real, L)
    z = tl.load(x + L.channels + head * L.value_size + columns).to(tl.float32)
    q *= tl.rsqrt((tl.sum(q * q) + 1e-6) * L.key_size)
    k *= tl.rsqrt(tl.sum(k * k) + 1e-6)
    state *= tl.exp(decay)
    state += k[:, None] * (beta * (v - tl.sum(state * k[:, None], 0)))[None, :]
    result = tl.sum(state * q[:, None], 0)
    result *= tl.rsqrt(tl.sum(result * result) / L.value_size + eps) * tl.load(norm + columns)
    tl.store(out + (row * L.heads + head) * L.value_size + columns, result * _silu(z))

    target = tl.load(decodes + 4 * row + 2)
    matrix, history = _locate(matrices, histories, blocks, target, record, block_words, L)
    tl.debug_barrier()  # the record is usually updated in place
    tl.store(matrix + cells, state, eviction_policy="evict_first")
    _save_window(history, q_window, head, 0, L)
    _save_window(history, k_window, head, 1, L)
    _save_window(history, v_window, head, 2, L)


@triton.jit
def _convolve_chunk(
    x, stride, count, before, conv, history, has_history, head, PART: tl.constexpr, L: tl.constexpr
):  # fmt: skip
    """`x` is the chunk's first token, after `before` others of its sequence in this step."""
    channels, places = _part(head, PART, L)
    tokens = tl.arange(0, L.chunk)[:, None]
    total = tl.zeros((L.chunk, channels.shape[1]), tl.float32)
    for tap in tl.static_range(L.width):
        rows = tokens + (tap + 1 - L.width)
        value = tl.load(x + rows * stride + channels, (tokens < count) & (rows + before >= 0), 0.0)
        total += value.to(tl.float32) * tl.load(conv + tap * L.channels + channels).to(tl.float32)
    if has_history & (before < L.width - 1):
        for tap in tl.static_range(L.width - 1):
            kept = tokens + before + tap
            old = tl.load(
                history + kept * L.history + places, (tokens < count) & (kept < L.width - 1), 0.0
            )
            total += old.to(tl.float32) * tl.load(conv + tap * L.channels + channels).to(tl.float32)
    return _silu(total)


@triton.jit
def _invert(lower, L: tl.constexpr):
    """(I + lower)^-1 for a strictly lower triangle, by doubling the inverted diagonal blocks."""
    i, j = tl.arange(0, L.chunk)[:, None], tl.arange(0, L.chunk)[None, :]
    inverse = tl.where(i == j, 1.0, tl.where(i // 2 == j // 2, -lower, 0.0))
    for level in range(1, L.chunk_bits):
        joining = tl.where((i ^ j) >> level == 1, lower, 0.0)
        half = tl.dot(inverse, joining, input_precision=L.precision)
        inverse -= tl.dot(half, inverse, input_precision=L.precision)
    return inverse


@triton.jit
def _chunk_cells(index, WIDTH: tl.constexpr, L: tl.constexpr):
    """Where chunk and head number `index` has its [chunk, WIDTH] in a scratch tensor."""
    rows = index.to(tl.int64) * L.chunk + tl.arange(0, L.chunk)[:, None]
    return rows * WIDTH + tl.arange(0, WIDTH)[None, :]


@triton.jit(do_not_specialize=["first_record"])
def _prepare(
    queries, keys, reads, writes, scores, fades, qkvz, gates, conv, rates, dt_bias, matrices,
    histories, blocks, chunks, x_stride, gate_stride, block_words, first_record, L: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    """With S the state before the chunk, its updates are U = writes - reads @ S, its outputs
    queries @ S + scores @ U, and the state after it is fade * S + keys.T @ U.
    """
    await_inputs(PDL)
    head, entry = tl.program_id(0), chunks + 4 * tl.program_id(1)
    row, count = tl.load(entry).to(tl.int64), tl.load(entry + 1)
    if count == 0:
        return
    before, source, index = (
        tl.load(entry + 2),
        tl.load(entry + 3),
        tl.program_id(1) * L.heads + head,
    )
    _matrix, history = _locate(
        matrices, histories, blocks, source, first_record + head, block_words, L
    )
    x, tokens = qkvz + row * x_stride, tl.arange(0, L.chunk)
    dtype: tl.constexpr = qkvz.dtype.element_ty
    beta, decay = _gates(
        gates + (row + tokens) * gate_stride, rates, dt_bias, head, tokens < count, L
    )
    since_start, whole = tl.cumsum(decay, 0), tl.sum(decay)
    tl.store(fades + index, tl.exp(whole))
    i, j = tokens[:, None], tokens[None, :]
    between = tl.exp(tl.minimum(since_start[:, None] - since_start[None, :], 0.0))
    key_cells = _chunk_cells(index, L.key_size, L)

    k = _convolve_chunk(x, x_stride, count, before, conv, history, source >= 0, head, 1, L)
    k *= tl.rsqrt(tl.sum(k * k, 1) + 1e-6)[:, None]
    tl.store(keys + key_cells, k * tl.exp(tl.minimum(whole - since_start, 0.0))[:, None])
    k = k.to(dtype)
    q = _convolve_chunk(x, x_stride, count, before, conv, history, source >= 0, head, 0, L)
    q *= tl.rsqrt((tl.sum(q * q, 1) + 1e-6) * L.key_size)[:, None]
    tl.store(queries + key_cells, q * tl.exp(since_start)[:, None])
    own = tl.dot(q.to(dtype), k.T, input_precision="ieee") * between
    tl.store(scores + _chunk_cells(index, L.chunk, L), tl.where(i >= j, own, 0.0))

    overlaps = tl.dot(k, k.T, input_precision="ieee") * between * beta[:, None]
    solve = _invert(tl.where(i > j, overlaps, 0.0), L) * beta[None, :]
    faded = (solve * tl.exp(since_start)[None, :]).to(dtype)
    tl.store(reads + key_cells, tl.dot(faded, k, input_precision="ieee"))
    v = _convolve_chunk(x, x_stride, count, before, conv, history, source >= 0, head, 2, L)
    written = tl.dot(solve.to(dtype), v.to(dtype), input_precision="ieee")
    tl.store(writes + _chunk_cells(index, L.value_size, L), written)


@triton.jit
def _save_history(
    target, history, has_history, qkvz, stride, first_row, stop, head, PART: tl.constexpr,
    L: tl.constexpr,
):  # fmt: skip
    """The last inputs before row `stop`. Those before the sequence's first row are in `history`."""
    channels, places = _part(head, PART, L)
    taps = tl.arange(0, L.padded_width)[:, None]
    rows, real = stop - (L.width - 1) + taps, taps < L.width - 1
    new = tl.load(qkvz + rows.to(tl.int64) * stride + channels, real & (rows >= first_row), 0.0)
    kept = rows - first_row + (L.width - 1)
    old = tl.load(history + kept * L.history + places, real & has_history & (rows < first_row), 0.0)
    tl.debug_barrier()
    tl.store(target + taps * L.history + places, tl.where(rows >= first_row, new, old), real)


@triton.jit(do_not_specialize=["first_record"])
def _scan(
    out, queries, keys, reads, writes, scores, fades, qkvz, matrices, histories, blocks, sequences,
    segments, x_stride, block_words, first_record, L: tl.constexpr, COLUMNS: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    """One sequence, one head, and COLUMNS of its values, which evolve independently."""
    await_inputs(PDL)
    head, entry = tl.program_id(1), sequences + 4 * tl.program_id(2)
    first_segment, end, source = tl.load(entry), tl.load(entry + 1), tl.load(entry + 2)
    if end == 0:
        return
    record = first_record + head
    dtype: tl.constexpr = out.dtype.element_ty
    matrix, history = _locate(matrices, histories, blocks, source, record, block_words, L)
    tokens = tl.arange(0, L.chunk)[:, None]
    columns = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    cells = tl.arange(0, L.key_size)[:, None] * L.value_size + columns
    state = tl.load(matrix + cells, source >= 0, 0.0)
    first_row = tl.load(segments + 4 * first_segment + 1)
    for segment in range(first_segment, end):
        first_chunk, start = tl.load(segments + 4 * segment), tl.load(segments + 4 * segment + 1)
        stop, target = tl.load(segments + 4 * segment + 2), tl.load(segments + 4 * segment + 3)
        for chunk in range(tl.cdiv(stop - start, L.chunk)):
            index = (first_chunk + chunk) * L.heads + head
            key_cells, rounded = _chunk_cells(index, L.key_size, L), state.to(dtype)
            updates = tl.load(
                writes + (index.to(tl.int64) * L.chunk + tokens) * L.value_size + columns
            )
            updates = (
                updates - tl.dot(tl.load(reads + key_cells), rounded, input_precision="ieee")
            ).to(dtype)
            state *= tl.load(fades + index)
            state = tl.dot(tl.load(keys + key_cells).T, updates, state, input_precision="ieee")
            result = tl.dot(tl.load(queries + key_cells), rounded, input_precision="ieee")
            own = tl.load(scores + _chunk_cells(index, L.chunk, L))
            result = tl.dot(own, updates, result, input_precision="ieee")
            rows = (start + chunk * L.chunk + tokens).to(tl.int64)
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
        widths = [weights.key_size] * 3 + [weights.value_size, CHUNK_TOKENS]
        scratch = [qkvz.new_empty(chunks, heads, CHUNK_TOKENS, width) for width in widths]
        scratch.append(qkvz.new_empty(chunks, heads, dtype=torch.float32))
        _prepare[heads, chunks](
            *scratch, qkvz, gates, *parameters, *state, metadata.chunks, x_stride, gates.stride(0),
            *place, layout, num_warps=_PREPARE_WARPS if qkvz.itemsize == 2 else 16,
            num_stages=1, **launch,
        )  # fmt: skip
        columns, warps, stages = _scan_config(qkvz, weights.value_size)
        _scan[weights.value_size // columns, heads, len(metadata.sequences)](
            out, *scratch, qkvz, *state, metadata.sequences, metadata.segments, x_stride, *place,
            layout, columns, num_warps=warps, num_stages=stages, **launch,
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


def _scan_config(x: Tensor, value_size: int) -> tuple[int, int, int]:
    """A program's value columns, its warps, and its pipeline stages."""
    if x.itemsize > 2 or not gpus.has_tensor_cores(x.device):
        return 16, 8, 1
    return min(32, value_size), 4, 2 if gpus.shared_bytes(x.device) >= 160 << 10 else 1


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
        precision="tf32" if cache.histories.itemsize == 2 else "ieee",
    )
