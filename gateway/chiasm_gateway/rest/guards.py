"""What stands before the routes. A guard that is not asked for is left out, and costs nothing."""

from collections.abc import Awaitable

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from chiasm.observe.origin import REQUEST_ID, Origin
from chiasm_gateway.keys import ApiKeys
from chiasm_gateway.records import Records
from chiasm_gateway.rest.exchange import ORIGIN, error_response
from chiasm_gateway.rest.pages import PATHS

_NEED_NO_KEY = {"/health", "/livez", "/readyz", "/metrics", *PATHS}


def guarded(app: ASGIApp, keys: ApiKeys, origins: list[str], records: Records) -> ASGIApp:
    if keys:
        app = _keyed(app, keys, records)
    if origins:
        app = CORSMiddleware(
            app,
            allow_origins=[origin.rstrip("/") for origin in origins],
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
            expose_headers=["Retry-After", "Server-Timing", "X-Request-Id"],
        )
    return _identified(app)


def _keyed(app: ASGIApp, keys: ApiKeys, records: Records) -> ASGIApp:
    async def keyed(scope: Scope, receive: Receive, send: Send) -> None:
        refusal = None
        if scope["path"] not in _NEED_NO_KEY:
            refusal = keys.refusal(dict(scope["headers"]).get(b"authorization", b""))
        if refusal:  # its path is a stranger's text, and stays out of the log
            records.refused(scope["method"], scope[ORIGIN], refusal)
        await (error_response(refusal) if refusal else app)(scope, receive, send)

    return keyed


def _identified(app: ASGIApp) -> ASGIApp:
    """Every response names its request."""

    async def identified(scope: Scope, receive: Receive, send: Send) -> None:
        origin = scope[ORIGIN] = Origin.of(Headers(scope=scope))

        def send_with_id(message: Message) -> Awaitable[None]:
            if message["type"] == "http.response.start":
                own = (REQUEST_ID.encode(), origin.request_id.encode())
                message["headers"] = [*message.get("headers", ()), own]
            return send(message)

        with origin.current():
            await app(scope, receive, send_with_id)

    return identified
