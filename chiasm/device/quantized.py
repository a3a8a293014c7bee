"""The ways in which checkpoints store a quantised matrix, each read into one of two plain forms."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from chiasm.device.tensor_files import StoredTensor
from chiasm.models.quantization import FP8_BLOCK, INT4_GROUPS
from chiasm.models.tensors import Shape

# A slice of a quantised matrix's inputs begins on a multiple of this, so that no group is cut.
INPUT_ALIGNMENT = 128
FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
_INT32, _FP8 = (torch.int32,), (torch.float8_e4m3fn,)
# The bits at which a stored word holds eight consecutive values.
_AWQ_SHIFTS = (0, 16, 4, 20, 8, 24, 12, 28)
_PLAIN_SHIFTS = tuple(range(0, 32, 4))

# Takes a tensor's name and a range of each leading axis.
Read = Callable[..., Tensor]


class Fp8Matrix(NamedTuple):
    """FP8 values [outputs, inputs], and fp32 scales for each row, or each 128 of its inputs."""

    values: Tensor
    scales: Tensor

    def dequantize(self) -> Tensor:
        scales = self.scales.repeat_interleave(FP8_BLOCK if self.scales.shape[1] > 1 else 1, 1)
        return self.values.float() * scales[:, : self.values.shape[1]]


class Int4Matrix(NamedTuple):
    """(levels - zeros) * scales. Levels are [outputs, inputs], and the others [outputs, groups]."""

    levels: Tensor
    zeros: Tensor
    scales: Tensor

    def dequantize(self) -> Tensor:
        levels: Tensor = self.levels.unflatten(1, (self.scales.shape[1], -1)).float()
        return ((levels - self.zeros[..., None]) * self.scales[..., None]).flatten(1)


Matrix = Tensor | Fp8Matrix | Int4Matrix


class Part(NamedTuple):
    """One of the tensors that stand for a matrix, and what it may look like."""

    name: str
    shapes: list[Shape]
    dtypes: tuple[torch.dtype, ...]


@dataclass(frozen=True)
class _Stored:
    """`module` is the matrix's name up to `weight`, and `shape` its shape before quantisation."""

    module: str
    shape: Shape
    tensors: Mapping[str, StoredTensor]


class Awq(_Stored):
    """AutoAWQ's and LMDeploy's GEMM layout: inputs first, and eight outputs to a word."""

    def parts(self) -> Iterator[Part]:
        outputs, inputs = self.shape
        groups = [inputs // size for size in INT4_GROUPS if inputs % size == 0]
        yield Part(self.module + "qweight", [(inputs, outputs // 8)], _INT32)
        yield Part(self.module + "scales", [(count, outputs) for count in groups], FLOATS)
        count = self.tensors[self.module + "scales"].shape[0]
        yield Part(self.module + "qzeros", [(count, outputs // 8)], _INT32)

    def read(self, read: Read, outputs: range, inputs: range) -> Int4Matrix:
        groups = _divide(inputs, self.shape[1] // self.tensors[self.module + "scales"].shape[0])
        levels, zeros = (
            _unpack(read(self.module + name, rows, _divide(outputs, 8)), outputs, _AWQ_SHIFTS).T
            for name, rows in (("qweight", inputs), ("qzeros", groups))
        )
        return Int4Matrix(levels, zeros, read(self.module + "scales", groups, outputs).T.float())


class PackedInt4(_Stored):
    """compressed-tensors' `pack-quantized`. Signed values are stored with 8 added."""

    def parts(self) -> Iterator[Part]:
        outputs, inputs = self.shape
        groups = [1, *(inputs // size for size in INT4_GROUPS if inputs % size == 0)]
        yield Part(self.module + "weight_packed", [(outputs, -(-inputs // 8))], _INT32)
        yield Part(self.module + "weight_scale", [(outputs, count) for count in groups], FLOATS)
        count = self.tensors[self.module + "weight_scale"].shape[1]
        if (name := self.module + "weight_zero_point") in self.tensors:
            yield Part(name, [(-(-outputs // 8), count)], _INT32)
        if (name := self.module + "weight_shape") in self.tensors:
            yield Part(name, [(2,)], (torch.int32, torch.int64))

    def read(self, read: Read, outputs: range, inputs: range) -> Int4Matrix:
        size = self.shape[1] // self.tensors[self.module + "weight_scale"].shape[1]
        groups = _divide(inputs, size)
        words = read(self.module + "weight_packed", outputs, _divide(inputs, 8))
        scales = read(self.module + "weight_scale", outputs, groups).float()
        zeros = torch.full_like(scales, 8, dtype=torch.uint8)
        if (name := self.module + "weight_zero_point") in self.tensors:
            zeros = _unpack(read(name, _divide(outputs, 8), groups).T, outputs, _PLAIN_SHIFTS).T
        if size not in INT4_GROUPS:  # one scale for a whole row
            count = len(inputs) // max(n for n in INT4_GROUPS if len(inputs) % n == 0)
            zeros, scales = zeros.expand(-1, count), scales.expand(-1, count)
        return Int4Matrix(_unpack(words, inputs, _PLAIN_SHIFTS), zeros, scales)


class Fp8(_Stored):
    """E4M3 values with a scale for the whole matrix, for each row, or for each square block.

    Despite its name, transformers' `weight_scale_inv` multiplies the values too.
    """

    @property
    def _scale(self) -> str:
        inverse = self.module + "weight_scale_inv"
        return inverse if inverse in self.tensors else self.module + "weight_scale"

    def parts(self) -> Iterator[Part]:
        blocks = tuple(-(-size // FP8_BLOCK) for size in self.shape)
        yield Part(self.module + "weight", [self.shape], _FP8)
        yield Part(self._scale, [blocks, (self.shape[0], 1), ()], FLOATS)

    def read(self, read: Read, outputs: range, inputs: range) -> Fp8Matrix:
        scales = torch.atleast_2d(read(self._scale).float())
        rows = torch.arange(outputs.start, outputs.stop, device=scales.device)
        if len(scales) != self.shape[0]:
            rows = (rows // FP8_BLOCK).clamp_(max=len(scales) - 1)
        groups = _divide(inputs, FP8_BLOCK) if scales.shape[1] > 1 else range(1)
        values = read(self.module + "weight", outputs, inputs)
        return Fp8Matrix(values, scales[rows, groups.start : groups.stop])


QuantizedFormat = Awq | PackedInt4 | Fp8


def find_format(
    name: str, shape: Shape, tensors: Mapping[str, StoredTensor]
) -> QuantizedFormat | None:
    """How the matrix of this name is stored. None if it is not quantised."""
    module = name.removesuffix("weight")
    if len(shape) != 2:
        return None
    if module + "qweight" in tensors:
        return Awq(module, shape, tensors)
    if module + "weight_packed" in tensors:
        return PackedInt4(module, shape, tensors)
    if name in tensors and tensors[name].dtype in _FP8:
        return Fp8(module, shape, tensors)
    return None


def _divide(part: range, unit: int) -> range:
    """The units that `part` touches."""
    return range(part.start // unit, -(-part.stop // unit))


def _unpack(words: Tensor, wanted: range, shifts: tuple[int, ...]) -> Tensor:
    """The wanted columns, from the words that hold them."""
    nibbles = torch.stack([(words >> shift & 15).to(torch.uint8) for shift in shifts], 2)
    return nibbles.flatten(1).narrow(1, wanted.start % 8, len(wanted))
