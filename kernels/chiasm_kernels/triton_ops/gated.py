"""The gate and up projections of a batch, with SiLU and the product applied in registers.

It multiplies about as fast as cuBLAS, and saves writing and reading a result of twice the size.
"""

import functools

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from chiasm_kernels import gpus
from chiasm_kernels.triton_ops.dependent_launch import await_inputs, pdl_arguments

_TOKENS, _OUTPUTS, _DEPTH = 128, 128, 64
# With fewer tokens, cuBLAS's smaller blocks are faster in most models.
_FEW_TOKENS = 96
# From two blocks of tokens up to here, cuBLAS fills the GPU better.
_MANY_TOKENS = 512
# A small batch gives each program a strip of outputs, sized so that one wave covers them all. Block
# sizes must be powers of two, so a strip is two blocks side by side.
_STRIPS = [(16, 16), (32, 16), (32, 32), (64, 16), (64, 32), (64, 64), (128, 16)]
_SHARED_BYTES = 208 << 10


@triton.jit
def _gate(total, DTYPE: tl.constexpr, TOKENS: tl.constexpr, OUTPUTS: tl.constexpr):
    """Rounded first, as cuBLAS's result is, so that both give a row the same bits."""
    total = total.to(DTYPE).to(tl.float32)
    gate, up = tl.split(total.reshape(TOKENS, 2, OUTPUTS).permute(0, 2, 1))
    return gate * tl.sigmoid(gate) * up


@triton.jit
def _block(
    out, x, weight, row, column, IN: tl.constexpr, TOKENS: tl.constexpr, OUTPUTS: tl.constexpr,
    DEPTH: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    total = tl.zeros((TOKENS, 2 * OUTPUTS), tl.float32)
    for step in tl.range(tl.cdiv(IN, DEPTH), num_stages=STAGES):
        values = x.load([row, step * DEPTH])
        weights = weight.load([0, column, step * DEPTH]).reshape(2 * OUTPUTS, DEPTH)
        total = tl.dot(values, weights.T, total)
    out.store([row, column], _gate(total, out.dtype, TOKENS, OUTPUTS).to(out.dtype))


@triton.jit(do_not_specialize=["tokens"])
def _gated(
    out, x, weight, half_out, half_weight, tokens, OUT: tl.constexpr, IN: tl.constexpr,
    PROGRAMS: tl.constexpr, TOKENS: tl.constexpr, OUTPUTS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """Neighbouring programs share a block of weights, so that each is read from memory once."""
    token_blocks = tl.cdiv(tokens, TOKENS)
    blocks = token_blocks * tl.cdiv(OUT, OUTPUTS)
    # A last wave that would leave half of the programs idle is made of half blocks.
    rest = blocks % PROGRAMS
    whole = blocks - rest if 2 * rest <= PROGRAMS else blocks
    # Flattened, the next block's loads begin while this one is finished.
    for block in tl.range(tl.program_id(0), whole, PROGRAMS, flatten=True):
        row, column = block % token_blocks * TOKENS, block // token_blocks * OUTPUTS
        _block(out, x, weight, row, column, IN, TOKENS, OUTPUTS, DEPTH, None)
    last, half = whole + tl.program_id(0) // 2, tl.program_id(0) % 2 * (OUTPUTS // 2)
    if last < blocks:
        top, left = last % token_blocks * TOKENS, last // token_blocks * OUTPUTS + half
        _block(half_out, x, half_weight, top, left, IN, TOKENS, OUTPUTS // 2, DEPTH, 5)


@triton.jit(do_not_specialize=["tokens"])
def _gated_strip(
    out, x, left_weight, right_weight, tokens, OUT: tl.constexpr, IN: tl.constexpr,
    TOKENS: tl.constexpr, LEFT: tl.constexpr, RIGHT: tl.constexpr, DEPTH: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    """All the tokens, and LEFT + RIGHT of the outputs."""
    column = tl.program_id(0) * (LEFT + RIGHT)
    await_inputs(PDL)
    left = tl.zeros((TOKENS, 2 * LEFT), tl.float32)
    right = tl.zeros((TOKENS, 2 * RIGHT), tl.float32)
    for step in range(tl.cdiv(IN, DEPTH)):
        values = x.load([0, step * DEPTH])
        weights = left_weight.load([0, column, step * DEPTH])
        left = tl.dot(values, weights.reshape(2 * LEFT, DEPTH).T, left)
        more = right_weight.load([0, column + LEFT, step * DEPTH])
        right = tl.dot(values, more.reshape(2 * RIGHT, DEPTH).T, right)
    _store(out, _gate(left, x.dtype, TOKENS, LEFT), column, tokens, OUT)
    _store(out, _gate(right, x.dtype, TOKENS, RIGHT), column + LEFT, tokens, OUT)


@triton.jit
def _store(out, block, column, tokens, OUT: tl.constexpr):
    rows = tl.arange(0, block.shape[0])[:, None]
    columns = column + tl.arange(0, block.shape[1])[None, :]
    tl.store(out + rows * OUT + columns, block, (rows < tokens) & (columns < OUT))


def can_fuse(x: Tensor, weight: Tensor) -> bool:
    """The kernel is tuned for Hopper, whose TMA needs rows of a multiple of 16 bytes."""
    aligned = x.itemsize == 2 and x.shape[1] % 8 == 0 and len(weight) % 16 == 0
    pays = _FEW_TOKENS <= len(x) <= _TOKENS or len(x) >= _MANY_TOKENS
    return pays and aligned and gpus.is_hopper(x.device)


def fused_gated_linear(x: Tensor, weight: Tensor) -> Tensor:
    (tokens, size_in), size_out = x.shape, len(weight) // 2
    out, programs = x.new_empty(tokens, size_out), gpus.multiprocessors(x.device)
    weight, describe = weight.view(2, size_out, size_in), TensorDescriptor.from_tensor
    if tokens > _TOKENS:
        _gated[(programs,)](
            describe(out, [_TOKENS, _OUTPUTS]), describe(x, [_TOKENS, _DEPTH]),
            describe(weight, [2, _OUTPUTS, _DEPTH]), describe(out, [_TOKENS, _OUTPUTS // 2]),
            describe(weight, [2, _OUTPUTS // 2, _DEPTH]), tokens, size_out, size_in, programs,
            _TOKENS, _OUTPUTS, _DEPTH, num_warps=8, num_stages=3,
        )  # fmt: skip
        return out
    left, right = _strip(size_out, programs)
    stages = min(8, _SHARED_BYTES // ((_TOKENS + 2 * (left + right)) * _DEPTH * x.itemsize))
    _gated_strip[(triton.cdiv(size_out, left + right),)](
        out, describe(x, [_TOKENS, _DEPTH]), describe(weight, [2, left, _DEPTH]),
        describe(weight, [2, right, _DEPTH]), tokens, size_out, size_in, _TOKENS, left, right,
        _DEPTH, num_warps=8, num_stages=stages, **pdl_arguments(x.device),
    )  # fmt: skip
    return out


@functools.cache
def _strip(size_out: int, multiprocessors: int) -> tuple[int, int]:
    """The strip with which the busiest multiprocessor reads the least."""

    def rows_read(strip: tuple[int, int]) -> int:
        return -(-size_out // (sum(strip) * multiprocessors)) * (_TOKENS + 2 * sum(strip))

    return min(_STRIPS, key=rows_read)
