"""From an image file to tiles of pixels on the tower's device."""

import math
import threading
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
from chiasm.core.media.files import Pixels
from chiasm.device.copier import Copier
from chiasm.models import TilePlan, VisionSpec
from chiasm_encoder import jpeg
from chiasm_kernels import Kernels
from chiasm_kernels.reference import FILTER_SUPPORT

Picture = TypeVar("Picture")
# Each is [height, width, 3], or of a video [height, width, frames, 3], by its number in the plan.
Tiles = dict[int, Tensor]

# A picture this many times taller than wide is made short first, or widening it would fill the GPU.
_TALL = 100
# torch never gives pinned memory back, so larger pictures do without.
_MAX_PINNED_BYTES = 16 << 20

warnings.filterwarnings("ignore", "The given NumPy array is not writable", module=__name__)


class Preprocessor:
    """Decodes, resizes and cuts pictures. Its methods block, and several threads may call them.

    Pillow resizes on the CPU, as in training. A kernel that matches it resizes on a GPU.
    """

    def __init__(self, spec: VisionSpec, device: torch.device, kernels: Kernels) -> None:
        self._on_gpu = device.type == "cuda"
        self._spec = spec
        self._device = device
        self._kernels = kernels
        self._copier = Copier(device)
        # Threads upload and resize one at a time, so that the GPU holds one picture at full size.
        self._device_lock = threading.Lock()
        # Decodes the rest of a JPEG while its top is resized. One is enough for an idle encoder.
        self._helper = ThreadPoolExecutor(1, "decode-rest")

    def tiles(
        self, data: bytes, header: images.Header, plan: TilePlan, wanted: Sequence[int], early: bool
    ) -> Iterator[Tiles]:
        """Yields the wanted tiles, in one or two groups.

        With `early`, a JPEG's top row of tiles comes while the rest is still to be decoded.
        """
        if not self._on_gpu:
            yield self._cut(images.decode(data), plan, wanted, self._resize_on_cpu, _to_tensor)
        elif header.plain_jpeg:
            yield from self.tiles_of_jpeg(data, header.size, plan, wanted, early)
        else:
            yield self._tiles_of_any_file(data, plan, wanted)

    def tiles_of_jpeg(
        self, data: bytes, size: tuple[int, int], plan: TilePlan, wanted: Sequence[int], early: bool
    ) -> Iterator[Tiles]:
        width, height = size
        pinned = self._on_gpu and 4 * width * height <= _MAX_PINNED_BYTES
        decoded = torch.empty(height, width, 4, dtype=torch.uint8, pin_memory=pinned)
        decoder, pixels, uploaded = jpeg.JpegDecoder(data, decoded.numpy()), None, 0
        lines, top = self._lines_for_top(plan, height), [t for t in wanted if t < plan.grid_columns]
        decode_rest = decoder.decode_rest
        if early and top and lines < height and decoder.decode_top(lines) and not decoder.ended:
            decode_rest = self._helper.submit(decode_rest).result
            pixels, uploaded = self._empty(size), lines
            self._fill(pixels[:lines], decoded[:lines])
            yield self.tiles_of_pixels(pixels, plan, top)
            wanted = [tile for tile in wanted if tile not in top]
        if not decode_rest():
            # The general decoder mends the file, or says what is wrong with it.
            yield self._tiles_of_any_file(data, plan, wanted)
            return
        with self._device_lock:
            pixels = self._empty(size) if pixels is None else pixels
            self._fill(pixels[uploaded:], decoded[uploaded:])
            tiles = self.tiles_of_pixels(pixels, plan, wanted)
            del pixels
        yield tiles

    def tiles_of_pixels(self, pixels: Tensor, plan: TilePlan, wanted: Sequence[int]) -> Tiles:
        """From uint8 [height, width, 3] on the device."""
        return self._cut(pixels, plan, wanted, self._resize_on_gpu, lambda pixels: pixels)

    def tiles_of_page(self, page: Pixels, plan: TilePlan, wanted: Sequence[int]) -> Tiles:
        if self._on_gpu:
            return self._upload_and_cut(_levels(page), plan, wanted)
        picture = Image.frombytes("RGB", page.size, page.data)
        return self._cut(picture, plan, wanted, self._resize_on_cpu, _to_tensor)

    def tile_of_frames(self, frames: Sequence[Pixels], plan: TilePlan) -> Tensor:
        """From the frames that one of the tower's patches spans.

        Video processors resize with torch, which rounds some pixels unlike Pillow. Frames mostly
        shrink, so doing it on the host also makes the upload small.
        """
        width, height = plan.resized
        mode = "bilinear" if self._spec.resize_filter == "bilinear" else "bicubic"
        planes = (_levels(frame).permute(2, 0, 1)[None] for frame in frames)
        resized = [F.interpolate(x, (height, width), mode=mode, antialias=True) for x in planes]
        tile = torch.cat(resized).permute(2, 3, 0, 1).contiguous().squeeze(2)
        with self._device_lock:
            return self._copier.upload([tile])[0]

    def _tiles_of_any_file(self, data: bytes, plan: TilePlan, wanted: Sequence[int]) -> Tiles:
        return self._upload_and_cut(_to_tensor(images.decode(data)), plan, wanted)

    def _upload_and_cut(self, decoded: Tensor, plan: TilePlan, wanted: Sequence[int]) -> Tiles:
        size = decoded.shape[1], decoded.shape[0]
        with self._device_lock:
            return self.tiles_of_pixels(self._fill(self._empty(size), decoded), plan, wanted)

    def _lines_for_top(self, plan: TilePlan, height: int) -> int:
        """How many of the picture's lines the resize filter reaches from the top row of tiles."""
        heights = [height, *(new for _, new in plan.resizes)]
        lines = self._spec.tile_px or plan.resized[1]
        support = FILTER_SUPPORT[self._spec.resize_filter]
        for old, new in reversed(list(pairwise(heights))):
            lines = math.ceil(lines * old / new + support * max(1, old / new))
        return lines

    def _empty(self, size: tuple[int, int]) -> Tensor:
        return torch.empty(size[1], size[0], 3, dtype=torch.uint8, device=self._device)

    def _fill(self, pixels: Tensor, decoded: Tensor) -> Tensor:
        """Uploads in bands, so that a large picture is not on the device twice."""
        lines = max(1, _MAX_PINNED_BYTES // decoded[0].nbytes)
        for band, source in zip(pixels.split(lines), decoded.split(lines), strict=True):
            band.copy_(self._copier.upload([source])[0][..., :3])
        return pixels

    def _cut(
        self,
        picture: Picture,
        plan: TilePlan,
        wanted: Sequence[int],
        resize: Callable[[Picture, int, int], Picture],
        to_tensor: Callable[[Picture], Tensor],
    ) -> Tiles:
        stages = [picture]
        for width, height in plan.resizes:
            stages.append(resize(stages[-1], width, height))
        if (px := self._spec.tile_px) is None:
            return {0: to_tensor(stages[-1])}
        canvas = _centre_on_white(to_tensor(stages[-1]), px)
        tiles = [tile for strip in canvas.split(px) for tile in strip.split(px, dim=1)]
        if plan.thumbnail_after is not None and len(tiles) in wanted:
            if self._spec.raw_thumbnail:
                planes = canvas.permute(2, 0, 1)[None].float()
                tiles.append(F.interpolate(planes, (px, px), mode="bicubic")[0].permute(1, 2, 0))
            else:
                tiles.append(to_tensor(resize(stages[plan.thumbnail_after], px, px)))
        return {tile: tiles[tile] for tile in wanted}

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


def _levels(pixels: Pixels) -> Tensor:
    width, height = pixels.size
    return torch.from_numpy(np.frombuffer(pixels.data, np.uint8).reshape(height, width, 3))


def _to_tensor(picture: Image.Image) -> Tensor:
    return torch.from_numpy(np.asarray(picture))
