"""The product of format, compression, bit depth, orientation and metadata placement.

PNGs and TIFFs are written by other libraries than the one that reads them, and NumPy works out the
expected pixels.
"""

import io
import itertools
import struct
import tracemalloc
import zlib

import numpy as np
import png
import pytest
import tifffile
from PIL import Image

from chiasm.core import images
from chiasm.core.errors import ChiasmError, Code
from tests.support.pictures import file_of, picture

# It reaches black and white, and no flip or rotation leaves it the same.
UPRIGHT = np.asarray(picture(0, 40, 24)).copy()
UPRIGHT[0, 0], UPRIGHT[0, 1] = 0, 255
# How a file with each EXIF orientation stores an upright picture.
STORED = {
    1: lambda a: a,
    2: lambda a: a[:, ::-1],
    3: lambda a: a[::-1, ::-1],
    4: lambda a: a[::-1],
    5: lambda a: a.swapaxes(0, 1),
    6: lambda a: np.rot90(a),
    7: lambda a: a[::-1, ::-1].swapaxes(0, 1),
    8: lambda a: np.rot90(a, -1),
}


def exif(orientation):
    return b"MM\0*" + struct.pack(">IHHHIHHI", 8, 1, 0x0112, 3, 1, orientation, 0, 0)


def xmp(orientation):
    return f'<x:xmpmeta><rdf:Description tiff:Orientation="{orientation}"/></x:xmpmeta>'.encode()


def assert_reads_as(data, expected, tolerance, case=None):
    expected = np.atleast_3d(expected)
    assert images.upright_size(data) == expected.shape[1::-1], case
    decoded = images.decode(data)
    assert decoded.mode == "RGB", case
    assert np.abs(np.asarray(decoded, float) - expected).max() <= tolerance, case


def refusal(data):
    with pytest.raises(ChiasmError) as caught:
        images.decode(data)
    assert caught.value.code == Code.INVALID_IMAGE
    return caught.value.message


def chunk(kind, content, checksum=None):
    checksum = zlib.crc32(kind + content) if checksum is None else checksum
    return struct.pack(">I", len(content)) + kind + content + struct.pack(">I", checksum)


def png_of(values, bits=8, interlace=False):
    file, (height, width) = io.BytesIO(), values.shape[:2]
    options = {"greyscale": values.ndim == 2, "bitdepth": bits, "interlace": interlace}
    png.Writer(width, height, chunk_limit=500, **options).write(
        file, values.reshape(height, -1).tolist()
    )
    return file.getvalue()


def with_chunk(data, extra, place):
    at = {"before the pixels": 33, "after the pixels": len(data) - 12}[place]
    return data[:at] + extra + data[at:]


def raw_profile(orientation):
    content = b"Exif\0\0" + exif(orientation)
    return f"\nexif\n{len(content)}\n{content.hex()}\n".encode()


PLACES = ["before the pixels", "after the pixels"]
PNG_ORIENTATIONS = {
    "eXIf": lambda n: chunk(b"eXIf", exif(n)),
    "eXIf with JPEG's prefix": lambda n: chunk(b"eXIf", b"Exif\0\0" + exif(n)),
    "tEXt": lambda n: chunk(b"tEXt", b"Raw profile type exif\0" + raw_profile(n)),
    "zTXt": lambda n: chunk(b"zTXt", b"Raw profile type exif\0\0" + zlib.compress(raw_profile(n))),
    "XMP": lambda n: chunk(b"iTXt", b"XML:com.adobe.xmp\0\0\0\0\0" + xmp(n)),
    "packed XMP": lambda n: chunk(b"iTXt", b"XML:com.adobe.xmp\0\1\0\0\0" + zlib.compress(xmp(n))),
}


@pytest.mark.parametrize("interlace", [False, True])
@pytest.mark.parametrize("colour, bits", [(0, 1), (0, 4), (0, 8), (0, 16), (1, 8), (1, 16)])
def test_png(colour, bits, interlace):
    peak = 2**bits - 1
    values = np.round((UPRIGHT if colour else UPRIGHT[..., 0]) / 255 * peak).astype(int)
    for orientation, store in STORED.items():
        plain = png_of(store(values), bits, interlace)
        for (name, metadata), place in itertools.product(PNG_ORIENTATIONS.items(), PLACES):
            if bits == 8 or name == "eXIf":
                data = with_chunk(plain, metadata(orientation), place)
                assert_reads_as(data, values * 255 / peak, 0.5, (orientation, name, place))


