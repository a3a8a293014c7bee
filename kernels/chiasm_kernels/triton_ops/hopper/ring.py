"""A ring of slots in shared memory, which loading warps fill and multiplying warps empty.

Each side counts its `turn`s from 0. A ring is two barriers for each slot: full, and empty.
"""

import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor


def shared_layout(x: Tensor, block: list[int]) -> gl.NVMMASharedLayout:
    """Of a block of `x` in a slot. The tensor cores read a matrix swizzled."""
    swizzle_bytes = min(128, block[-1] * x.itemsize) if len(block) > 1 else 0
    return gl.NVMMASharedLayout(swizzle_bytes, 8 * x.itemsize, len(block))


def describe(x: Tensor, block: list[int]) -> TensorDescriptor:
    """What the TMA needs to load blocks of `x`. It fills what lies outside `x` with zeros."""
    return TensorDescriptor.from_tensor(x, block, shared_layout(x, block))


@gluon.jit
def make_slots(source, SLOTS: gl.constexpr):
    return gl.allocate_shared_memory(source.dtype, [SLOTS] + source.block_type.shape, source.layout)  # noqa: RUF005


@gluon.jit
def make_barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr):
    barriers = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for index in gl.static_range(COUNT):
        mbarrier.init(barriers.index(index), ARRIVALS)
    return barriers


@gluon.jit
def drop_barriers(barriers):
    """Lets their memory be used again."""
    for index in range(barriers.shape[0]):
        mbarrier.invalidate(barriers.index(index))


@gluon.jit
def make_ring(SLOTS: gl.constexpr, WRITERS: gl.constexpr, READERS: gl.constexpr):
    return make_barriers(SLOTS, WRITERS), make_barriers(SLOTS, READERS)


@gluon.jit
def await_empty(ring, turn, BYTES: gl.constexpr):
    """Returns the slot, and the barrier at which loads of this many bytes must then arrive."""
    full, empty = ring
    slot = turn % full.shape[0]
    mbarrier.wait(empty.index(slot), turn // full.shape[0] & 1 ^ 1)
    mbarrier.expect(full.index(slot), BYTES)
    return slot, full.index(slot)


@gluon.jit
def await_full(ring, turn):
    """Returns the slot."""
    full = ring[0]
    slot = turn % full.shape[0]
    mbarrier.wait(full.index(slot), turn // full.shape[0] & 1)
    return slot


@gluon.jit
def release(ring, turn):
    tl.debug_barrier()  # one thread arrives for all of the reader's warps
    mbarrier.arrive(ring[1].index(turn % ring[1].shape[0]))
