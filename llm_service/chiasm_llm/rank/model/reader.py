"""Reads one layer's slices of the checkpoint into the formats that the kernels take."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from chiasm.device.adapters import AdapterWeights
from chiasm.device.quantized import INPUT_ALIGNMENT, Fp8Matrix, Int4Matrix, Matrix
from chiasm.device.weights import Weights
from chiasm.models import DecoderSpec
from chiasm.models.shapes import layer_roles
from chiasm.planning.sharding import Shard
from chiasm_kernels import AdapterSelection, Kernels, Linear, Lora, make_linear
from chiasm_kernels.linear import with_lora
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
    adapters: tuple[AdapterWeights, AdapterSelection] | None = None

    def tensor(self, role: str, *part: range, dtype: torch.dtype | None = None) -> Tensor:
        return self.weights.read(self._name(role), *part, dtype=dtype)

    def linear(self, parts: Sequence[Rows]) -> Linear:
        """The parts' outputs side by side, from the whole hidden state."""
        bias = None
        if f"{parts[0].role}.bias" in self.spec.tensors:
            bias = torch.cat([self.tensor(f"{part.role}.bias", part.rows) for part in parts])
        hidden = range(self.spec.hidden)
        return make_linear(
            self.kernels, self.matrix(parts, hidden), bias, lora=self.lora(parts, hidden)
        )

    def output_linear(self, role: str, inputs: range) -> Linear:
        """This rank's term of a projection back to the hidden state."""
        held, parts = self.whole_groups(role, inputs), [Rows(role, range(self.spec.hidden))]
        linear, lora = make_linear(self.kernels, self.matrix(parts, held)), self.lora(parts, inputs)
        if held == inputs:
            return with_lora(self.kernels, linear, lora)
        # A rank's inputs can end inside a quantised group. The other rank's count as zero here.
        padding = (inputs.start - held.start, held.stop - inputs.stop)
        return with_lora(self.kernels, lambda x: linear(F.pad(x, padding)), lora)

    def lora(self, parts: Sequence[Rows], inputs: range) -> Lora | None:
        """The adapters' updates to `matrix`. Being linear, they split among ranks as it does."""
        if self.adapters is None:
            return None
        weights, selection = self.adapters
        return selection.bind(weights.stack([(self._name(p.role), p.rows) for p in parts], inputs))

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
