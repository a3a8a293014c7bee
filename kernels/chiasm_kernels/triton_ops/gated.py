"""The gate and up projections of many tokens, with SiLU and the product applied in registers.

It multiplies about as fast as cuBLAS, and saves writing and reading a result of twice the size.
"""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

_TOKENS, _OUTPUTS, _DEPTH = 128, 128, 64
# With fewer tokens, the last wave of tiles leaves too much of the GPU idle.
_LEAST_TOKENS = 512


@triton.jit(do_not_specialize=["tokens"])
def _gated(
    out, x, weight, tokens, OUT: tl.constexpr, IN: tl.constexpr, PROGRAMS: tl.constexpr,
    TOKENS: tl.constexpr, OUTPUTS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """Neighbouring programs share a tile of weights, so that each is read from memory once."""
    token_tiles = tl.cdiv(tokens, TOKENS)
    tiles = token_tiles * tl.cdiv(OUT, OUTPUTS)
    # Flattened, the next tile's loads begin while this one is finished.
    for tile in tl.range(tl.program_id(0), tiles, PROGRAMS, flatten=True):
        row, column = tile % token_tiles * TOKENS, tile // token_tiles * OUTPUTS
        total = tl.zeros((TOKENS, 2 * OUTPUTS), tl.float32)
        for step in range(tl.cdiv(IN, DEPTH)):
            values = x.load([row, step * DEPTH])
            weights = weight.load([0, column, step * DEPTH]).reshape(2 * OUTPUTS, DEPTH)
            total = tl.dot(values, weights.T, total)
        gate, up = tl.split(total.reshape(TOKENS, 2, OUTPUTS).permute(0, 2, 1))
        out.store([row, column], (gate * tl.sigmoid(gate) * up).to(out.dtype))


def can_fuse(x: Tensor, weight: Tensor) -> bool:
    """The tiles are Hopper's, whose copy engine takes rows of a multiple of 16 bytes."""
    aligned = x.itemsize == 2 and x.shape[1] % 8 == 0 and len(weight) % 16 == 0
    return len(x) >= _LEAST_TOKENS and aligned and hopper_multiprocessors(x.device) > 0


def fused_gated_linear(x: Tensor, weight: Tensor) -> Tensor:
    (tokens, size_in), size_out = x.shape, len(weight) // 2
    out, programs = x.new_empty(tokens, size_out), hopper_multiprocessors(x.device) or 1
    _gated[(programs,)](
        TensorDescriptor.from_tensor(out, [_TOKENS, _OUTPUTS]),
        TensorDescriptor.from_tensor(x, [_TOKENS, _DEPTH]),
        TensorDescriptor.from_tensor(weight.view(2, size_out, size_in), [2, _OUTPUTS, _DEPTH]),
        tokens, size_out, size_in, programs, _TOKENS, _OUTPUTS, _DEPTH, num_warps=8, num_stages=3,
    )  # fmt: skip
    return out


@functools.cache
def hopper_multiprocessors(device: torch.device) -> int:
    if device.type != "cuda":
        return 0
    card = torch.cuda.get_device_properties(device)
    return int(card.multi_processor_count) if card.major == 9 else 0
