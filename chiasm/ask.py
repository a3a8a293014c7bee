"""Asks a gateway one question over HTTP."""

import base64
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import httpx

from chiasm import images
from chiasm.errors import ChiasmError, FatalError


def user_message(question: str, pictures: Sequence[Path]) -> dict[str, Any]:
    """Checks the files' headers, so that a wrong one is reported before a model loads."""
    content: list[dict[str, Any]] = []
    for path in pictures:
        try:
            images.upright_size(data := path.read_bytes())
        except OSError as error:
            raise FatalError(f"Cannot read {path}: {error.strerror}.") from None
        except ChiasmError as error:
            raise FatalError(f"Cannot use {path}: {error}") from None
        url = "data:application/octet-stream;base64," + base64.b64encode(data).decode()
        content.append({"type": "image_url", "image_url": {"url": url}})
    return {"role": "user", "content": [*content, {"type": "text", "text": question}]}


def stream_answer(url: str, body: dict[str, Any], timeout_s: float) -> Iterator[str]:
    address = url.rstrip("/").removesuffix("/v1") + "/v1/chat/completions"
    try:
        local = httpx.URL(address).host in ("127.0.0.1", "::1", "localhost")
        content = json.dumps(body | {"stream": True})
        timeout = httpx.Timeout(timeout_s + 10, connect=10)
        with httpx.stream(
            "POST", address, content=content, timeout=timeout, trust_env=not local
        ) as response:
            if response.is_error:
                raise FatalError(_explain(response.read(), response.status_code))
            for line in _lines(response):
                if line == b"data: [DONE]":
                    return
                if line.startswith(b"data: "):
                    event = json.loads(line.removeprefix(b"data: "))
                    if "error" in event:
                        raise FatalError(_explain(line.removeprefix(b"data: "), 200))
                    yield event["choices"][0]["delta"].get("content") or ""
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise FatalError(f"The request to {address} failed: {error}.") from None
    raise FatalError(f"The answer from {address} ended early.")


def _lines(response: httpx.Response) -> Iterator[bytes]:
    """httpx would also split at U+2028 and the like, which an answer may hold."""
    rest = b""
    for data in response.iter_bytes():
        *lines, rest = (rest + data).split(b"\n")
        yield from (line.rstrip(b"\r") for line in lines)


def _explain(body: bytes, status: int) -> str:
    try:
        error = json.loads(body)["error"]
        return f"{error['message']} ({error['code']})"
    except (ValueError, KeyError, TypeError):
        return f"The server answered HTTP {status}. Is it a Chiasm gateway?"
