"""Linear layers with 4-bit weights in groups of 128, laid out as `Int4Weight` says.

One token, or a small batch, unpacks them in registers and so reads a quarter of the bytes. For a
large batch the products take longer than the reading, so cuBLAS gets an unpacked copy.
"""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from chiasm_kernels import gpus
from chiasm_kernels.quantized import GROUP, Int4Weight
from chiasm_kernels.triton_ops.dependent_launch import await_inputs, pdl_arguments
from chiasm_kernels.triton_ops.pointwise import silu_mul

_MOST_FUSED_TOKENS = 128
# A fused product splits its inputs until it has about this many programs.
_PROGRAMS = 400


@triton.jit
def _nibble(word, n: tl.constexpr, POWER: tl.constexpr):
    """Two fp32 factors, whose product is nibble `n` times 2**(POWER - 149).

    Read as an fp32, an integer below 2**24 is itself times 2**-149. So a masked word needs no
    conversion, and for one token a weight costs one AND and one multiply-add.
    """
    SHIFT: tl.constexpr = n // 6 * 8
    BIT: tl.constexpr = 4 * n - SHIFT
    return (word >> SHIFT & 15 << BIT).to(tl.float32, bitcast=True), 2.0 ** (POWER - BIT)


@triton.jit
def _scale(group):
    return (group & -16).to(tl.float32, bitcast=True)


