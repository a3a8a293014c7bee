"""Linear layers for a few tokens, which are bound by reading the weights.

No kernel writes the weights, so they fill shared memory while the kernels before this one still
run. Memory is then busy between the products too, which cuBLAS leaves idle.
"""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma, warpgroup_mma, warpgroup_mma_wait

from chiasm_kernels import gpus
from chiasm_kernels.quantized import GROUP
from chiasm_kernels.triton_ops.hopper.ring import (
    await_empty,
    await_full,
    describe,
    make_ring,
    make_slots,
    release,
)

# More tokens take longer to read again for each tile of weights than the head start saves.
_MOST_TOKENS = 64
# The weight rows of a tile, which are the rows of one product on the tensor cores.
_ROWS = 64
_SHARED_BYTES = 220 << 10
# A tile's inputs are split among programs only into parts this long, which repay their merge.
_LEAST_SPLIT_BYTES = 8192
_MOST_SPLITS = 4
# The share of the multiprocessors that it takes to keep memory busy.
_ENOUGH_PROGRAMS = 0.7
# A slot of FP8 values spans this many groups, each with its own scales.
_SLOT_GROUPS = gl.constexpr(2)


@gluon.jit
def _load(ring, source, scales, slots, stride, work, ARE_WEIGHTS: gl.constexpr):
    """One warp's loop, over the weights or over the tokens. `stride` is that of scales' groups."""
    units, splits, steps = work
    turn = 0
    BYTES: gl.constexpr = source.block_type.nbytes + (
        0 if scales is None else _SLOT_GROUPS * scales.block_type.nbytes
    )
    if not ARE_WEIGHTS:
        tl.extra.cuda.gdc_wait()
    for unit in range(gl.program_id(0), units, gl.num_programs(0)):
        row = unit // splits * source.block_shape[0] if ARE_WEIGHTS else 0
        for step in range(unit % splits * steps, (unit % splits + 1) * steps):
            slot, full = await_empty(ring, turn, BYTES)
            column = step * source.block_shape[-1]
            at = (row, 0, 0, column) if len(source.block_shape) == 4 else (row, column)
            tma.async_copy_global_to_shared(source, at, full, slots[0].index(slot))
            for group in gl.static_range(0 if scales is None else _SLOT_GROUPS):
                first = (step * _SLOT_GROUPS + group) * stride + row
                target = slots[1].index(slot * _SLOT_GROUPS + group)
                tma.async_copy_global_to_shared(scales, [first], full, target)
            turn += 1


@gluon.jit
def _add_slot(total, weight_slots, x_slots, slot):
    """Adds the product of a slot's weights and tokens to `total` [rows, tokens]."""
    x = x_slots[0].index(slot)
    weights = weight_slots[0].index(slot).reshape([total.shape[0], x.shape[1]])
    if len(x_slots) == 1:
        pending = warpgroup_mma(weights, x.permute([1, 0]), total, is_async=True)
        total = warpgroup_mma_wait(0, [pending])
    else:
        WIDTH: gl.constexpr = x.shape[1] // _SLOT_GROUPS
        products, scales = (), ()
        for group in gl.static_range(_SLOT_GROUPS):
            left, right = weights.slice(group * WIDTH, WIDTH, 1), x.slice(group * WIDTH, WIDTH, 1)
            pending = warpgroup_mma(
                left, right.permute([1, 0]), gl.zeros_like(total), use_acc=False, is_async=True
            )
            products += (pending,)  # type: ignore[assignment]
        for group in gl.static_range(_SLOT_GROUPS):
            of_rows = weight_slots[1].index(slot * _SLOT_GROUPS + group)
            of_tokens = x_slots[1].index(slot * _SLOT_GROUPS + group).slice(0, total.shape[1])
            scales += (  # type: ignore[assignment]
                of_rows.load(gl.SliceLayout(1, total.type.layout))[:, None]
                * of_tokens.load(gl.SliceLayout(0, total.type.layout))[None, :],
            )
        products = warpgroup_mma_wait(0, products)
        for group in gl.static_range(_SLOT_GROUPS):
            total += products[group] * scales[group]
    return total


