"""`/v1/completions`."""

import codecs
from collections import defaultdict
from typing import Annotated, Any

from pydantic import Field, PlainValidator

from chiasm.core.errors import invalid
from chiasm.core.generation import Logprobs
from chiasm_gateway.api.openai.replies import CompletionDialect, json_items
from chiasm_gateway.api.openai.schema import CompletionRequest, checked_body
from chiasm_gateway.generation.job import Delta, Job
from chiasm_gateway.generation.request import Request, TopLogprobs
from chiasm_gateway.validation import Json

_DEFAULT_MAX_TOKENS = 16
# An echoed character: in Python's string, in its choice's copy, and escaped in the reply's buffer.
_ECHO_BYTES_PER_CHARACTER = 16


def _prompts(value: Any) -> list[str | list[int]]:
    def is_one(prompt: Any) -> bool:
        is_ids = isinstance(prompt, list) and all(type(i) is int for i in prompt)
        return bool(prompt) and (is_ids or isinstance(prompt, str))

    prompts = [value] if is_one(value) else value
    if not (prompts and isinstance(prompts, list) and all(map(is_one, prompts))):
        raise ValueError("Input should be a text, token ids, or a list of either, and not empty")
    return prompts


class TextRequest(CompletionRequest):
    """The body of a text completion."""

    prompt: Annotated[
        list[str | list[int]],
        PlainValidator(_prompts, json_schema_input_type=str | list[int] | list[str | list[int]]),
    ]
    max_tokens: int = Field(default=_DEFAULT_MAX_TOKENS, ge=1)
    logprobs: TopLogprobs | None = None
    echo: bool = Field(default=False, description="Begin the text with the prompt.")
    add_special_tokens: bool = Field(
        default=True, description="Begin with the tokenizer's BOS, if any."
    )


class TextCompletions(CompletionDialect):
    """Continues raw text or token ids, with no chat template."""

    BODY = TextRequest
    _ID, _WHOLE, _CHUNK = "cmpl", "text_completion", "text_completion"

    def parse(self, data: Json) -> Request:
        body = checked_body(TextRequest, data)
        self._note(body)
        if body.echo and body.logprobs is not None:
            raise invalid("echo with logprobs is not supported: a prompt has none.", "echo")
        self._echoed = body.prompt if body.echo else []
        return Request(
            body.prompt,
            body,
            model=body.model,
            default_max_tokens=_DEFAULT_MAX_TOKENS,
            top_logprobs=body.logprobs,
            output_format=body.output_format(),
            add_special_tokens=body.add_special_tokens,
            unknown_fields=body.unknown_fields(),
        )

    def begin(self, job: Job) -> None:
        super().begin(job)
        self._offsets: dict[int, _TextOffset] = defaultdict(_TextOffset)
        self._echoes = [
            p if isinstance(p, str) else self.model.tokenizer.decode(p) for p in self._echoed
        ]
        if not self.streamed:
            self.kept_bytes += job.n * _ECHO_BYTES_PER_CHARACTER * sum(map(len, self._echoes))

    def _content(self, delta: Delta, first: bool) -> Json:
        choice: Json = {"text": delta.text}
        number = delta.index // self.job.n
        if first and self._wants_ids:
            choice["prompt_token_ids"] = self.job.prompts[number].ids
        if first and self._echoes:
            choice["text"] = self._echoes[number] + delta.text
        return choice

    def _logprobs(self, delta: Delta) -> dict[str, bytes]:
        bytes_of, offset = self.model.tokenizer.bytes_of, self._offsets[delta.index]
        found = [(token.id, token.logprobs) for token in delta.tokens if token.logprobs]
        shown = [b"" if i in self.job.hidden_ids else bytes_of(i) for i, _ in found]
        return {
            "tokens": json_items([self._spelling(token_id) for token_id, _ in found]),
            "token_logprobs": json_items([logprobs.logprob for _, logprobs in found]),
            "top_logprobs": json_items([self._alternatives(*entry) for entry in found]),
            "text_offset": json_items([offset.advance(data) for data in shown]),
        }

    def _alternatives(self, token_id: int, found: Logprobs) -> object:
        # Bytes that are not a character all spell alike, and the likeliest must be the one to stay.
        top = zip(map(self._spelling, found.top_ids[::-1]), found.top_logprobs[::-1], strict=True)
        return dict(top) | {self._spelling(token_id): found.logprob}

    def _spelling(self, token_id: int) -> str:
        return self.model.tokenizer.bytes_of(token_id).decode(errors="replace")


class _TextOffset:
    """The place in an answer's text. Tokens that share a character all have that one's offset."""

    def __init__(self) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._characters = 0

    def advance(self, data: bytes) -> int:
        """Returns the offset of the token that has these bytes."""
        if data and not 0x80 <= data[0] < 0xC0:  # any unfinished character before it is broken
            self._characters += len(self._decoder.decode(b"", True))
        offset = self._characters
        self._characters += len(self._decoder.decode(data))
        return offset
