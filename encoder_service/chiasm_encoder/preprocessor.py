"""From an image file to tiles of pixels on the tower's device."""

import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from typing import TypeVar

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from chiasm.core import images
from chiasm.device.copier import Copier
from chiasm.models import TilePlan, VisionSpec
from chiasm_encoder import jpeg
from chiasm_kernels import Kernels
from chiasm_kernels.reference import FILTER_SUPPORT

Picture = TypeVar("Picture")

# A picture this many times taller than wide is made short first, or its rows would fill the GPU.
_TALL = 100
# torch never gives pinned memory back, so larger pictures do without.
_MAX_PINNED_BYTES = 16 << 20

warnings.filterwarnings("ignore", "The given NumPy array is not writable", module=__name__)


class Preprocessor:
    """Pillow resizes on the CPU, as in training. A kernel that matches it resizes on a GPU."""

    def __init__(self, spec: VisionSpec, device: torch.device, kernels: Kernels) -> None:
        self._on_gpu = device.type == "cuda"
        self._spec = spec
        self._device = device
        self._kernels = kernels
        self._copier = Copier(device)
        # Decodes a JPEG's rest while its top is cut. Only an idle encoder cuts early.
        self._helper = ThreadPoolExecutor(1, "decode-rest")

    def cut(
        self, data: bytes, header: images.Header, plan: TilePlan, tiles: Sequence[int], early: bool
    ) -> Iterator[dict[int, Tensor]]:
        """The numbered tiles, each [px, px, 3], in one or two lots. It blocks: use a thread.

        With `early`, a JPEG's first row of tiles comes while the rest is still to be decoded.
        """
        if not self._on_gpu:
            yield self._cut(images.decode(data), plan, tiles, self._resize_on_cpu, _to_tensor)
        elif header.plain_jpeg:
            yield from self.cut_jpeg(data, header.size, plan, tiles, early)
        else:
            yield self._cut_decoded(data, plan, tiles)

    def cut_jpeg(
        self, data: bytes, size: tuple[int, int], plan: TilePlan, tiles: Sequence[int], early: bool
    ) -> Iterator[dict[int, Tensor]]:
        width, height = size
        pinned = self._on_gpu and 4 * width * height <= _MAX_PINNED_BYTES
        decoded = torch.empty(height, width, 4, dtype=torch.uint8, pin_memory=pinned)
        pixels = torch.empty(height, width, 3, dtype=torch.uint8, device=self._device)
        decoder, uploaded = jpeg.Decoder(data, decoded.numpy()), 0
        rows, top = self._rows_for_top(plan, height), [t for t in tiles if t < plan.grid_columns]
        decode_rest = decoder.decode_rest
        if early and top and rows < height and decoder.decode_top(rows) and not decoder.ended:
            decode_rest = self._helper.submit(decode_rest).result
            self._fill(pixels[:rows], decoded[:rows])
            uploaded = rows
            yield self.cut_pixels(pixels, plan, top)
            tiles = [tile for tile in tiles if tile not in top]
        if decode_rest():
            self._fill(pixels[uploaded:], decoded[uploaded:])
            yield self.cut_pixels(pixels, plan, tiles)
        else:
            yield self._cut_decoded(data, plan, tiles)  # which says what is wrong with the file

    def cut_pixels(self, pixels: Tensor, plan: TilePlan, tiles: Sequence[int]) -> dict[int, Tensor]:
        """From uint8 [height, width, 3] on the device."""
        return self._cut(pixels, plan, tiles, self._resize_on_gpu, lambda pixels: pixels)

    def _cut_decoded(self, data: bytes, plan: TilePlan, tiles: Sequence[int]) -> dict[int, Tensor]:
        return self.cut_pixels(self._upload(_to_tensor(images.decode(data))), plan, tiles)

    def _rows_for_top(self, plan: TilePlan, height: int) -> int:
        """How many of the picture's rows the filter reaches from the first row of tiles."""
        heights = [height, *(new for _, new in plan.resizes)]
        rows, support = self._spec.tile_px, FILTER_SUPPORT[self._spec.resize_filter]
        for old, new in reversed(list(pairwise(heights))):
            rows = math.ceil(rows * old / new + support * max(1, old / new))
        return rows

    def _fill(self, pixels: Tensor, padded: Tensor) -> None:
        """In bands, so that a large picture is not on the device twice."""
        rows = max(1, _MAX_PINNED_BYTES // padded[0].nbytes)
        for band, source in zip(pixels.split(rows), padded.split(rows), strict=True):
            band.copy_(self._upload(source)[..., :3])

    def _upload(self, pixels: Tensor) -> Tensor:
        return self._copier.upload([pixels])[0]

    def _cut(
        self,
        picture: Picture,
        plan: TilePlan,
        tiles: Sequence[int],
        resize: Callable[[Picture, int, int], Picture],
        to_tensor: Callable[[Picture], Tensor],
    ) -> dict[int, Tensor]:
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
        return {tile: cut[tile] for tile in tiles}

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
