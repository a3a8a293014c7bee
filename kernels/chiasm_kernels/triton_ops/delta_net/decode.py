"""DeltaNet's decode kernel, which reads and writes each state once."""

import triton
import triton.language as tl
from torch import Tensor

from chiasm_kernels.recurrent import DeltaNetWeights, StateCache, StateMetadata
from chiasm_kernels.triton_ops.delta_net.common import (
    head_part,
    layout_of,
    load_gates,
    locate_record,
    silu,
)
from chiasm_kernels.triton_ops.dependent_launch import await_inputs, pdl_arguments

_DECODE_WARPS = 4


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
def _convolve_token(taps, new, L: tl.constexpr):
    weights, earlier = taps
    total = new.to(tl.float32) * weights[L.width - 1].to(tl.float32)
    for tap in tl.static_range(L.width - 1):
        total += earlier[tap].to(tl.float32) * weights[tap].to(tl.float32)
    return silu(total)


@triton.jit
def _shift_history(history, taps, new, head, PART: tl.constexpr, L: tl.constexpr):
    _channels, places = head_part(head, PART, L)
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
    matrix, history = locate_record(matrices, histories, blocks, source, record, block_words, L)
    saved, inputs = locate_record(matrices, histories, blocks, target, record, block_words, L)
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
    new_q, new_k = tl.load(x + head_part(head, 0, L)[0]), tl.load(x + head_part(head, 1, L)[0])
    new_v = tl.load(x + head_part(head, 2, L)[0])
    z = tl.load(x + L.channels + head * L.value_size + columns).to(tl.float32)
    beta, decay = load_gates(gates + row * gate_stride, rates, dt_bias, head, real, L)
    q, k = _convolve_token(q_taps, new_q, L), _convolve_token(k_taps, new_k, L)
    v, gain = _convolve_token(v_taps, new_v, L), gain * silu(z)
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


def decode(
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
    parameters = weights.conv, weights.rates, weights.dt_bias
    _decode[heads, len(metadata.decodes)](
        out, qkvz, gates, *parameters, weights.norm, *state, metadata.decodes, x_stride,
        gates.stride(0), *place, weights.eps, layout, num_warps=_DECODE_WARPS, **launch,
    )  # fmt: skip
