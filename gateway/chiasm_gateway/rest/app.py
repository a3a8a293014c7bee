"""The routes."""

import time
from functools import partial

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from chiasm import __version__
from chiasm.core.errors import ChiasmError, Code, invalid
from chiasm.observe.metrics import CONTENT_TYPE
from chiasm_gateway.health import Health
from chiasm_gateway.jobs import Jobs
from chiasm_gateway.records import Records
from chiasm_gateway.rest.completions import complete
from chiasm_gateway.rest.exchange import Exchange, error_response, json_response
from chiasm_gateway.rest.pages import add_pages, takes
from chiasm_gateway.rest.replies import error_body
from chiasm_gateway.schema import ChatRequest, Json, TextRequest


def create_app(jobs: Jobs, health: Health, records: Records, timeout_s: float) -> ASGIApp:
    app = FastAPI(title="Chiasm", version=__version__, openapi_url=None)
    started = int(time.time())

    @app.post("/v1/chat/completions", openapi_extra=takes(ChatRequest))
    async def chat_completions() -> Response:
        """Answers messages with images, as OpenAI's route does."""
        return Exchange(partial(complete, jobs, ChatRequest), jobs.capacity, records, timeout_s)

    @app.post("/v1/completions", openapi_extra=takes(TextRequest))
    async def completions() -> Response:
        """Continues raw text or token ids, with no chat template."""
        return Exchange(partial(complete, jobs, TextRequest), jobs.capacity, records, timeout_s)

    def model() -> Json:
        return {
            "id": jobs.model_name,
            "object": "model",
            "created": started,
            "owned_by": "chiasm",
            "max_model_len": jobs.chat.llm.limits().max_model_len,
        }

    @app.get("/v1/models")
    async def models() -> Response:
        """The model, with max_model_len: the most tokens in a prompt and its answer."""
        return json_response({"object": "list", "data": [model()]})

    @app.get("/v1/models/{name:path}")
    async def one_model(name: str) -> Response:
        """The model, if it has this name."""
        jobs.check_model(name)
        return json_response(model())

    @app.get("/health")
    async def whole_health() -> Response:
        """200 only while an image request could be answered."""
        return _status(health.problem())

    @app.get("/readyz")
    async def ready() -> Response:
        """200 while this process takes requests, whatever the other services do."""
        return _status(health.own_problem())

    @app.get("/livez")
    async def live() -> Response:
        """200 while this process runs."""
        return _status(None)

    @app.get("/metrics", response_class=PlainTextResponse)
    async def metrics() -> Response:
        """Prometheus metrics: this gateway's, and under `chiasm serve` every service's."""
        return Response(await records.observer.metrics.render(), media_type=CONTENT_TYPE)

    @app.exception_handler(ChiasmError)
    async def on_error(request: Request, error: ChiasmError) -> Response:
        return error_response(error)

    @app.exception_handler(HTTPException)
    async def on_unknown_route(request: Request, error: HTTPException) -> Response:
        body = error_body(invalid(f"{error.detail}: {request.method} {request.url.path!r:.200}."))
        return json_response(body, error.status_code, dict(error.headers or {}))

    add_pages(app)
    generating = {"/v1/chat/completions": chat_completions, "/v1/completions": completions}

    async def dispatch(scope: Scope, receive: Receive, send: Send) -> None:
        """An exchange needs none of FastAPI's layers, which every token would pass through."""
        route = generating.get(scope["path"]) if scope["method"] == "POST" else None
        await (await route() if route else app)(scope, receive, send)

    return dispatch


def _status(problem: str | None) -> Response:
    if problem:
        raise ChiasmError(Code.BACKEND_UNAVAILABLE, problem)
    return json_response({"status": "ok"})
