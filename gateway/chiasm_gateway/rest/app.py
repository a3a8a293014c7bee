"""The routes."""

import time

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException

from chiasm import __version__
from chiasm.errors import ChiasmError, Code, invalid
from chiasm_gateway.chat import Chat
from chiasm_gateway.health import Health
from chiasm_gateway.rest.completions import Completions
from chiasm_gateway.rest.exchange import Exchange, error_response, json_response
from chiasm_gateway.rest.replies import error_body


def create_app(chat: Chat, health: Health, model_name: str, timeout_s: float) -> FastAPI:
    app = FastAPI(title="Chiasm", version=__version__, openapi_url=None)
    completions, started = Completions(chat, model_name), int(time.time())

    @app.post("/v1/chat/completions")
    async def chat_completions() -> Response:
        return Exchange(completions.chat, timeout_s)

    @app.get("/v1/models")
    async def models() -> Response:
        model = {
            "id": model_name,
            "object": "model",
            "created": started,
            "owned_by": "chiasm",
            "max_model_len": chat.llm.limits().max_model_len,
        }
        return json_response({"object": "list", "data": [model]})

    @app.get("/health")
    async def whole_health() -> Response:
        """200 only while an image request could be answered."""
        return _status(health.problem())

    @app.get("/readyz")
    async def ready() -> Response:
        """200 while this process takes requests, whatever the other services do."""
        return _status(health.problem() if health.draining else None)

    @app.get("/livez")
    async def live() -> Response:
        return _status(None)

    @app.exception_handler(ChiasmError)
    async def on_error(request: Request, error: ChiasmError) -> Response:
        return error_response(error)

    @app.exception_handler(HTTPException)
    async def on_unknown_route(request: Request, error: HTTPException) -> Response:
        body = error_body(invalid(f"{error.detail}: {request.method} {request.url.path!r:.200}."))
        return json_response(body, error.status_code, dict(error.headers or {}))

    return app


def _status(problem: str | None) -> Response:
    if problem:
        raise ChiasmError(Code.BACKEND_UNAVAILABLE, problem)
    return json_response({"status": "ok"})
