"""One prompt's request, and the `Response` objects that it yields."""

import contextlib
import secrets
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Literal

from chiasm.client.gateway import Gateway, Json
from chiasm.core.errors import ChiasmError, Code

_DIVERGED = "The server failed in mid-answer, and began another answer after its restart."


@dataclass(kw_only=True)
class Response:
    """An answer or, in a stream, its next part. The two lengths are always totals so far."""

    text: str = ""
    # What a reasoning model wrote before `text`. `token_ids` and the lengths cover both.
    reasoning_content: str = ""
    generate_token_len: int = 0
    input_token_len: int = 0
    finish_reason: Literal["stop", "length", "repetition", "error"] | None = None
    token_ids: list[int] = field(default_factory=list)
    # For each token, its log-probability and those of the likeliest tokens, by id.
    logprobs: list[dict[int, float]] | None = None
    # The prompt's place in its list.
    index: int = 0
    cached_tokens: int = 0
    error_code: str | None = None
    error_message: str | None = None

    @property
    def session_id(self) -> int:
        """What LMDeploy 0.5.3 calls `index`."""
        return self.index


def failure(index: int, error: ChiasmError) -> Response:
    return Response(
        index=index, finish_reason="error", error_code=error.code.value, error_message=error.message
    )


def joined(parts: list[Response]) -> Response:
    ids = [token for part in parts for token in part.token_ids]
    return replace(
        parts[-1],
        text="".join(part.text for part in parts),
        reasoning_content="".join(part.reasoning_content for part in parts),
        token_ids=ids,
        generate_token_len=len(ids),
        logprobs=[entry for part in parts for entry in part.logprobs or ()] or None,
    )


@dataclass
class Whole:
    """A `BulkRequest` that delivers one `Response`."""

    index: int
    build: Callable[[], Json]
    deliver: Callable[[Response], None]

    def body(self) -> Json:
        return self.build()

    async def send(self, gateway: Gateway, body: bytes) -> None:
        reply = await gateway.complete(body)
        (choice,) = reply["choices"]
        self.deliver(_with_usage(self._read(choice, choice["message"]), reply["usage"]))

    def fail(self, error: ChiasmError) -> None:
        self.deliver(failure(self.index, error))

    def _read(self, choice: Json, message: Json) -> Response:
        logprobs = choice["logprobs"] and [
            {top["id"]: top["logprob"] for top in (*entry["top_logprobs"], entry)}
            for entry in choice["logprobs"]["content"]
        ]
        return Response(
            index=self.index,
            text=message.get("content") or "",
            reasoning_content=message.get("reasoning_content") or "",
            token_ids=choice["token_ids"],
            logprobs=logprobs,
            finish_reason=choice["finish_reason"],
        )


@dataclass
class Streamed(Whole):
    """A `BulkRequest` that delivers a `Response` for each chunk.

    A retry skips what was already delivered, and fails if the new answer begins differently.
    """

    _ids: list[int] = field(default_factory=list)
    _characters: int = 0
    _reasoning_characters: int = 0

    def body(self) -> Json:
        body = self.build() | {"stream": True, "stream_options": {"include_usage": True}}
        return body | {"seed": secrets.randbits(63)} if body["seed"] is None else body

    async def send(self, gateway: Gateway, body: bytes) -> None:
        prompt_tokens = tokens = characters = reasoned = 0
        async with contextlib.aclosing(gateway.stream(body)) as chunks:
            async for chunk in chunks:
                prompt_tokens = prompt_tokens or len(chunk["prompt_token_ids"])
                for choice in chunk["choices"]:
                    read = self._read(choice, choice["delta"])
                    seen = self._ids[tokens : tokens + len(read.token_ids)]
                    if read.token_ids[: len(seen)] != seen:
                        return self.fail(ChiasmError(Code.BACKEND_UNAVAILABLE, _DIVERGED))
                    part = replace(
                        read,
                        text=read.text[max(0, self._characters - characters) :],
                        reasoning_content=read.reasoning_content[
                            max(0, self._reasoning_characters - reasoned) :
                        ],
                        token_ids=read.token_ids[len(seen) :],
                        logprobs=read.logprobs and read.logprobs[len(seen) :],
                        input_token_len=prompt_tokens,
                        generate_token_len=tokens + len(read.token_ids),
                    )
                    tokens, characters = part.generate_token_len, characters + len(read.text)
                    reasoned += len(read.reasoning_content)
                    is_new = part.token_ids or part.text or part.reasoning_content
                    if is_new and not part.finish_reason:
                        self._reasoning_characters += len(part.reasoning_content)
                        self._ids += part.token_ids
                        self._characters += len(part.text)
                        self.deliver(part)
        # The last part waits for the stream's end, after which nothing is tried again.
        return self.deliver(_with_usage(part, chunk["usage"]))


def _with_usage(response: Response, usage: Json) -> Response:
    return replace(
        response,
        input_token_len=usage["prompt_tokens"],
        generate_token_len=usage["completion_tokens"],
        cached_tokens=usage["prompt_tokens_details"]["cached_tokens"],
    )
