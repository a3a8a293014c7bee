"""Documents and videos to ask about."""

import base64
import io
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction

import numpy as np
import pypdfium2
from PIL import Image

from benchmarks.documents import pdf_of, stream

SMALL_PAGE = "/MediaBox [0 0 100 60]"
_BITS = 16
_QUICK = {
    "libx264": {"preset": "veryfast"},
    "libx265": {"preset": "ultrafast", "x265-params": "log-level=none"},
    "libvpx-vp9": {"cpu-used": "8", "deadline": "realtime"},
    "libsvtav1": {"preset": "11", "svtav1-params": "lp=1"},
}


def numbered_pdf(count, entries=SMALL_PAGE, text="Page"):
    return pdf_of([(entries, f"BT /F 20 Tf 5 20 Td ({text} {n + 1}) Tj ET") for n in range(count)])


def rendered(pdf, page, dpi=150):
    """The page as a user of pypdfium2 would render it."""
    with pypdfium2.PdfDocument(pdf) as document:
        document.init_forms()
        return document[page - 1].render(dpi / 72).to_pil().convert("RGB")


def endless_pdf():
    """Its second page paints two million shapes, through nested forms."""
    form = "/Subtype /Form /BBox [0 0 2000 2000] /Resources << /XObject << /X {} 0 R >> >>"
    shapes = "0 0 m 2000 1990 l 0 2000 l 2000 10 l B* " * 200
    forms = [stream("/X Do " * 100, form.format(5)), stream(shapes, form.format(5))]
    heavy = "/MediaBox [0 0 400 400] /Resources << /XObject << /X 4 0 R >> >>"
    return pdf_of([(SMALL_PAGE, ""), (heavy, "/X Do " * 100)], *forms)


def numbered_frame(number, size=(128, 64)):
    """Stripes that spell the number in binary, and survive any codec."""
    bits = np.array([[255 * (number >> bit & 1) for bit in range(_BITS)]], np.uint8)
    return Image.fromarray(bits).resize(size, Image.Resampling.NEAREST).convert("RGB")


def number_of(frame):
    stripes = np.asarray(frame.convert("L").resize((_BITS, 1), Image.Resampling.BOX))[0]
    return sum(1 << bit for bit in range(_BITS) if stripes[bit] > 127)


def video_of(*arguments, **options):
    """Encodes in a thread of its own. As root, the AV1 encoder gives its caller real-time priority.

    Every process that the tests started from then on would inherit that, and starve the machine.
    """
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(_encode, *arguments, **options).result()


def _encode(
    frames, format="mp4", codec="libx264", rate=10, *, times_ms=None, rotation=0, gop=12, **options
):
    """`options` are the muxer's. `times_ms` gives each frame a time of its own."""
    import av  # tests of documents run without it

    file = io.BytesIO()
    with av.open(file, "w", format=format, container_options=options) as container:
        track = container.add_stream(codec, rate, _QUICK.get(codec))
        track.pix_fmt, track.gop_size = "rgb8" if codec == "gif" else "yuv420p", gop
        if times_ms:
            track.codec_context.time_base = Fraction(1, 1000)
        if rotation:
            track.set_display_rotation(rotation)
        for index, picture in enumerate(frames):
            if not index:
                track.width, track.height = picture.size
            frame = av.VideoFrame.from_image(picture)
            frame.pts = times_ms[index] if times_ms else index
            container.mux(track.encode(frame))
        container.mux(track.encode())
    return file.getvalue()


def _data_url(data, kind):
    return f"data:{kind};base64,{base64.b64encode(data).decode()}"


def file_part(data, **fields):
    return {"type": "file", "file": {"file_data": _data_url(data, "application/pdf"), **fields}}


def video_part(data, **fields):
    return {"type": "video_url", "video_url": {"url": _data_url(data, "video/mp4"), **fields}}
