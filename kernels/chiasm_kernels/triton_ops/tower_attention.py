"""Attention within each tile of the vision tower.

A class token makes 1,024 patches 1,025 tokens, for which cuDNN pays a whole block of keys. Here it
only starts the running softmax.
"""

import math

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from chiasm_kernels import reference
from chiasm_kernels.triton_ops.devices import hopper_multiprocessors

_QUERIES = 64


@triton.jit
def _attend_in_tile(
    out, queries, keys, values, key_blocks, value_blocks, scale,
    TOKENS: tl.constexpr, HEADS: tl.constexpr, SIZE: tl.constexpr, STRIDE: tl.constexpr,
    QUERIES: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    first_row, column = tl.program_id(2) * TOKENS, tl.program_id(1) * SIZE
    tokens = tl.program_id(0) * QUERIES + tl.arange(0, QUERIES)[:, None]
    channels = column + tl.arange(0, SIZE)[None, :]
    q = tl.load(queries + (first_row + tokens) * STRIDE + channels, tokens < TOKENS, 0.0)
    first_key = tl.load(keys + first_row * STRIDE + channels).to(tl.float32)
    first_value = tl.load(values + first_row * STRIDE + channels).to(tl.float32)
    peak = tl.sum(q.to(tl.float32) * first_key, 1) * scale
    mass = tl.full((QUERIES,), 1.0, tl.float32)
    total = tl.broadcast_to(first_value, (QUERIES, SIZE))
    for start in range(1, TOKENS, KEYS):
        scores = tl.dot(q, key_blocks.load([first_row + start, column]).T)
        new_peak = tl.maximum(peak, tl.max(scores, 1) * scale)
        weights, fade = tl.exp2(scores * scale - new_peak[:, None]), tl.exp2(peak - new_peak)
        mass = mass * fade + tl.sum(weights, 1)
        v = value_blocks.load([first_row + start, column])
        total = tl.dot(weights.to(v.dtype), v, total * fade[:, None])
        peak = new_peak
    target = out + (first_row + tokens) * (HEADS * SIZE) + channels
    tl.store(target, total / mass[:, None], tokens < TOKENS)


def tile_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """cuDNN keeps wider heads, other cards, and tiles that have no class token."""
    _, tokens, _, size = q.shape
    fits = size == 64 and q.itemsize == 2 and tokens > 1 and tokens % 64 == 1
    if fits and q.stride() == k.stride() == v.stride() and hopper_multiprocessors(q.device):
        return attend_after_class_token(q, k, v)
    return reference.tile_attention(q, k, v)


def attend_after_class_token(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    tiles, tokens, heads, size = q.shape
    keys = 128 if tokens % 128 == 1 else 64
    out = q.new_empty(tiles * tokens, heads * size)
    blocks = [TensorDescriptor.from_tensor(x.view(out.shape), [keys, size]) for x in (k, v)]
    _attend_in_tile[triton.cdiv(tokens, _QUERIES), heads, tiles](
        out, q, k, v, *blocks, math.log2(math.e) / math.sqrt(size),
        tokens, heads, size, q.stride(1), _QUERIES, keys, num_stages=2,
    )  # fmt: skip
    return out
