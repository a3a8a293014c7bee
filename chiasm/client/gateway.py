"""Chat completions over HTTP. Whatever goes wrong is raised as one of our errors."""

import contextlib
import json
import os
import urllib.request
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from typing import Any, Self
from urllib.parse import urlsplit

import aiohttp
import msgspec

from chiasm.core.errors import HTTP_STATUS, ChiasmError, Code, FatalError, invalid
from chiasm.core.limits import MAX_REQUEST_BYTES

Json = dict[str, Any]

_CHAT = "/v1/chat/completions"
_CHUNK_BYTES = 1 << 18
_CONNECT_S = 10.0
# Added to our timeout, so that the gateway's own comes first: its error says where the time went.
_GRACE_S = 10.0
# What a status means when it comes from a proxy, without one of our codes.
_CODES = {status: code for code, status in reversed(HTTP_STATUS.items())} | {
    403: Code.INVALID_API_KEY,
    500: Code.INTERNAL_ERROR,
    502: Code.BACKEND_UNAVAILABLE,
}


class UnreachableError(ChiasmError):
    """A failure to connect, as opposed to one during a request."""


def encode(body: Json) -> bytes:
    try:
        data = msgspec.json.encode(body)
    except (TypeError, ValueError) as error:
        raise invalid(f"The request cannot be written as JSON: {error}.") from None
    # A gateway hangs up on such a body, which would look like a crash.
    if len(data) > MAX_REQUEST_BYTES:
        message = f"The request has {len(data)} bytes; the limit is {MAX_REQUEST_BYTES}."
        raise ChiasmError(Code.REQUEST_TOO_LARGE, message)
    return data


class Gateway:
    """An HTTP client of one gateway, as an async context manager.

    `url` is http(s)://HOST:PORT or unix:PATH. `check_alive` raises `FatalError` once it is known
    that the server will not come back.
    """

    def __init__(
        self,
        url: str,
        timeout_s: float,
        api_key: str | None = None,
        check_alive: Callable[[], None] = lambda: None,
    ) -> None:
        self._check_alive = check_alive
        self.url = url.rstrip("/").removesuffix("/v1")
        self._timeout_s = timeout_s + _GRACE_S
        self._headers = {"Content-Type": "application/json"}
        if api_key:
            if not (api_key.isascii() and api_key.strip().isprintable()):
                raise FatalError("The API key has a character that is not printable ASCII.")
            self._headers["Authorization"] = f"Bearer {api_key.strip()}"

    async def __aenter__(self) -> Self:
        connector: aiohttp.BaseConnector
        if self.url.startswith("unix:"):
            connector = aiohttp.UnixConnector(self.url.removeprefix("unix:"), limit=0)
            self._base, proxy = "http://localhost", None
        else:
            self._base, proxy = self.url, _proxy_for(self.url)
            connector = aiohttp.TCPConnector(limit=0)
        self._http = aiohttp.ClientSession(connector=connector, headers=self._headers, proxy=proxy)
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._http.close()

    async def model_name(self) -> str:
        async with self._request("/v1/models") as response:
            return str(self._parse(await response.read(), "data")["data"][0]["id"])

    async def check_health(self) -> None:
        self._check_alive()
        async with self._request("/health"):
            pass

    async def complete(self, body: bytes, *, chat: bool = True) -> Json:
        async with self._request(_CHAT if chat else "/v1/completions", body) as response:
            return self._parse(await response.read(), "choices")

    async def stream(self, body: bytes) -> AsyncGenerator[Json]:
        """The chunks of the answer to a body that asks for a stream."""
        async with self._request(_CHAT, body) as response:
            rest = b""
            async for data in response.content.iter_any():
                *lines, rest = (rest + data).split(b"\n")
                for line in lines:
                    if line.strip() == b"data: [DONE]":
                        return
                    if line.startswith(b"data: "):
                        yield self._parse(line.removeprefix(b"data: "), "choices")
        raise ChiasmError(Code.BACKEND_UNAVAILABLE, f"The answer from {self.url} ended early.")

    @contextlib.asynccontextmanager
    async def _request(
        self, path: str, body: bytes | None = None
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        timeout_s = self._timeout_s if body else _CONNECT_S + _GRACE_S
        try:
            async with self._http.request(
                "POST" if body else "GET",
                self._base + path,
                data=_chunks(body) if body else None,
                headers={"Content-Length": str(len(body))} if body else None,
                timeout=aiohttp.ClientTimeout(total=timeout_s, sock_connect=_CONNECT_S),
            ) as response:
                if not response.ok:
                    raise self._error_in(await response.read(), response.status)
                yield response
        except aiohttp.InvalidURL:
            raise FatalError(f"{self.url} is not a valid URL.") from None
        except aiohttp.ClientSSLError as error:
            raise FatalError(
                f"{error}. To trust a private certificate, set SSL_CERT_FILE to its file."
            ) from None
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError) as error:
            reason = os.strerror(error.errno) if error.errno and error.errno > 0 else error
            message = f"Cannot reach {self.url}: {reason}."
            raise UnreachableError(Code.BACKEND_UNAVAILABLE, message) from None
        except TimeoutError:
            message = f"{self.url} gave no answer in {timeout_s:g} s."
            raise ChiasmError(Code.TIMEOUT, message) from None
        except aiohttp.ClientError as error:
            message = f"The connection to {self.url} broke: {error}."
            raise ChiasmError(Code.BACKEND_UNAVAILABLE, message) from None

    def _parse(self, data: bytes, key: str) -> Json:
        with contextlib.suppress(ValueError):
            if isinstance(reply := json.loads(data), dict) and key in reply:
                return reply
        raise self._error_in(data, 200)

    def _error_in(self, data: bytes, status: int) -> ChiasmError:
        try:
            error = json.loads(data)["error"]
            code, message = Code(error["code"]), str(error["message"])
        except (ValueError, KeyError, TypeError):
            code = _CODES.get(status, Code.INTERNAL_ERROR)
            message = f"{self.url} answered HTTP {status}, and not as a Chiasm gateway does."
        if code == Code.INVALID_API_KEY:
            message += " Give a key with --api-key or CHIASM_API_KEY."
        return ChiasmError(code, message)


async def _chunks(body: bytes) -> AsyncIterator[bytes]:
    """Uploads in chunks, or the connection would buffer a second copy of the whole body."""
    for start in range(0, len(body), _CHUNK_BYTES):
        yield body[start : start + _CHUNK_BYTES]


def _proxy_for(url: str) -> str | None:
    try:
        parts = urlsplit(url)
    except ValueError:
        raise FatalError(f"{url} is not a valid URL.") from None
    host = parts.hostname or ""
    if host in ("127.0.0.1", "::1", "0.0.0.0", "localhost") or urllib.request.proxy_bypass(host):
        return None
    return urllib.request.getproxies().get(parts.scheme)
