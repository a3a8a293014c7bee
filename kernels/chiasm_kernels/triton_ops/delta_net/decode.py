"""DeltaNet's decode kernel, which reads each state once, however many tokens it takes.

Replayed, known and draft tokens all pass through one loop. So a token's result is the same bit for
bit, alone or among others. A single token's update is deferred if its record has room.
"""

import triton
import triton.language as tl
from torch import Tensor

from chiasm_kernels.recurrent import LOGGED_GATES, DeltaNetWeights, StateCache, StateMetadata
from chiasm_kernels.triton_ops.delta_net.common import (
    activate_gates,
    head_part,
    layout_of,
    locate_counts,
    locate_record,
    locate_update,
    silu,
)
from chiasm_kernels.triton_ops.dependent_launch import await_inputs, pdl_arguments

_DECODE_WARPS = 4
# Beside a prompt, the table is mostly padding. A program for each row would cost 20 µs a layer.
_MIXED_STEP_ROWS = 32
# Two programs fill a multiprocessor's registers, and memory would idle while both compute. So each
# prefetches the state of a later row: 115 µs in place of 128, for 128 rows on an H200.
_ROWS_AHEAD = tl.constexpr(4)


@triton.jit
def _load_taps(conv, history, has_history, head, PART: tl.constexpr, L: tl.constexpr):
    """The convolution's weights, and the inputs that earlier steps left for it."""
    channels, places = head_part(head, PART, L)
    weights, earlier = (), ()
    for tap in tl.static_range(L.width):
        weights += (tl.load(conv + tap * L.channels + channels),)  # type: ignore[assignment]
        if tap < L.width - 1:
            kept = tl.load(history + tap * L.history + places, has_history, 0.0)
            earlier += (kept,)  # type: ignore[assignment]
    return weights, earlier


@triton.jit
def _convolve_token(weights, earlier, new, L: tl.constexpr):
    """The result, and the inputs that the next token needs."""
    total, kept = new.to(tl.float32) * weights[L.width - 1].to(tl.float32), ()
    for tap in tl.static_range(L.width - 1):
        total = tl.fma(earlier[tap].to(tl.float32), weights[tap].to(tl.float32), total)
        if tap > 0:
            kept += (earlier[tap],)  # type: ignore[assignment]
    kept += (new,)  # type: ignore[assignment]
    return silu(total), kept


@triton.jit
def _save_history(history, earlier, head, PART: tl.constexpr, L: tl.constexpr):
    _channels, places = head_part(head, PART, L)
    for tap in tl.static_range(L.width - 1):
        tl.store(history + tap * L.history + places, earlier[tap])


@triton.jit
def _load_part(x, entry, logged, exists, head, PART: tl.constexpr, L: tl.constexpr):
    channels, places = head_part(head, PART, L)
    return tl.load(tl.where(logged, entry + places, x + channels), exists, 0.0)


@triton.jit
def _load_token(x, gates, entry, logged, exists, head, L: tl.constexpr):
    """A token's q, k, v, b, a and z: from its log `entry`, or else from its batch row."""
    z = x + L.channels + head * L.value_size + tl.arange(0, L.value_size)
    return (
        _load_part(x, entry, logged, exists, head, 0, L),
        _load_part(x, entry, logged, exists, head, 1, L),
        _load_part(x, entry, logged, exists, head, 2, L),
        tl.load(tl.where(logged, entry + L.history, gates + head), exists, 0.0),
        tl.load(tl.where(logged, entry + L.history + 1, gates + L.heads + head), exists, 0.0),
        tl.load(z, exists & (not logged), 0.0),
    )


@triton.jit
def _log_token(entry, token, head, L: tl.constexpr):
    for part in tl.static_range(3):
        tl.store(entry + head_part(head, part, L)[1], token[part])
    tl.store(entry + L.history, token[3])
    tl.store(entry + L.history + 1, token[4])


@triton.jit
def _source_of(decodes, row, table_rows):
    """Negative if the row is empty, or past the table's end."""
    known = tl.load(decodes + 4 * row + 1, row < table_rows, 0)
    return tl.where(known > 0, tl.load(decodes + 4 * row + 2, row < table_rows, 0), -1)


