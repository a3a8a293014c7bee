"""DeltaNet's decode kernel, which reads and writes each state once, however many tokens it takes.

Replayed, known and draft tokens all pass through one loop. So a token's result is the same bit for
bit, alone or among others.
"""

import triton
import triton.language as tl
from torch import Tensor

from chiasm_kernels.recurrent import LOGGED_GATES, DeltaNetWeights, StateCache, StateMetadata
from chiasm_kernels.triton_ops.delta_net.common import (
    activate_gates,
    head_part,
    layout_of,
    locate_record,
    silu,
)
from chiasm_kernels.triton_ops.dependent_launch import await_inputs, pdl_arguments

_DECODE_WARPS = 4
# Beside a prompt, the table is mostly padding. A program for each row would cost 20 µs a layer.
_MIXED_STEP_ROWS = 32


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
        total += earlier[tap].to(tl.float32) * weights[tap].to(tl.float32)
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
def _decode_row(
    row, out, qkvz, gates, conv, rates, dt_bias, norm, matrices, histories, blocks, decodes, drafts,
    x_stride, gate_stride, block_words, first_record, eps, L: tl.constexpr,
    LOGS_PER_BLOCK: tl.constexpr, LOG: tl.constexpr, ENTRY: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """A token is loaded while the one before it is computed: no load moves across a reduction."""
    head, at = tl.program_id(0), 4 * row
    first_row, known = tl.load(decodes + at), tl.load(decodes + at + 1)
    source, target = tl.load(decodes + at + 2), tl.load(decodes + at + 3)
    count, replayed = known + tl.load(drafts + at), tl.load(drafts + at + 1)
    log_table = tl.load(drafts + at + 2)
    record, resumes = first_record + head, source >= 0
    matrix, history = locate_record(matrices, histories, blocks, source, record, block_words, L)
    saved, inputs = locate_record(matrices, histories, blocks, target, record, block_words, L)
    block = tl.load(blocks + log_table + record // LOGS_PER_BLOCK, log_table >= 0, 0).to(tl.int64)
    log = histories + block * block_words * L.per_word + record % LOGS_PER_BLOCK * LOG
    columns = tl.arange(0, L.value_size)
    cells = tl.arange(0, L.key_size)[:, None] * L.value_size + columns[None, :]
    # An earlier step wrote the state, so it can load while the projection still runs.
    state = tl.load(matrix + cells, resumes, 0.0, eviction_policy="evict_first")
    q_weights, q_earlier = _load_taps(conv, history, resumes, head, 0, L)
    k_weights, k_earlier = _load_taps(conv, history, resumes, head, 1, L)
    v_weights, v_earlier = _load_taps(conv, history, resumes, head, 2, L)
    gain = tl.load(norm + columns).to(tl.float32)
    rate, bias = tl.load(rates + head), tl.load(dt_bias + head)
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

        k *= tl.rsqrt(tl.sum(k * k) + 1e-6)
        state *= tl.exp(decay)
        state += k[:, None] * (beta * (v - tl.sum(state * k[:, None], 0)))[None, :]
        if index == known - 1:
            tl.debug_barrier()  # the record and the log are updated in place
            tl.store(saved + cells, state, eviction_policy="evict_first")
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
            drafts, x_stride, gate_stride, block_words, first_record, eps, L, LOGS_PER_BLOCK, LOG,
            ENTRY, PDL,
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
