"""OpenAI's reply objects."""

import abc
import secrets
import time
from collections import Counter
from itertools import accumulate, groupby
from operator import attrgetter
from typing import ClassVar

import msgspec

from chiasm.core.errors import HTTP_STATUS, ChiasmError
from chiasm.models.tokenizer import Tokenizer
from chiasm_gateway.calls import CallDelta
from chiasm_gateway.chat import Delta, Usage
from chiasm_gateway.jobs import Job
from chiasm_gateway.schema import Json, TextRequest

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


class Reply(abc.ABC):
    """Either a chunk for each delta, or the whole at the end."""

    _ID: ClassVar[str]
    _WHOLE: ClassVar[str]
    _CHUNK: ClassVar[str]

    def __init__(self, job: Job, model: str, tokenizer: Tokenizer) -> None:
        self._job = job
        self._head = {
            "id": f"{self._ID}-{secrets.token_hex(12)}",
            "created": int(time.time()),
            "model": model,
        }
        self._chunk_head = self._head | {"object": self._CHUNK}
        self._tokenizer = tokenizer
        self._wants_logprobs = job.settings.sampling.top_logprobs is not None
        self._wants_ids = job.request.return_token_ids
        self._started: set[int] = set()

    def whole(self, deltas: list[Delta], usage: Usage) -> Json:
        groups = groupby(sorted(deltas, key=attrgetter("index")), attrgetter("index"))
        choices = [self._choice(_joined(list(group)), first=True) for _, group in groups]
        body = {"object": self._WHOLE, "choices": choices, "usage": _usage(usage)}
        return self._head | body | self._opening()

    def chunk(self, delta: Delta) -> bytes:
        """Empty if the delta has nothing to show yet."""
        if delta.index not in self._started:
            head = self._chunk_head if self._started else self._chunk_head | self._opening()
            self._started.add(delta.index)
            return event(head | {"choices": [self._choice(delta, first=True)]})
        if (
            delta.text
            or delta.finish_reason
            or delta.calls
            or self._wants_logprobs
            or self._wants_ids
        ):
            return event(self._chunk_head | {"choices": [self._choice(delta, first=False)]})
        return b""

    def usage_chunk(self, usage: Usage) -> bytes:
        return event(self._chunk_head | {"choices": [], "usage": _usage(usage)})

    def _choice(self, delta: Delta, *, first: bool) -> Json:
        choice = self._content(delta, first)
        choice["index"], choice["finish_reason"] = delta.index, delta.finish_reason
        choice["logprobs"] = self._logprobs(delta) if self._wants_logprobs else None
        if self._wants_ids:
            choice["token_ids"] = [token.id for token in delta.tokens]
        return choice

    def _spelling(self, token_id: int) -> str:
        return self._tokenizer.bytes_of(token_id).decode(errors="replace")

    def _opening(self) -> Json:
        return {}

    @abc.abstractmethod
    def _content(self, delta: Delta, first: bool) -> Json: ...

    @abc.abstractmethod
    def _logprobs(self, delta: Delta) -> Json: ...


class ChatReply(Reply):
    _ID, _WHOLE, _CHUNK = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def _opening(self) -> Json:
        return {"prompt_token_ids": self._job.prompts[0].ids} if self._wants_ids else {}

    def _content(self, delta: Delta, first: bool) -> Json:
        message: Json = {"content": delta.text}
        if first:
            message["role"] = "assistant"
        if delta.calls:
            message |= {
                "content": delta.text or None,
                "tool_calls": list(map(self._call, delta.calls)),
            }
        return {"delta" if self._job.request.stream else "message": message}

    def _call(self, call: CallDelta) -> Json:
        entry: Json = {"function": {"arguments": call.arguments}}
        if call.name:
            entry |= {"id": call.id, "type": "function"}
            entry["function"]["name"] = call.name
        return entry | {"index": call.index} if self._job.request.stream else entry

    def _logprobs(self, delta: Delta) -> Json:
        content = [
            self._entry(token.id, found.logprob)
            | {"top_logprobs": list(map(self._entry, found.top_ids, found.top_logprobs))}
            for token in delta.tokens
            if (found := token.logprobs)
        ]
        return {"content": content}

    def _entry(self, token_id: int, logprob: float) -> Json:
        data = self._tokenizer.bytes_of(token_id)
        entry = {"token": self._spelling(token_id), "logprob": logprob, "bytes": list(data)}
        return entry | {"id": token_id} if self._wants_ids else entry


class TextReply(Reply):
    _ID, _WHOLE, _CHUNK = "cmpl", "text_completion", "text_completion"

    def __init__(self, job: Job, model: str, tokenizer: Tokenizer) -> None:
        super().__init__(job, model, tokenizer)
        self._offsets: Counter[int] = Counter()

    def _content(self, delta: Delta, first: bool) -> Json:
        choice: Json = {"text": delta.text}
        if first and isinstance(request := self._job.request, TextRequest):
            number = delta.index // request.n
            if self._wants_ids:
                choice["prompt_token_ids"] = self._job.prompts[number].ids
            if request.echo:
                choice["text"] = self._as_text(request.prompt[number]) + delta.text
        return choice

    def _as_text(self, prompt: str | list[int]) -> str:
        if isinstance(prompt, str):
            return prompt
        return b"".join(map(self._tokenizer.bytes_of, prompt)).decode(errors="replace")

    def _logprobs(self, delta: Delta) -> Json:
        tokens = [self._spelling(token.id) for token in delta.tokens]
        found = [token.logprobs for token in delta.tokens if token.logprobs]
        *offsets, self._offsets[delta.index] = accumulate(
            map(len, tokens), initial=self._offsets[delta.index]
        )
        # Bytes that are not a character all spell alike, and the likeliest must be the one to stay.
        top = [
            dict(zip(map(self._spelling, f.top_ids[::-1]), f.top_logprobs[::-1], strict=True))
            | {token: f.logprob}
            for token, f in zip(tokens, found, strict=True)
        ]
        chosen = [f.logprob for f in found]
        return {
            "tokens": tokens,
            "token_logprobs": chosen,
            "top_logprobs": top,
            "text_offset": offsets,
        }


def _joined(deltas: list[Delta]) -> Delta:
    calls: dict[int, CallDelta] = {}
    for piece in (piece for delta in deltas for piece in delta.calls):
        if calls.setdefault(piece.index, piece) is not piece:
            calls[piece.index].arguments += piece.arguments
    text = "".join(delta.text for delta in deltas)
    tokens = [token for delta in deltas for token in delta.tokens]
    return Delta(text, tokens, deltas[-1].finish_reason, list(calls.values()), deltas[-1].index)


def _usage(usage: Usage) -> Json:
    details: Json = {"cached_tokens": usage.cached_tokens}
    if usage.image_grids:
        grids = [{"columns": columns, "rows": rows} for columns, rows in usage.image_grids]
        details |= {"image_tokens": usage.image_tokens, "image_grids": grids}
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": details,
    }
