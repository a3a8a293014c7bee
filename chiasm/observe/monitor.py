"""`/metrics`, `/livez` and `/readyz` over plain HTTP, which a kubelet reaches despite any TLS."""

from collections.abc import Callable
from typing import Any

from chiasm.observe.metrics import CONTENT_TYPE, Metrics
from chiasm.transport.http import HttpServer


def monitor(metrics: Metrics, problem: Callable[[], str | None]) -> HttpServer:
    """It shares the service's event loop, so `/livez` fails when that loop is stuck."""

    async def answer(path: str) -> tuple[int, bytes]:
        if path == "/metrics":
            return 200, await metrics.render()
        if path == "/readyz" and (reason := problem()):
            return 503, f"{reason}\n".encode()
        if path in ("/readyz", "/livez"):
            return 200, b"ok\n"
        return 404, b"There are /metrics, /livez and /readyz.\n"

    async def app(scope: Any, receive: Any, send: Any) -> None:
        status, body = await answer(scope["path"])
        headers = [(b"content-type", CONTENT_TYPE.encode()), (b"content-length", b"%d" % len(body))]
        await send({"type": "http.response.start", "status": status, "headers": headers})
        await send({"type": "http.response.body", "body": body})

    return HttpServer(app)
