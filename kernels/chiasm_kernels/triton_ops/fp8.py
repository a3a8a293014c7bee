"""Linear layers with FP8 (E4M3) weights, and one scale for each row."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from chiasm_kernels.fp8 import FP8_MAX
from chiasm_kernels.triton_ops.dependent_launch import await_inputs, pdl_arguments
from chiasm_kernels.triton_ops.matvec import matvec
from chiasm_kernels.triton_ops.pointwise import silu_mul


@triton.jit
def _quantize(
    out, scales, x,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, GATED: tl.constexpr, LARGEST: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    """A row waits in registers until its largest value is known."""
    await_inputs(PDL)
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    source = x + row * (2 * WIDTH if GATED else WIDTH) + columns
    parts, peaks = (), tl.zeros((BLOCK,), tl.float32)
    for start in tl.static_range(0, WIDTH, BLOCK):
        part = tl.load(source + start, start + columns < WIDTH, 0.0)
        if GATED:
            gate = part.to(tl.float32)
            up = tl.load(source + WIDTH + start, start + columns < WIDTH, 0.0).to(tl.float32)
            part = (gate * tl.sigmoid(gate) * up).to(part.dtype)
        parts += (part,)  # type: ignore[assignment]
        peaks = tl.maximum(peaks, tl.abs(part.to(tl.float32)))
    scale = tl.maximum(tl.max(peaks), 1e-12) * (1.0 / LARGEST)
    tl.store(scales + row, scale)
    target, gain = out + row * WIDTH + columns, tl.div_rn(1.0, scale)
    for index in tl.static_range(len(parts)):
        rounded = (parts[index].to(tl.float32) * gain).to(out.dtype.element_ty)
        tl.store(target + index * BLOCK, rounded, index * BLOCK + columns < WIDTH)


def fp8_linear(
    x: Tensor,
    weight: Tensor,
    scales: Tensor,
    bias: Tensor | None = None,
    *,
    gated: bool = False,
    gated_input: bool = False,
) -> Tensor:
    if len(x) == 1:
        x = silu_mul(x) if gated_input else x
        return matvec(x, weight, scales=scales, bias=bias, gated=gated)
    assert x.is_contiguous()
    rows, width = len(x), weight.shape[1]
    rounded = x.new_empty(rows, width, dtype=weight.dtype)
    row_scales = x.new_empty(rows, 1, dtype=torch.float32)
    warps = 4 if width <= 8192 else 16
    _quantize[(rows,)](
        rounded, row_scales, x, width, 256 * warps, gated_input, FP8_MAX,
        num_warps=warps, **pdl_arguments(x.device),
    )  # fmt: skip
    # The tensor cores' own sums err by less than bfloat16 rounds, but by more than float16 does.
    # With a bias, cuBLAS has no such kernel for long rows.
    fast = x.dtype == torch.bfloat16 and bias is None
    out = torch._scaled_mm(
        rounded, weight.T, row_scales, scales[None], bias, out_dtype=x.dtype, use_fast_accum=fast
    )
    return silu_mul(out) if gated else out
