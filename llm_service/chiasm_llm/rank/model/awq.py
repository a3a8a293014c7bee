"""Reads a slice of an AWQ matrix, and lays it out for the kernels."""

import torch
from torch import Tensor

from chiasm.device.weights import Weights
from chiasm.models.shapes import AWQ_GROUP, awq_names
from chiasm_kernels.packing import Packed

# A stored word holds eight consecutive outputs, at these bits.
_SHIFTS = (0, 16, 4, 20, 8, 24, 12, 28)


def whole_groups(inputs: range) -> range:
    return _widen(inputs, AWQ_GROUP)


def read_packed(weights: Weights, name: str, outputs: range, inputs: range) -> Packed:
    """`name` is that of the matrix before quantisation. `inputs` are whole groups."""
    levels, zeros, scales = awq_names(name)
    groups = range(inputs.start // AWQ_GROUP, inputs.stop // AWQ_GROUP)
    return Packed.of(
        _nibbles(weights, levels, inputs, outputs).T,
        _nibbles(weights, zeros, groups, outputs).T,
        weights.read_as_stored(scales, groups, outputs).T,
    )


def _nibbles(weights: Weights, name: str, rows: range, outputs: range) -> Tensor:
    stored = _widen(outputs, 8)
    words = weights.read_as_stored(name, rows, range(stored.start // 8, stored.stop // 8))
    nibbles = torch.stack([(words >> shift & 15).to(torch.uint8) for shift in _SHIFTS], 2)
    return nibbles.flatten(1).narrow(1, outputs.start - stored.start, len(outputs))


def _widen(part: range, unit: int) -> range:
    return range(part.start // unit * unit, -(-part.stop // unit) * unit)