@triton.jit
def _prefetch(start, SIZE_BYTES: tl.constexpr):
    """Into the L2 cache, on Hopper and later. Both arguments must be multiples of 16 bytes."""
    tl.inline_asm_elementwise(
        """{
        .reg .pred first;
        .reg .b32 thread;
        mov.u32 thread, %tid.x;
        setp.eq.u32 first, thread, 0;
        @first cp.async.bulk.prefetch.L2.global [$1], $2;
        mov.u32 $0, 0;
        }""",
        "=r,l,r", [start, tl.cast(SIZE_BYTES, tl.int32)], tl.int32, is_pure=False, pack=1,
    )  # fmt: skip


@triton.jit
def _apply(state, key, change):
    """Fused explicitly, so that an update rounds alike whether or not it was deferred."""
    return tl.fma(key[:, None], change[None, :], state)


@triton.jit
def _load_state(matrix, cells, resumes, later, has_later, L: tl.constexpr, PDL: tl.constexpr):
    """The matrix after its deferred updates, and their count. No load waits for that count."""
    count, updates = tl.load(locate_counts(matrix, L), resumes, 0.0).to(tl.int32), ()
    for index in tl.static_range(L.deferred):
        key, change, fade = locate_update(matrix, index, L)
        key = tl.load(key + tl.arange(0, L.key_size), resumes)
        change = tl.load(change + tl.arange(0, L.value_size), resumes)
        updates += ((key, change, tl.load(fade, resumes)),)  # type: ignore[assignment]
    state = tl.load(matrix + cells, resumes, 0.0, eviction_policy="evict_first")
    if PDL and has_later:
        _prefetch(later, 4 * L.record_words)
    for index in tl.static_range(L.deferred):
        if index < count:
            state = _apply(state * updates[index][2], updates[index][0], updates[index][1])
    return state, count


@triton.jit
def _defer(matrix, index, key, change, fade, L: tl.constexpr):
    places = locate_update(matrix, index, L)
    tl.store(places[0] + tl.arange(0, L.key_size), key)
    tl.store(places[1] + tl.arange(0, L.value_size), change)
    tl.store(places[2], fade)


