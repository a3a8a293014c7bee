"""The middleware before the routes: request ids, CORS and API keys."""

from collections.abc import Awaitable

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from chiasm.core.errors import ChiasmError
from chiasm.observe.origin import REQUEST_ID, Origin
from chiasm_gateway.api.auth import ApiKeys
from chiasm_gateway.api.http.app import DIALECTS
from chiasm_gateway.api.http.dialect import Dialect
from chiasm_gateway.api.http.exchange import ORIGIN, QUOTA, error_response
from chiasm_gateway.api.http.pages import NEED_NO_KEY
from chiasm_gateway.api.records import Records


def guarded(app: ASGIApp, keys: ApiKeys, origins: list[str], records: Records) -> ASGIApp:
    app = _authenticated(app, keys, records)
    if origins:
        app = CORSMiddleware(
            app,
            allow_origins=[origin.rstrip("/") for origin in origins],
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
            expose_headers=[
                "Chiasm-Ignored-Fields",
                "Retry-After",
                "Server-Timing",
                "X-Request-Id",
            ],
        )
    return _identified(app)


def _authenticated(app: ASGIApp, keys: ApiKeys, records: Records) -> ASGIApp:
    async def authenticated(scope: Scope, receive: Receive, send: Send) -> None:
        respond = app
        if scope["path"] not in NEED_NO_KEY:
            headers = dict(scope["headers"])
            try:
                given = (headers.get(name, b"") for name in (b"authorization", b"x-api-key"))
                scope[QUOTA] = keys.authenticate(*given)
            except ChiasmError as refusal:
                # The path is a stranger's text, and stays out of the log.
                records.refused(scope["method"], scope[ORIGIN], refusal)
                respond = error_response(refusal, DIALECTS.get(scope["path"], Dialect))
        await respond(scope, receive, send)

    return authenticated


def _identified(app: ASGIApp) -> ASGIApp:
    """Gives each request an id, which its response and its log lines carry."""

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
