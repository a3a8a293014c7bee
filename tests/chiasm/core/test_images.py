"""Every kind of image file becomes the upright 8-bit RGB picture that a viewer shows."""

import random
import struct
import zlib

import numpy as np
import png
import pytest
from PIL import ExifTags, Image, ImageOps

from chiasm.core import images
from chiasm.core.errors import ChiasmError, Code
from tests.support.gateways import SHARED
from tests.support.pictures import file_of, picture

PICTURE = picture(0, 96, 64).resize((12, 8)).resize((96, 64), Image.Resampling.BICUBIC)
OTHER = picture(1, 96, 64)
FILES = {
    "progressive JPEG": ("JPEG", {"progressive": True, "quality": 95}),
    "multi-picture JPEG": ("MPO", {"save_all": True, "append_images": [OTHER], "quality": 95}),
    "PNG": ("PNG", {}),
    "animated PNG": ("PNG", {"save_all": True, "append_images": [OTHER]}),
    "WebP": ("WEBP", {"quality": 95}),
    "animated GIF": ("GIF", {"save_all": True, "append_images": [OTHER]}),
    "BMP": ("BMP", {}),
    "TIFF": ("TIFF", {"compression": "tiff_lzw"}),
    "AVIF": ("AVIF", {"quality": 95}),
    "HEIC": ("HEIF", {"quality": 95}),
}


def distance(data, expected):
    """The mean difference in levels, after checking that header and pixels agree on the size."""
    decoded = images.decode(data)
    assert decoded.mode == "RGB" and images.upright_size(data) == decoded.size
    return np.abs(np.asarray(decoded, float) - np.asarray(expected)).mean()


def shared(pattern):
    if not (paths := sorted((SHARED / "images").glob(pattern))):
        pytest.skip("needs the sample pictures in ../shared/images")
    return paths


@pytest.mark.parametrize("name", FILES)
def test_formats(name):
    format, options = FILES[name]
    stored = PICTURE.quantize() if format == "GIF" else PICTURE
    assert distance(file_of(stored, format, **options), stored.convert("RGB")) < 4


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF", "HEIF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_orientations(format, orientation):
    stored = PICTURE.copy()
    stored.getexif()[ExifTags.Base.Orientation] = orientation
    data = file_of(stored, format, exif=stored.getexif().tobytes())
    assert distance(data, ImageOps.exif_transpose(stored)) < 5


@pytest.mark.parametrize(
    "mode, format", [("L", "JPEG"), ("1", "PNG"), ("P", "PNG"), ("CMYK", "JPEG"), ("CMYK", "TIFF")]
)
def test_modes(mode, format):
    stored = PICTURE.convert(mode)
    assert distance(file_of(stored, format), stored.convert("RGB")) < 2


@pytest.mark.parametrize("format", ["PNG", "TIFF"])
def test_16_bits_are_scaled(format):
    grey = PICTURE.convert("L")
    wide = Image.fromarray(np.asarray(grey).astype(np.uint16) * 257)
    assert distance(file_of(wide, format), grey.convert("RGB")) == 0


@pytest.mark.parametrize(
    "mode, format",
    [("RGBA", "PNG"), ("LA", "PNG"), ("RGBA", "GIF"), ("RGBA", "WEBP"), ("RGBA", "HEIF")],
)
def test_transparency_is_white(mode, format):
    stored, expected = Image.new("RGBA", (64, 64)), Image.new("RGB", (64, 64), "white")
    for image in (stored, expected):
        image.paste("black", (0, 0, 32, 64))
    assert distance(file_of(stored.convert(mode), format), expected) < 1


def test_pngsuite_against_another_decoder():
    for path in shared("pngsuite/*.png"):
        reader = png.Reader(bytes=path.read_bytes())
        reader.preamble()
        reader.sbit = None  # a hint, which viewers ignore
        width, height, rows, info = reader.asRGBA()
        values = np.array(list(rows)).reshape(height, width, 4) / (2 ** info["bitdepth"] - 1)
        expected = 255 * (values[..., :3] * values[..., 3:] + 1 - values[..., 3:])
        assert np.abs(np.asarray(images.decode(path.read_bytes())) - expected).max() <= 2, path.name


def test_photos_in_every_orientation():
    paths = shared("exif/*.jpg")
    # Each has its own number drawn in the middle.
    assert all(distance(path.read_bytes(), Image.open(paths[1])) < 4 for path in paths)


def test_too_many_pixels_are_refused_from_the_header():
    data = bytearray(file_of(PICTURE))
    data[16:24] = struct.pack(">II", 9000, 8000)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    with pytest.raises(ChiasmError, match="9000×8000, and the limit is 64000000 pixels"):
        images.upright_size(bytes(data))


def test_another_format_is_refused_with_the_list():
    with pytest.raises(ChiasmError, match=r"JPEG, PNG, WEBP, GIF, BMP, TIFF, AVIF, HEIF \(HEIC\)"):
        images.upright_size(file_of(PICTURE, "PPM"))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", FILES)
def test_a_damaged_file_decodes_to_its_stated_size_or_is_refused(name):
    format, options = FILES[name]
    whole, rng = file_of(PICTURE, format, **options), random.Random(0)
    with pytest.raises(ChiasmError):
        images.decode(whole[: len(whole) // 8])
    for _ in range(40):
        data = bytearray(whole)
        for _ in range(3):
            data[int(len(data) * rng.random() ** 3)] = rng.randrange(256)
        try:
            assert images.upright_size(bytes(data)) == images.decode(bytes(data)).size
        except ChiasmError as error:
            assert error.code == Code.INVALID_IMAGE


def test_a_wrong_call_is_not_blamed_on_the_file(monkeypatch):
    monkeypatch.setattr(images.levels, "to_rgb", lambda: None)
    with pytest.raises(TypeError):
        images.decode(file_of(picture(0, 8, 8)))
