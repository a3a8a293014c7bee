"""One HTTP exchange that always ends: in its reply, in an error, or because the client left."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Awaitable, Callable, Coroutine

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from chiasm.errors import HTTP_STATUS, ChiasmError, Code, internal
from chiasm.limits import MAX_REQUEST_BYTES
from chiasm.process import first_to_end
from chiasm_gateway.rest.replies import Json, error_body, event, to_json

log = logging.getLogger(__name__)

# The LLM service's own timeout says where the time went, so it gets the chance to come first.
_GRACE_S = 2.0


def json_response(body: Json, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(to_json(body), status, headers, "application/json")


def error_response(error: ChiasmError) -> Response:
    headers = {"Retry-After": "1"} if error.code == Code.OVERLOADED else None
    return json_response(error_body(error), HTTP_STATUS[error.code], headers)


class Exchange(Response):
    """Runs `handler` on the request's body. A failure after the first event is an event itself."""

    def __init__(
        self, handler: Callable[["Exchange", bytes], Coroutine[None, None, None]], timeout_s: float
    ) -> None:
        super().__init__()
        self.began = time.monotonic()
        self.deadline = self.began + timeout_s
        self.streaming = False
        self._handler = handler

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._scope, self._receive, self._send = scope, receive, send
        timeout_s = self.deadline - self.began
        try:
            async with asyncio.timeout(timeout_s + _GRACE_S):
                if (body := await self._read_body()) is not None:
                    await first_to_end(self._handler(self, body), self._client_left())
            return
        except ChiasmError as failure:
            error = failure
        except TimeoutError:
            message = f"The request's {timeout_s:g} s (--request-timeout) ran out."
            error = ChiasmError(Code.TIMEOUT, message)
        except Exception as failure:
            log.exception("a request failed")
            error = internal(failure)
        # A client that has stopped reading cannot be told.
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_GRACE_S):
                if self.streaming:
                    await self.write(event(error_body(error)), last=True)
                else:
                    await self.reply(error_response(error))

    async def reply(self, response: Response) -> None:
        await response(self._scope, self._receive, self._send)

    async def start_events(self, headers: dict[str, str]) -> None:
        self.streaming = True
        fixed = {
            "content-type": "text/event-stream",
            "cache-control": "no-cache",
            "x-accel-buffering": "no",
        }
        raw = [(name.encode(), value.encode()) for name, value in (fixed | headers).items()]
        await self._send({"type": "http.response.start", "status": 200, "headers": raw})

    def write(self, data: bytes, *, last: bool = False) -> Awaitable[None]:
        return self._send({"type": "http.response.body", "body": data, "more_body": not last})

    async def _read_body(self) -> bytes | None:
        declared = int(dict(self._scope["headers"]).get(b"content-length", 0))
        parts, size = [], 0
        while max(size, declared) <= MAX_REQUEST_BYTES:
            message = await self._receive()
            if message["type"] == "http.disconnect":
                return None
            parts.append(message["body"])
            size += len(parts[-1])
            if not message.get("more_body") and size <= MAX_REQUEST_BYTES:
                return b"".join(parts)
        raise ChiasmError(
            Code.REQUEST_TOO_LARGE, f"The body is over the limit of {MAX_REQUEST_BYTES} bytes."
        )

    async def _client_left(self) -> None:
        while (await self._receive())["type"] != "http.disconnect":
            pass
