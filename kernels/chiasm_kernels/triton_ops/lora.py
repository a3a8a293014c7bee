"""LoRA in two kernels: `_shrink` multiplies by A, and `_expand` adds the product with B.

Both work on blocks of rows, and read only the adapters that a block needs. So they are fastest
where rows of one adapter are neighbours, but are right in any order. Nothing is summed by atomics,
so results repeat exactly.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from chiasm_kernels import gpus
from chiasm_kernels.lora import TILE_OUTPUTS, LoraWeights
from chiasm_kernels.triton_ops.dependent_launch import await_inputs, pdl_arguments

# Up to this batch, latency counts and blocks mix adapters. Beyond it, memory traffic counts.
_FEW_TOKENS = 256
_TOKENS = 32
# The rows of B that a program of a small batch loads at once, across neighbouring adapters.
_MOST_DEPTH = 64
# A few rows times a thin matrix cannot fill the GPU, so the inputs are split among programs.
_SPLIT_INPUTS, _MOST_SPLITS = 1024, 8


@triton.jit(do_not_specialize=["tokens", "id_stride"], do_not_specialize_on_alignment=["ids"])
def _shrink(
    low, x, a, ids, tokens, id_stride, IN: tl.constexpr, WIDTH: tl.constexpr, SPAN: tl.constexpr,
    TOKENS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """One adapter's rows in one block, over SPAN inputs. `low` is fp32 [splits, tokens, WIDTH]."""
    COLUMN_BLOCKS: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    split, adapter = tl.program_id(0) // COLUMN_BLOCKS, tl.program_id(1)
    columns = tl.program_id(0) % COLUMN_BLOCKS * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    rows = tl.program_id(2).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)
    own = tl.load(ids + rows * id_stride, rows < tokens, 0) == adapter + 1
    present = tl.max(own.to(tl.int32), 0) > 0
    await_inputs(PDL)
    if present:
        weights = a + (adapter.to(tl.int64) * WIDTH + columns) * IN
        total = tl.zeros((TOKENS, COLUMNS), tl.float32)
        for step in range(0, SPAN, DEPTH):
            inputs = split * SPAN + step + tl.arange(0, DEPTH)
            wanted = own[:, None] & (inputs[None, :] < IN)
            values = tl.load(x + rows[:, None] * IN + inputs[None, :], wanted, 0.0)
            factor = tl.load(
                weights + inputs[:, None], (inputs[:, None] < IN) & (columns < WIDTH), 0.0
            )
            total = tl.dot(values, factor, total, input_precision="ieee")
        target = low + (split * tokens + rows[:, None]) * WIDTH + columns
        tl.store(target, total, own[:, None] & (columns < WIDTH))


