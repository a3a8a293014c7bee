"""The loop over a sequence's cache blocks, which prefill and decode share."""

import triton
import triton.language as tl
from torch import Tensor

from chiasm_kernels import gpus
from chiasm_kernels.attention_metadata import BLOCK_TOKENS
from chiasm_kernels.triton_ops.fp8_bytes import widen
from chiasm_kernels.triton_ops.softmax import weigh


@triton.jit
def attend(
    total, mass, peak, q, last_visible, keys, values, key_blocks, value_blocks, table, kv_head,
    scale, block_stride, start, stop, SIZE: tl.constexpr, PADDED: tl.constexpr,
    BLOCK: tl.constexpr, KEYS: tl.constexpr, MASKED: tl.constexpr, FOLLOW: tl.constexpr,
    STAGES: tl.constexpr,
):  # fmt: skip
    """Folds positions start..stop into the running softmax. Unless MASKED, all are visible.

    `key_blocks` and `value_blocks` are TMA descriptors of the cache, or None.
    """
    tokens, channels = tl.arange(0, KEYS), tl.arange(0, PADDED)
    within = tokens[:, None] * SIZE + channels[None, :]
    for index in tl.range(start // KEYS, tl.cdiv(stop, KEYS), num_stages=STAGES):
        block, positions = tl.load(table + index // (BLOCK // KEYS)), index * KEYS + tokens
        first = kv_head * BLOCK + index % (BLOCK // KEYS) * KEYS
        at = block.to(tl.int64) * block_stride + first * SIZE
        if MASKED:
            inside = (positions < stop)[:, None] & (channels < SIZE)[None, :]
            k = tl.load(keys + at + within, inside, 0.0)
            v = tl.load(values + at + within, inside, 0.0)
        elif key_blocks is not None:
            k = key_blocks.load([block, first, 0]).reshape(KEYS, PADDED)
            v = value_blocks.load([block, first, 0]).reshape(KEYS, PADDED)
        elif PADDED != SIZE:
            k = tl.load(keys + at + within, (channels < SIZE)[None, :], 0.0)
            v = tl.load(values + at + within, (channels < SIZE)[None, :], 0.0)
        else:
            k, v = tl.load(keys + at + within), tl.load(values + at + within)
        k, v = widen(k, q.dtype), widen(v, q.dtype)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee")
        if MASKED:
            scores = tl.where(positions[None, :] <= last_visible[:, None], scores, -float("inf"))
        weights, fade, mass, peak = weigh(scores, scale, mass, peak, FOLLOW)
        total = tl.dot(weights.to(v.dtype), v, total * fade, input_precision="ieee")
    return total, mass, peak


def padded(size: int) -> int:
    """`tl.dot` takes powers of two, from 16."""
    return max(16, 1 << (size - 1).bit_length())


def block_side(q: Tensor) -> int:
    """Queries and keys in one product. Without tensor cores, a larger one would spill."""
    return BLOCK_TOKENS if q.itemsize == 2 and gpus.has_tensor_cores(q.device) else 16
