"""The quick ways from a JPEG to tiles give the very pixels of the plain way."""

import dataclasses

import numpy as np
import pytest
import torch
from PIL import ExifTags

from chiasm import images
from chiasm.checkpoint import Checkpoint
from chiasm.models import TilePlan, describe
from chiasm_encoder import jpeg
from chiasm_encoder.cutter import Cutter
from chiasm_kernels import Probes, select_kernels
from tests.support.pictures import file_of, picture

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
PICTURE = picture(0, 75, 131)
SEQUENTIAL = {
    "4:2:0": {},
    "4:2:2": {"subsampling": 1},
    "4:4:4": {"subsampling": 0},
    "stored as RGB": {"keep_rgb": True},
    "restart markers": {"restart_marker_blocks": 3},
    "own Huffman tables": {"optimize": True},
    "a thumbnail in a header": {"comment": file_of(picture(1, 8, 8), "JPEG")},
    "two pictures": {"format": "MPO", "save_all": True, "append_images": [picture(1, 75, 131)]},
}


def jpeg_of(image, **options):
    return file_of(image, **{"format": "JPEG"} | options)


@pytest.mark.parametrize("name", SEQUENTIAL)
def test_every_top_equals_the_whole(name):
    data = jpeg_of(PICTURE, **SEQUENTIAL[name])
    expected = np.asarray(images.decode(data))
    assert np.array_equal(jpeg.decode(data)[..., :3], expected)
    for rows in range(1, 127):
        assert np.array_equal(jpeg.decode_top(data, rows)[..., :3], expected[:rows])
    assert jpeg.decode_top(data, 131) is None


def test_a_progressive_file_has_no_top():
    data = jpeg_of(PICTURE, progressive=True)
    assert np.array_equal(jpeg.decode(data)[..., :3], np.asarray(images.decode(data)))
    assert jpeg.decode_top(data, 20) is None


def test_other_files_are_left_to_the_plain_way():
    turned = PICTURE.copy().getexif()
    turned[ExifTags.Base.Orientation] = 3
    for data in (
        file_of(PICTURE),
        jpeg_of(PICTURE.convert("L")),
        jpeg_of(PICTURE.convert("CMYK")),
        jpeg_of(PICTURE, exif=turned.tobytes()),
    ):
        assert jpeg.decode(data) is None and jpeg.decode_top(data, 20) is None


def test_a_file_that_is_cut_off_gives_no_row_that_it_lacks():
    whole = jpeg_of(PICTURE)
    data = whole[: len(whole) * 3 // 4]
    assert jpeg.decode(data) is None and jpeg.decode_top(data, 120) is None
    assert np.array_equal(jpeg.decode_top(data, 20), jpeg.decode(whole)[:20])


@pytest.mark.parametrize("filter", ["bilinear", "bicubic", "lanczos"])
@pytest.mark.parametrize(
    "size, resizes",
    [
        ((300, 401), [(64, 96)]),
        ((33, 50), [(64, 96)]),
        ((64, 96), [(64, 96)]),
        ((200, 333), [(150, 250), (64, 96)]),
        ((90, 140), [(90, 70), (50, 70)]),
    ],
)
def test_the_top_tiles_equal_those_of_the_whole_picture(tiny, filter, size, resizes):
    vision = describe(Checkpoint.open(str(tiny))).vision
    vision = dataclasses.replace(vision, tile_px=32, resize_filter=filter)
    probes = Probes(DEVICE, torch.float32, resize_filter=filter)
    cutter = Cutter(vision, DEVICE, select_kernels(["resize"], probes))
    plan, data = TilePlan(2, 3, tuple(resizes), 0, 1), jpeg_of(picture(2, *size))
    whole = torch.from_numpy(np.array(images.decode(data))).to(DEVICE)
    expected = torch.stack(cutter.cut_pixels(whole, plan, range(7)))
    assert torch.equal(torch.stack(cutter.cut_top(data, plan, size)), expected[:2])
    if cutter.on_gpu:
        assert torch.equal(torch.stack(cutter.cut(data, plan, range(7))), expected)
