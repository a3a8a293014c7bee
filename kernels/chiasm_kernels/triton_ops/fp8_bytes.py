"""Reads and writes FP8 (E4M3) on any GPU. Where Triton has no such type, bytes stand for it.

Shifted by seven bits, those bytes are fp16 numbers over 256, subnormals included.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from chiasm_kernels import gpus


def loadable(tensor: Tensor) -> Tensor:
    """The tensor as a kernel can take it."""
    needs_bytes = tensor.dtype == torch.float8_e4m3fn and not gpus.has_fp8(tensor.device)
    return tensor.view(torch.uint8) if needs_bytes else tensor


@triton.jit
def widen(x, DTYPE: tl.constexpr):
    if x.dtype == tl.uint8:
        bits = x.to(tl.uint16)
        half = ((bits & 0x7F) << 7 | (bits & 0x80) << 8).to(tl.float16, bitcast=True)
        return (half * 256).to(DTYPE)
    return x.to(DTYPE)


@triton.jit
def narrow(x, DTYPE: tl.constexpr):
    """To FP8, it rounds to the nearest even value, and stops at the largest."""
    if tl.uint8 == DTYPE:
        size = tl.minimum(tl.abs(x.to(tl.float32)), 448.0)
        # Adding 2^20 times the leading power of two rounds to three bits after it.
        shift = (tl.maximum(size, 2.0**-6).to(tl.int32, bitcast=True) & 0x7F800000) + (20 << 23)
        shift = shift.to(tl.float32, bitcast=True)
        bits = ((size + shift - shift) * 2.0**-8).to(tl.float16).to(tl.uint16, bitcast=True)
        return (bits >> 7 | tl.where(x < 0, 0x80, 0)).to(tl.uint8)
    return x.to(DTYPE)
