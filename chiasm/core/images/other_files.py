"""Recognises files that people send in place of a picture, so that the refusal can name them."""

import re

# Enough for a tar header, or for the licence comment at the top of an SVG.
_HEAD_BYTES = 4096
_BOM = rb"(?:\xef\xbb\xbf)?\s*"

# Each pattern is matched at the start of the file, and the first that matches wins.
_KINDS = [
    (re.compile(pattern, re.DOTALL), kind)
    for pattern, kind in [
        (rb"\Z", "an empty file"),
        (rb".{0,1024}%PDF-", "a PDF document"),
        (rb"%!PS|\xc5\xd0\xd3\xc6", "a PostScript or EPS document"),
        (rb"AT&TFORM", "a DjVu document"),
        (rb"PK\x03\x04", "a ZIP archive or an Office document"),
        (rb"\xd0\xcf\x11\xe0", "an Office document"),
        (rb"\x1f\x8b", "a gzip archive"),
        (rb".{257}ustar", "a tar archive"),
        (rb"....ftypM4A |RIFF....WAVE|ID3|fLaC", "a sound recording"),
        (rb"....ftypcrx ", "a camera's raw file"),
        (rb"....ftyp(?:qt  |iso.|mp4.|M4V |avc1|dash|3g..|XAVC)", "an MP4 or QuickTime video"),
        (rb"\x1a\x45\xdf\xa3", "a WebM or Matroska video"),
        (rb"RIFF....AVI |FLV\x01|\0\0\x01\xba|OggS", "a video or a sound recording"),
        (rb"\xff\x0a|\0\0\0\x0cJXL ", "a JPEG XL picture"),
        (rb"8BPS", "a Photoshop document"),
        (rb"P[1-7]\s", "a Netpbm picture"),
        (rb"\x76\x2f\x31\x01", "an OpenEXR picture"),
        (rb"qoif", "a QOI picture"),
        (rb".{128}DICM", "a DICOM file"),
        (rb"\x93NUMPY", "a NumPy array"),
        (rb"version https://git-lfs", "a Git LFS pointer, not the file that it stands for"),
        (
            _BOM + rb"(?=<).*?<(?i:html|head|body)\b|" + _BOM + rb"<(?i:html|!doctype html)",
            "an HTML page",
        ),
        (_BOM + rb"(?=<).*?svg\b", "an SVG drawing"),
        (_BOM + rb"<[?!\w]", "an XML document"),
        (_BOM + rb'(?:\{\s*"|\[\s*[{"])', "a JSON document"),
        (rb"data:|/9j/|iVBORw0KGg|R0lGOD|UklGR", "a picture in base64, encoded once too often"),
        (_BOM + rb"[\t-\r -~]+\Z", "plain text"),
    ]
]


def identify(data: bytes) -> str | None:
    """What the file is, with its article."""
    head = data[:_HEAD_BYTES]
    return next((kind for pattern, kind in _KINDS if pattern.match(head)), None)
