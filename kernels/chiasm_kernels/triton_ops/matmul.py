"""One matrix product for the cases that cuBLAS lacks: scaled FP8 groups, 4-bit groups, and experts.

Weights are the left factor, so that dequantised ones stay in registers and a few tokens still fill
the tensor cores' rows.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from chiasm_kernels import gpus
from chiasm_kernels.quantized import GROUP, Int4Weight, Weight
from chiasm_kernels.triton_ops.dependent_launch import await_inputs, pdl_arguments
from chiasm_kernels.triton_ops.fp8_bytes import loadable, widen


class Routes(NamedTuple):
    """Which expert multiplies each pair of a token and one of its choices."""

    # int32 [tokens, choices]: the expert's number on this rank, or -1.
    experts: Tensor
    # int32 [experts, tokens] and [experts]: each expert's pairs. Without, a pair goes alone.
    pairs: Tensor | None
    counts: Tensor | None


@triton.jit
def _load_depth(starts, columns, real, IN: tl.constexpr, DEPTH: tl.constexpr):
    """`real` masks a block's padding. Unmasked, it would make all programs queue for one row."""
    if IN % DEPTH != 0:
        real = columns < IN if real is None else real & (columns < IN)
    return tl.load(starts + columns) if real is None else tl.load(starts + columns, real, 0.0)


