"""Linear layers that multiply FP8 weights by inputs rounded to FP8, on GPUs that can."""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from chiasm_kernels import gpus
from chiasm_kernels.quantized import FP8_MAX, GROUP, Fp8Weight
from chiasm_kernels.triton_ops.dependent_launch import await_inputs, pdl_arguments
from chiasm_kernels.triton_ops.hopper.skinny import is_skinny, skinny_linear
from chiasm_kernels.triton_ops.matmul import matmul
from chiasm_kernels.triton_ops.pointwise import silu_mul


@triton.jit
def _load_input(x, row, columns, WIDTH: tl.constexpr, ACTIVATION: tl.constexpr):
    """Rounded wherever `reference.activate` rounds, since FP8 would magnify a difference."""
    dtype: tl.constexpr = x.dtype.element_ty
    source = x + row * (2 * WIDTH if ACTIVATION == "swiglu" else WIDTH) + columns
    part = tl.load(source, columns < WIDTH, 0.0).to(tl.float32)
    if ACTIVATION == "swiglu":
        part = part * tl.sigmoid(part) * tl.load(source + WIDTH, columns < WIDTH, 0.0)
    elif ACTIVATION == "gelu":
        part *= 0.5 + 0.5 * tl.erf(part * 0.7071067812)
    elif ACTIVATION == "gelu_tanh":
        part *= tl.sigmoid(1.5957691216 * part * (1.0 + 0.044715 * part * part))
    elif ACTIVATION == "quick_gelu":
        scaled = (1.702 * part).to(dtype).to(tl.float32)
        part *= tl.sigmoid(scaled).to(dtype)
    return part.to(dtype)


@triton.jit
def _quantize_rows(
    out, scales, x,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, ACTIVATION: tl.constexpr, LARGEST: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    """A row waits in registers until its largest value is known."""
    await_inputs(PDL)
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    parts, peaks = (), tl.zeros((BLOCK,), tl.float32)
    for start in tl.static_range(0, WIDTH, BLOCK):
        part = _load_input(x, row, start + columns, WIDTH, ACTIVATION)
        parts += (part,)  # type: ignore[assignment]
        peaks = tl.maximum(peaks, tl.abs(part.to(tl.float32)))
    scale = tl.maximum(tl.max(peaks), 1e-12) * (1.0 / LARGEST)
    tl.store(scales + row, scale)
    target, gain = out + row * WIDTH + columns, tl.div_rn(1.0, scale)
    for index in tl.static_range(len(parts)):
        rounded = (parts[index].to(tl.float32) * gain).to(out.dtype.element_ty)
        tl.store(target + index * BLOCK, rounded, index * BLOCK + columns < WIDTH)


@triton.jit(do_not_specialize=["rows"])
def _quantize_groups(
    out, scales, x, rows,
    WIDTH: tl.constexpr, GROUP: tl.constexpr, GROUPS: tl.constexpr, ACTIVATION: tl.constexpr,
    LARGEST: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """`scales` is [groups, rows], as the product reads them."""
    await_inputs(PDL)
    row, groups = tl.program_id(0).to(tl.int64), tl.program_id(1) * GROUPS + tl.arange(0, GROUPS)
    columns = groups[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
    part = _load_input(x, row, columns, WIDTH, ACTIVATION).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(part), 1), 1e-12) * (1.0 / LARGEST)
    tl.store(scales + groups * rows + row, scale, groups * GROUP < WIDTH)
    rounded = part * tl.div_rn(1.0, scale)[:, None]
    tl.store(out + row * WIDTH + columns, rounded.to(out.dtype.element_ty), columns < WIDTH)


def _cublas_has_groups(device: torch.device) -> bool:
    """It is two to six times as fast as `matmul`, but only on Hopper and from CUDA 12.9."""
    return gpus.is_hopper(device) and [*map(int, (torch.version.cuda or "0").split("."))] >= [12, 9]


def _grouped_linear(
    x: Tensor,
    weight: Fp8Weight,
    bias: Tensor | None,
    gated: bool,
    activation: str | None,
    invariant: bool,
) -> Tensor:
    (tokens, _), (_, width), groups = x.shape, weight.shape, weight.scales.shape[1]
    by_hopper = _cublas_has_groups(x.device) and width % GROUP == 0 and not invariant
    rows = tokens + -tokens % 4 if by_hopper else tokens  # its kernels take rows in fours
    rounded = x.new_empty(rows, width, dtype=weight.values.dtype)
    scales = x.new_empty(groups, rows, dtype=torch.float32)
    _quantize_groups[tokens, triton.cdiv(groups, 16)](
        rounded, scales, x, rows, width, GROUP, 16, activation, FP8_MAX, **pdl_arguments(x.device)
    )
    if not by_hopper:
        return matmul(
            rounded, weight, bias, gated=gated, x_scales=scales, dtype=x.dtype, invariant=invariant
        )
    if is_skinny(rounded[:tokens], weight.values):
        both = scales, weight.scales.T
        out = skinny_linear(rounded[:tokens], weight.values, bias, scales=both, dtype=x.dtype)
        return silu_mul(out) if gated else out
    by_group = F.ScalingType.BlockWise1x128
    out = F.scaled_mm(
        rounded, weight.values.T, scales.T, by_group, weight.scales, by_group, output_dtype=x.dtype
    )[:tokens]
    out = out if bias is None else out.add_(bias)
    return silu_mul(out) if gated else out


def w8a8_linear(
    x: Tensor,
    weight: Fp8Weight,
    bias: Tensor | None = None,
    *,
    gated: bool = False,
    input_activation: str | None = None,
    invariant: bool = False,
) -> Tensor:
    """If `invariant`, `matmul` multiplies in place of cuBLAS."""
    assert x.is_contiguous()
    if weight.grouped:
        return _grouped_linear(x, weight, bias, gated, input_activation, invariant)
    rows, width = len(x), weight.shape[1]
    rounded = x.new_empty(rows, width, dtype=weight.values.dtype)
    scales = x.new_empty(rows, dtype=torch.float32)
    warps = 4 if width <= 8192 else 16
    _quantize_rows[(rows,)](
        rounded, scales, x, width, 256 * warps, input_activation, FP8_MAX,
        num_warps=warps, **pdl_arguments(x.device),
    )  # fmt: skip
    if invariant:
        return matmul(
            rounded, weight, bias, gated=gated, x_scales=scales, dtype=x.dtype, invariant=True
        )
    # The tensor cores' own sums err by less than bfloat16 rounds, but by more than float16 does.
    # With a bias, cuBLAS has no such kernel for long rows.
    fast, by_row = x.dtype == torch.bfloat16 and bias is None, F.ScalingType.RowWise
    out = F.scaled_mm(
        rounded, weight.values.T, scales.view(-1, 1), by_row, weight.scales.view(1, -1), by_row,
        bias=bias, output_dtype=x.dtype, use_fast_accum=fast,
    )  # fmt: skip
    return silu_mul(out) if gated else out
