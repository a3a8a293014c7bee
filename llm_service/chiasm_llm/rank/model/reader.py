"""Reads one layer's slices of the checkpoint into the formats that the kernels take."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from chiasm.device.quantized import INPUT_ALIGNMENT, Fp8Matrix, Int4Matrix, Matrix
from chiasm.device.weights import Weights
from chiasm.models import DecoderSpec
from chiasm.models.shapes import layer_roles
from chiasm.planning.sharding import Shard
from chiasm_kernels import Kernels, Linear, make_linear
from chiasm_kernels.quantized import Fp8Weight, Int4Weight, Weight


class Rows(NamedTuple):
    """Some output rows of the matrix that has this role."""

    role: str
    rows: range
    expert: int = 0


def scaled(part: range, size: int, offset: int = 0) -> range:
    """The channels of these heads."""
    return range(offset + part.start * size, offset + part.stop * size)


@dataclass(frozen=True)
class LayerReader:
    """One layer of one rank. With `fp8`, matrices that are stored in 16 bits are quantised."""

    spec: DecoderSpec
    weights: Weights
    shard: Shard
    kernels: Kernels
    fp8: bool
    layer: int

    def tensor(self, role: str, *part: range, dtype: torch.dtype | None = None) -> Tensor:
        return self.weights.read(self._name(role), *part, dtype=dtype)

    def linear(self, parts: Sequence[Rows]) -> Linear:
        """The parts' outputs side by side, from the whole hidden state."""
        bias = None
        if f"{parts[0].role}.bias" in self.spec.tensors:
            bias = torch.cat([self.tensor(f"{part.role}.bias", part.rows) for part in parts])
        return make_linear(self.kernels, self.matrix(parts, range(self.spec.hidden)), bias)

    def output_linear(self, role: str, inputs: range) -> Linear:
        """This rank's term of a projection back to the hidden state."""
        held = self.whole_groups(role, inputs)
        linear = make_linear(self.kernels, self.matrix([Rows(role, range(self.spec.hidden))], held))
        if held == inputs:
            return linear
        # A rank's inputs can end inside a quantised group. The other rank's count as zero here.
        padding = (inputs.start - held.start, held.stop - inputs.stop)
        return lambda x: linear(F.pad(x, padding))

    def whole_groups(self, role: str, inputs: range) -> range:
        if not self.weights.is_quantized(self._name(role)):
            return inputs
        _, width = layer_roles(self.spec, self.layer)[role]
        stop = min(width, inputs.stop + -inputs.stop % INPUT_ALIGNMENT)
        return range(inputs.start - inputs.start % INPUT_ALIGNMENT, stop)

    def matrix(self, parts: Sequence[Rows], inputs: range) -> Weight:
        """The parts' rows, one after another."""
        read, name = self.weights.read_matrix, self._name
        matrix = _stack(
            [read(name(p.role, p.expert), p.rows, inputs) for p in parts], self.weights.dtype
        )
        if isinstance(matrix, Fp8Matrix):
            return Fp8Weight(*matrix)
        if isinstance(matrix, Int4Matrix):
            return Int4Weight.pack(*matrix)
        return Fp8Weight.quantize(matrix) if self.fp8 else matrix

    def _name(self, role: str, expert: int = 0) -> str:
        return self.spec.tensors[role].format(self.layer, expert)


def _stack(parts: list[Matrix], dtype: torch.dtype) -> Matrix:
    """Parts that are quantised in different ways can only be joined in the model's dtype."""
    quantized = [part for part in parts if not isinstance(part, Tensor)]
    if len(quantized) == len(parts) and len({(type(p), p.scales.shape[1]) for p in quantized}) == 1:
        return type(quantized[0])(*map(torch.cat, zip(*quantized, strict=True)))
    return torch.cat([p if isinstance(p, Tensor) else p.dequantize().to(dtype) for p in parts])
