"""How quantised matrices lie in memory. Any leading axes count experts."""

from dataclasses import dataclass
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

# Quantised products advance by this many inputs. No scale changes inside an FP8 group of this size.
GROUP = 128
FP8_MAX = torch.finfo(torch.float8_e4m3fn).max


@dataclass(frozen=True)
class Fp8Weight:
    """A matrix of FP8 (E4M3) values, with a scale for each row or for each GROUP of a row."""

    # [..., outputs, inputs]
    values: Tensor
    # fp32 [..., outputs, 1 or groups]
    scales: Tensor

    def __post_init__(self) -> None:
        """In memory, one group's scales for all outputs lie together, as cuBLAS needs them."""
        object.__setattr__(self, "scales", self.scales.mT.contiguous().mT)

    @classmethod
    def quantize(cls, x: Tensor, *, grouped: bool = False) -> Self:
        width = x.shape[-1]
        groups = (
            F.pad(x, (0, -width % GROUP)).unflatten(-1, (-1, GROUP)) if grouped else x[..., None, :]
        )
        scales = groups.abs().amax(-1).float().clamp_(min=1e-12) * (1 / FP8_MAX)
        values = (groups * scales.reciprocal()[..., None]).flatten(-2)[..., :width]
        return cls(values.to(torch.float8_e4m3fn).contiguous(), scales)

    @property
    def shape(self) -> torch.Size:
        return self.values.shape

    @property
    def grouped(self) -> bool:
        return self.scales.shape[-1] > 1

    @property
    def tensors(self) -> tuple[Tensor, Tensor]:
        return self.values, self.scales

    def dequantize(self) -> Tensor:
        scales = self.scales.repeat_interleave(GROUP, -1) if self.grouped else self.scales
        return self.values.float().mul_(scales[..., : self.shape[-1]])


@dataclass(frozen=True)
class Int4Weight:
    """A matrix whose entries are (level - zero) * scale. Its inputs are padded to whole GROUPs."""

    # int32 [..., outputs, inputs / GROUP, 16]. Nibble n of word w is the level of input 16n + w.
    words: Tensor
    # int32 [..., outputs, inputs / group_size]: an fp32 scale's bits, and the zero in the lowest 4.
    groups: Tensor

    @classmethod
    def pack(cls, levels: Tensor, zeros: Tensor, scales: Tensor) -> Self:
        """`levels` is [outputs, inputs] and the others [outputs, groups]. Levels are 0 to 15."""
        padding, group_size = -levels.shape[1] % GROUP, levels.shape[1] // scales.shape[1]
        nibbles = F.pad(levels, (0, padding)).unflatten(1, (-1, 8, GROUP // 8))
        words = torch.zeros(nibbles[:, :, 0].shape, dtype=torch.int32, device=levels.device)
        for n in range(8):
            words |= nibbles[:, :, n].int() << 4 * n
        groups = scales.float().view(torch.int32) & ~15 | zeros
        return cls(words, F.pad(groups, (0, padding // group_size)).contiguous())

    @property
    def shape(self) -> torch.Size:
        return torch.Size([*self.words.shape[:-2], self.words.shape[-2] * GROUP])

    @property
    def group_size(self) -> int:
        return self.shape[-1] // self.groups.shape[-1]

    @property
    def tensors(self) -> tuple[Tensor, Tensor]:
        return self.words, self.groups

    def dequantize(self) -> Tensor:
        shifts = torch.arange(0, 32, 4, dtype=torch.int32, device=self.words.device)
        levels = (self.words[..., None, :] >> shifts[:, None]).bitwise_and_(15)
        levels, groups = levels.view(*self.groups.shape, -1), self.groups[..., None]
        return (levels.sub_(groups & 15) * (groups & ~15).view(torch.float32)).flatten(-2)


Weight = Tensor | Fp8Weight | Int4Weight


def tensors_of(weight: Weight) -> tuple[Tensor, ...]:
    return (weight,) if isinstance(weight, Tensor) else weight.tensors


def like(weight: Weight, tensors: list[Tensor]) -> Weight:
    """A weight in the same format, made of other tensors."""
    return tensors[0] if isinstance(weight, Tensor) else type(weight)(*tensors)