@gluon.jit
def _indices(block):
    """Of its rows, and of its columns."""
    rows = gl.arange(0, block.shape[0], gl.SliceLayout(1, block.type.layout))
    columns = gl.arange(0, block.shape[1], gl.SliceLayout(0, block.type.layout))
    return rows[:, None], columns[None, :]


@gluon.jit
def _merge(total, partials, arrivals, unit, splits):
    """Returns the tile's sum if this split is its last to end, and whether it is."""
    rows, columns = _indices(total)
    cells, tile = partials + rows * total.shape[1] + columns, unit // splits
    gl.store(cells + unit * total.numel, total)
    tl.debug_barrier()
    is_last = gl.atomic_add(arrivals + tile, 1, sem="acq_rel") == splits - 1
    if is_last:
        gl.store(arrivals + tile, 0)
        # In one order, whichever ended last.
        total = gl.load(cells + tile * splits * total.numel, cache_modifier=".cg")
        total += gl.load(cells + (tile * splits + 1) * total.numel, cache_modifier=".cg")
        for other in range(tile * splits + 2, (tile + 1) * splits):
            total += gl.load(cells + other * total.numel, cache_modifier=".cg")
    return total, is_last


@gluon.jit
def _store(out, bias, total, tile, tokens, outputs, GATED: gl.constexpr):
    if GATED:
        # Rounded first, as cuBLAS's result is, so that both give a row the same bits.
        pairs = total.to(out.dtype.element_ty).to(gl.float32)
        gate, up = gl.split(
            pairs.reshape([total.shape[0] // 16, 2, 8, total.shape[1]]).permute(0, 2, 3, 1)
        )
        result = (gate * tl.sigmoid(gate) * up).reshape([total.shape[0] // 2, total.shape[1]])
    else:
        result = total
    within, token = _indices(result)
    output = tile * result.shape[0] + within
    if bias is not None:
        result += gl.load(bias + output, output < outputs, 0.0)
    gl.store(out + token * outputs + output, result, (token < tokens) & (output < outputs))


@gluon.jit
def _multiply(
    ring, weight_slots, x_slots, work, out, bias, partials, arrivals, tokens, outputs,
    ROWS: gl.constexpr, GATED: gl.constexpr,
):  # fmt: skip
    """It writes only after tokens have come, and so after the kernel before this one has ended."""
    units, splits, steps = work
    turn = 0
    TOKENS: gl.constexpr = x_slots[0].shape[1]
    DEPTH: gl.constexpr = 256 // x_slots[0].dtype.primitive_bitwidth
    LAYOUT: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, TOKENS, DEPTH])
    for unit in range(gl.program_id(0), units, gl.num_programs(0)):
        total, is_whole = gl.zeros([ROWS, TOKENS], gl.float32, LAYOUT), splits == 1
        for _ in range(steps):
            total = _add_slot(total, weight_slots, x_slots, await_full(ring, turn))
            release(ring, turn)
            turn += 1
        if not is_whole:
            total, is_whole = _merge(total, partials, arrivals, unit, splits)
        if is_whole:
            _store(out, bias, total, unit // splits, tokens, outputs, GATED)


@gluon.jit(do_not_specialize=["tokens", "outputs", "x_stride", "units", "splits", "steps"])
def _skinny(
    out, x, x_scales, weight, scales, bias, partials, arrivals, tokens, outputs, x_stride, units,
    splits, steps, ROWS: gl.constexpr, SLOTS: gl.constexpr, GATED: gl.constexpr,
):  # fmt: skip
    """A unit of work is one split of one tile, and takes `steps` slots."""
    ring, work = make_ring(SLOTS, 2, 1), (units, splits, steps)
    weight_slots, x_slots = (make_slots(weight, SLOTS),), (make_slots(x, SLOTS),)
    if scales is not None:
        weight_slots += (make_slots(scales, _SLOT_GROUPS * SLOTS),)  # type: ignore[assignment]
        x_slots += (make_slots(x_scales, _SLOT_GROUPS * SLOTS),)  # type: ignore[assignment]
    tl.extra.cuda.gdc_launch_dependents()
    gl.warp_specialize(
        [
            (_multiply, (ring, weight_slots, x_slots, work, out, bias, partials, arrivals, tokens,
                         outputs, ROWS, GATED)),
            (_load, (ring, weight, scales, weight_slots, outputs, work, True)),
            (_load, (ring, x, x_scales, x_slots, x_stride, work, False)),
        ],
        [1, 1], [24, 24],
    )  # fmt: skip


def is_skinny(x: Tensor, weight: Tensor) -> bool:
    """Whether `skinny_linear` takes this product. The TMA needs rows aligned to 16 bytes."""
    aligned = x.is_contiguous() and x.data_ptr() % 16 == weight.data_ptr() % 16 == 0
    fits = x.itemsize <= 2 and x.shape[1] * x.itemsize % 16 == 0 and 0 < len(x) <= _MOST_TOKENS
    return fits and aligned and gpus.is_hopper(x.device)


def skinny_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    gated: bool = False,
    scales: tuple[Tensor, Tensor] | None = None,
    dtype: torch.dtype | None = None,
    invariant: bool = False,
) -> Tensor:
    """For FP8, `scales` are those of `x` and of `weight`, each [groups, a multiple of 4 rows].

    `gated` takes neither them nor a bias, and needs a multiple of 8 outputs. If `invariant`, each
    sum is taken in order, as in a larger batch.
    """
    (tokens, size_in), outputs = x.shape, len(weight) // (1 + gated)
    out = x.new_empty(tokens, outputs, dtype=dtype or x.dtype)
    block_tokens = max(8, triton.next_power_of_2(tokens))
    depth = _SLOT_GROUPS.value * GROUP if scales else 256 if block_tokens <= 32 else 128
    tiles, multiprocessors = triton.cdiv(len(weight), _ROWS), gpus.multiprocessors(x.device)
    splits = 1 if invariant else _splits(tiles, size_in * x.itemsize, multiprocessors)
    x_scales = weight_scales = None
    if scales:
        # A slot of scales must begin at a multiple of 128 bytes.
        x_scales = describe(scales[0].view(-1), [max(32, block_tokens)])
        weight_scales = describe(scales[1].view(-1), [_ROWS])
    if gated:
        # Eight gates, then their up projections: one thread of the product holds both.
        weights = describe(
            weight.view(2, -1, 8, size_in).transpose(0, 1), [_ROWS // 16, 2, 8, depth]
        )
    else:
        weights = describe(weight, [_ROWS, depth])
    units = tiles * splits
    partials = x.new_empty(units if splits > 1 else 0, _ROWS * block_tokens, dtype=torch.float32)
    slot_bytes = (_ROWS + block_tokens) * (depth * x.itemsize + (8 if scales else 0))
    # The fewest that do not spill, so that small kernels can run beside it.
    registers = (120 if block_tokens > 32 else 80) if scales else 64
    _skinny[(_programs(units, multiprocessors),)](
        out, describe(x, [block_tokens, depth]), x_scales, weights, weight_scales, bias, partials,
        _arrivals(x.device), tokens, outputs, scales[0].shape[1] if scales else 0, units, splits,
        triton.cdiv(size_in, depth * splits), _ROWS,
        _SHARED_BYTES // slot_bytes, gated, maxnreg=registers, launch_pdl=True,
    )  # fmt: skip
    return out


def _programs(units: int, multiprocessors: int) -> int:
    """So many that all get the same work. A few that ended later would not keep memory busy."""
    return int(triton.cdiv(units, triton.cdiv(units, multiprocessors)))


@functools.cache
def _splits(tiles: int, row_bytes: int, multiprocessors: int) -> int:
    """The fewest that give enough programs."""
    most = min(_MOST_SPLITS, triton.cdiv(row_bytes, _LEAST_SPLIT_BYTES))
    for splits in range(1, most):
        if _programs(tiles * splits, multiprocessors) >= _ENOUGH_PROGRAMS * multiprocessors:
            return splits
    return int(most)


@functools.cache
def _arrivals(device: torch.device) -> Tensor:
    """How many of each tile's splits have ended. A launch leaves zeros for the next one."""
    return torch.zeros(4 * gpus.multiprocessors(device), dtype=torch.int32, device=device)