BULK = zlib.compress(bytes(30 << 20))
PNG_METADATA = {
    "large text": chunk(b"zTXt", b"workflow\0\0" + BULK),
    "large XMP": chunk(b"iTXt", b"XML:com.adobe.xmp\0\1\0\0\0" + BULK),
    "large profile": chunk(b"iCCP", b"printer\0\0" + BULK),
    "bad checksum": chunk(b"tEXt", b"Comment\0edited", checksum=0),
    "bad compression": chunk(b"zTXt", b"Raw profile type exif\0\0not zlib"),
    "short resolution": chunk(b"pHYs", b"\0"),
    "broken EXIF": chunk(b"eXIf", b"MM\0*\xff"),
}


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("name", PNG_METADATA)
def test_a_pngs_metadata_never_decides(name, place):
    data = with_chunk(file_of(Image.fromarray(UPRIGHT)), PNG_METADATA[name], place)
    tracemalloc.start()
    try:
        assert_reads_as(data, UPRIGHT, 0)
        assert tracemalloc.get_traced_memory()[1] < 8 << 20
    finally:
        tracemalloc.stop()


def tiff_of(values, orientation=1, place="tag", planar=False, **options):
    tag = (274, "H", 1, orientation) if place == "tag" else (700, "B", None, xmp(orientation))
    values, file = STORED[orientation](values), io.BytesIO()
    if values.ndim == 3:
        options["planarconfig"] = "separate" if planar else "contig"
        values = np.moveaxis(values, 2, 0) if planar else values
    options.setdefault("photometric", "rgb" if values.ndim == 3 else "minisblack")
    tifffile.imwrite(file, values, extratags=[tag], **options)
    return file.getvalue()


