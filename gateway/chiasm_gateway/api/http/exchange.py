"""One HTTP exchange that always ends: in its reply, in an error, or because the client left."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from chiasm.core.errors import HTTP_STATUS, ChiasmError, Code, invalid
from chiasm.core.limits import MAX_REQUEST_BYTES
from chiasm.runtime.process import first_to_end
from chiasm_gateway.api import ignored
from chiasm_gateway.api.handling import GRACE_S, Gateway, Handling
from chiasm_gateway.api.http.dialect import AnswerDialect, Dialect, PromptDialect, to_json
from chiasm_gateway.validation import Json, json_object

# The keys under which the guards leave a request's `Origin` and its tenant's `Quota` in its scope.
ORIGIN, QUOTA = "chiasm.origin", "chiasm.quota"

_MAX_VALUES = 2_000_000
# Parsing copies a body's text a few times, and a string may take four bytes for each character.
_PARSING_BYTES_PER_BYTE = 10
# The most that a JSON value takes: as Python objects, checked, and as the template's input.
_PARSING_BYTES_PER_VALUE = 640
# Below this share of the workspace, assuming a value in every three bytes saves counting them.
_UNCOUNTED_SHARE = 8
# A large reply is written in parts, so that it stays in its account until the client has it.
_WRITE_BYTES = 256 << 10
_CHARGE_BYTES = 16 << 10
_EVENT_HEADERS = {
    "content-type": "text/event-stream",
    "cache-control": "no-cache",
    "x-accel-buffering": "no",
}


def json_response(body: Json, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(to_json(body), status, headers, "application/json")


def error_response(error: ChiasmError, dialect: type[Dialect] = Dialect) -> Response:
    headers = {
        Code.OVERLOADED: {"Retry-After": str(error.retry_after_s)},
        Code.INVALID_API_KEY: {"WWW-Authenticate": "Bearer"},
    }
    return json_response(
        dialect.error_body(error), HTTP_STATUS[error.code], headers.get(error.code)
    )


class Exchange(Response):
    """A response that reads its own request, and serves it in a dialect or with a function.

    `serve` takes the body's object, and runs in a thread.
    """

    def __init__(self, gateway: Gateway, serve: Dialect | Callable[[Json], Json]) -> None:
        super().__init__()
        self._gateway = gateway
        self._serve = serve
        self._parts: list[bytes] = []
        self._started = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._receive, self._send = receive, send
        try:
            handle = self._gateway.handle(f"POST {scope['path']}", scope[ORIGIN], scope[QUOTA])
            async with handle as handling:
                if await self._read_body(handling, dict(scope["headers"])):
                    await first_to_end(self._respond(handling), self._client_left())
            return
        except ChiasmError as failure:
            # The traceback's frames hold the body, which the account no longer covers.
            failure.__context__ = None
            error, self._parts = failure.with_traceback(None), []
        serve = self._serve
        # A client that has stopped reading cannot be told.
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(GRACE_S):
                if not self._started:
                    shape = type(serve) if isinstance(serve, Dialect) else Dialect
                    await error_response(error, shape)(scope, receive, send)
                elif isinstance(serve, AnswerDialect) and serve.streamed:
                    await self._write(serve.error_event(error), last=True)

    async def _respond(self, handling: Handling) -> None:
        serve, parsing_bytes = self._serve, await self._parsing_bytes()

        def body() -> Json:
            data, self._parts = b"".join(self._parts), []
            handling.account.refund(len(data))
            return json_object(data, "The body")

        if isinstance(serve, AnswerDialect):
            serve.begin(await handling.prepare(lambda: serve.parse(body()), parsing_bytes))
            return await self._answer(handling, serve)
        if isinstance(serve, PromptDialect):
            job = await handling.prepare(lambda: serve.parse(body()), parsing_bytes, must_fit=False)
            limit = self._gateway.llm.limits().max_model_len
            data = to_json(serve.reply(job, limit))
        else:
            assert not isinstance(serve, Dialect)
            data = await self._gateway.memory.run(lambda: to_json(serve(body())), parsing_bytes)
        handling.account.charge(len(data))
        return await self._send_whole(handling, data)

    async def _answer(self, handling: Handling, dialect: AnswerDialect) -> None:
        deltas, usage = handling.answer(dialect.job)
        charged_bytes = 0
        async with contextlib.aclosing(deltas):
            async for delta in deltas:
                usage.add(delta)
                events = dialect.add(delta, usage)
                if (more_bytes := dialect.kept_bytes - charged_bytes) > _CHARGE_BYTES:
                    handling.account.charge(more_bytes)
                    charged_bytes += more_bytes
                # Headers wait for the first token, so that an early failure gets a real status.
                if dialect.streamed and not self._started:
                    await self._start(handling, _EVENT_HEADERS)
                if events:
                    await self._write(events)
        if dialect.streamed:
            handling.record.outcome = "ok"
            await self._write(dialect.last_events(usage), last=True)
        else:
            await self._send_whole(handling, to_json(dialect.whole(usage)))

    async def _send_whole(self, handling: Handling, data: bytes) -> None:
        handling.record.outcome = "ok"
        headers = {"content-type": "application/json", "content-length": str(len(data))}
        await self._start(handling, headers)
        for start in range(0, len(data), _WRITE_BYTES):
            stop = start + _WRITE_BYTES
            await self._write(data[start:stop], last=stop >= len(data))

    async def _start(self, handling: Handling, headers: dict[str, str]) -> None:
        self._started = True
        headers = dict(headers)
        if stages_s := handling.record.stages_s():
            stages_s["first_token"] = sum(stages_s.values())
            timings = (f"{stage};dur={1e3 * seconds:.1f}" for stage, seconds in stages_s.items())
            headers["server-timing"] = ", ".join(timings)
        if handling.ignored_fields:
            headers[ignored.HEADER] = handling.ignored_fields
        raw = [(name.encode(), value.encode()) for name, value in headers.items()]
        await self._send({"type": "http.response.start", "status": 200, "headers": raw})

    def _write(self, data: bytes, *, last: bool = False) -> Awaitable[None]:
        return self._send({"type": "http.response.body", "body": data, "more_body": not last})

    async def _read_body(self, handling: Handling, headers: dict[bytes, bytes]) -> bool:
        """Returns False if the client left."""
        # Any site's page may post other types, without the browser asking for CORS first.
        is_json = headers.get(b"content-type", b"").startswith(b"application/json")
        if b"origin" in headers and not is_json:
            raise invalid("A browser's request must have the Content-Type application/json.")
        declared, size = int(headers.get(b"content-length", 0)), 0
        while max(size, declared) <= MAX_REQUEST_BYTES:
            message = await self._receive()
            if message["type"] == "http.disconnect":
                return False
            handling.account.charge(len(message["body"]))
            self._parts.append(message["body"])
            size += len(message["body"])
            if not message.get("more_body") and size <= MAX_REQUEST_BYTES:
                return True
        raise ChiasmError(
            Code.REQUEST_TOO_LARGE, f"The body is over the limit of {MAX_REQUEST_BYTES} bytes."
        )

    async def _parsing_bytes(self) -> int:
        """An upper bound. A body of tiny values takes hundreds of times its size once parsed."""
        memory, parts = self._gateway.memory, self._parts
        size = sum(map(len, parts))
        values = size // 3
        if values * _PARSING_BYTES_PER_VALUE > memory.workspace_limit_bytes // _UNCOUNTED_SHARE:
            values = await memory.run(lambda: sum(p.count(c) for p in parts for c in b",[{"), 0)
        if values > _MAX_VALUES:
            message = f"The body has over {_MAX_VALUES} JSON values."
            raise ChiasmError(Code.REQUEST_TOO_LARGE, message)
        return size * _PARSING_BYTES_PER_BYTE + values * _PARSING_BYTES_PER_VALUE

    async def _client_left(self) -> None:
        while (await self._receive())["type"] != "http.disconnect":
            pass
