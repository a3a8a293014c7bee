"""From an image file to tiles of pixels on the tower's device."""

import warnings
from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from chiasm import images
from chiasm.models import TilePlan, VisionSpec
from chiasm_kernels import Kernels

Picture = TypeVar("Picture")

# A picture this many times taller than wide is made short first, or its rows would fill the GPU.
_TALL = 100

warnings.filterwarnings("ignore", "The given NumPy array is not writable", module=__name__)


class Cutter:
    """Pillow resizes on the CPU, as in training. A kernel that matches it resizes on a GPU."""

    def __init__(self, spec: VisionSpec, device: torch.device, kernels: Kernels) -> None:
        self._spec = spec
        self._device = device
        self._kernels = kernels

    def cut(self, data: bytes, plan: TilePlan, tiles: Sequence[int]) -> list[Tensor]:
        """The numbered tiles, each [px, px, 3]. It blocks, so call it in a thread."""
        picture = images.decode(data)
        if self._device.type == "cpu":
            return self._cut(picture, plan, tiles, self._resize_on_cpu, _to_tensor)
        pixels = _to_tensor(picture).to(self._device)
        return self._cut(pixels, plan, tiles, self._resize_on_gpu, lambda pixels: pixels)

    def _cut(
        self,
        picture: Picture,
        plan: TilePlan,
        tiles: Sequence[int],
        resize: Callable[[Picture, int, int], Picture],
        to_tensor: Callable[[Picture], Tensor],
    ) -> list[Tensor]:
        px, stages = self._spec.tile_px, [picture]
        for width, height in plan.resizes:
            stages.append(resize(stages[-1], width, height))
        canvas = _centre_on_white(to_tensor(stages[-1]), px)
        cut = [tile for strip in canvas.split(px) for tile in strip.split(px, dim=1)]
        if plan.thumbnail_after is not None and len(cut) in tiles:
            if self._spec.raw_thumbnail:
                planes = canvas.permute(2, 0, 1)[None].float()
                cut.append(F.interpolate(planes, (px, px), mode="bicubic")[0].permute(1, 2, 0))
            else:
                cut.append(to_tensor(resize(stages[plan.thumbnail_after], px, px)))
        return [cut[tile] for tile in tiles]

    def _resize_on_cpu(self, picture: Image.Image, width: int, height: int) -> Image.Image:
        return picture.resize((width, height), Image.Resampling[self._spec.resize_filter.upper()])

    def _resize_on_gpu(self, pixels: Tensor, width: int, height: int) -> Tensor:
        resize, filter = self._kernels.resize, self._spec.resize_filter
        if len(pixels) > max(height, _TALL * pixels.shape[1]):
            pixels = resize(pixels, pixels.shape[1], height, filter)
        return resize(pixels, width, height, filter)


def _centre_on_white(pixels: Tensor, tile_px: int) -> Tensor:
    """Pads to whole tiles."""
    down, across = (-size % tile_px for size in pixels.shape[:2])
    if not (down or across):
        return pixels
    padding = (0, 0, across // 2, across - across // 2, down // 2, down - down // 2)
    return F.pad(pixels, padding, value=255)


def _to_tensor(picture: Image.Image) -> Tensor:
    return torch.from_numpy(np.asarray(picture))
