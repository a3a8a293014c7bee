"""Sampling without a sort: top-k by bisection, and top-p by rejection.

One pass over a row finds the largest logit of each *lane*: the ids that are a multiple of the block
size apart. Under top-k or a grammar, few lanes can hold the token, and only those are read again.

The helpers read the logits at `ids`, and at each further block of ids below `STOP`.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

# With more lanes than this left, every pass reads the whole row.
_FEW_LANES = 128
# A scaled logit this far below the largest cannot win, since the noise spans less than 26, and all
# such logits together weigh less than fp32 can add to 1.
_HOPELESS = tl.constexpr(32.0)
_MASK_BLOCK = 4096


@triton.jit
def _weigh_above(
    row, ids, level, peak, inverse_temperature, VOCAB: tl.constexpr, STOP: tl.constexpr
):  # fmt: skip
    """The unnormalised probability of the logits above `level`, and the nearest on each side."""
    total = tl.zeros(ids.shape, tl.float32)
    above = tl.full(ids.shape, float("inf"), tl.float32)
    below = tl.full(ids.shape, -float("inf"), tl.float32)
    for start in range(0, STOP, ids.shape[0]):
        x = tl.load(row + start + ids, start + ids < VOCAB, -float("inf"))
        kept = x > level
        total += tl.where(kept, tl.exp((tl.where(kept, x, peak) - peak) * inverse_temperature), 0.0)
        above = tl.minimum(above, tl.where(kept, x, float("inf")))
        below = tl.maximum(below, tl.where(kept, -float("inf"), x))
    return tl.sum(total), tl.min(above), tl.max(below)


@triton.jit
def _between(low, high):
    middle = 0.5 * low + 0.5 * high
    return tl.where((low < middle) & (middle < high), middle, low)


@triton.jit
def _kth_largest(row, ids, k, low, peak, VOCAB: tl.constexpr, STOP: tl.constexpr):
    """Or `low`, if that is more. Both bounds move onto values of the row, so bisection ends."""
    high = peak
    while low < high:
        count, above, below = _weigh_above(row, ids, _between(low, high), peak, 0.0, VOCAB, STOP)
        low = tl.where(count >= k, above, low)
        high = tl.where(count >= k, high, below)
    return low


@triton.jit
def _narrow(maxima, k, low, peak, FEW: tl.constexpr):
    """Raises `low` until few lanes reach it, but at least k, as the k largest logits then do."""
    high, lanes = peak, tl.sum((maxima >= low).to(tl.int32))
    while (lanes > FEW) & (k > 0) & (low < high):
        kept = maxima > _between(low, high)
        count = tl.sum(kept.to(tl.int32))
        if count >= k:
            low, lanes = tl.min(tl.where(kept, maxima, float("inf"))), count
        else:
            high = tl.max(tl.where(kept, -float("inf"), maxima))
    return low, lanes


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
    row, ids, cut, peak, inverse_temperature, min_p, key, VOCAB: tl.constexpr, STOP: tl.constexpr
):  # fmt: skip
    """A token from those of at least `cut`, and their mass."""
    low_key = tl.load(key).to(tl.uint32, bitcast=True)
    high_key = tl.load(key + 1).to(tl.uint32, bitcast=True)
    best, best_ids = tl.full(ids.shape, -float("inf"), tl.float32), tl.zeros(ids.shape, tl.int32)
    mass = tl.zeros(ids.shape, tl.float32)
    for start in range(0, STOP, ids.shape[0]):
        own = start + ids
        x = tl.load(row + own, own < VOCAB, -float("inf"))
        scaled = tl.where(x >= cut, (x - peak) * inverse_temperature, -float("inf"))
        weight = tl.exp(scaled)
        mass += weight
        x = tl.where(weight >= min_p, scaled + _gumbel(own, low_key, high_key), -float("inf"))
        best_ids, best = tl.where(x > best, own, best_ids), tl.where(x > best, x, best)
    return _first_best(best, best_ids, VOCAB), tl.sum(mass)


@triton.jit
def _choose(row, ids, cut, peak, settings, key, VOCAB: tl.constexpr, STOP: tl.constexpr):
    inverse_temperature, top_k = 1.0 / tl.load(settings), tl.load(settings + 1)
    top_p, min_p = tl.load(settings + 2), tl.load(settings + 3)
    if (top_k > 0) & (top_k < VOCAB):
        cut = _kth_largest(row, ids, top_k, cut, peak, VOCAB, STOP)
    token, mass = _gumbel_max(row, ids, cut, peak, inverse_temperature, min_p, key, VOCAB, STOP)
    # The noise is fixed, so a winner that lies in the nucleus would have won among it alone.
    rejected = top_p < 1
    while rejected:
        candidate = tl.load(row + token)
        likelier, above, _below = _weigh_above(
            row, ids, candidate, peak, inverse_temperature, VOCAB, STOP
        )
        rejected = (likelier >= top_p * mass) & (candidate < peak)
        if rejected:
            token, _mass = _gumbel_max(
                row, ids, above, peak, inverse_temperature, min_p, key, VOCAB, STOP
            )
    return token


@triton.jit(do_not_specialize=["stride"])
def _sample(
    tokens, scratch, logits, stride, settings, keys, VOCAB: tl.constexpr, BLOCK: tl.constexpr,
    FEW: tl.constexpr, LANE: tl.constexpr,
):  # fmt: skip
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

    settings, key = settings + 4 * index, keys + 2 * index
    if (tl.load(settings) > 0) & (token >= 0):
        cut = tl.maximum(cut, peak - _HOPELESS * tl.load(settings))
        cut, lanes = _narrow(best, tl.load(settings + 1), cut, peak, FEW)
        if lanes <= FEW:
            kept, chosen = best >= cut, scratch + index * FEW
            tl.store(chosen + tl.cumsum(kept.to(tl.int32), 0) - 1, tl.arange(0, BLOCK), kept)
            tl.debug_barrier()
            cells = tl.arange(0, FEW * LANE)
            few = tl.load(chosen + cells % FEW, cells % FEW < lanes, VOCAB) + cells // FEW * BLOCK
            token = _choose(row, few, cut, peak, settings, key, VOCAB, 1)
        else:
            token = _choose(row, tl.arange(0, BLOCK), cut, peak, settings, key, VOCAB, VOCAB)
    tl.store(tokens + index, token)


def sample(logits: Tensor, settings: Tensor, keys: Tensor) -> Tensor:
    assert logits.stride(1) == 1
    rows, vocab = logits.shape
    tokens, scratch = (logits.new_empty(rows * n, dtype=torch.int32) for n in (1, _FEW_LANES))
    block = min(8192, triton.next_power_of_2(vocab))
    lane = triton.next_power_of_2(triton.cdiv(vocab, block))
    _sample[(rows,)](
        tokens, scratch, logits, logits.stride(0), settings, keys, vocab, block, _FEW_LANES, lane,
        num_warps=max(1, block // 512),
    )  # fmt: skip
    return tokens


@triton.jit(do_not_specialize=["stride", "mask_stride"])
def _rule_out(
    logits, stride, rows, masks, mask_stride, term, VOCAB: tl.constexpr, BLOCK: tl.constexpr
):  # fmt: skip
    ids, index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), tl.program_id(1)
    words = tl.load(masks + index * mask_stride + ids // 32, ids < VOCAB, -1)
    at, banned = (
        logits + tl.load(rows + index).to(tl.int64) * stride + ids,
        (words >> ids % 32) & 1 == 0,
    )
    tl.store(at, tl.load(at, banned) + term, banned)


def rule_out(logits: Tensor, rows: Tensor, masks: Tensor, term: float) -> None:
    assert logits.stride(1) == masks.stride(1) == 1
    vocab = logits.shape[1]
    _rule_out[triton.cdiv(vocab, _MASK_BLOCK), len(rows)](
        logits,
        logits.stride(0),
        rows,
        masks,
        masks.stride(0),
        term,
        vocab,
        _MASK_BLOCK,
        num_warps=8,
    )
