"""The quick ways from a JPEG to tiles give the very pixels of the plain way."""

import dataclasses

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image

from chiasm.core import images
from chiasm.core.errors import ChiasmError
from chiasm.models import TilePlan, describe
from chiasm.models.checkpoint import Checkpoint
from chiasm_encoder import jpeg
from chiasm_encoder.preprocessor import Preprocessor
from chiasm_kernels import Probes, select_kernels
from tests.support.pictures import file_of, picture

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
PICTURE = picture(0, 75, 131)
KINDS = {
    "progressive": {"progressive": True},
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


def decoding(data):
    width, height = images.upright_size(data)
    pixels = np.full((height, width, 4), 255, np.uint8)  # as a buffer that was used before
    return jpeg.JpegDecoder(data, pixels), pixels[..., :3]


@pytest.mark.parametrize("name", KINDS)
def test_every_top_equals_the_whole(name):
    data = jpeg_of(PICTURE, **KINDS[name])
    expected = np.asarray(images.decode(data))
    assert images.read_header(data).plain_jpeg
    for rows in (1, 7, 8, 9, 16, 17, 49, 64, 128, 129, 131):
        decoder, pixels = decoding(data)
        assert decoder.decode_top(rows) and np.array_equal(pixels[:rows], expected[:rows])
        if rows < 50:
            assert decoder.ended == (name == "progressive")
        assert decoder.decode_rest() and np.array_equal(pixels, expected)


def test_other_files_are_left_to_the_plain_way():
    turned = PICTURE.copy().getexif()
    turned[ExifTags.Base.Orientation] = 3
    for data in (
        file_of(PICTURE),
        jpeg_of(PICTURE.convert("L")),
        jpeg_of(PICTURE.convert("CMYK")),
        jpeg_of(PICTURE, exif=turned.tobytes()),
    ):
        assert not images.read_header(data).plain_jpeg


def test_a_pillow_without_its_inner_decoder_leaves_files_to_the_plain_way(monkeypatch):
    data = jpeg_of(PICTURE)
    monkeypatch.delattr(Image, "_getdecoder")
    decoder, _ = decoding(data)
    assert not decoder.decode_top(1) and not decoder.decode_rest()


def preprocessor_of(tiny, filter="bicubic"):
    vision = describe(Checkpoint.open(str(tiny))).vision
    vision = dataclasses.replace(vision, tile_px=32, resize_filter=filter)
    probes = Probes(DEVICE, torch.float32, resize_filter=filter)
    return Preprocessor(vision, DEVICE, select_kernels(["resize"], probes))


def test_a_file_without_its_end_marker_gives_the_same_tiles(tiny):
    preprocessor, data, plan = (
        preprocessor_of(tiny),
        jpeg_of(PICTURE),
        TilePlan(1, 1, ((32, 32),), None, 1),
    )
    whole, cut = (
        next(preprocessor.tiles_of_jpeg(file, PICTURE.size, plan, [0], early=False))[0]
        for file in (data, data[:-2])
    )
    assert torch.equal(whole, cut)


def test_a_file_that_is_cut_off_after_its_top_is_refused(tiny):
    whole, plan = jpeg_of(PICTURE), TilePlan(2, 3, ((64, 96),), 0, 1)
    data = whole[: len(whole) * 3 // 4]
    groups = preprocessor_of(tiny).tiles_of_jpeg(data, PICTURE.size, plan, range(7), early=True)
    assert list(next(groups)) == [0, 1]
    with pytest.raises(ChiasmError, match="truncated"):
        next(groups)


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
    preprocessor = preprocessor_of(tiny, filter)
    plan, data = TilePlan(2, 3, tuple(resizes), 0, 1), jpeg_of(picture(2, *size), quality=98)
    whole = torch.from_numpy(np.array(images.decode(data))).to(DEVICE)
    expected = preprocessor.tiles_of_pixels(whole, plan, range(7))
    for early, numbers in [(True, [[1], [2, 5, 6]]), (False, [[1, 2, 5, 6]])]:
        groups = list(preprocessor.tiles_of_jpeg(data, size, plan, [1, 2, 5, 6], early))
        assert [list(group) for group in groups] == numbers
        assert all(torch.equal(group[tile], expected[tile]) for group in groups for tile in group)
