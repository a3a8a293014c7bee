"""Linear layers. One token reads each weight once, which a plain loop does faster than cuBLAS."""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from chiasm_kernels import reference
from chiasm_kernels.triton_ops.dependent_launch import await_inputs, pdl_arguments
from chiasm_kernels.triton_ops.fp8_bytes import widen
from chiasm_kernels.triton_ops.gated import can_fuse, fused_gated_linear
from chiasm_kernels.triton_ops.hopper.skinny import is_skinny, skinny_linear
from chiasm_kernels.triton_ops.pointwise import silu_mul


@triton.jit
def _weights(starts, columns, IN: tl.constexpr):
    weights = tl.load(starts + columns, columns < IN, 0.0, eviction_policy="evict_first")
    return widen(weights, tl.float32)


@triton.jit
def _matvec(
    out, x, weight, scales, bias,
    OUT: tl.constexpr, IN: tl.constexpr, GATED: tl.constexpr,
    ROWS: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    rows, columns = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.arange(0, BLOCK)[None, :]
    # A row past the end reads the last one again, which keeps the loads free of that mask.
    starts = weight + tl.minimum(rows, OUT - 1).to(tl.int64)[:, None] * IN
    # The first weights are on their way while the kernel before this one still runs.
    first = _weights(starts, columns, IN)
    if GATED:
        first_up = _weights(starts + OUT * IN, columns, IN)
    await_inputs(PDL)
    value = tl.load(x + columns, columns < IN, 0.0).to(tl.float32)
    total = value * first
    if GATED:
        up = value * first_up
    for start in tl.static_range(BLOCK, IN, BLOCK):
        value = tl.load(x + start + columns, start + columns < IN, 0.0).to(tl.float32)
        total += value * _weights(starts, start + columns, IN)
        if GATED:
            up += value * _weights(starts + OUT * IN, start + columns, IN)
    result = tl.sum(total, 1)
    if scales is not None:
        result *= tl.load(scales + rows, rows < OUT)
    if bias is not None:
        result += tl.load(bias + rows, rows < OUT)
    if GATED:
        factor = tl.sum(up, 1)
        if scales is not None:
            factor *= tl.load(scales + OUT + rows, rows < OUT)
        if bias is not None:
            factor += tl.load(bias + OUT + rows, rows < OUT)
        result *= tl.sigmoid(result) * factor
    tl.store(out + rows, result, rows < OUT)


def matvec(
    x: Tensor,
    weight: Tensor,
    *,
    scales: Tensor | None = None,
    bias: Tensor | None = None,
    gated: bool = False,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """`x` is one token. `scales` multiply the rows of `weight`."""
    assert x.is_contiguous() and weight.is_contiguous()
    size_out, size_in = len(weight) // (2 if gated else 1), weight.shape[1]
    out = x.new_empty(1, size_out, dtype=dtype or x.dtype)
    rows, block, warps = _block_sizes(size_in, weight.itemsize)
    _matvec[(triton.cdiv(size_out, rows),)](
        out, x, weight, scales, bias, size_out, size_in, gated, rows, block,
        num_warps=warps, **pdl_arguments(x.device),
    )  # fmt: skip
    return out


def _block_sizes(size_in: int, itemsize: int) -> tuple[int, int, int]:
    """A program's rows, the columns it loads at once, and its warps. Measured on an H200."""
    if itemsize == 1:
        return 2, 512, 1
    # Fastest is a program that asks for all of its weights at once, if they fit its registers.
    block = triton.next_power_of_2(size_in) if size_in <= 4096 else 2048
    return 2, block, 8 if block > 1024 else 4


def linear(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, *, invariant: bool = False
) -> Tensor:
    if len(x) == 1:
        return matvec(x, weight, bias=bias)
    if is_skinny(x, weight):
        return skinny_linear(x, weight, bias, invariant=invariant)
    return F.linear(x, weight, bias)


def activated_linear(x: Tensor, weight: Tensor, bias: Tensor | None, activation: str) -> Tensor:
    """cuBLAS applies GELU in its tanh form, which errs less than the rounding that it saves.

    The call is private and has no public form. It takes 104 µs in place of 141 for 8 tiles on an
    H200.
    """
    if x.is_cuda and x.itemsize == 2 and bias is not None and activation in ("gelu", "gelu_tanh"):
        return torch._addmm_activation(bias, x, weight.T, use_gelu=True)
    return reference.activated_linear(x, weight, bias, activation)


def gated_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, *, invariant: bool = False
) -> Tensor:
    if len(x) == 1:
        return matvec(x, weight, bias=bias, gated=True)
    if bias is None and is_skinny(x, weight) and len(weight) % 16 == 0:
        return skinny_linear(x, weight, gated=True, invariant=invariant)
    if bias is None and can_fuse(x, weight):
        return fused_gated_linear(x, weight)
    return silu_mul(F.linear(x, weight, bias))


def logits(x: Tensor, weight: Tensor, *, invariant: bool = False) -> Tensor:
    if len(x) == 1:
        return matvec(x, weight, dtype=torch.float32)
    if is_skinny(x, weight):
        return skinny_linear(x, weight, dtype=torch.float32, invariant=invariant)
    if not x.is_cuda or x.dtype == torch.float32:
        return F.linear(x, weight).float()
    # cuBLAS takes twice as long over a vocabulary that is not a multiple of 8, or unaligned rows.
    vocab, cut = len(weight), [len(weight) // 8 * 8]
    out = x.new_empty(len(x), vocab + -vocab % 32, dtype=torch.float32)[:, :vocab]
    for part, columns in zip(weight.tensor_split(cut), out.tensor_split(cut, 1), strict=True):
        if len(part):
            torch.mm(x, part.T, out_dtype=torch.float32, out=columns)
    return out
