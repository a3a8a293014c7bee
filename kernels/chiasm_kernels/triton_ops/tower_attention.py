"""Bidirectional attention in the vision tower: over tiles of one size, or segments of any."""

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from chiasm_kernels import gpus, reference
from chiasm_kernels.attention_metadata import VARLEN_BLOCK_TOKENS
from chiasm_kernels.triton_ops.dependent_launch import await_inputs, pdl_arguments
from chiasm_kernels.triton_ops.hopper.varlen import fits_hopper_varlen, hopper_varlen
from chiasm_kernels.triton_ops.softmax import may_keep_peak, outgrown, softmax_scale, weigh

_QUERIES = _KEYS = 64


@triton.jit
def _fold_tile(
    q, peak, key_blocks, value_blocks, first_row, stop, column, scale,
    KEYS: tl.constexpr, FOLLOW: tl.constexpr,
):  # fmt: skip
    total, mass = tl.zeros(q.shape, tl.float32), tl.full(peak.shape, 1.0, tl.float32)
    for row in range(first_row + 1, stop, KEYS):
        scores = tl.dot(q, key_blocks.load([row, column]).T)
        weights, fade, mass, peak = weigh(scores, scale, mass, peak, FOLLOW)
        v = value_blocks.load([row, column])
        total = tl.dot(weights.to(v.dtype), v, total * fade)
    return total, mass, peak


@triton.jit
def _attend_in_tile(
    out, queries, keys, values, key_blocks, value_blocks, scale,
    TOKENS: tl.constexpr, HEADS: tl.constexpr, SIZE: tl.constexpr, STRIDE: tl.constexpr,
    QUERIES: tl.constexpr, KEYS: tl.constexpr, KEEP_PEAK: tl.constexpr,
):  # fmt: skip
    """The class token only starts the running softmax. cuDNN would pay a block of keys for it."""
    first_row, column = tl.program_id(2) * TOKENS, tl.program_id(1) * SIZE
    tokens = tl.program_id(0) * QUERIES + tl.arange(0, QUERIES)[:, None]
    channels = column + tl.arange(0, SIZE)[None, :]
    q = tl.load(queries + (first_row + tokens) * STRIDE + channels, tokens < TOKENS, 0.0)
    first_key = tl.load(keys + first_row * STRIDE + channels).to(tl.float32)
    first_value = tl.load(values + first_row * STRIDE + channels).to(tl.float32)
    first_score = tl.sum(q.to(tl.float32) * first_key, 1) * scale
    rest = key_blocks, value_blocks, first_row, first_row + TOKENS, column, scale
    total, mass, peak = _fold_tile(q, first_score, *rest, KEYS, not KEEP_PEAK)
    if KEEP_PEAK and outgrown(mass):
        total, mass, peak = _fold_tile(q, first_score, *rest, KEYS, True)
    # Added last, since ptxas serialises the products of a sum that starts from a broadcast.
    total += tl.exp2(first_score - peak)[:, None] * first_value
    target = out + (first_row + tokens) * (HEADS * SIZE) + channels
    tl.store(target, total / mass[:, None], tokens < TOKENS)


def tile_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Wider heads, other GPUs and tiles without a class token go to cuDNN."""
    _, tokens, _, size = q.shape
    fits = size == 64 and q.itemsize == 2 and tokens > 1 and tokens % 64 == 1
    if fits and q.stride() == k.stride() == v.stride() and gpus.is_hopper(q.device):
        return attend_after_class_token(q, k, v)
    return reference.tile_attention(q, k, v)


def attend_after_class_token(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    tiles, tokens, heads, size = q.shape
    out = q.new_empty(tiles * tokens, heads * size)
    blocks = [TensorDescriptor.from_tensor(x.view(out.shape), [_KEYS, size]) for x in (k, v)]
    _attend_in_tile[triton.cdiv(tokens, _QUERIES), heads, tiles](
        out, q, k, v, *blocks, softmax_scale(size),
        tokens, heads, size, q.stride(1), _QUERIES, _KEYS, may_keep_peak(q), num_stages=3,
    )  # fmt: skip
    return out


@triton.jit
def _load_rows(start, first: tl.constexpr, WIDTH: tl.constexpr, SIZE: tl.constexpr, inside):
    """WIDTH channels from `first`, of the rows that begin at `start` [n, 1]."""
    channels = first + tl.arange(0, WIDTH)[None, :]
    if first + WIDTH > SIZE:
        inside = channels < SIZE if inside is None else inside & (channels < SIZE)
    return tl.load(start + channels) if inside is None else tl.load(start + channels, inside, 0.0)


@triton.jit
def _fold_keys(
    sums, queries, keys, values, stride, start, stop, scale, SIZE: tl.constexpr,
    MAIN: tl.constexpr, REST: tl.constexpr, KEYS: tl.constexpr, MASKED: tl.constexpr,
):  # fmt: skip
    """Adds keys start..stop to the running softmax. None past `stop` is read: it is another's."""
    total, total_rest, mass, peak = sums
    q, q_rest = queries
    # A loop even where it turns once at most. Under an `if`, the operands would reuse one address
    # in shared memory, and ptxas 12.8 would then give a product a stale descriptor.
    for first in range(start, stop, KEYS):
        rows = first + tl.arange(0, KEYS)
        at, inside = rows[:, None] * stride, (rows < stop)[:, None] if MASKED else None
        k = _load_rows(keys + at, 0, MAIN, SIZE, inside)
        scores = tl.dot(q, k.T, input_precision="ieee")
        if REST > 0:
            k_rest = _load_rows(keys + at, MAIN, REST, SIZE, inside)
            scores = tl.dot(q_rest, k_rest.T, scores, input_precision="ieee")
        if MASKED:
            scores = tl.where((rows < stop)[None, :], scores, -float("inf"))
        weights, fade, mass, peak = weigh(scores, scale, mass, peak, True)
        v = _load_rows(values + at, 0, MAIN, SIZE, inside)
        total = tl.dot(weights.to(q.dtype), v, total * fade, input_precision="ieee")
        if REST > 0:
            v_rest = _load_rows(values + at, MAIN, REST, SIZE, inside)
            total_rest = tl.dot(
                weights.to(q.dtype), v_rest, total_rest * fade, input_precision="ieee"
            )
    return total, total_rest, mass, peak


