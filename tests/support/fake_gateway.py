"""A gateway with no model, for clients' tests: python tests/support/fake_gateway.py PORT.

It answers with the prompt's text and a checksum of each picture. Words in the prompt steer it.
"""

import asyncio
import base64
import collections
import json
import os
import sys
import zlib

from aiohttp import web

MODEL = os.environ.get("FAKE_MODEL", "fake")
KEY = os.environ.get("FAKE_KEY")
QUEUE = int(os.environ.get("FAKE_QUEUE", 10**6))
DELAY_S = float(os.environ.get("FAKE_DELAY_S", 0))
# Requests after this many are never answered.
STUCK_AFTER = int(os.environ.get("FAKE_STUCK_AFTER", 10**9))

counts = collections.Counter()
last = {}


def answer_to(text, *files):
    return " ".join([text, *(str(zlib.crc32(file)) for file in files)])


def error(status, code):
    return web.json_response({"error": {"message": f"Told {code}.", "code": code}}, status=status)


@web.middleware
async def guard(request, handler):
    if KEY and "/v1/" in request.path and request.headers.get("Authorization") != f"Bearer {KEY}":
        return error(401, "invalid_api_key")
    return await handler(request)


async def chat(request):
    last["body"] = body = await request.json()
    parts = body["messages"][-1]["content"]
    parts = [{"text": parts}] if isinstance(parts, str) else parts
    text = "".join(part.get("text", "") for part in parts)
    files = [
        base64.b64decode(p["image_url"]["url"].split(",")[1]) for p in parts if "image_url" in p
    ]
    if body.get("model", MODEL) != MODEL:
        return error(404, "model_not_found")
    if counts["running"] >= QUEUE:
        counts["refused"] += 1
        return error(429, "overloaded")
    counts.update(["running", "received"])
    counts["peak"] = max(counts["peak"], counts["running"])
    outages = counts["outages"]
    try:
        await asyncio.sleep(3600 if counts["received"] > STUCK_AFTER else DELAY_S)
    finally:
        counts["running"] -= 1
    counts["outages"] += "poison" in text
    if counts["outages"] != outages:  # it takes every running request down with it
        return error(503, "backend_unavailable")
    usage = {
        "prompt_tokens": len(parts),
        "completion_tokens": 1,
        "prompt_tokens_details": {"cached_tokens": 0},
    }
    if body.get("stream"):
        return await stream(request, text, usage)
    message = {"content": answer_to(text, *files)}
    if "think" in text:
        message["reasoning_content"] = "Hmm."
    finish_reason = "length" if "endless" in text else "stop"
    choice = {
        "message": message,
        "finish_reason": finish_reason,
        "token_ids": [1],
        "logprobs": None,
    }
    return web.json_response({"choices": [choice], "usage": usage})


async def stream(request, text, usage):
    """A token is a letter. The first try at a prompt breaks off; the second is cut differently."""
    counts[text] += 1
    again = text.upper() if "fickle" in text else text
    pieces = [text[:2], text[2:3]] if counts[text] == 1 else [again[:1], again[1:5], again[5:]]
    key = "reasoning_content" if "think" in text else "content"
    chunks = [{"delta": {key: p}, "token_ids": list(p.encode()), "logprobs": None} for p in pieces]
    response = web.StreamResponse()
    await response.prepare(request)
    for number, choice in enumerate(chunks):
        choice["finish_reason"] = "stop" if number == 2 else None
        chunk = {"choices": [choice], "prompt_token_ids": [0]}
        await response.write(f"data: {json.dumps(chunk)}\n\n".encode())
    if counts[text] > 1:
        chunk = {"choices": [], "usage": usage | {"completion_tokens": len(text)}}
        await response.write(f"data: {json.dumps(chunk)}\n\ndata: [DONE]\n\n".encode())
    return response


async def state(request):
    return web.json_response({"data": [{"id": MODEL}], **counts, **last})


if __name__ == "__main__":
    app = web.Application(client_max_size=1 << 30, middlewares=[guard])
    app.router.add_post("/v1/chat/completions", chat)
    app.router.add_get("/v1/models", state)
    app.router.add_get("/health", state)
    web.run_app(app, host="127.0.0.1", port=int(sys.argv[1]), backlog=2048, print=None)
