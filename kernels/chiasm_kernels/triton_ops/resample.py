"""Pillow's antialiased resize, from bytes to bytes, with the filter evaluated in the kernel."""

import math

import triton
import triton.language as tl
from torch import Tensor

from chiasm_kernels.reference.resample import FILTER_SUPPORT, RESIZE_ONE


@triton.jit
def _filter(x, SUPPORT: tl.constexpr):
    if SUPPORT == 1:
        weight = 1.0 - x
    elif SUPPORT == 2:
        weight = tl.where(x < 1, (1.5 * x - 2.5) * x * x + 1, ((2.5 - 0.5 * x) * x - 4) * x + 2)
    else:
        angle = tl.maximum(x, 1e-6) * 3.141592653589793
        weight = 3.0 * tl.sin(angle) * tl.sin(angle / 3.0) / (angle * angle)
    return tl.where(x < SUPPORT, weight, 0.0)


@triton.jit(do_not_specialize=["rows", "columns", "old", "new", "reach"])
def _resample(
    out, image, rows, columns, old, new, reach,
    ACROSS: tl.constexpr, SUPPORT: tl.constexpr, ONE: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Fills [rows, columns] of bytes. A filter weight serves a block's whole column, or its row."""
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    if ACROSS:
        index, source, stride = column // 3, image + row * old * 3 + column % 3, 3
    else:
        index, source, stride = row, image + column, columns
    # The centre, (index + 0.5) * old / new, is split in integers: fp32 would misplace it.
    numerator = (2 * index + 1).to(tl.int64) * old
    whole = (numerator // (2 * new)).to(tl.int32)
    fraction = (numerator % (2 * new)).to(tl.float32) / (2 * new)
    narrowing = tl.minimum(1.0, new / old)
    mass = tl.zeros_like(fraction)
    for tap in range(-reach, reach + 1):
        inside = (whole + tap >= 0) & (whole + tap < old)
        mass += tl.where(inside, _filter(tl.abs(tap + 0.5 - fraction) * narrowing, SUPPORT), 0.0)
    real = (row < rows) & (column < columns)
    total = tl.full((ROWS, COLUMNS), ONE // 2, tl.int32)
    for tap in range(-reach, reach + 1):
        inside = (whole + tap >= 0) & (whole + tap < old)
        weight = _filter(tl.abs(tap + 0.5 - fraction) * narrowing, SUPPORT) / mass
        level = tl.load(source + (whole + tap) * stride, real & inside, 0).to(tl.int32)
        total += tl.floor(weight * ONE + 0.5).to(tl.int32) * level
    levels = tl.minimum(tl.maximum(total, 0) // ONE, 255).to(tl.uint8)
    tl.store(out + row * columns + column, levels, real)


def resize(image: Tensor, width: int, height: int, filter: str) -> Tensor:
    assert image.is_contiguous() and image.shape[2] == 3
    support = int(FILTER_SUPPORT[filter])
    for axis, new, block in ((1, width, (8, 128)), (0, height, (1, 1024))):
        shape = list(image.shape)
        old, shape[axis] = shape[axis], new
        if old != new:
            out, sizes = image.new_empty(shape), (shape[0], 3 * shape[1])
            assert max(image.numel(), out.numel()) < 1 << 31
            reach = math.ceil(support * max(1, old / new))
            _resample[tuple(map(triton.cdiv, sizes, block))](
                out, image, *sizes, old, new, reach, axis == 1, support, RESIZE_ONE, *block
            )
            image = out
    return image
