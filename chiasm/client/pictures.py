"""Turns a picture, document or video (a path, a URL, a PIL image) into the bytes of a file."""

import base64
import io
import os
import stat
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import aiohttp
import uvloop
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


def read_picture(
    picture: object, folder: Path = Path(), max_bytes: int = MAX_REQUEST_BYTES
) -> bytes:
    """The bytes of its file. A relative path starts at `folder`."""
    try:
        match picture:
            case bytes():
                return picture
            case Image.Image():
                return _as_file(picture)
            case str() if is_data_url(picture):
                payload = picture.partition(",")[2].replace("-", "+").replace("_", "/")
                return base64.b64decode(payload + "==")  # the padding may be missing
            case str() if is_url(picture):
                # In its own thread, because the caller's may already run an event loop.
                with ThreadPoolExecutor(1) as thread:
                    return thread.submit(uvloop.run, _download(picture, max_bytes)).result()
            case str() | os.PathLike():
                return _read_file(folder / os.path.expanduser(picture), max_bytes)
        reason = "a picture is a path, a URL, bytes or a PIL image"
    except aiohttp.TooManyRedirects:
        reason = "its server redirects too often"
    except aiohttp.ClientResponseError as error:
        reason = f"its server answered HTTP {error.status}"
    except aiohttp.InvalidURL:
        reason = "it is not a valid URL"
    except TimeoutError:
        reason = f"it took more than {_DOWNLOAD_S:g} s"
    except (OSError, ValueError, aiohttp.ClientError) as error:
        reason = getattr(error, "strerror", None) or str(error).rstrip(".")
    name = picture if isinstance(picture, str | os.PathLike) else f"a {type(picture).__name__}"
    raise ChiasmError(Code.INVALID_IMAGE, f"Cannot read {name!s:.200}: {reason}.")


def _read_file(path: Path, max_bytes: int) -> bytes:
    status = path.stat()
    if not stat.S_ISREG(status.st_mode):  # reading a pipe may never end
        raise ValueError("it is not a regular file")
    _check_size(status.st_size, max_bytes)
    return path.read_bytes()


async def _download(url: str, max_bytes: int) -> bytes:
    data = bytearray()
    async with (
        aiohttp.ClientSession(
            headers={"User-Agent": f"chiasm/{__version__}"},
            timeout=aiohttp.ClientTimeout(total=_DOWNLOAD_S),
            raise_for_status=True,
            trust_env=True,
        ) as session,
        session.get(url) as response,
    ):
        async for chunk in response.content.iter_any():
            data += chunk
            _check_size(len(data), max_bytes)
    return bytes(data)


def _check_size(size_bytes: int, max_bytes: int) -> None:
    if size_bytes > max_bytes:
        raise ValueError(f"it is over the limit of {max_bytes} bytes")


def _as_file(image: Image.Image) -> bytes:
    """A PNG of the image, which loses no pixel values."""
    with _LOADING:
        copy = image.copy()
    if copy.mode not in _PNG_MODES:
        deep = copy.mode.startswith("I")
        copy = copy.convert("I").convert("I;16") if deep else copy.convert("RGBA")
    file = io.BytesIO()
    copy.save(file, "PNG", compress_level=1)
    return file.getvalue()