@triton.jit
def _decode_row(
    row, out, qkvz, gates, conv, rates, dt_bias, norm, matrices, histories, blocks, decodes, drafts,
    table_rows, x_stride, gate_stride, block_words, first_record, eps, L: tl.constexpr,
    LOGS_PER_BLOCK: tl.constexpr, LOG: tl.constexpr, ENTRY: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """A token is loaded while the one before it is computed: no load moves across a reduction."""
    head, at = tl.program_id(0), 4 * row
    first_row, known = tl.load(decodes + at), tl.load(decodes + at + 1)
    source, target = tl.load(decodes + at + 2), tl.load(decodes + at + 3)
    count, replayed = known + tl.load(drafts + at), tl.load(drafts + at + 1)
    log_table = tl.load(drafts + at + 2)
    later_source = _source_of(decodes, row + _ROWS_AHEAD, table_rows)
    record, resumes = first_record + head, source >= 0
    later = locate_record(matrices, histories, blocks, later_source, record, block_words, L)[0]
    matrix, history = locate_record(matrices, histories, blocks, source, record, block_words, L)
    saved, inputs = locate_record(matrices, histories, blocks, target, record, block_words, L)
    block = tl.load(blocks + log_table + record // LOGS_PER_BLOCK, log_table >= 0, 0).to(tl.int64)
    log = histories + block * block_words * L.per_word + record % LOGS_PER_BLOCK * LOG
    columns = tl.arange(0, L.value_size)
    cells = tl.arange(0, L.key_size)[:, None] * L.value_size + columns[None, :]
    q_weights, q_earlier = _load_taps(conv, history, resumes, head, 0, L)
    k_weights, k_earlier = _load_taps(conv, history, resumes, head, 1, L)
    v_weights, v_earlier = _load_taps(conv, history, resumes, head, 2, L)
    gain = tl.load(norm + columns).to(tl.float32)
    rate, bias = tl.load(rates + head), tl.load(dt_bias + head)
    # An earlier step wrote the state, so it can load while the projection still runs.
    state, deferred = _load_state(matrix, cells, resumes, later, later_source >= 0, L, PDL)
    defers = (source == target) & (replayed + known == 1) & (deferred < L.deferred)
    await_inputs(PDL)
    x, gates = qkvz + first_row * x_stride, gates + first_row * gate_stride
    token = _load_token(x, gates, log, replayed > 0, known > 0, head, L)
    for step in range(replayed + count):
        index = step - replayed  # among the batch rows
        following = _load_token(
            x + (index + 1) * x_stride, gates + (index + 1) * gate_stride,
            log + (step + 1) * ENTRY, index + 1 < 0, index + 1 < count, head, L,
        )  # fmt: skip
        q, q_earlier = _convolve_token(q_weights, q_earlier, token[0], L)
        k, k_earlier = _convolve_token(k_weights, k_earlier, token[1], L)
        v, v_earlier = _convolve_token(v_weights, v_earlier, token[2], L)
        beta, decay = activate_gates(token[3], token[4], rate, bias)

        fade = tl.exp(decay)
        # A plain product would be fused into the sum, which then differs from thread to thread.
        k *= tl.rsqrt(tl.sum(tl.fma(k, k, 1e-6 / L.key_size)))
        state *= fade
        change = beta * (v - tl.sum(state * k[:, None], 0))
        state = _apply(state, k, change)
        if index == known - 1:
            tl.debug_barrier()  # the record and the log are updated in place
            if defers:
                _defer(saved, deferred, k, change, fade, L)
            else:
                tl.store(saved + cells, state, eviction_policy="evict_first")
            tl.store(locate_counts(saved, L) + columns, tl.where(defers, deferred + 1.0, 0.0))
            _save_history(inputs, q_earlier, head, 0, L)
            _save_history(inputs, k_earlier, head, 1, L)
            _save_history(inputs, v_earlier, head, 2, L)
        if index >= known:
            _log_token(log + (index - known) * ENTRY, token, head, L)
        if index >= 0:
            result = tl.sum(state * q[:, None], 0) * tl.rsqrt((tl.sum(q * q) + 1e-6) * L.key_size)
            result *= tl.rsqrt(tl.sum(result * result) / L.value_size + eps)
            result *= gain * silu(token[5].to(tl.float32))
            tl.store(out + ((first_row + index) * L.heads + head) * L.value_size + columns, result)
        token = following


@triton.jit(do_not_specialize=["table_rows", "first_record"])
def _decode(
    out, qkvz, gates, conv, rates, dt_bias, norm, matrices, histories, blocks, decodes, drafts,
    table_rows, x_stride, gate_stride, block_words, first_record, eps, L: tl.constexpr,
    LOGS_PER_BLOCK: tl.constexpr, LOG: tl.constexpr, ENTRY: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """A program takes one row in each `num_programs`, until it meets an empty one."""
    row = tl.program_id(1)
    while tl.load(decodes + 4 * row + 1, row < table_rows, 0) > 0:
        _decode_row(
            row, out, qkvz, gates, conv, rates, dt_bias, norm, matrices, histories, blocks, decodes,
            drafts, table_rows, x_stride, gate_stride, block_words, first_record, eps, L,
            LOGS_PER_BLOCK, LOG, ENTRY, PDL,
        )  # fmt: skip
        row += tl.num_programs(1)
    await_inputs(PDL)


def decode(
    out: Tensor,
    qkvz: Tensor,
    gates: Tensor,
    weights: DeltaNetWeights,
    cache: StateCache,
    metadata: StateMetadata,
) -> None:
    entry = 2 * weights.key_size + weights.value_size + LOGGED_GATES
    rows = len(metadata.decodes)
    _decode[weights.value_heads, min(rows, _MIXED_STEP_ROWS) if len(metadata.chunks) else rows](
        out, qkvz, gates, weights.conv, weights.rates, weights.dt_bias, weights.norm,
        cache.matrices, cache.histories, metadata.blocks, metadata.decodes, metadata.drafts,
        rows, qkvz.stride(0), gates.stride(0), cache.matrices.stride(0), cache.first_record,
        weights.eps, layout_of(weights, cache), *cache.logs.shape[1:], entry,
        num_warps=_DECODE_WARPS, **pdl_arguments(qkvz.device),
    )  # fmt: skip
