"""Linear layers with FP8 (E4M3) weights, and one scale for each row."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from chiasm_kernels.fp8 import FP8_MAX
from chiasm_kernels.triton_ops.chaining import await_inputs, chained
from chiasm_kernels.triton_ops.matvec import matvec
from chiasm_kernels.triton_ops.pointwise import silu_mul


@triton.jit
def _quantize(
    out, scales, x,
    WIDTH: tl.constexpr, PADDED: tl.constexpr, LARGEST: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    await_inputs(CHAINED)
    row, columns = tl.program_id(0), tl.arange(0, PADDED)
    at = row.to(tl.int64) * WIDTH + columns
    values = tl.load(x + at, columns < WIDTH, 0.0).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(values)), 1e-12) * (1.0 / LARGEST)
    tl.store(scales + row, scale)
    tl.store(out + at, (values * tl.div_rn(1.0, scale)).to(out.dtype.element_ty), columns < WIDTH)


def fp8_linear(
    x: Tensor, weight: Tensor, scales: Tensor, bias: Tensor | None = None, *, gated: bool = False
) -> Tensor:
    if len(x) == 1:
        return matvec(x, weight, scales=scales, bias=bias, gated=gated)
    assert x.is_contiguous()
    (rows, width), padded = x.shape, triton.next_power_of_2(x.shape[1])
    rounded = torch.empty_like(x, dtype=weight.dtype)
    row_scales = x.new_empty(rows, 1, dtype=torch.float32)
    _quantize[(rows,)](
        rounded, row_scales, x, width, padded, FP8_MAX,
        num_warps=min(max(padded // 1024, 1), 16), **chained(x.device),
    )  # fmt: skip
    out = torch._scaled_mm(
        rounded, weight.T, row_scales, scales[None], bias, out_dtype=x.dtype, use_fast_accum=True
    )
    return silu_mul(out) if gated else out