GREY = UPRIGHT[..., 0]
# The samples, tifffile's options, and the picture that they stand for.
TIFF_SAMPLES = {
    "1 bit": (GREY > 127, {}, 255 * (GREY > 127)),
    "1 bit, white is zero": (GREY <= 127, {"photometric": "miniswhite"}, 255 * (GREY > 127)),
    "8 bits": (GREY, {}, GREY),
    "8 bits, white is zero": (~GREY, {"photometric": "miniswhite"}, GREY),
    "8 bits, signed": ((GREY - 128.0).astype("i1"), {}, GREY),
    "16 bits": (GREY.astype("u2") * 257, {}, GREY),
    "16 bits, white is zero": (~(GREY.astype("u2") * 257), {"photometric": "miniswhite"}, GREY),
    "16 bits, signed": (GREY.astype("i2") * 8 - 1024, {}, GREY),
    "32 bits": (GREY.astype("u4") * 0x01010101, {}, GREY),
    "32 bits, signed": (GREY.astype("i4") * 1000 - 5, {}, GREY),
    "32 bits, to 255": (GREY.astype("i4") // 2, {}, GREY // 2),
    "32 bits, to 65535": (GREY.astype("i4") // 2 * 257, {}, GREY // 2),
    "float, to 1": (GREY.astype("f4") / 510, {}, GREY / 2),
    "float, just over 1": (GREY.astype("f4") / 250, {}, GREY),
    "float, to 255": (GREY.astype("f4") / 2, {}, GREY / 2),
    "float, white is zero": (1 - GREY.astype("f4") / 255, {"photometric": "miniswhite"}, GREY),
    "float, with NaN": (
        np.where(GREY > 99, GREY / 255, np.nan).astype("f4"),
        {},
        GREY * (GREY > 99),
    ),
    "RGB": (UPRIGHT, {}, UPRIGHT),
    "RGB planes": (UPRIGHT, {"planar": True}, UPRIGHT),
    "16-bit RGB": (UPRIGHT.astype("u2") << 8 | 128, {}, UPRIGHT),
    "16-bit RGB planes": (UPRIGHT.astype("u2") << 8 | 128, {"planar": True}, UPRIGHT),
}


@pytest.mark.parametrize("name", TIFF_SAMPLES)
def test_tiff(name):
    values, options, expected = TIFF_SAMPLES[name]
    layouts = [{"rowsperstrip": 7}, {"tile": (16, 16)}]
    # Orientation is independent of the rest, so it cycles in place of multiplying the cases.
    orientations = itertools.cycle(itertools.product(STORED, ["tag", "XMP"]))
    for compression, order, layout in itertools.product([None, "zlib"], "<>", layouts):
        for orientation, place in itertools.islice(orientations, 3):
            case = {"compression": compression, "byteorder": order, **layout, **options}
            data = tiff_of(values, orientation, place, **case)
            assert_reads_as(data, expected, 0.51, (case, orientation, place))


@pytest.mark.parametrize("name", ["1 bit, white is zero", "8 bits, white is zero", "16 bits"])
def test_a_grey_tiff_that_calls_its_one_sample_a_plane(name):
    values, options, expected = TIFF_SAMPLES[name]
    # The resolution unit's entry becomes PlanarConfiguration = 2, which tifffile will not write.
    data = tiff_of(values, resolutionunit=2, resolution=(1, 1), **options)
    unit, planar = (struct.pack("<HHI", tag, 3, 1) for tag in (296, 284))
    assert data.count(unit) == 1
    assert_reads_as(data.replace(unit, planar), expected, 0)


def test_a_12_bit_tiff_is_scaled_from_its_own_range():
    values = np.round(GREY * (4095 / 255)).astype(int)
    packed = bytes.fromhex("".join(f"{value:03x}" for value in values.flat))
    data = bytearray(tiff_of(values.astype("u2")))
    page = tifffile.TiffFile(io.BytesIO(data)).pages[0]
    data[page.tags["BitsPerSample"].valueoffset] = 12
    data[page.dataoffsets[0] :] = packed
    assert_reads_as(bytes(data), GREY, 0)


@pytest.mark.parametrize(
    "values, named",
    [
        (UPRIGHT.astype("f4"), "3 32-bit floating-point samples"),
        (GREY.astype("f8"), "1 64-bit floating-point sample "),
    ],
)
def test_a_tiff_that_cannot_be_read_is_refused_by_its_sample_format(values, named):
    assert named in refusal(tiff_of(values))


@pytest.mark.parametrize("orientation", STORED)
@pytest.mark.parametrize("place", ["first", "after other segments", "XMP"])
@pytest.mark.parametrize("progressive", [False, True])
def test_jpeg(orientation, place, progressive):
    stored = Image.fromarray(STORED[orientation](GREY))
    data = file_of(stored, "JPEG", quality=100, progressive=progressive)
    content = b"Exif\0\0" + exif(orientation)
    if place == "XMP":
        content = b"http://ns.adobe.com/xap/1.0/\0" + xmp(orientation)
    at = 2 if place == "first" else data.index(b"\xff\xda")
    segment = b"\xff\xe1" + struct.pack(">H", len(content) + 2) + content
    assert_reads_as(data[:at] + segment + data[at:], GREY, 2)


JPEGS = {
    "baseline": {},
    "progressive": {"progressive": True},
    "restart markers": {"restart_marker_blocks": 2},
    "a thumbnail": {"comment": file_of(picture(1, 8, 8), "JPEG", progressive=True)},
}


@pytest.mark.parametrize("name", JPEGS)
def test_a_jpeg_may_lack_its_end_marker(name):
    for width, height in [(8, 8), (33, 17), (64, 48), (100, 75)]:
        data = file_of(picture(2, width, height), "JPEG", **JPEGS[name])
        for missing in (1, 2):
            assert_reads_as(data[:-missing], np.asarray(Image.open(io.BytesIO(data))), 0)


@pytest.mark.parametrize("name", JPEGS)
def test_a_jpeg_that_lacks_pixel_data_is_refused_wherever_it_stops(name):
    data = file_of(picture(2, 48, 32), "JPEG", quality=90, **JPEGS[name])
    for size in range(data.rindex(b"\xff\xc4", 0, len(data) * 3 // 4), len(data) - 4):
        assert "corrupt" in refusal(data[:size]), size


@pytest.mark.parametrize("container", [False, True])
@pytest.mark.parametrize("values, expected", [(UPRIGHT, UPRIGHT), (GREY.astype("u2") * 257, GREY)])
def test_jpeg_2000(values, expected, container):
    assert_reads_as(file_of(Image.fromarray(values), "JPEG2000", no_jp2=not container), expected, 0)


@pytest.mark.parametrize("stored_as", ["png", "bmp"])
def test_an_icon_gives_its_largest_picture(stored_as):
    square = Image.fromarray(UPRIGHT[:, :24]).convert("RGBA")
    square.putpixel((0, 0), (0, 0, 0, 0))
    expected = UPRIGHT[:, :24].copy()
    expected[0, 0] = 255
    data = file_of(square, "ICO", sizes=[(16, 16), (24, 24)], bitmap_format=stored_as)
    assert_reads_as(data, expected, 0)


@pytest.mark.parametrize(
    "data, kind",
    [
        (b"", "an empty file"),
        (b"\xef\xbb\xbf\n<!DOCTYPE html><title>403</title><svg/>", "an HTML page"),
        (b'<?xml version="1.0"?>\n<!-- logo -->\n<svg width="1"/>', "an SVG drawing"),
        (b'<?xml version="1.0"?><Error><Code>AccessDenied</Code></Error>', "an XML document"),
        (b'{"error": "expired"}', "a JSON document"),
        (file_of(picture(0, 8, 8), "PDF"), "a PDF document"),
        (b"\0\0\0\x20ftypisom\0\0\2\0isomiso2avc1mp41", "an MP4 or QuickTime video"),
        (b"\0\0\1\0ftypqt  " + bytes(244), "an MP4 or QuickTime video"),
        (b"\x1a\x45\xdf\xa3\x9f\x42\x86\x81", "a WebM or Matroska video"),
        (b"PK\3\4\x14\0", "a ZIP archive"),
        (file_of(picture(0, 8, 8), "PPM"), "a Netpbm picture"),
        (b"iVBORw0KGgoAAAANSUhEUg", "a picture in base64"),
        (b"version https://git-lfs.github.com/spec/v1\n", "a Git LFS pointer"),
        (b"Not Found\n", "plain text"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_another_kind_of_file_is_named(data, kind):
    assert refusal(data).startswith(f"it is {kind}")
