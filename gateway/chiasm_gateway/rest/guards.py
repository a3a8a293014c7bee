"""What stands before the routes. A guard that is not asked for is left out, and costs nothing."""

import asyncio

from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from chiasm_gateway.keys import ApiKeys
from chiasm_gateway.rest.exchange import error_response
from chiasm_gateway.rest.pages import PATHS

MAX_HEAD_BYTES = 64 << 10
_HEAD_TIMEOUT_S = 60.0
_NEED_NO_KEY = {"/health", "/livez", "/readyz", *PATHS}


def guarded(app: ASGIApp, keys: ApiKeys, origins: list[str]) -> ASGIApp:
    async def keyed(scope: Scope, receive: Receive, send: Send) -> None:
        refusal = None
        if scope["path"] not in _NEED_NO_KEY:
            refusal = keys.refusal(dict(scope["headers"]).get(b"authorization", b""))
        await (error_response(refusal) if refusal else app)(scope, receive, send)

    inner = keyed if keys else app
    if not origins:
        return inner
    return CORSMiddleware(
        inner,
        allow_origins=[origin.rstrip("/") for origin in origins],
        allow_methods=["GET", "POST"],
        allow_headers=["*"],
        expose_headers=["Retry-After", "Server-Timing"],
    )


class BoundedHeads(HttpToolsProtocol):
    """Uvicorn alone would collect a request's headers without end, and wait for them for ever."""

    # None while a body is being read.
    _head_bytes: int | None = 0

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._timer = self.loop.call_later(_HEAD_TIMEOUT_S, transport.close)

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        in_head, cycle = self._head_bytes is not None, self.cycle
        super().data_received(data)
        if in_head and self.cycle is cycle and self._head_bytes is not None:
            self._head_bytes += len(data)
            if self._head_bytes > MAX_HEAD_BYTES and not self.transport.is_closing():
                self.send_400_response(f"The headers are over the limit of {MAX_HEAD_BYTES} bytes.")

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._timer.cancel()
        self._timer = self.loop.call_later(_HEAD_TIMEOUT_S, self.transport.close)

    def on_headers_complete(self) -> None:
        self._timer.cancel()
        self._head_bytes = None
        super().on_headers_complete()

    def on_message_complete(self) -> None:
        self._head_bytes = 0
        super().on_message_complete()
