"""Pillow's antialiased resize, from bytes to bytes, with the filter evaluated in the kernel."""

import math

import triton
import triton.language as tl
from torch import Tensor

from chiasm_kernels.twins import FILTER_SUPPORT, RESIZE_ONE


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


@triton.jit(do_not_specialize=["count", "old", "new", "inner", "reach"])
def _resample(
    out,
    image,
    count,
    old,
    new,
    inner,
    reach,
    SUPPORT: tl.constexpr,
    ONE: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """[outer, old, inner] to [outer, new, inner]."""
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    outer, index = at // inner // new, at // inner % new
    source = image + outer.to(tl.int64) * old * inner + at % inner
    # The centre, (index + 0.5) * old / new, is split in integers: fp32 would misplace it.
    numerator = (2 * index + 1).to(tl.int64) * old
    whole = (numerator // (2 * new)).to(tl.int32)
    fraction = (numerator % (2 * new)).to(tl.float32) / (2 * new)
    narrowing = tl.minimum(1.0, new / old)
    mass = tl.zeros((BLOCK,), tl.float32)
    for tap in range(-reach, reach + 1):
        inside = (whole + tap >= 0) & (whole + tap < old)
        mass += tl.where(inside, _filter(tl.abs(tap + 0.5 - fraction) * narrowing, SUPPORT), 0.0)
    total = tl.full((BLOCK,), ONE // 2, tl.int32)
    for tap in range(-reach, reach + 1):
        inside = (at < count) & (whole + tap >= 0) & (whole + tap < old)
        weight = _filter(tl.abs(tap + 0.5 - fraction) * narrowing, SUPPORT) / mass
        level = tl.load(source + (whole + tap) * inner, inside, 0).to(tl.int32)
        total += tl.floor(weight * ONE + 0.5).to(tl.int32) * level
    tl.store(out + at, tl.minimum(tl.maximum(total, 0) // ONE, 255).to(tl.uint8), at < count)


def resize(image: Tensor, width: int, height: int, filter: str) -> Tensor:
    assert image.is_contiguous()
    support = int(FILTER_SUPPORT[filter])
    for axis, new in ((1, width), (0, height)):
        shape = list(image.shape)
        old, shape[axis] = shape[axis], new
        if old != new:
            out = image.new_empty(shape)
            assert out.numel() < 1 << 31
            reach = math.ceil(support * max(1, old / new))
            _resample[(triton.cdiv(out.numel(), 512),)](
                out,
                image,
                out.numel(),
                old,
                new,
                image.stride(axis),
                reach,
                support,
                RESIZE_ONE,
                512,
            )
            image = out
    return image
