"""Linear layers whose weights are quantised, and whose inputs are not."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from chiasm_kernels import gpus, reference
from chiasm_kernels.quantized import GROUP, Fp8Weight, Int4Weight
from chiasm_kernels.triton_ops.dependent_launch import await_inputs, pdl_arguments
from chiasm_kernels.triton_ops.fp8_bytes import loadable, widen
from chiasm_kernels.triton_ops.int4 import int4_linear
from chiasm_kernels.triton_ops.matmul import matmul
from chiasm_kernels.triton_ops.matvec import matvec


@triton.jit
def _grouped_matvec(
    out, x, weight, scales, bias,
    OUT: tl.constexpr, IN: tl.constexpr, GROUP: tl.constexpr, GATED: tl.constexpr,
    ROWS: tl.constexpr, RUNS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """One token. A thread takes a run of 16 weights in each row, which needs one scale."""
    EACH: tl.constexpr = 2 if GATED else 1
    first, places = tl.program_id(0) * (ROWS // EACH), tl.arange(0, ROWS)
    rows = tl.minimum(first + places // EACH, OUT - 1) + places % EACH * OUT
    runs = tl.arange(0, RUNS)[:, None, None] * 16
    columns, starts = runs + tl.arange(0, 16)[None, None, :], rows.to(tl.int64)[None, :, None]
    total = tl.zeros((RUNS, ROWS, 1), tl.float32)
    for start in tl.static_range(0, IN, 16 * RUNS):
        inside = start + columns < IN
        values = tl.load(
            weight + starts * IN + start + columns, inside, 0.0, eviction_policy="evict_first"
        )
        at = (start + runs) // GROUP * (EACH * OUT) + starts
        scale = tl.load(scales + at, start + runs < IN, 0.0)
        if start == 0:
            await_inputs(PDL)
        inputs = tl.load(x + start + columns, inside, 0.0).to(tl.float32)
        total += tl.sum(widen(values, tl.float32) * inputs, 2, keep_dims=True) * scale
    result = tl.sum(tl.sum(total, 2), 0)
    if bias is not None:
        result += tl.load(bias + rows)
    if GATED:
        gate, up = tl.split(result.reshape(ROWS // 2, 2))
        result = gate * tl.sigmoid(gate) * up
    outputs = first + tl.arange(0, ROWS // EACH)
    tl.store(out + outputs, result, outputs < OUT)


def _one_token(x: Tensor, weight: Fp8Weight, bias: Tensor | None, gated: bool) -> Tensor:
    if not weight.grouped:
        return matvec(x, loadable(weight.values), scales=weight.scales, bias=bias, gated=gated)
    (height, width), rows = weight.shape, 4
    out = x.new_empty(1, height // (1 + gated))
    _grouped_matvec[(triton.cdiv(height, rows),)](
        out, x, loadable(weight.values), weight.scales, bias, out.shape[1], width, GROUP, gated,
        rows, 128, **pdl_arguments(x.device),
    )  # fmt: skip
    return out


def quantized_linear(
    x: Tensor, weight: Fp8Weight | Int4Weight, bias: Tensor | None = None, *, gated: bool = False
) -> Tensor:
    if isinstance(weight, Int4Weight):
        if weight.group_size == GROUP and not (gated and bias is not None):
            return int4_linear(x, weight, bias, gated=gated)
    elif len(x) == 1:
        return _one_token(x, weight, bias, gated)
    if x.dtype != torch.float32 and not gpus.has_tensor_cores(x.device):
        return reference.quantized_linear(x, weight, bias, gated=gated)  # so that cuBLAS multiplies
    return matmul(x, weight, bias, gated=gated)
