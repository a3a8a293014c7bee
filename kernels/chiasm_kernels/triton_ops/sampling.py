"""Sampling without a sort: top-k by bisection, and top-p by rejection."""

import torch
import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def _weigh_above(row, level, peak, inverse_temperature, VOCAB: tl.constexpr, BLOCK: tl.constexpr):
    """The unnormalised probability of the logits above `level`, and the nearest on each side."""
    total = tl.zeros((BLOCK,), tl.float32)
    above = tl.full((BLOCK,), float("inf"), tl.float32)
    below = tl.full((BLOCK,), -float("inf"), tl.float32)
    for start in range(0, VOCAB, BLOCK):
        ids = start + tl.arange(0, BLOCK)
        x = tl.load(row + ids, ids < VOCAB, -float("inf"))
        kept = x > level
        total += tl.where(kept, tl.exp((tl.where(kept, x, peak) - peak) * inverse_temperature), 0.0)
        above = tl.minimum(above, tl.where(kept, x, float("inf")))
        below = tl.maximum(below, tl.where(kept, -float("inf"), x))
    return tl.sum(total), tl.min(above), tl.max(below)


@triton.jit
def _kth_largest(row, k, low, peak, VOCAB: tl.constexpr, BLOCK: tl.constexpr):
    """Bisects. Both bounds move onto values of the row, so each pass rules out at least one."""
    high = peak
    while low < high:
        middle = 0.5 * low + 0.5 * high
        middle = tl.where((low < middle) & (middle < high), middle, low)
        count, above, below = _weigh_above(row, middle, peak, 0.0, VOCAB, BLOCK)
        low = tl.where(count >= k, above, low)
        high = tl.where(count >= k, high, below)
    return low


@triton.jit
def _mix(bits):
    bits = (bits ^ (bits >> 16)) * 0x85EBCA6B
    bits = (bits ^ (bits >> 13)) * 0xC2B2AE35
    return bits ^ (bits >> 16)


@triton.jit
def _gumbel(ids, low_key, high_key):
    bits = _mix(_mix(ids.to(tl.uint32) ^ low_key) ^ high_key)
    uniform = tl.minimum((bits.to(tl.float32) + 0.5) * 2.0**-32, 1.0 - 2.0**-24)
    # The smallest uniforms give the largest noise, and 1 - u would lose their digits.
    series = uniform * (1.0 + uniform * (0.5 + uniform / 3.0))
    return -tl.log(tl.where(uniform < 0.01, series, -tl.log(1.0 - uniform)))


@triton.jit
def _first_best(best, best_ids, VOCAB: tl.constexpr):
    return tl.min(tl.where(best == tl.max(best), best_ids, VOCAB))


@triton.jit
def _gumbel_max(
    row, cut, peak, inverse_temperature, min_p, key, VOCAB: tl.constexpr, BLOCK: tl.constexpr
):
    """A token from those of at least `cut`, and their mass."""
    low_key = tl.load(key).to(tl.uint32, bitcast=True)
    high_key = tl.load(key + 1).to(tl.uint32, bitcast=True)
    best, best_ids = tl.full((BLOCK,), -float("inf"), tl.float32), tl.zeros((BLOCK,), tl.int32)
    mass = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, VOCAB, BLOCK):
        ids = start + tl.arange(0, BLOCK)
        x = tl.load(row + ids, ids < VOCAB, -float("inf"))
        scaled = tl.where(x >= cut, (x - peak) * inverse_temperature, -float("inf"))
        weight = tl.exp(scaled)
        mass += weight
        x = tl.where(weight >= min_p, scaled + _gumbel(ids, low_key, high_key), -float("inf"))
        best_ids, best = tl.where(x > best, ids, best_ids), tl.where(x > best, x, best)
    return _first_best(best, best_ids, VOCAB), tl.sum(mass)


@triton.jit(do_not_specialize=["stride"])
def _sample(tokens, logits, stride, settings, keys, VOCAB: tl.constexpr, BLOCK: tl.constexpr):
    index = tl.program_id(0)
    row = logits + index.to(tl.int64) * stride
    best, best_ids = tl.full((BLOCK,), -float("inf"), tl.float32), tl.zeros((BLOCK,), tl.int32)
    lowest = tl.full((BLOCK,), float("inf"), tl.float32)
    for start in range(0, VOCAB, BLOCK):
        ids = start + tl.arange(0, BLOCK)
        x = tl.load(row + ids, ids < VOCAB, -float("inf"))
        # NaN and both infinities leave their mark as a lowest value of -inf.
        marked = tl.where(tl.abs(x) < float("inf"), x, -float("inf"))
        lowest = tl.where(ids < VOCAB, tl.minimum(lowest, marked), lowest)
        best_ids, best = tl.where(x > best, ids, best_ids), tl.where(x > best, x, best)
    peak, cut = tl.max(best), tl.min(lowest)
    token = tl.where(cut == -float("inf"), -1, _first_best(best, best_ids, VOCAB))

    temperature = tl.load(settings + 4 * index)
    if (temperature > 0) & (token >= 0):
        top_k, top_p = tl.load(settings + 4 * index + 1), tl.load(settings + 4 * index + 2)
        min_p, inverse_temperature = tl.load(settings + 4 * index + 3), 1.0 / temperature
        key = keys + 2 * index
        if (top_k > 0) & (top_k < VOCAB):
            cut = _kth_largest(row, top_k, cut, peak, VOCAB, BLOCK)
        token, mass = _gumbel_max(row, cut, peak, inverse_temperature, min_p, key, VOCAB, BLOCK)
        # The noise is fixed, so a winner that lies in the nucleus would have won among it alone.
        rejected = top_p < 1
        while rejected:
            candidate = tl.load(row + token)
            likelier, above, _below = _weigh_above(
                row, candidate, peak, inverse_temperature, VOCAB, BLOCK
            )
            rejected = (likelier >= top_p * mass) & (candidate < peak)
            if rejected:
                token, _mass = _gumbel_max(
                    row, above, peak, inverse_temperature, min_p, key, VOCAB, BLOCK
                )
    tl.store(tokens + index, token)


def sample(logits: Tensor, settings: Tensor, keys: Tensor) -> Tensor:
    assert logits.stride(1) == 1
    rows, vocab = logits.shape
    tokens = logits.new_empty(rows, dtype=torch.int32)
    block = min(8192, triton.next_power_of_2(vocab))
    _sample[(rows,)](
        tokens, logits, logits.stride(0), settings, keys, vocab, block,
        num_warps=max(1, block // 512),
    )  # fmt: skip
    return tokens
