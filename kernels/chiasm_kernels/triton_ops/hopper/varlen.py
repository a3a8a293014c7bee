"""The tower's attention over segments of any length, for heads of up to 80 channels.

One warp loads keys and values for three warpgroups of 64 queries each. They take turns on the
tensor cores, so that two compute their softmax while the third multiplies (Shah et al., 2024).
A head is multiplied as 64 + 16 channels.
"""

import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from chiasm_kernels import gpus
from chiasm_kernels.attention_metadata import VARLEN_BLOCK_TOKENS, VARLEN_GROUP_TOKENS
from chiasm_kernels.triton_ops.hopper.ring import (
    await_empty,
    await_full,
    drop_barriers,
    make_barriers,
    make_ring,
    make_slots,
    release,
    shared_layout,
)
from chiasm_kernels.triton_ops.softmax import MOST_MASS, may_keep_peak, softmax_scale

_QUERIES = gl.constexpr(VARLEN_GROUP_TOKENS)
_GROUPS = gl.constexpr(VARLEN_BLOCK_TOKENS // VARLEN_GROUP_TOKENS)
_KEYS, _MAIN, _REST, _SLOTS = (gl.constexpr(n) for n in (128, 64, 16, 5))
_SCORES, _MAINS, _RESTS = (
    gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, width.value, 16]))
    for width in (_KEYS, _MAIN, _REST)
)


@gluon.jit
def _item(work, number):
    """This program's nth pair of a head and a row of the table. Its count is 0 after the last."""
    table, entries, heads, _wanted = work
    item = gl.program_id(0) + number * gl.num_programs(0)
    entry, listed = table + item // heads * 4, item < entries * heads
    row, count = gl.load(entry, listed, 0), gl.load(entry + 1, listed, 0)
    return item % heads, row, count, gl.load(entry + 2, listed, 0), gl.load(entry + 3, listed, 0)


@gluon.jit
def _blocks(work, number, start, stop):
    """An item's blocks of keys. Bit n % 32 of the work's mask says whether item n is wanted."""
    _table, _entries, _heads, wanted = work
    return gl.cdiv(stop - start, _KEYS) * (wanted >> number % 32 & 1)


@gluon.jit
def _load(ring, slots, work, key_mains, key_rests, value_mains, value_rests):
    """The first block is the one that is not full. It begins with zeros, not another's keys."""
    sources, turn, number = (key_mains, key_rests, value_mains, value_rests), 0, 0
    BYTES: gl.constexpr = 2 * (key_mains.block_type.nbytes + key_rests.block_type.nbytes)
    head, _row, count, start, stop = _item(work, number)
    while count > 0:
        for first in range(stop - _blocks(work, number, start, stop) * _KEYS, stop, _KEYS):
            slot, full = await_empty(ring, turn, BYTES)
            window = gl.maximum(first, start)
            for part in gl.static_range(4):
                at = head, window, first - window, part % 2 * _MAIN
                tma.async_copy_global_to_shared(sources[part], at, full, slots[part].index(slot))
            turn += 1
        number += 1
        head, _row, count, start, stop = _item(work, number)


@gluon.jit
def _part(slots, PART: gl.constexpr, turn):
    return slots[PART].index(turn % _SLOTS).reshape([_KEYS, slots[PART].shape[4]])


@gluon.jit
def _start_scores(q, slots, turn):
    scores = gl.zeros([_QUERIES, _KEYS], gl.float32, _SCORES)
    mains, rests = _part(slots, 0, turn).permute([1, 0]), _part(slots, 1, turn).permute([1, 0])
    scores = warpgroup_mma(q[0], mains, scores, use_acc=False, is_async=True)
    return warpgroup_mma(q[1], rests, scores, is_async=True)


@gluon.jit
def _add_values(total, weights, slots, turn):
    for_mains = gl.convert_layout(weights, gl.DotOperandLayout(0, _MAINS, 2))
    for_rests = gl.convert_layout(weights, gl.DotOperandLayout(0, _RESTS, 2))
    mains = warpgroup_mma(for_mains, _part(slots, 2, turn), total[0], is_async=True)
    rests = warpgroup_mma(for_rests, _part(slots, 3, turn), total[1], is_async=True)
    return warpgroup_mma_wait(0, [mains, rests])