@triton.jit
def _load_b(
    b, inside, first, last, step, OUT: tl.constexpr, RANK: tl.constexpr, SLAB: tl.constexpr,
    GROUP: tl.constexpr,
):  # fmt: skip
    """A step takes SLAB rows of B from each of GROUP adapters, as one matrix."""
    depth = tl.arange(0, GROUP * SLAB)[:, None]
    number = first + step // (RANK // SLAB) * GROUP + depth // SLAB
    row = (number - 1) * RANK + step % (RANK // SLAB) * SLAB + depth % SLAB
    return tl.load(b + row * OUT, inside & (number <= last), 0.0)


@triton.jit
def _load_low(
    low, own, number, split_stride, DTYPE: tl.constexpr, SPLITS: tl.constexpr, GROUP: tl.constexpr,
):  # fmt: skip
    """Each row's slab, summed over the splits, in the place of its adapter among GROUP of them."""
    wanted = ((own >= number) & (own < number + GROUP))[:, None]
    total = tl.load(low, wanted, 0.0)
    for split in tl.static_range(1, SPLITS):
        total += tl.load(low + split * split_stride, wanted, 0.0)
    chosen = own[:, None, None] == number + tl.arange(0, GROUP)[None, :, None]
    spread = tl.where(chosen, total[:, None, :], 0.0).to(DTYPE)
    return spread.reshape(total.shape[0], GROUP * total.shape[1])


@triton.jit(do_not_specialize=["tokens", "id_stride"], do_not_specialize_on_alignment=["ids"])
def _expand(
    out, y, low, b, tiles, ids, tokens, id_stride, OUT: tl.constexpr, WIDTH: tl.constexpr,
    RANK: tl.constexpr, ADAPTERS: tl.constexpr, GATED: tl.constexpr, ALIGNMENT: tl.constexpr,
    Y_STRIDE: tl.constexpr, SPLITS: tl.constexpr, TOKENS: tl.constexpr, OUTPUTS: tl.constexpr,
    SLAB: tl.constexpr, GROUP: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """One tile of outputs for one block of rows. Unless GATED, `out` is `y`."""
    tile = tiles + 3 * tl.program_id(0)
    columns = tl.load(tile) * ALIGNMENT + tl.arange(0, OUTPUTS)[None, :]
    inside, part = columns < tl.load(tile + 1) * ALIGNMENT, tl.load(tile + 2)
    rows = tl.program_id(1) * TOKENS + tl.arange(0, TOKENS)
    own = tl.load(ids + rows * id_stride, rows < tokens, 0)
    first, last = tl.min(tl.where(own > 0, own, ADAPTERS + 1), 0), tl.max(own, 0)
    # The first weights are on their way while `_shrink` still runs.
    factor = _load_b(b + columns, inside, first, last, 0, OUT, RANK, SLAB, GROUP)
    if GATED:
        up_factor = _load_b(b + OUT // 2 + columns, inside, first, last, 0, OUT, RANK, SLAB, GROUP)
    await_inputs(PDL)
    written = inside & ((rows < tokens) if GATED else (own > 0))[:, None]
    source = y + rows[:, None] * Y_STRIDE + columns
    total = tl.load(source, written, 0.0).to(tl.float32)
    if GATED:
        up = tl.load(source + OUT // 2, written, 0.0).to(tl.float32)
    steps = tl.maximum(last - first + GROUP, 0) // GROUP * (RANK // SLAB)
    for step in tl.range(steps, num_stages=1):
        number = first + step // (RANK // SLAB) * GROUP
        slab = (
            low + rows[:, None] * WIDTH + step % (RANK // SLAB) * SLAB + tl.arange(0, SLAB)[None, :]
        )
        values = _load_low(
            slab + part * RANK, own, number, tokens * WIDTH, factor.dtype, SPLITS, GROUP
        )
        if GATED:
            up_values = _load_low(
                slab + (WIDTH - RANK), own, number, tokens * WIDTH, factor.dtype, SPLITS, GROUP
            )
            up = tl.dot(up_values, up_factor, up, input_precision="ieee")
            up_factor = _load_b(
                b + OUT // 2 + columns, inside, first, last, step + 1, OUT, RANK, SLAB, GROUP
            )
        total = tl.dot(values, factor, total, input_precision="ieee")
        factor = _load_b(b + columns, inside, first, last, step + 1, OUT, RANK, SLAB, GROUP)
    if GATED:
        tl.store(
            out + rows[:, None] * (OUT // 2) + columns, total * tl.sigmoid(total) * up, written
        )
    else:
        tl.store(source, total, written)


def add_lora(
    x: Tensor, y: Tensor, weights: LoraWeights, ids: Tensor, *, invariant: bool = False
) -> Tensor:
    x, (adapters, width, size_in), size_out = x.contiguous(), weights.a.shape, weights.b.shape[2]
    assert max(weights.b.numel(), len(y) * y.stride(0)) < 2**31  # `_expand` counts in int32
    tokens, few, pdl = len(x), invariant or len(x) <= _FEW_TOKENS, pdl_arguments(x.device)
    id_stride = ids.expand(tokens).stride(0)
    # Without tensor cores a product is scalar code, in which only small blocks fit the registers.
    scalar = x.itemsize > 2 or not gpus.has_tensor_cores(x.device)

    if scalar:
        rows, columns, depth = 16, 16, 32
    elif few:
        rows, columns, depth = _TOKENS, 16, 256
    else:
        rows, columns, depth = 64, min(64, triton.next_power_of_2(width)), 64
    span = depth * triton.cdiv(max(min(size_in, _SPLIT_INPUTS), size_in // _MOST_SPLITS), depth)
    splits = triton.cdiv(size_in, span)
    low = x.new_empty(splits, tokens, width, dtype=torch.float32)
    _shrink[splits * triton.cdiv(width, columns), adapters, triton.cdiv(tokens, rows)](
        low, x, weights.a, ids, tokens, id_stride, size_in, width, span, rows, columns, depth,
        num_stages=4, **pdl,
    )  # fmt: skip
    if not few and splits > 1:
        low = low.sum(0, keepdim=True)  # once, and not in every tile of outputs

    out = y.new_empty(tokens, size_out // 2) if weights.gated else y
    rows, most_depth, warps = (16, 16, 8) if scalar else (_TOKENS, _MOST_DEPTH, 4)
    slab = math.gcd(weights.rank, most_depth)
    group = min(most_depth // slab, triton.next_power_of_2(adapters)) if few else 1
    _expand[len(weights.tiles), triton.cdiv(tokens, rows)](
        out, y, low, weights.b, weights.tiles, ids, tokens, id_stride, size_out, width,
        weights.rank, adapters, weights.gated, weights.alignment, y.stride(0), len(low), rows,
        TILE_OUTPUTS, slab, group, num_warps=warps, **pdl,
    )  # fmt: skip
    return out