@triton.jit
def _varlen(
    out, queries, keys, values, table, stride, scale,
    HEADS: tl.constexpr, SIZE: tl.constexpr, MAIN: tl.constexpr, REST: tl.constexpr,
    QUERIES: tl.constexpr, KEYS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Heads of 72 or 80 are multiplied as 64 + 16 channels, which wastes less than 128."""
    await_inputs(PDL)
    entry, column = table + 4 * tl.program_id(0), tl.program_id(1) * SIZE
    tokens = tl.program_id(2) * QUERIES + tl.arange(0, QUERIES)[:, None]
    count = tl.load(entry + 1)
    if count <= tl.program_id(2) * QUERIES:
        return
    rows, inside = tl.load(entry) + tokens, tokens < count
    start, stop = tl.load(entry + 2), tl.load(entry + 3)
    q = _load_rows(queries + rows * stride + column, 0, MAIN, SIZE, inside)
    total = tl.zeros((QUERIES, MAIN), tl.float32)
    q_rest, total_rest = q, tl.zeros((QUERIES, 1), tl.float32)
    if REST > 0:
        q_rest = _load_rows(queries + rows * stride + column, MAIN, REST, SIZE, inside)
        total_rest = tl.zeros((QUERIES, REST), tl.float32)
    mass, peak = tl.zeros((QUERIES,), tl.float32), tl.full((QUERIES,), -float("inf"), tl.float32)
    # The last block, whole or not, goes first.
    last = start + (stop - start - 1) // KEYS * KEYS
    sums = total, total_rest, mass, peak
    inputs = (q, q_rest), keys + column, values + column, stride
    sums = _fold_keys(sums, *inputs, last, stop, scale, SIZE, MAIN, REST, KEYS, True)
    total, total_rest, mass, peak = _fold_keys(
        sums, *inputs, start, last, scale, SIZE, MAIN, REST, KEYS, False
    )
    target, channels = out + rows * (HEADS * SIZE) + column, tl.arange(0, MAIN)[None, :]
    tl.store(target + channels, total / mass[:, None], inside & (channels < SIZE))
    if REST > 0:
        others = MAIN + tl.arange(0, REST)[None, :]
        tl.store(target + others, total_rest / mass[:, None], inside & (others < SIZE))


def varlen_attention(q: Tensor, k: Tensor, v: Tensor, table: Tensor) -> Tensor:
    (tokens, heads, size), stride = q.shape, q.stride(0)
    assert q.stride() == k.stride() == v.stride() and len(k) * stride < 1 << 31
    out = q.new_zeros(tokens, heads * size)
    if fits_hopper_varlen(q):
        hopper_varlen(out, q, k, v, table)
        return out
    main = max(16, 1 << size.bit_length() - 1)
    rest = max(16, triton.next_power_of_2(size - main)) if size > main else 0
    has_products = q.itemsize == 2 and gpus.has_tensor_cores(q.device)
    queries, keys, stages = (128, 64, 3) if has_products else (16, 16, 1)
    _varlen[len(table), heads, triton.cdiv(VARLEN_BLOCK_TOKENS, queries)](
        out, q, k, v, table, stride, softmax_scale(size), heads, size, main, rest, queries, keys,
        num_stages=stages, **pdl_arguments(q.device),
    )  # fmt: skip
    return out
