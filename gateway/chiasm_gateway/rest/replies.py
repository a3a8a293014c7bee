"""OpenAI's reply objects."""

import secrets
import time
from typing import Any

import msgspec

from chiasm.errors import HTTP_STATUS, ChiasmError
from chiasm.generation import Token
from chiasm.tokenizer import Tokenizer
from chiasm_gateway.chat import Delta, Usage

Json = dict[str, Any]

DONE = b"data: [DONE]\n\n"
to_json = msgspec.json.Encoder().encode

_ERROR_TYPES = {401: "authentication_error", 429: "rate_limit_error"}


def error_body(error: ChiasmError) -> Json:
    status = HTTP_STATUS[error.code]
    kind = _ERROR_TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
    return {
        "error": {"message": error.message, "type": kind, "param": error.param, "code": error.code}
    }


def event(body: Json) -> bytes:
    return b"data: " + to_json(body) + b"\n\n"


class ChatReply:
    def __init__(self, model: str, tokenizer: Tokenizer, *, logprobs: bool) -> None:
        self._head = {
            "id": f"chatcmpl-{secrets.token_hex(12)}",
            "created": int(time.time()),
            "model": model,
        }
        self._chunk_head = self._head | {"object": "chat.completion.chunk"}
        self._tokenizer = tokenizer
        self._wants_logprobs = logprobs
        self._started = False

    def whole(self, deltas: list[Delta], usage: Usage) -> Json:
        choice = {
            "index": 0,
            "message": {"role": "assistant", "content": "".join(delta.text for delta in deltas)},
            "logprobs": self._logprobs([token for delta in deltas for token in delta.tokens]),
            "finish_reason": deltas[-1].finish_reason,
        }
        return self._head | {
            "object": "chat.completion",
            "choices": [choice],
            "usage": _usage(usage),
        }

    def chunk(self, delta: Delta) -> bytes:
        """Empty if the delta has nothing to show yet."""
        content = {"content": delta.text}
        if not self._started:
            self._started, content["role"] = True, "assistant"
        elif not (delta.text or delta.finish_reason or self._wants_logprobs):
            return b""
        choice = {
            "index": 0,
            "delta": content,
            "logprobs": self._logprobs(delta.tokens),
            "finish_reason": delta.finish_reason,
        }
        return event(self._chunk_head | {"choices": [choice]})

    def usage_chunk(self, usage: Usage) -> bytes:
        return event(self._chunk_head | {"choices": [], "usage": _usage(usage)})

    def _logprobs(self, tokens: list[Token]) -> Json | None:
        if not self._wants_logprobs:
            return None
        content = [
            self._entry(token.id, found.logprob)
            | {"top_logprobs": list(map(self._entry, found.top_ids, found.top_logprobs))}
            for token in tokens
            if (found := token.logprobs)
        ]
        return {"content": content}

    def _entry(self, token_id: int, logprob: float) -> Json:
        data = self._tokenizer.bytes_of(token_id)
        return {"token": data.decode(errors="replace"), "logprob": logprob, "bytes": list(data)}


def _usage(usage: Usage) -> Json:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.prefill.cached_tokens},
    }
