"""PDFs and TIFFs as people save them, read through real worker processes."""

import io
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
import tifffile
from PIL import Image

from benchmarks.documents import pdf_of, stream
from chiasm.core import images
from chiasm.core.errors import ChiasmError, Code
from chiasm.core.media import Document, Workers, kind_of
from chiasm.core.media.pages import format_pages, parse_pages
from tests.support.media import SMALL_PAGE, endless_pdf, numbered_pdf, rendered
from tests.support.pictures import file_of, picture

RED, WHITE = (255, 0, 0), (255, 255, 255)
RED_CORNER = "1 0 0 rg 0 0 20 20 re f"


@pytest.fixture(scope="module")
def workers():
    with Workers(1) as pool:
        yield pool


def page_of(workers, data, page=1, dpi=72):
    """Checks that the planned size is the rendered one."""
    document = Document(workers, data)
    size, pixels = document.render(page, dpi)
    assert size == document.size_at(*document.extents([page]), dpi)
    return Image.frombytes("RGB", size, pixels)


def refusal(call, *arguments):
    with pytest.raises(ChiasmError) as caught:
        call(*arguments)
    assert caught.value.code == Code.INVALID_IMAGE
    return caught.value.message


def tiff_of(*pages, **options):
    """Each page is a picture and its settings."""
    file = io.BytesIO()
    with tifffile.TiffWriter(file, **options) as writer:
        for image, settings in pages:
            writer.write(np.asarray(image), metadata=None, **settings)
    return file.getvalue()


def test_kinds():
    image = picture(0, 20, 20)
    pictures = [file_of(image, kind) for kind in ("PNG", "TIFF", "AVIF", "HEIF", "GIF")]
    pictures += [file_of(image, "JPEG", comment="%PDF-1.4"), b"", b"II", b"II*\0\xff\xff\xff\xff"]
    assert {kind_of(data) for data in pictures} == {"picture"}
    documents = [numbered_pdf(1), b"\xef\xbb\xbf\n" + numbered_pdf(1), tiff_of(*[(image, {})] * 2)]
    assert {kind_of(data) for data in documents} == {"document"}


@pytest.mark.parametrize(
    "text, numbers",
    [(None, "1-9"), ("1-3,7", "1-3,7"), (" 7, 2 - 3,3", "7,2-3"), ("8-", "8-9"), ("8-99", "8-9")],
)
def test_pages(text, numbers):
    assert format_pages(parse_pages(text, 9)) == numbers


@pytest.mark.parametrize("text", ["", "0", "3-1", "10", "10-", "a", "1,,2", "-3", "1.5", None])
def test_pages_that_mean_nothing_are_refused(text):
    with pytest.raises(ChiasmError) as caught:
        parse_pages(text, 9 if text is not None else 10**9)
    assert caught.value.param == "pages"


@pytest.mark.parametrize("dpi", [72, 150, 211])
def test_a_page_is_pypdfium2s_rendering(workers, dpi):
    data = numbered_pdf(3, "/MediaBox [0 0 100.3 61.2]")
    assert page_of(workers, data, 2, dpi) == rendered(data, 2, dpi) != rendered(data, 3, dpi)


