"""Kernels that pass over each row once."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from chiasm_kernels.triton_ops.dependent_launch import await_inputs, pdl_arguments


@triton.jit
def _embed(out, tokens, sampled, table, first_id, ids, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    token = tl.load(tokens + row)
    entry = tl.where(token < 0, tl.load(sampled - 1 - token, token < 0), token) - first_id
    held = (entry >= 0) & (entry < ids) & (columns < WIDTH)
    values = tl.load(table + entry.to(tl.int64) * WIDTH + columns, held, 0.0)
    tl.store(out + row * WIDTH + columns, values, columns < WIDTH)


def embed(out: Tensor, tokens: Tensor, sampled: Tensor, table: Tensor, first_id: int) -> None:
    rows, width = out.shape
    _embed[rows, triton.cdiv(width, 1024)](
        out, tokens, sampled, table, first_id, len(table), width, 1024
    )


@triton.jit
def _add_norm(
    out, residual, update, scale, weight, bias, eps,
    WIDTH: tl.constexpr, PADDED: tl.constexpr, CENTER: tl.constexpr, OFFSET: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    columns = tl.arange(0, PADDED)
    inside = columns < WIDTH
    at = tl.program_id(0).to(tl.int64) * WIDTH + columns
    gain = tl.load(weight + columns, inside).to(tl.float32) + OFFSET
    await_inputs(PDL)
    x = tl.load(residual + at, inside, 0.0)
    if update is not None:
        added = tl.load(update + at, inside, 0.0).to(tl.float32)
        if scale is not None:
            added *= tl.load(scale + columns, inside, 0.0).to(tl.float32)
        x += added
        tl.store(residual + at, x, inside)
    if CENTER:
        x = tl.where(inside, x - tl.sum(x) / WIDTH, 0.0)
    x *= tl.rsqrt(tl.sum(x * x) / WIDTH + eps) * gain
    if bias is not None:
        x += tl.load(bias + columns, inside).to(tl.float32)
    tl.store(out + at, x, inside)


def add_norm(
    residual: Tensor,
    update: Tensor | None,
    weight: Tensor,
    eps: float,
    *,
    scale: Tensor | None = None,
    bias: Tensor | None = None,
    center: bool = False,
    offset: float = 0.0,
) -> Tensor:
    rows, width = residual.shape
    assert residual.is_contiguous() and (update is None or update.is_contiguous())
    out = torch.empty_like(residual, dtype=weight.dtype)
    padded = triton.next_power_of_2(width)
    _add_norm[(rows,)](
        out, residual, update, scale, weight, bias, eps, width, padded, center, offset,
        num_warps=min(max(padded // 512, 1), 16), **pdl_arguments(out.device),
    )  # fmt: skip
    return out


@triton.jit
def _silu_mul(out, gate_up, WIDTH: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr):
    await_inputs(PDL)
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    gate = tl.load(gate_up + 2 * row * WIDTH + columns, inside).to(tl.float32)
    up = tl.load(gate_up + (2 * row + 1) * WIDTH + columns, inside).to(tl.float32)
    tl.store(out + row * WIDTH + columns, gate * tl.sigmoid(gate) * up, inside)


def silu_mul(gate_up: Tensor) -> Tensor:
    assert gate_up.is_contiguous()
    rows, width = len(gate_up), gate_up.shape[1] // 2
    out = gate_up.new_empty(rows, width)
    _silu_mul[rows, triton.cdiv(width, 2048)](
        out, gate_up, width, 2048, **pdl_arguments(out.device)
    )
    return out


@triton.jit
def _sigmoid_mul(out, x, gate, stride, WIDTH: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr):
    await_inputs(PDL)
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    value = tl.load(x + row * WIDTH + columns, inside).to(tl.float32)
    value *= tl.sigmoid(tl.load(gate + row * stride + columns, inside).to(tl.float32))
    tl.store(out + row * WIDTH + columns, value, inside)


def sigmoid_mul(x: Tensor, gate: Tensor) -> Tensor:
    assert x.is_contiguous()
    (rows, width), out = x.shape, torch.empty_like(x)
    _sigmoid_mul[rows, triton.cdiv(width, 2048)](
        out, x, gate, gate.stride(0), width, 2048, **pdl_arguments(x.device)
    )
    return out


@triton.jit(do_not_specialize=["stride"], do_not_specialize_on_alignment=["logits"])
def _logsumexp(out, logits, stride, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    """PyTorch's order of summation would depend on the number of rows, and on their alignment."""
    row = logits + tl.program_id(0).to(tl.int64) * stride
    peaks, sums = tl.full((BLOCK,), -3e38, tl.float32), tl.zeros((BLOCK,), tl.float32)
    for start in range(0, WIDTH, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        x = tl.load(row + columns, columns < WIDTH, -float("inf"))
        new_peaks = tl.maximum(peaks, x)
        sums, peaks = sums * tl.exp(peaks - new_peaks) + tl.exp(x - new_peaks), new_peaks
    peak = tl.max(peaks)
    tl.store(out + tl.program_id(0), peak + tl.log(tl.sum(sums * tl.exp(peaks - peak))))


def logsumexp(logits: Tensor) -> Tensor:
    assert logits.stride(1) == 1
    (rows, width), out = logits.shape, logits.new_empty(len(logits), 1)
    block = min(8192, triton.next_power_of_2(width))
    _logsumexp[(rows,)](out, logits, logits.stride(0), width, block, num_warps=max(1, block // 512))
    return out
