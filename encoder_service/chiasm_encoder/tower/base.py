"""What the runner needs of a vision tower."""

from abc import ABC, abstractmethod
from collections.abc import Generator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from chiasm.device.weights import with_progress
from chiasm_encoder.tower.layers import TowerReader


class Encoded(NamedTuple):
    """A batch's feature rows, tile after tile."""

    features: Tensor
    # fp32 [rows, 2]: each row's largest magnitude before the projector, and after it.
    peaks: Tensor


# A forward pass that pauses between steps, so that its caller can report progress or do other work.
Steps = Generator[None, None, Encoded]


class VisionTower(ABC):
    """A vision transformer with its projector.

    A tile is [height, width, 3] levels of 0 to 255, or of a video [height, width, frames, 3].
    """

    # The batch sizes, in feature rows and ascending, to which a GPU pads its batches.
    buckets: Sequence[int]

    def __init__(self, read: TowerReader, columns: int) -> None:
        self.spec = spec = read.spec
        self.device, self.dtype = read.weights.device, read.weights.dtype
        self.pixel_dtype = torch.float32 if spec.raw_thumbnail else torch.uint8
        self._columns = columns
        self._kernels = read.kernels
        self._selection, self._adapter = read.selection, 0
        self._mean = 255 * torch.tensor(spec.mean, device=self.device)
        self._gain = 1 / (255 * torch.tensor(spec.std, device=self.device))
        self._patch_embedding = read.patch_embedding()
        self._layers = [
            read.at(index).layer() for index in with_progress(spec.used_layers, "vision tower")
        ]

    def use_adapter(self, number: int) -> None:
        """Chooses the LoRA adapter for all that is launched from now on. 0 is the base model."""
        if number != self._adapter:
            self._selection.ids.fill_(number)
            self._adapter = number

    def separators(self) -> Tensor:
        """The feature rows that `tiling.SEPARATORS` stands for."""
        return torch.empty(0, self._columns * (1 + len(self.spec.deepstack)))

    def rows(self, tile: Tensor) -> int:
        """The feature rows that the tile gives."""
        return (tile.shape[0] // self.spec.square_px) * (tile.shape[1] // self.spec.square_px)

    @abstractmethod
    def grey_tiles(self, rows: int) -> list[Tensor]:
        """Tiles that fill a bucket of this size, for warming up."""

    @abstractmethod
    def pack(self, tiles: Sequence[Tensor], rows: int) -> list[Tensor]:
        """The inputs of `forward`, padded to `rows` feature rows.

        Their shapes depend on `rows` alone, so one CUDA graph serves every batch of a bucket.
        """

    @abstractmethod
    def forward(self, inputs: Sequence[Tensor]) -> Steps:
        """On a GPU it never waits for the device, so it can be captured."""

    def _normalized(self, pixels: Tensor) -> Tensor:
        return ((pixels - self._mean) * self._gain).to(self.dtype)


def peaks_of(squares: Tensor, features: Tensor) -> Tensor:
    """`Encoded.peaks`. NaN propagates."""
    return torch.stack([x.abs().amax(1).float() for x in (squares, features)], 1)