@triton.jit
def _load_quarters(words, groups, rows, quarters, GROUPS: tl.constexpr):
    """Four words for each row and quarter of a group, and that group's scale and zero."""
    inside = quarters < 4 * GROUPS
    at = (rows * GROUPS * 4 + quarters) * 4 + tl.arange(0, 4)[None, None, :]
    return (
        tl.load(words + at, inside, 0, eviction_policy="evict_first"),
        tl.load(groups + rows * GROUPS + quarters // 4, inside, 0),
    )


@triton.jit
def _times_quarters(x, levels, group, quarters, GROUPS: tl.constexpr):
    """[quarters, rows, 1] sums of products, times 2**-59."""
    at = quarters // 4 * 128 + quarters % 4 * 4 + tl.arange(0, 4)[None, None, :]
    products, sums = tl.zeros(levels.shape, tl.float32), tl.zeros(at.shape, tl.float32)
    for n in tl.static_range(8):
        value = tl.load(x + at + 16 * n, quarters < 4 * GROUPS, 0.0).to(tl.float32)
        level, lift = _nibble(levels, n, 90)
        products += level * (value * lift)
        sums += value
    zero, lift = _nibble(group, 0, 90)
    offset = zero * (tl.sum(sums, 2, keep_dims=True) * lift)
    return (tl.sum(products, 2, keep_dims=True) - offset) * _scale(group)


@triton.jit
def _matvec(
    out, x, words, groups, bias,
    OUT: tl.constexpr, GROUPS: tl.constexpr, GATED: tl.constexpr,
    ROWS: tl.constexpr, QUARTERS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """A thread takes one quarter of a group in every row, so it converts each input only once."""
    EACH: tl.constexpr = 2 if GATED else 1
    first, index = tl.program_id(0) * (ROWS // EACH), tl.arange(0, ROWS)
    rows = (tl.minimum(first + index // EACH, OUT - 1) + index % EACH * OUT)[None, :, None]
    quarters = tl.arange(0, QUARTERS)[:, None, None]
    # The first weights are on their way while the kernel before this one still runs.
    levels, group = _load_quarters(words, groups, rows, quarters, GROUPS)
    await_inputs(PDL)
    total = tl.zeros((QUARTERS, ROWS, 1), tl.float32)
    for start in range(QUARTERS, 4 * GROUPS, QUARTERS):
        following = _load_quarters(words, groups, rows, start + quarters, GROUPS)
        total += _times_quarters(x, levels, group, start - QUARTERS + quarters, GROUPS)
        levels, group = following
    last = (4 * GROUPS - 1) // QUARTERS * QUARTERS
    total += _times_quarters(x, levels, group, last + quarters, GROUPS)
    result = tl.sum(tl.sum(total, 2), 0) * 2.0**59
    if GATED:
        gate, up = tl.split(tl.reshape(result, (ROWS // 2, 2)))
        result = gate * tl.sigmoid(gate) * up
    outputs = first + tl.arange(0, ROWS // EACH)
    if bias is not None:
        result += tl.load(bias + outputs, outputs < OUT)
    tl.store(out + outputs, result, outputs < OUT)


@triton.jit
def _weights(levels, group, n: tl.constexpr):
    """The fp32 weight for nibble `n` of each of `levels`. No power of two here may pass 2**127."""
    level, lift = _nibble(levels, n, 127)
    zero, zero_lift = _nibble(group, 0, 127)
    return (level * lift - zero * zero_lift) * (_scale(group) * 2.0**22)


@triton.jit(do_not_specialize=["tokens"])
def _matmul(
    partial, x, words, groups, tokens,
    OUT: tl.constexpr, GROUPS: tl.constexpr, SHARE: tl.constexpr,
    ROWS: tl.constexpr, TOKENS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Sums over a `SHARE` of the groups. Weights are the left factor, which stays in registers."""
    rows, split = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.program_id(1)
    token = tl.arange(0, TOKENS)[None, :]
    starts, word = tl.minimum(rows, OUT - 1) * GROUPS, tl.arange(0, 16)
    inputs = x + tl.minimum(token, tokens - 1) * (GROUPS * 128) + word[:, None]
    await_inputs(PDL)
    total = tl.zeros((ROWS, TOKENS), tl.float32)
    for index in range(split * SHARE, tl.minimum(split * SHARE + SHARE, GROUPS)):
        levels = tl.load(words + (starts + index)[:, None] * 16 + word[None, :])
        group = tl.load(groups + starts + index)[:, None]
        for n in tl.static_range(8):
            weight = _weights(levels, group, n).to(x.dtype.element_ty)
            total = tl.dot(weight, tl.load(inputs + index * 128 + 16 * n), total)
    at = (split * tokens + token) * OUT + rows[:, None]
    tl.store(partial + at, total, (token < tokens) & (rows[:, None] < OUT))


@triton.jit
def _join(
    out, partial, bias,
    OUT: tl.constexpr, SPLITS: tl.constexpr, GATED: tl.constexpr,
    BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    WIDTH: tl.constexpr = 2 * OUT if GATED else OUT
    token, columns = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < OUT
    await_inputs(PDL)
    result, up = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
    for split in tl.static_range(SPLITS):
        at = partial + (split * tl.num_programs(0) + token) * WIDTH + columns
        result += tl.load(at, inside)
        if GATED:
            up += tl.load(at + OUT, inside)
    if bias is not None:
        result += tl.load(bias + columns, inside)
    if GATED:
        result *= tl.sigmoid(result) * up
    tl.store(out + token * OUT + columns, result, inside)


@triton.jit
def _unpack(out, words, groups, COUNT: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr):
    at = tl.minimum(tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), COUNT - 1)
    levels = tl.load(words + at[:, None] * 16 + tl.arange(0, 16)[None, :])
    levels = tl.reshape(levels[:, None, :] >> 4 * tl.arange(0, 8)[None, :, None], (BLOCK, 128))
    weight = _weights(levels, tl.load(groups + at)[:, None], 0)
    await_inputs(PDL)
    tl.store(out + at.to(tl.int64)[:, None] * 128 + tl.arange(0, 128)[None, :], weight)


def _one_token(x: Tensor, weight: Int4Weight, bias: Tensor | None, gated: bool) -> Tensor:
    height, groups = weight.groups.shape
    out = x.new_empty(1, height // (1 + gated))
    rows, quarters = 16, min(max(triton.next_power_of_2(4 * groups), 32), 128)
    _matvec[(triton.cdiv(height, rows),)](
        out, x, weight.words, weight.groups, bias, out.shape[1], groups, gated, rows, quarters,
        num_warps=quarters // 32, **pdl_arguments(x.device),
    )  # fmt: skip
    return out


def _few_tokens(x: Tensor, weight: Int4Weight, bias: Tensor | None, gated: bool) -> Tensor:
    (height, groups), rows = weight.groups.shape, 128
    blocks = triton.cdiv(height, rows)
    share = triton.cdiv(groups, max(1, _PROGRAMS // blocks))
    partial = x.new_empty(triton.cdiv(groups, share), len(x), height, dtype=torch.float32)
    _matmul[blocks, len(partial)](
        partial, x, weight.words, weight.groups, len(x), height, groups, share,
        rows, max(16, triton.next_power_of_2(len(x))), **pdl_arguments(x.device),
    )  # fmt: skip
    out = x.new_empty(len(x), height // (1 + gated))
    _join[len(x), triton.cdiv(out.shape[1], 512)](
        out, partial, bias, out.shape[1], len(partial), gated, 512, **pdl_arguments(x.device)
    )
    return out


def _many_tokens(x: Tensor, weight: Int4Weight, bias: Tensor | None, gated: bool) -> Tensor:
    count = weight.groups.numel()
    unpacked = x.new_empty(len(weight.groups), x.shape[1])
    _unpack[(triton.cdiv(count, 64),)](
        unpacked, weight.words, weight.groups, count, 64, **pdl_arguments(x.device)
    )
    out = F.linear(x, unpacked, bias)
    return silu_mul(out) if gated else out


def int4_linear(
    x: Tensor, weight: Int4Weight, bias: Tensor | None = None, *, gated: bool = False
) -> Tensor:
    assert x.is_contiguous() and x.shape[1] == GROUP * weight.groups.shape[1]
    if len(x) == 1:
        return _one_token(x, weight, bias, gated)
    # Without tensor cores, which fp32 never gets, cuBLAS is faster at any size.
    if (
        len(x) <= _MOST_FUSED_TOKENS
        and x.dtype != torch.float32
        and gpus.has_tensor_cores(x.device)
    ):
        return _few_tokens(x, weight, bias, gated)
    return _many_tokens(x, weight, bias, gated)
