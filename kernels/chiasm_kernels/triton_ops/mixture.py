"""A mixture of experts: route, group tokens by expert, two grouped products, a weighted sum.

Nothing here reads a result on the host or uses atomics, so it fits a CUDA graph and is repeatable.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from chiasm_kernels.experts import ExpertWeights
from chiasm_kernels.triton_ops.dependent_launch import await_inputs, pdl_arguments
from chiasm_kernels.triton_ops.matmul import Routes, matmul

# Up to this many pairs of a token and an expert seldom share the expert, so they are not grouped.
_MOST_UNGROUPED_PAIRS = 16


@triton.jit
def _route(
    chosen, shares, logits, stride, slots,
    TOTAL: tl.constexpr, PADDED: tl.constexpr, FIRST: tl.constexpr, HELD: tl.constexpr,
    CHOICES: tl.constexpr, PADDED_CHOICES: tl.constexpr, NORMALIZE: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    await_inputs(PDL)
    token, every, places = tl.program_id(0), tl.arange(0, PADDED), tl.arange(0, PADDED_CHOICES)
    x = tl.load(logits + token * stride + every, every < TOTAL, 0.0)
    # A token of NaN must still choose distinct experts. Its residual carries the fault on.
    x = tl.where(every < TOTAL, tl.where(tl.abs(x) < 1e30, x, 0.0), -float("inf"))
    peak = tl.max(x)
    mass = tl.sum(tl.exp(x - peak))
    ids, weights = tl.zeros((PADDED_CHOICES,), tl.int32), tl.zeros((PADDED_CHOICES,), tl.float32)
    for place in tl.static_range(CHOICES):
        best, expert = tl.max(x, 0, return_indices=True)
        ids = tl.where(places == place, expert - FIRST, ids)
        weights = tl.where(places == place, tl.exp(best - peak), weights)
        x = tl.where(every == expert, -float("inf"), x)
    if NORMALIZE:
        mass = tl.sum(weights)
    held = (ids >= 0) & (ids < HELD)
    if slots is not None:
        held &= tl.load(slots + token) >= 0
    tl.store(chosen + token * CHOICES + places, tl.where(held, ids, -1), places < CHOICES)
    tl.store(shares + token * CHOICES + places, weights / mass, places < CHOICES)


@triton.jit(do_not_specialize=["tokens"])
def _group(
    pairs, counts, chosen, tokens, CHOICES: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr
):
    """Each program lists the pairs of one expert."""
    await_inputs(PDL)
    expert, count = tl.program_id(0), 0
    for start in range(0, tokens * CHOICES, BLOCK):
        index = start + tl.arange(0, BLOCK)
        own = tl.load(chosen + index, index < tokens * CHOICES, -1) == expert
        tl.store(pairs + expert * tokens + count + tl.cumsum(own.to(tl.int32), 0) - 1, index, own)
        count += tl.sum(own.to(tl.int32))
    tl.store(counts + expert, count)


@triton.jit
def _combine(
    out, results, chosen, shares, shared, logits, stride,
    TOTAL: tl.constexpr, CHOICES: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    await_inputs(PDL)
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside, total = columns < WIDTH, tl.zeros((BLOCK,), tl.float32)
    for place in tl.static_range(CHOICES):
        pair = token * CHOICES + place
        result = tl.load(
            results + pair * WIDTH + columns, inside & (tl.load(chosen + pair) >= 0), 0.0
        )
        total += result * tl.load(shares + pair)
    if shared is not None:
        gate = tl.sigmoid(tl.load(logits + token * stride + TOTAL))
        total += gate * tl.load(shared + token * WIDTH + columns, inside)
    tl.store(out + token * WIDTH + columns, total, inside)


def experts(
    x: Tensor,
    logits: Tensor,
    weights: ExpertWeights,
    shared: Tensor | None = None,
    slots: Tensor | None = None,
    *,
    invariant: bool = False,
) -> Tensor:
    (tokens, width), choices, launch = x.shape, weights.per_token, pdl_arguments(x.device)
    chosen = x.new_empty(tokens, choices, dtype=torch.int32)
    shares = x.new_empty(tokens, choices, dtype=torch.float32)
    _route[(tokens,)](
        chosen, shares, logits, logits.stride(0), slots, weights.total,
        triton.next_power_of_2(weights.total), weights.first, weights.held, choices,
        triton.next_power_of_2(choices), weights.normalize, num_warps=1, **launch,
    )  # fmt: skip
    routes = Routes(chosen, None, None)
    if chosen.numel() > _MOST_UNGROUPED_PAIRS:
        routes = Routes(
            chosen, chosen.new_empty(weights.held, tokens), chosen.new_empty(weights.held)
        )
        _group[(weights.held,)](
            routes.pairs, routes.counts, chosen, tokens, choices, 2048, **launch
        )
    hidden = matmul(x, weights.gate_up, gated=True, routes=routes, invariant=invariant)
    results, out = (
        matmul(hidden, weights.down, routes=routes, invariant=invariant),
        torch.empty_like(x),
    )
    _combine[tokens, triton.cdiv(width, 1024)](
        out, results, chosen, shares, shared, logits, logits.stride(0), weights.total, choices,
        width, 1024, **launch,
    )  # fmt: skip
    return out
