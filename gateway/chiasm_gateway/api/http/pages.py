"""The playground, `/docs`, and the OpenAPI document behind it. They need no other server."""

import mimetypes
from collections.abc import Sequence
from importlib import resources

from fastapi import FastAPI, Request, Response
from pydantic.json_schema import models_json_schema

from chiasm.core.errors import Code
from chiasm_gateway.api.http.examples import EXAMPLES
from chiasm_gateway.api.http.exchange import json_response
from chiasm_gateway.validation import Fields, Json

_STATIC = resources.files(__package__) / "static"
_FILES = {
    "/": "playground.html",
    "/docs": "docs.html",
    **{f"/static/{f.name}": f.name for f in _STATIC.iterdir() if f.name.endswith((".js", ".css"))},
}
NEED_NO_KEY = {"/health", "/livez", "/readyz", "/metrics", "/openapi.json", *_FILES}

_HEADERS = {
    # Even if a text did become markup, it could neither run nor load anything.
    "Content-Security-Policy": (
        "default-src 'self'; img-src 'self' data:; media-src data:; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}
_SCHEMAS = "#/components/schemas/"
_ERROR = {
    "type": "object",
    "required": ["message", "type", "param", "code"],
    "properties": {
        "message": {"type": "string"},
        "type": {"type": "string"},
        "param": {"type": ["string", "null"], "description": "The field at fault."},
        "code": {"enum": list(Code)},
    },
}


def takes(body: type) -> Json:
    """The OpenAPI entries of a route that reads its own body."""
    content = {"application/json": {"schema": {"$ref": _SCHEMAS + body.__name__}}}
    answer = {"description": "The reply, or its events.", "content": {"text/event-stream": {}}}
    return {"requestBody": {"required": True, "content": content}, "responses": {"200": answer}}


def add_pages(app: FastAPI, bodies: Sequence[type[Fields]]) -> None:
    async def page(request: Request) -> Response:
        name = _FILES[request.scope["path"]]
        content = (_STATIC / name).read_bytes()
        return Response(content, headers=_HEADERS, media_type=mimetypes.guess_type(name)[0])

    async def openapi(request: Request) -> Response:
        return json_response(_document(app, bodies))

    for path in _FILES:
        app.add_route(path, page, include_in_schema=False)
    app.add_route("/openapi.json", openapi, include_in_schema=False)


def _document(app: FastAPI, bodies: Sequence[type[Fields]]) -> Json:
    document = app.openapi()
    _, schemas = models_json_schema(
        [(body, "validation") for body in bodies],
        ref_template=_SCHEMAS + "{model}",
    )
    document["components"] = {
        "schemas": schemas["$defs"] | {"Error": _ERROR},
        "securitySchemes": {
            "key": {"type": "http", "scheme": "bearer"},
            "anthropicKey": {"type": "apiKey", "in": "header", "name": "x-api-key"},
        },
    }
    failure = {"required": ["error"], "properties": {"error": {"$ref": _SCHEMAS + "Error"}}}
    for path, route in document["paths"].items():
        # Any route takes either header. Its own protocol's comes first.
        keys: list[Json] = [{"key": []}, {"anthropicKey": []}]
        keys = keys[::-1] if path.startswith("/v1/messages") else keys
        request, reply = EXAMPLES[path]
        for operation in route.values():
            operation["security"] = [] if path in NEED_NO_KEY else [*keys, {}]
            if request:
                operation["requestBody"]["content"]["application/json"]["example"] = request
            kind = "text/plain" if isinstance(reply, str) else "application/json"
            operation["responses"]["200"]["content"][kind]["example"] = reply
            operation["responses"] = {
                "200": operation["responses"]["200"],
                "default": {
                    "description": "An error.",
                    "content": {"application/json": {"schema": failure}},
                },
            }
    return document