@pytest.mark.parametrize(
    "entries, size, red_at",
    [
        ("", (100, 60), (5, 55)),
        ("/Rotate 90", (60, 100), (5, 5)),
        ("/Rotate -90", (60, 100), (55, 95)),
        ("/CropBox [10 10 50 40] /Rotate 180", (40, 30), (35, 5)),
    ],
)
def test_rotation_and_crop_box(workers, entries, size, red_at):
    page = page_of(workers, pdf_of([(f"{SMALL_PAGE} {entries}", RED_CORNER)]))
    assert page.size == size and page.getpixel(red_at) == RED
    assert page.getpixel((size[0] // 2, size[1] // 2)) == WHITE


@pytest.mark.parametrize("flags, colour", [(4, RED), (2, WHITE)], ids=["shown", "hidden"])
def test_annotations(workers, flags, colour):
    stamp = f"<< /Subtype /Stamp /Rect [0 0 20 20] /F {flags} /AP << /N 5 0 R >> >>"
    look = stream(RED_CORNER, "/Subtype /Form /BBox [0 0 20 20]")
    page = page_of(workers, pdf_of([(f"{SMALL_PAGE} /Annots [4 0 R]", "")], stamp, look))
    assert page.getpixel((5, 55)) == colour


@pytest.mark.parametrize("value", ["", "1234"])
def test_a_form_field_that_has_only_its_value(workers, value):
    field = f"<< /Subtype /Widget /FT /Tx /T (sum) /V ({value}) /F 4 /Rect [5 5 95 55] >>"
    form = "/Fields [4 0 R] /NeedAppearances true /DA (/F 30 Tf 0 g) /DR << /Font << /F 3 0 R >> >>"
    data = pdf_of([(f"{SMALL_PAGE} /Annots [4 0 R]", "")], field, catalog=f"/AcroForm << {form} >>")
    page = page_of(workers, data)
    assert page.getpixel((90, 10)) == WHITE, "a field is not highlighted"
    assert (np.asarray(page).min() == 0) == bool(value)


def test_a_pdf_with_a_wrong_table_of_objects_is_mended(workers):
    data = numbered_pdf(2)
    assert page_of(workers, data.replace(b"1 0 obj", b"\n" * 50 + b"1 0 obj", 1), 2) == rendered(
        data, 2, 72
    )


def test_bad_pdfs_are_named(workers):
    keys = f"/O <{'11' * 32}> /U <{'22' * 32}>"
    lock = f"<< /Filter /Standard /V 1 /R 2 /P -4 {keys} >>"
    locked = pdf_of([(SMALL_PAGE, "")], lock, trailer="/Encrypt 4 0 R /ID [<00> <00>]")
    assert "needs a password" in refusal(Document(workers, locked).count)
    assert "truncated or corrupt" in refusal(Document(workers, numbered_pdf(3)[:300]).count)
    assert "without pages" in refusal(Document(workers, pdf_of([])).count)
    xfa = pdf_of([(SMALL_PAGE, "")], catalog="/AcroForm << /XFA [] >> /NeedsRendering true")
    assert "XFA" in refusal(Document(workers, xfa).count)
    lacking = Document(workers, numbered_pdf(3).replace(b"6 0 R", b"99 0 R", 1))
    assert "page 2" in refusal(lacking.extents, [1, 2])
    assert refusal(lacking.render, 2, 72) == "page 2 is missing or corrupt."
    poster = Document(workers, numbered_pdf(1, "/MediaBox [0 0 14400 14400]"))
    assert "Set dpi to 39 or less" in refusal(poster.render, 1, 150)


def test_an_endless_page_ends_its_worker_and_nothing_else():
    with Workers(2, cpu_s=1) as workers, ThreadPoolExecutor(1) as thread:
        endless = thread.submit(refusal, Document(workers, endless_pdf()).render, 2, 300)
        assert page_of(workers, numbered_pdf(1)) == rendered(numbered_pdf(1), 1, 72)
        assert endless.result().startswith("page 2 takes over 1 s to read")
        assert page_of(workers, endless_pdf(), 1).size == (100, 60)


def test_a_crash_is_named_and_an_idle_workers_death_is_not_noticed():
    with Workers(1) as workers, ThreadPoolExecutor(1) as thread:
        document = Document(workers, endless_pdf())
        assert document.count() == 2
        (worker,) = workers._all
        crashing = thread.submit(refusal, document.render, 2, 300)
        while workers._idle:
            time.sleep(0.01)
        os.kill(worker.process.pid, signal.SIGSEGV)
        assert crashing.result().startswith("page 2 crashed its decoder (Segmentation fault)")
        assert document.count() == 2
        (worker,) = workers._all
        worker.process.kill()
        worker.process.wait()
        assert document.count() == 2
        (worker,) = workers._all
    assert not psutil.pid_exists(worker.process.pid)


def test_the_cap_on_memory():
    with Workers(1, memory_bytes=200 << 20) as workers:
        document = Document(workers, numbered_pdf(1, "/MediaBox [0 0 7900 7900]"))
        assert "over 200 MiB of memory" in refusal(document.render, 1, 72)
        assert document.render(1, 10).size == (1098, 1098)


def test_a_large_file_is_sent_page_by_page(workers):
    small = numbered_pdf(3)
    assert Document(workers, small).page_to_send(2) == (small, "2")
    data, pages = Document(workers, small + b"%" * (1 << 20) + small[-60:]).page_to_send(2, 100)
    assert pages is None and images.decode(data).tobytes() == rendered(small, 2, 100).tobytes()


@pytest.mark.parametrize("options", [{}, {"bigtiff": True}, {"byteorder": ">"}])
def test_a_tiffs_pages_without_its_thumbnails(workers, options):
    first, second, third = picture(1, 60, 40), picture(2, 30, 50), picture(3, 20, 70)
    thumbnail = picture(4, 8, 8), {"subfiletype": 1}
    turned = third, {"extratags": [(274, "H", 1, 6)]}
    pages = [thumbnail, (first, {}), thumbnail, (second, {"compression": "zlib"}), turned]
    data = tiff_of(*pages, **options)
    assert Document(workers, data).count() == 3
    expected = [first, second, third.transpose(Image.Transpose.ROTATE_270)]
    assert [page_of(workers, data, n).tobytes() for n in (1, 2, 3)] == [
        image.tobytes() for image in expected
    ]


def test_a_fax_gets_square_pixels(workers):
    pages = [picture(seed, 204, 49).convert("1") for seed in (1, 2)]
    fax = {"compression": "group4", "dpi": (204, 98)}
    data = file_of(pages[0], "TIFF", save_all=True, append_images=pages[1:], **fax)
    alone = images.decode(file_of(pages[1], "TIFF", **fax))
    assert alone.size == (204, 102)
    assert page_of(workers, data, 2).tobytes() == alone.tobytes()


def test_a_tiff_that_is_cut_short_keeps_its_first_pages(workers):
    data = tiff_of(*[(picture(seed, 40, 40), {}) for seed in range(3)])
    with tifffile.TiffFile(io.BytesIO(data)) as whole:
        data = data[: whole.pages[2].offset + 20]
    assert page_of(workers, data, 2).tobytes() == picture(1, 40, 40).tobytes()
    assert "page 3" in refusal(Document(workers, data).extents, [1, 2, 3])
