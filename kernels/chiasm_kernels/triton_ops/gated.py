"""The gate and up projections of a batch, with SiLU and the product applied in registers.

It multiplies about as fast as cuBLAS, and saves writing and reading a result of twice the size.
"""

import functools

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from chiasm_kernels.triton_ops.dependent_launch import await_inputs, pdl_arguments
from chiasm_kernels.triton_ops.devices import hopper_multiprocessors

_TOKENS, _OUTPUTS, _DEPTH = 128, 128, 64
# With fewer tokens, cuBLAS's smaller tiles are faster in most models.
_FEW_TOKENS = 96
# From two tiles of tokens up to here, cuBLAS fills the GPU better.
_MANY_TOKENS = 512
# A tile's sides are powers of two, so a strip of outputs is two tiles side by side.
_STRIPS = [(16, 16), (32, 16), (32, 32), (64, 16), (64, 32), (64, 64), (128, 16)]
_SHARED_BYTES = 208 << 10


@triton.jit
def _gate(total, TOKENS: tl.constexpr, OUTPUTS: tl.constexpr):
    gate, up = tl.split(total.reshape(TOKENS, 2, OUTPUTS).permute(0, 2, 1))
    return gate * tl.sigmoid(gate) * up


@triton.jit
def _tile(
    out, x, weight, row, column, IN: tl.constexpr, TOKENS: tl.constexpr, OUTPUTS: tl.constexpr,
    DEPTH: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    total = tl.zeros((TOKENS, 2 * OUTPUTS), tl.float32)
    for step in tl.range(tl.cdiv(IN, DEPTH), num_stages=STAGES):
        values = x.load([row, step * DEPTH])
        weights = weight.load([0, column, step * DEPTH]).reshape(2 * OUTPUTS, DEPTH)
        total = tl.dot(values, weights.T, total)
    out.store([row, column], _gate(total, TOKENS, OUTPUTS).to(out.dtype))


@triton.jit(do_not_specialize=["tokens"])
def _gated(
    out, x, weight, half_out, half_weight, tokens, OUT: tl.constexpr, IN: tl.constexpr,
    PROGRAMS: tl.constexpr, TOKENS: tl.constexpr, OUTPUTS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """Neighbouring programs share a tile of weights, so that each is read from memory once."""
    token_tiles = tl.cdiv(tokens, TOKENS)
    tiles = token_tiles * tl.cdiv(OUT, OUTPUTS)
    # A last wave that would leave half of the programs idle is made of half tiles.
    rest = tiles % PROGRAMS
    whole = tiles - rest if 2 * rest <= PROGRAMS else tiles
    # Flattened, the next tile's loads begin while this one is finished.
    for tile in tl.range(tl.program_id(0), whole, PROGRAMS, flatten=True):
        row, column = tile % token_tiles * TOKENS, tile // token_tiles * OUTPUTS
        _tile(out, x, weight, row, column, IN, TOKENS, OUTPUTS, DEPTH, None)
    last, half = whole + tl.program_id(0) // 2, tl.program_id(0) % 2 * (OUTPUTS // 2)
    if last < tiles:
        top, left = last % token_tiles * TOKENS, last // token_tiles * OUTPUTS + half
        _tile(half_out, x, half_weight, top, left, IN, TOKENS, OUTPUTS // 2, DEPTH, 5)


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
    _store(out, _gate(left, TOKENS, LEFT), column, tokens, OUT)
    _store(out, _gate(right, TOKENS, RIGHT), column + LEFT, tokens, OUT)


@triton.jit
def _store(out, tile, column, tokens, OUT: tl.constexpr):
    rows = tl.arange(0, tile.shape[0])[:, None]
    columns = column + tl.arange(0, tile.shape[1])[None, :]
    tl.store(out + rows * OUT + columns, tile, (rows < tokens) & (columns < OUT))


def can_fuse(x: Tensor, weight: Tensor) -> bool:
    """The tiles are Hopper's, whose copy engine takes rows of a multiple of 16 bytes."""
    aligned = x.itemsize == 2 and x.shape[1] % 8 == 0 and len(weight) % 16 == 0
    pays = _FEW_TOKENS <= len(x) <= _TOKENS or len(x) >= _MANY_TOKENS
    return pays and aligned and hopper_multiprocessors(x.device) > 0


def fused_gated_linear(x: Tensor, weight: Tensor) -> Tensor:
    (tokens, size_in), size_out = x.shape, len(weight) // 2
    out, programs = x.new_empty(tokens, size_out), hopper_multiprocessors(x.device) or 1
    weight, tiled = weight.view(2, size_out, size_in), TensorDescriptor.from_tensor
    if tokens > _TOKENS:
        _gated[(programs,)](
            tiled(out, [_TOKENS, _OUTPUTS]), tiled(x, [_TOKENS, _DEPTH]),
            tiled(weight, [2, _OUTPUTS, _DEPTH]), tiled(out, [_TOKENS, _OUTPUTS // 2]),
            tiled(weight, [2, _OUTPUTS // 2, _DEPTH]), tokens, size_out, size_in, programs,
            _TOKENS, _OUTPUTS, _DEPTH, num_warps=8, num_stages=3,
        )  # fmt: skip
        return out
    left, right = _strip(size_out, programs)
    stages = min(8, _SHARED_BYTES // ((_TOKENS + 2 * (left + right)) * _DEPTH * x.itemsize))
    _gated_strip[(triton.cdiv(size_out, left + right),)](
        out, tiled(x, [_TOKENS, _DEPTH]), tiled(weight, [2, left, _DEPTH]),
        tiled(weight, [2, right, _DEPTH]), tokens, size_out, size_in, _TOKENS, left, right, _DEPTH,
        num_warps=8, num_stages=stages, **pdl_arguments(x.device),
    )  # fmt: skip
    return out


@functools.cache
def _strip(size_out: int, multiprocessors: int) -> tuple[int, int]:
    """The strip with which the busiest multiprocessor reads the least."""

    def rows_read(strip: tuple[int, int]) -> int:
        return -(-size_out // (sum(strip) * multiprocessors)) * (_TOKENS + 2 * sum(strip))

    return min(_STRIPS, key=rows_read)
