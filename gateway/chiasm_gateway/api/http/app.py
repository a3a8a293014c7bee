"""The routes."""

import time
from functools import partial

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.responses import PlainTextResponse

from chiasm import __version__
from chiasm.core.errors import ChiasmError, Code, invalid
from chiasm.observe.metrics import CONTENT_TYPE
from chiasm_gateway.api.anthropic import CountTokens, Messages
from chiasm_gateway.api.handling import Gateway
from chiasm_gateway.api.http.dialect import Dialect
from chiasm_gateway.api.http.exchange import Exchange, error_response, json_response
from chiasm_gateway.api.http.pages import add_pages, takes
from chiasm_gateway.api.openai.chat import ChatCompletions
from chiasm_gateway.api.openai.completions import TextCompletions
from chiasm_gateway.api.openai.responses import Responses
from chiasm_gateway.api.openai.tokenize import DetokenizeRequest, Tokenize, detokenize
from chiasm_gateway.backend.health import Health
from chiasm_gateway.validation import Json

DIALECTS: dict[str, type[Dialect]] = {
    "/v1/chat/completions": ChatCompletions,
    "/v1/completions": TextCompletions,
    "/v1/responses": Responses,
    "/v1/messages": Messages,
    "/v1/messages/count_tokens": CountTokens,
    "/tokenize": Tokenize,
}

_BATCH = "For bulk jobs, run `chiasm batch` against this server's URL."
_GENERATES = "Chiasm serves generation only: run such a model on another server."
_STATELESS = "Chiasm stores nothing: send the whole conversation with each request."
# Routes of other servers, by the beginning of their paths, with what to use in their place.
_NOT_SERVED = {
    "/v1/files": f"Send each file in its request, as a data: URL. {_BATCH}",
    "/v1/batches": _BATCH,
    "/v1/messages/batches": _BATCH,
    "/v1/responses/": _STATELESS,
    "/v1/conversations": _STATELESS,
    **dict.fromkeys(("/v1/embeddings", "/v1/rerank", "/v1/score", "/v1/audio"), _GENERATES),
    **dict.fromkeys(("/v1/images", "/v1/moderations", "/pooling", "/classify"), _GENERATES),
    **dict.fromkeys(("/chat/completions", "/completions", "/models"), "Add /v1 to the base URL."),
    "/v1/v1/": "Take /v1 off the base URL: this client adds it itself.",
}


def create_app(gateway: Gateway, health: Health) -> FastAPI:
    app = FastAPI(title="Chiasm", version=__version__, openapi_url=None)
    started = int(time.time())

    def add_dialect(path: str, dialect: type[Dialect]) -> None:
        async def route() -> Response:
            return Exchange(gateway, dialect(gateway.model))

        name, extra = dialect.__name__, takes(dialect.BODY)
        app.post(path, name=name, description=dialect.__doc__, openapi_extra=extra)(route)

    for path, dialect in DIALECTS.items():
        add_dialect(path, dialect)

    @app.post("/detokenize", openapi_extra=takes(DetokenizeRequest))
    async def text_of_tokens() -> Response:
        """The text of token ids, as vLLM's route gives it."""
        return Exchange(gateway, partial(detokenize, gateway.model))

    def model(name: str) -> Json:
        limit = gateway.llm.limits().max_model_len
        replicas, first = gateway.llm.replicas.up(), gateway.model.names[0]
        return {
            "id": name,
            "object": "model",
            "created": started,
            "owned_by": "chiasm",
            "root": gateway.model.adapters.get(gateway.model.adapter_for(name), first),
            "parent": None if name in gateway.model.names else first,
            "model_type": gateway.model.model_type,
            "max_model_len": limit,
            "kernel_fallbacks": {k: v for _, i in replicas for k, v in i.kernel_fallbacks.items()},
        }

    @app.get("/v1/models")
    async def models() -> Response:
        """The model under each of its names, then its LoRA adapters."""
        return json_response({"object": "list", "data": list(map(model, gateway.model.all_names))})

    @app.get("/v1/models/{name:path}")
    async def one_model(name: str) -> Response:
        """The model or adapter of this name. max_model_len bounds a prompt and its answer."""
        return json_response(model(gateway.model.name_for(name)))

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
        return Response(await gateway.records.observer.metrics.render(), media_type=CONTENT_TYPE)

    @app.exception_handler(ChiasmError)
    async def on_error(request: Request, error: ChiasmError) -> Response:
        return error_response(error)

    @app.exception_handler(HTTPException)
    async def on_unknown_route(request: Request, error: HTTPException) -> Response:
        path = request.url.path
        message = f"{error.detail}: {request.method} {path!r:.200}."
        if hint := next((h for start, h in _NOT_SERVED.items() if path.startswith(start)), None):
            message += f" Chiasm does not serve this route. {hint}"
        body = Dialect.error_body(invalid(message))
        return json_response(body, error.status_code, dict(error.headers or {}))

    add_pages(app, [*(dialect.BODY for dialect in DIALECTS.values()), DetokenizeRequest])
    return app


def _status(problem: str | None) -> Response:
    if problem:
        raise ChiasmError(Code.BACKEND_UNAVAILABLE, problem)
    return json_response({"status": "ok"})