@gluon.jit
def _weigh(scores, scale, peak, DTYPE: gl.constexpr):
    """The weights, and their sum within each of the four threads that share a row."""
    weights = gl.exp2(scores * scale - peak[:, None])
    return weights.to(DTYPE), gl.sum(gl.sum(weights.reshape([_QUERIES, _KEYS // 8, 4, 2]), 3), 1)


@gluon.jit
def _times(block, factors):
    return block * gl.convert_layout(factors, gl.SliceLayout(1, block.type.layout))[:, None]


@gluon.jit
def _attend(
    q, ring, slots, order, turn, blocks, keys, scale, GROUP: gl.constexpr, FOLLOW: gl.constexpr
):
    """One warpgroup's weighted sums of values, and the mass of their weights."""
    total = (
        gl.zeros([_QUERIES, _MAIN], gl.float32, _MAINS),
        gl.zeros([_QUERIES, _REST], gl.float32, _RESTS),
    )
    await_full(ring, turn)
    _await_order(order, turn, GROUP)
    pending = _start_scores(q, slots, turn)
    _pass_order(order, GROUP)
    is_real = gl.arange(0, _KEYS, gl.SliceLayout(0, _SCORES)) >= blocks * _KEYS - keys
    scores = gl.where(is_real[None, :], warpgroup_mma_wait(0, [pending]), -float("inf"))
    peak = gl.max(scores, 1) * scale
    weights, mass = _weigh(scores, scale, peak, q[0].dtype)
    for following in range(turn + 1, turn + blocks):
        await_full(ring, following)
        _await_order(order, following, GROUP)
        total = _add_values(total, weights, slots, following - 1)
        pending = _start_scores(q, slots, following)
        _pass_order(order, GROUP)
        release(ring, following - 1)
        scores = warpgroup_mma_wait(0, [pending])
        if FOLLOW:
            new_peak = gl.maximum(peak, gl.max(scores, 1) * scale)
            fade, peak = gl.exp2(peak - new_peak), new_peak
            total, mass = (_times(total[0], fade), _times(total[1], fade)), _times(mass, fade)
        weights, added = _weigh(scores, scale, peak, q[0].dtype)
        mass += added
    total = _add_values(total, weights, slots, turn + blocks - 1)
    release(ring, turn + blocks - 1)
    return total, gl.convert_layout(gl.sum(mass, 1), gl.SliceLayout(1, _SCORES))


@gluon.jit
def _await_order(order, turn, GROUP: gl.constexpr):
    mbarrier.wait(order.index(GROUP), turn & 1 ^ (GROUP == 0))


@gluon.jit
def _pass_order(order, GROUP: gl.constexpr):
    tl.debug_barrier()
    mbarrier.arrive(order.index((GROUP + 1) % _GROUPS))


@gluon.jit
def _cells(
    first, count, STRIDE: gl.constexpr, SIZE: gl.constexpr, PART: gl.constexpr, LAYOUT: gl.constexpr
):
    """The addresses of a warpgroup's main channels (part 0) or the rest, and which exist."""
    tokens = gl.arange(0, _QUERIES, gl.SliceLayout(1, LAYOUT))[:, None]
    channels = gl.arange(0, _REST if PART else _MAIN, gl.SliceLayout(0, LAYOUT))[None, :]
    channels += PART * _MAIN
    return first + tokens * STRIDE + channels, (tokens < count) & (channels < SIZE)


@gluon.jit
def _warpgroup(
    shared, SIZE: gl.constexpr, STRIDE: gl.constexpr, WIDTH: gl.constexpr, MODE: gl.constexpr,
    GROUP: gl.constexpr,
):  # fmt: skip
    ring, slots, order, outgrown, work, out, queries, scale = shared
    QUERY: gl.constexpr = gl.DotOperandLayout(0, _SCORES, 2)
    turn, number, marks = 0, 0, gl.zeros([_QUERIES], gl.int32, gl.SliceLayout(1, _SCORES))
    head, row, count, start, stop = _item(work, number)
    while count > 0:
        blocks = _blocks(work, number, start, stop)
        row, count = row + GROUP * _QUERIES, count - GROUP * _QUERIES
        if count > 0 and blocks > 0:
            source = queries + row * STRIDE + head * SIZE
            q = (
                gl.load(*_cells(source, count, STRIDE, SIZE, 0, QUERY), 0.0),
                gl.load(*_cells(source, count, STRIDE, SIZE, 1, QUERY), 0.0),
            )
            total, mass = _attend(
                q, ring, slots, order, turn, blocks, stop - start, scale, GROUP, MODE != "keep"
            )
            shrink = 1.0 / mass
            if MODE == "keep":
                shrink = gl.where(mass > MOST_MASS, float("nan"), shrink)
                marks |= (mass > MOST_MASS).to(gl.int32) << number % 32
            for part in gl.static_range(2):
                target, inside = _cells(
                    out + row * WIDTH + head * SIZE,
                    count,
                    WIDTH,
                    SIZE,
                    part,
                    _RESTS if part else _MAINS,
                )
                if MODE == "mend":
                    # The other rows keep their bits, which would else depend on their neighbours.
                    earlier = gl.load(target, inside, 0.0)
                    inside &= earlier != earlier
                gl.store(target, _times(total[part], shrink), inside)
        else:
            for idle in range(turn, turn + blocks):
                await_full(ring, idle)
                _await_order(order, idle, GROUP)
                _pass_order(order, GROUP)
                release(ring, idle)
        turn, number = turn + blocks, number + 1
        head, row, count, start, stop = _item(work, number)
    outgrown.index(GROUP).store(marks)


@gluon.jit
def _either(a, b):
    return a | b


@gluon.jit
def _run(
    out, queries, sources, work, scale, SIZE: gl.constexpr, STRIDE: gl.constexpr,
    WIDTH: gl.constexpr, MODE: gl.constexpr,
):  # fmt: skip
    """Goes through the program's items. Returns the mask of those whose kept peak was too low.

    MODE is "follow" or "keep", for the peak; or "mend", which follows it to replace rows of NaN.
    """
    slots = (
        make_slots(sources[0], _SLOTS), make_slots(sources[1], _SLOTS),
        make_slots(sources[2], _SLOTS), make_slots(sources[3], _SLOTS),
    )  # fmt: skip
    ring, order = make_ring(_SLOTS, 1, _GROUPS), make_barriers(_GROUPS, 1)
    PLAIN: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    outgrown = gl.allocate_shared_memory(gl.int32, [_GROUPS, _QUERIES], PLAIN)
    shared = ring, slots, order, outgrown, work, out, queries, scale
    gl.warp_specialize(
        [
            (_warpgroup, (shared, SIZE, STRIDE, WIDTH, MODE, 0)),
            (_warpgroup, (shared, SIZE, STRIDE, WIDTH, MODE, 1)),
            (_warpgroup, (shared, SIZE, STRIDE, WIDTH, MODE, 2)),
            (_load, (ring, slots, work, sources[0], sources[1], sources[2], sources[3])),
        ],
        [4, 4, 1], [160, 160, 32],
    )  # fmt: skip
    drop_barriers(ring[0])
    drop_barriers(ring[1])
    drop_barriers(order)
    marks = outgrown.index(0).load(gl.SliceLayout(1, _SCORES))
    for group in gl.static_range(1, _GROUPS):
        marks |= outgrown.index(group).load(gl.SliceLayout(1, _SCORES))
    return gl.reduce(marks, 0, _either)


@gluon.jit(do_not_specialize=["entries"])
def _hopper_varlen(
    out, queries, key_mains, key_rests, value_mains, value_rests, table, entries, heads, scale,
    SIZE: gl.constexpr, STRIDE: gl.constexpr, WIDTH: gl.constexpr, KEEP_PEAK: gl.constexpr,
):  # fmt: skip
    tl.extra.cuda.gdc_launch_dependents()
    tl.extra.cuda.gdc_wait()
    sources = key_mains, key_rests, value_mains, value_rests
    every = table, entries, heads, gl.to_tensor(-1)
    outgrown = _run(
        out, queries, sources, every, scale, SIZE, STRIDE, WIDTH, "keep" if KEEP_PEAK else "follow"
    )
    if KEEP_PEAK and outgrown != 0:
        _run(
            out,
            queries,
            sources,
            (table, entries, heads, outgrown),
            scale,
            SIZE,
            STRIDE,
            WIDTH,
            "mend",
        )


def fits_hopper_varlen(q: Tensor) -> bool:
    size = q.shape[2]
    fits = q.itemsize == 2 and _MAIN.value <= size <= _MAIN.value + _REST.value and size % 8 == 0
    return fits and gpus.is_hopper(q.device)


def hopper_varlen(out: Tensor, q: Tensor, k: Tensor, v: Tensor, table: Tensor) -> None:
    (_, heads, size), stride = q.shape, q.stride(0)
    # Each row begins a window of keys. A block that starts before its window is padded with zeros.
    # The last windows would reach past the end, where no block goes.
    shape, strides = [heads, len(k), _KEYS.value, size], [size, stride, stride, 1]
    sources = [
        TensorDescriptor(x, shape, strides, block, shared_layout(x, block))
        for x in (k, v)
        for block in ([1, 1, _KEYS.value, width.value] for width in (_MAIN, _REST))
    ]
    _hopper_varlen[(gpus.multiprocessors(q.device),)](
        out, q, *sources, table, len(table), heads, softmax_scale(size), size, stride, heads * size,
        may_keep_peak(q), launch_pdl=True,
    )  # fmt: skip
