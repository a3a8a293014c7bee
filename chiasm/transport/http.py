"""The HTTP server of the gateway's API, and of every service's probes and metrics."""

import asyncio
import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import uvicorn
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

MAX_HEAD_BYTES = 64 << 10
_HEAD_TIMEOUT_S = 60.0
# Longer than a proxy's idle timeout, or the proxy could reuse a connection just as we close it.
_KEEP_ALIVE_S = 620


class HttpServer(uvicorn.Server):
    """Uvicorn, run as one task of a service's event loop."""

    def __init__(
        self, app: Callable[..., Any], tls_cert: str | None = None, tls_key: str | None = None
    ) -> None:
        config = uvicorn.Config(
            app,
            http=_BoundedHeaders,
            ws="none",
            interface="asgi3",
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=_KEEP_ALIVE_S,
            ssl_certfile=tls_cert,
            ssl_keyfile=tls_key,
        )
        super().__init__(config)

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # `run_service` handles signals


class _BoundedHeaders(HttpToolsProtocol):
    """Uvicorn's httptools protocol, with limits on the size of headers and the time they take.

    It is a guard: uvicorn has no setting for the time, and one for the size only with h11. It buys
    no speed over h11 (Qwen3.5-9B's solo: 81.4 ms against 82.0; chat: 8,080 tokens/s against 8,075).
    """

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
