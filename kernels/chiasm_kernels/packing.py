"""How 4-bit weights lie in memory."""

from dataclasses import dataclass

import torch
from torch import Tensor

# This many consecutive inputs of one output share a scale and a zero.
GROUP = 128


@dataclass(frozen=True)
class Packed:
    """A matrix [outputs, inputs] whose entries are (level - zero) * scale."""

    # int32 [outputs, groups, 16]. Nibble n of word w is the level of the group's input 16n + w.
    words: Tensor
    # int32 [outputs, groups]: the bits of the fp32 scale, with the zero in the lowest nibble.
    groups: Tensor

    @classmethod
    def of(cls, levels: Tensor, zeros: Tensor, scales: Tensor) -> "Packed":
        """`levels` is [outputs, inputs] and the others [outputs, groups]. Levels are 0 to 15."""
        nibbles = levels.unflatten(1, (-1, 8, GROUP // 8))
        words = torch.zeros(nibbles[:, :, 0].shape, dtype=torch.int32, device=levels.device)
        for n in range(8):
            words |= nibbles[:, :, n].int() << 4 * n
        return cls(words, (scales.float().view(torch.int32) & ~15 | zeros).contiguous())

    @classmethod
    def stack(cls, parts: list["Packed"]) -> "Packed":
        """The outputs of one matrix after those of another."""
        return cls(torch.cat([p.words for p in parts]), torch.cat([p.groups for p in parts]))

    def unpack(self, dtype: torch.dtype) -> Tensor:
        shifts = torch.arange(0, 32, 4, dtype=torch.int32, device=self.words.device)
        levels = (self.words[:, :, None] >> shifts[:, None]).bitwise_and_(15).flatten(2)
        groups = self.groups[:, :, None]
        return (levels.sub_(groups & 15) * (groups & ~15).view(torch.float32)).to(dtype).flatten(1)