@triton.jit
def _int4_step(
    total, inputs, real, words, groups, start, IN: tl.constexpr, GROUP_SIZE: tl.constexpr
):
    """128 inputs, as `Int4Weight` lays them out: each nibble of 16 words makes one product."""
    levels = tl.load(words + start // 8 + tl.arange(0, 16)[None, :])
    for n in tl.static_range(8):
        if 16 * n % GROUP_SIZE == 0:
            group = tl.load(groups + (start + 16 * n) // GROUP_SIZE)
        x = _load_depth(inputs, start + 16 * n + tl.arange(0, 16)[:, None], real, IN, 128)
        weight = ((levels >> 4 * n & 15) - (group & 15)) * (group & -16).to(
            tl.float32, bitcast=True
        )
        total = tl.dot(weight.to(x.dtype), x, total, input_precision="ieee")
    return total


@triton.jit(do_not_specialize=["tokens"])
def _matmul(
    out, x, x_scales, weights, scales, bias, routes, counts, tokens,
    OUT: tl.constexpr, IN: tl.constexpr, GROUPS: tl.constexpr, INT4: tl.constexpr,
    GATED: tl.constexpr, EXPERTS: tl.constexpr, PADDED_EXPERTS: tl.constexpr, FAN_OUT: tl.constexpr,
    ROWS: tl.constexpr, TOKENS: tl.constexpr, DEPTH: tl.constexpr, STAGES: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    """ROWS of a matrix times TOKENS tokens or pairs. Result n reads row n // FAN_OUT of `x`."""
    await_inputs(PDL)
    EACH: tl.constexpr = 2 if GATED else 1
    members = tl.arange(0, TOKENS)
    # Neighbouring programs share whichever factor would not stay in the L2 cache.
    if routes is None:
        block, column, expert = tl.program_id(0), tl.program_id(1) * (ROWS // EACH), 0
        results = tl.minimum(block * TOKENS + members, tokens - 1)
        real = block * TOKENS + members < tokens
    else:
        block, column = tl.program_id(1), tl.program_id(0) * (ROWS // EACH)
        if counts is None:
            expert, results, real = tl.load(routes + block), block + 0 * members, members == 0
        else:
            every = tl.arange(0, PADDED_EXPERTS)
            blocks = tl.cdiv(tl.load(counts + every, every < EXPERTS, 0), TOKENS)
            earlier = tl.cumsum(blocks, 0) <= block
            expert = tl.sum(earlier.to(tl.int32))
            index = (block - tl.sum(tl.where(earlier, blocks, 0))) * TOKENS + members
            real = index < tl.load(counts + expert, expert < EXPERTS, 0)
            results = tl.load(routes + expert * tokens + index, real, 0)
        if (expert < 0) | (expert >= EXPERTS):
            return
    # A gate's row and its up projection's are neighbours in the block.
    places = tl.arange(0, ROWS)[:, None]
    rows = tl.minimum(column + places // EACH, OUT - 1) + places % EACH * OUT
    fp8_scales = rows + expert * (EACH * OUT * GROUPS)
    rows = rows.to(tl.int64) + expert * (EACH * OUT)
    inputs, depths = x + (results // FAN_OUT).to(tl.int64)[None, :] * IN, tl.arange(0, DEPTH)
    PADDED_IN: tl.constexpr = (IN + DEPTH - 1) // DEPTH * DEPTH
    total = tl.zeros((ROWS, TOKENS), tl.float32)
    # Only a loop that names its stages prefetches the scales too.
    for start in tl.range(0, IN, DEPTH, num_stages=STAGES):
        if INT4:
            words, groups = weights + rows * (PADDED_IN // 8), scales + rows * GROUPS
            total = _int4_step(
                total, inputs, real[None, :], words, groups, start, IN, PADDED_IN // GROUPS
            )
        else:
            values = _load_depth(inputs, start + depths[:, None], real[None, :], IN, DEPTH)
            weight = _load_depth(weights + rows * IN, start + depths[None, :], None, IN, DEPTH)
            weight = widen(weight, values.dtype)
            if GROUPS > 1 or x_scales is not None:
                group = start // DEPTH if GROUPS > 1 else 0
                scale = tl.load(scales + fp8_scales + group * (EACH * OUT))
                if x_scales is not None:
                    scale *= tl.load(x_scales + group * tokens + results)[None, :]
                    total += tl.dot(weight, values) * scale
                else:
                    total += tl.dot(weight, values, input_precision="ieee") * scale
            else:
                total = tl.dot(weight, values, total, input_precision="ieee")
    if GROUPS == 1 and not INT4 and x_scales is None:
        total *= tl.load(scales + rows)
    if bias is not None:
        total += tl.load(bias + rows)
    result = total.T
    if GATED:
        gate, up = tl.split(result.reshape(TOKENS, ROWS // 2, 2))
        result = gate * tl.sigmoid(gate) * up
    columns = column + tl.arange(0, ROWS // EACH)[None, :]
    target = out + results.to(tl.int64)[:, None] * OUT + columns
    tl.store(target, result, real[:, None] & (columns < OUT))


def matmul(
    x: Tensor,
    weight: Weight,
    bias: Tensor | None = None,
    *,
    gated: bool = False,
    x_scales: Tensor | None = None,
    routes: Routes | None = None,
    dtype: torch.dtype | None = None,
    invariant: bool = False,
) -> Tensor:
    """With `routes`, the result has a row for each pair, and `x` one for each token or pair.

    If `invariant`, every batch is multiplied by the same instruction of the tensor cores.
    """
    assert x.is_contiguous()
    values, scales = _operands(weight)
    height, experts = weight.shape[-2], weight.shape[0] if routes else 1
    tokens, results = (len(routes.experts), routes.experts.numel()) if routes else (len(x), len(x))
    out = x.new_empty(results, height // (1 + gated), dtype=dtype or x.dtype)
    rows, block_tokens, depth, warps, stages = _config(x, weight, results, experts, invariant)
    row_blocks, token_blocks = triton.cdiv(height, rows), triton.cdiv(results, block_tokens)
    table = counts = None
    if routes is None:
        grid = token_blocks, row_blocks
    elif routes.pairs is None:
        grid, table = (row_blocks, results), routes.experts
    else:
        grid = row_blocks, min(results, token_blocks + experts)
        table, counts = routes.pairs, routes.counts
    _matmul[grid](
        out, x, x_scales, values, scales, bias, table, counts, tokens, out.shape[1], x.shape[1],
        0 if scales is None else scales.shape[-1], isinstance(weight, Int4Weight), gated, experts,
        triton.next_power_of_2(experts), results // len(x), rows, block_tokens, depth, stages,
        num_warps=warps, num_stages=stages, **pdl_arguments(x.device),
    )  # fmt: skip
    return out


def _operands(weight: Weight) -> tuple[Tensor, Tensor | None]:
    if isinstance(weight, Tensor):
        return weight, None
    values, scales = weight.tensors
    return loadable(values), scales


def _config(
    x: Tensor, weight: Weight, results: int, experts: int, invariant: bool
) -> tuple[int, ...]:
    """A block's weight rows, tokens and inputs; then its warps and pipeline stages."""
    if x.itemsize > 2 or not gpus.has_tensor_cores(x.device):
        return 32, 16, 32 if isinstance(weight, Tensor) else GROUP, 4, 1
    is_plain, shared_bytes = isinstance(weight, Tensor), gpus.shared_bytes(x.device)
    # With room for twice an expert's mean share of the tokens, its weights are seldom read twice.
    room = -(-results // experts) * (2 if is_plain and experts > 1 else 1)
    tokens = min(max(triton.next_power_of_2(room), 16), 128)
    rows = 256 if is_plain and experts == 1 and tokens >= 64 and shared_bytes >= 160 << 10 else 128
    # A product that memory bounds needs enough programs to keep every multiprocessor loading.
    blocks = max(min(results, experts), triton.cdiv(results, tokens))
    waves = blocks * weight.shape[-2] / gpus.multiprocessors(x.device)
    while rows > (64 if invariant else 32) and waves / rows < (2 if rows > 64 else 0.9):
        rows //= 2
    depth = 64 if is_plain and tokens >= (64 if experts == 1 else 32) else GROUP
    stage_bytes = depth * (tokens * x.itemsize + rows * (2 if is_plain else 1))
    stages = 6 if rows <= 64 else 4 if depth == 64 and rows * tokens <= 8192 else 3
    stages = max(1, min(stages, shared_bytes * 3 // 4 // stage_bytes))
    return rows, tokens, depth, 8 if rows * tokens > 8192 else 4, stages
