"""Turns what a user calls a picture (a path, a URL, a PIL image) into the bytes of a file."""

import base64
import io
import os
import stat
import threading
import time
from pathlib import Path

import httpx
from PIL import Image

from chiasm import __version__
from chiasm.core.errors import ChiasmError, Code
from chiasm.core.limits import MAX_REQUEST_BYTES

Picture = str | os.PathLike[str] | bytes | Image.Image

_DOWNLOAD_S = 30.0
_PNG_MODES = ("1", "L", "LA", "I;16", "P", "RGB", "RGBA")
# Prompts often share an image, and Pillow's lazy loading is not safe across threads.
_LOADING = threading.Lock()


def is_url(text: str) -> bool:
    return text[:8].lower().startswith(("http://", "https://"))


def is_data_url(picture: object) -> bool:
    return isinstance(picture, str) and picture[:5].lower() == "data:"


def read_picture(picture: object, folder: Path = Path()) -> bytes:
    """The bytes of an image file. A relative path starts at `folder`."""
    try:
        match picture:
            case bytes():
                return picture
            case Image.Image():
                return _as_file(picture)
            case str() if is_data_url(picture):
                payload = picture.partition(",")[2].replace("-", "+").replace("_", "/")
                return base64.b64decode(payload + "==")  # spare padding does no harm
            case str() if is_url(picture):
                return _download(picture)
            case str() | os.PathLike():
                return _read_file(folder / os.path.expanduser(picture))
        reason = "a picture is a path, a URL, bytes or a PIL image"
    except httpx.HTTPStatusError as error:
        reason = f"its server answered HTTP {error.response.status_code}"
    except (OSError, ValueError, httpx.HTTPError, httpx.InvalidURL) as error:
        reason = getattr(error, "strerror", None) or str(error).rstrip(".")
    name = picture if isinstance(picture, str | os.PathLike) else f"a {type(picture).__name__}"
    raise ChiasmError(Code.INVALID_IMAGE, f"Cannot read {name!s:.200}: {reason}.")


def _read_file(path: Path) -> bytes:
    status = path.stat()
    if not stat.S_ISREG(status.st_mode):  # reading a pipe may never end
        raise ValueError("it is not a regular file")
    _check_size(status.st_size)
    return path.read_bytes()


def _download(url: str) -> bytes:
    data, deadline = bytearray(), time.monotonic() + _DOWNLOAD_S
    headers = {"User-Agent": f"chiasm/{__version__}"}
    with httpx.stream(
        "GET", url, headers=headers, follow_redirects=True, timeout=_DOWNLOAD_S
    ) as response:
        for piece in response.raise_for_status().iter_bytes():
            data += piece
            _check_size(len(data))
            if time.monotonic() > deadline:
                raise TimeoutError(f"it took more than {_DOWNLOAD_S:g} s")
    return bytes(data)


def _check_size(size_bytes: int) -> None:
    if size_bytes > MAX_REQUEST_BYTES:
        raise ValueError(f"it is over the limit of {MAX_REQUEST_BYTES} bytes")


def _as_file(image: Image.Image) -> bytes:
    """The pixels as they are, without loss."""
    with _LOADING:
        copy = image.copy()
    if copy.mode not in _PNG_MODES:
        wide = copy.mode.startswith("I")
        copy = copy.convert("I").convert("I;16") if wide else copy.convert("RGBA")
    file = io.BytesIO()
    copy.save(file, "PNG", compress_level=1)
    return file.getvalue()
