"""One HTTP exchange that always ends: in its reply, in an error, or because the client left."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable, Coroutine

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from chiasm.core.errors import HTTP_STATUS, ChiasmError, Code, invalid
from chiasm.core.limits import MAX_REQUEST_BYTES
from chiasm.runtime.process import first_to_end
from chiasm_gateway.capacity import Capacity, Hold
from chiasm_gateway.jobs import GRACE_S, bounded
from chiasm_gateway.records import Record, Records
from chiasm_gateway.rest.replies import error_body, event, to_json
from chiasm_gateway.schema import Json

# The key under which the guards leave a request's `Origin` in its scope.
ORIGIN = "chiasm.origin"
_JSON = b"application/json"
_ERROR_HEADERS = {
    Code.OVERLOADED: {"Retry-After": "1"},
    Code.INVALID_API_KEY: {"WWW-Authenticate": "Bearer"},
}


def json_response(body: Json, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(to_json(body), status, headers, "application/json")


def error_response(error: ChiasmError) -> Response:
    headers = _ERROR_HEADERS.get(error.code)
    return json_response(error_body(error), HTTP_STATUS[error.code], headers)


class Exchange(Response):
    """Reads the body and runs `handler`. A failure after the first event is an event itself."""

    hold: Hold
    record: Record

    def __init__(
        self,
        handler: Callable[["Exchange"], Coroutine[None, None, None]],
        capacity: Capacity,
        records: Records,
        timeout_s: float,
    ) -> None:
        super().__init__()
        self.deadline = time.monotonic() + timeout_s
        self.streaming = False
        self._handler = handler
        self._capacity = capacity
        self._records = records
        self._timeout_s = timeout_s
        self._parts: list[bytes] = []

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._scope, self._receive, self._send = scope, receive, send
        try:
            with self._records.keep(f"POST {scope['path']}", scope[ORIGIN]) as self.record:
                async with bounded(self._timeout_s):
                    with self._capacity.share() as self.hold:
                        if await self._read_body():
                            await first_to_end(self._handler(self), self._client_left())
            return
        except ChiasmError as failure:
            error, self._parts = failure, []
        # A client that has stopped reading cannot be told.
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(GRACE_S):
                if self.streaming:
                    await self.write(event(error_body(error)), last=True)
                else:
                    await self.reply(error_response(error))

    def take_body(self) -> bytes:
        """The exchange then holds it no longer."""
        body, self._parts = b"".join(self._parts), []
        self.hold(-len(body))
        return body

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

    async def _read_body(self) -> bool:
        """False if the client left."""
        headers = dict(self._scope["headers"])
        # Any site's page may post other types, without the browser asking for CORS first.
        if b"origin" in headers and not headers.get(b"content-type", b"").startswith(_JSON):
            raise invalid("A browser's request must have the Content-Type application/json.")
        declared, size = int(headers.get(b"content-length", 0)), 0
        while max(size, declared) <= MAX_REQUEST_BYTES:
            message = await self._receive()
            if message["type"] == "http.disconnect":
                return False
            self.hold(len(message["body"]))
            self._parts.append(message["body"])
            size += len(message["body"])
            if not message.get("more_body") and size <= MAX_REQUEST_BYTES:
                return True
        raise ChiasmError(
            Code.REQUEST_TOO_LARGE, f"The body is over the limit of {MAX_REQUEST_BYTES} bytes."
        )

    async def _client_left(self) -> None:
        while (await self._receive())["type"] != "http.disconnect":
            pass
