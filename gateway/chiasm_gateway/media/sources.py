"""Gets the bytes of a request's files: from base64, from disk, or by downloading them."""

import asyncio
import binascii
import os
import re
import stat
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import unquote

import pybase64

from chiasm.core.errors import ChiasmError, Code, FatalError
from chiasm.core.limits import MAX_REQUEST_BYTES
from chiasm.options import GatewayOptions
from chiasm.options.gateway import listed
from chiasm_gateway.media.downloads import Downloader, Refusal
from chiasm_gateway.media.parts import MediaPart
from chiasm_gateway.memory import Account

_URL_SAFE = bytes.maketrans(b"-_", b"+/")
_LONGEST_PATH = 4096
_DOWNLOADS_AT_ONCE = 8


class SourcePolicy:
    """Where the operator lets images come from."""

    def __init__(self, options: GatewayOptions) -> None:
        self.timeout_s = options.image_url_timeout
        self.downloader = Downloader(listed(options.allowed_image_hosts))
        self.downloads = options.image_urls
        self.folders = [
            Path(f).expanduser().resolve() for f in listed(options.allowed_image_folders)
        ]
        for folder in self.folders:
            if not folder.is_dir():
                raise FatalError(f"{folder} (--allowed-image-folders) is not a folder.")


class MediaFiles:
    """One request's files. Making it decodes base64 and reads files, so use a thread."""

    def __init__(self, policy: SourcePolicy, parts: Sequence[MediaPart], account: Account) -> None:
        sources = [part.source for part in parts]
        self.labels = [part.label(number) for number, part in enumerate(parts, 1)]
        self.data = [b""] * len(sources)
        # The URLs that `download` has yet to fetch, by the file's index.
        self.urls: dict[int, str] = {}
        self._policy = policy
        self._account = account
        self._room_bytes = MAX_REQUEST_BYTES
        for index, source in enumerate(sources):
            try:
                self.data[index] = (
                    source if isinstance(source, bytes) else self._read(index, source)
                )
            except Refusal as refusal:
                raise self._error(index, str(refusal)) from None
            self._count(len(self.data[index]))

    async def download(self) -> None:
        slots = asyncio.Semaphore(_DOWNLOADS_AT_ONCE)
        timeout_s = self._policy.timeout_s
        deadline = asyncio.get_running_loop().time() + timeout_s

        async def one(index: int, url: str) -> None:
            try:
                async with asyncio.timeout_at(deadline), slots:
                    self.data[index] = await self._policy.downloader.get(url, self._count)
            except Refusal as refusal:
                raise self._error(index, str(refusal)) from None
            except TimeoutError:
                message = f"its download took over {timeout_s:g} s (--image-url-timeout)."
                raise self._error(index, message) from None
            except ChiasmError as error:
                if error.code == Code.OVERLOADED:
                    raise
                raise self._error(index, f"its download is too large. {error}") from None

        try:
            async with asyncio.TaskGroup() as downloads:
                for index, url in self.urls.items():
                    downloads.create_task(one(index, url))
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None

    def _error(self, index: int, message: str) -> ChiasmError:
        return ChiasmError(Code.INVALID_IMAGE, message, "messages").about(self.labels[index].name)

    def _count(self, size: int) -> None:
        self._room_bytes -= size
        if self._room_bytes < 0:
            message = f"A request's files may have {MAX_REQUEST_BYTES} bytes together."
            raise ChiasmError(Code.REQUEST_TOO_LARGE, message, "messages")
        self._account.charge(size)

    def _read(self, index: int, url: str) -> bytes:
        url = url.strip()
        scheme = found[1].lower() if (found := re.match(r"([A-Za-z][\w+.-]{0,30}):", url)) else None
        if scheme == "data":
            head, _, payload = url.partition(",")
            if "base64" not in head.lower().replace(" ", "").split(";"):
                raise Refusal("its data: URL is not marked ;base64.")
            return _from_base64(unquote(payload) if "%" in payload else payload)
        if scheme in ("http", "https"):
            if not self._policy.downloads:
                raise Refusal("this server downloads no files. Send the file's bytes in base64.")
            self.urls[index] = url
            return b""
        if scheme == "file":
            return self._from_file(unquote(re.sub("(?i)^file:(//(localhost)?)?", "", url)))
        if scheme:
            raise Refusal("its URL must begin with data:, http:, https: or file:.")
        # Base64 has no dot, and of the image formats only JPEG's begins with a slash.
        if len(url) < _LONGEST_PATH and ("." in url or re.match("/(?!9j/)", url)):
            return self._from_file(url)
        return _from_base64(url)

    def _from_file(self, name: str) -> bytes:
        try:
            path = Path(os.path.realpath(name))
            if os.path.isabs(name) and any(map(path.is_relative_to, self._policy.folders)):
                # Opening a pipe would otherwise wait for its writer.
                descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW)
                try:
                    status = os.fstat(descriptor)
                    if not stat.S_ISREG(status.st_mode):
                        raise Refusal("its path is not that of a file.")
                    return os.read(descriptor, min(status.st_size, self._room_bytes + 1))
                finally:
                    os.close(descriptor)
        except OSError as error:
            raise Refusal(f"its file cannot be read: {error.strerror}.") from None
        except ValueError:
            pass  # no file has such a name
        raise Refusal(
            "it names a file, but not by an absolute path inside --allowed-image-folders. "
            "Send the file's bytes in base64."
        )


def _from_base64(payload: str) -> bytes:
    try:
        return pybase64.b64decode(payload, validate=True)
    except ValueError:
        pass  # line breaks, the URL-safe alphabet or missing padding take the slower way
    try:
        clean = payload.encode("ascii").translate(_URL_SAFE, b" \t\r\n").rstrip(b"=")
        return pybase64.b64decode(clean + b"=" * (-len(clean) % 4), validate=True)
    except (binascii.Error, UnicodeError):
        raise Refusal("it is not valid base64.") from None
