"""`/v1/chat/completions`."""

import functools
from typing import Literal

from pydantic import Field

from chiasm.core.errors import invalid
from chiasm.core.generation import Logprobs
from chiasm.models.tokenizer import Tokenizer
from chiasm_gateway.api.http.dialect import to_json
from chiasm_gateway.api.openai.messages import ChatInput
from chiasm_gateway.api.openai.replies import CompletionDialect, json_items
from chiasm_gateway.api.openai.schema import CompletionRequest, checked_body
from chiasm_gateway.generation.job import Delta
from chiasm_gateway.generation.request import Request, TopLogprobs
from chiasm_gateway.generation.tool_calls import CallDelta
from chiasm_gateway.validation import Json


class ChatRequest(CompletionRequest, ChatInput):
    """The body of a chat completion."""

    max_completion_tokens: int | None = Field(
        default=None, ge=0, description="Outranks max_tokens."
    )
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    echo: Literal[False] = False


class ChatCompletions(CompletionDialect):
    """Answers messages with images, as OpenAI's route does."""

    BODY = ChatRequest
    _ID, _WHOLE, _CHUNK = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def parse(self, data: Json) -> Request:
        body = checked_body(ChatRequest, data)
        self._note(body)
        if body.top_logprobs and not body.logprobs:
            raise invalid("top_logprobs needs logprobs to be true.", "top_logprobs")
        if body.max_completion_tokens is not None:
            body.max_tokens = body.max_completion_tokens
        return Request(
            body.conversation(data),
            body,
            model=body.model,
            top_logprobs=body.top_logprobs if body.logprobs else None,
            logprob_token_ids=body.logprob_token_ids,
            prompt_logprobs=body.prompt_logprobs,
            output_format=body.output_format(),
            prediction=body.prediction.guess() if body.prediction else "",
            sizing=body.request_sizing(),
            unknown_fields=body.unknown_fields(),
        )

    def _opening(self) -> Json:
        return self._about_prompt(0)

    def _content(self, delta: Delta, first: bool) -> Json:
        message: Json = {"content": delta.text}
        if first:
            message["role"] = "assistant"
        if delta.reasoning:
            message["reasoning_content"] = message["reasoning"] = delta.reasoning
        if delta.calls:
            message["content"] = delta.text or None
            message["tool_calls"] = list(map(self._call, delta.calls))
        return {"delta" if self.streamed else "message": message}

    def _call(self, call: CallDelta) -> Json:
        entry: Json = {"function": {"arguments": call.arguments}}
        if call.name:
            entry |= {"id": call.id, "type": "function"}
            entry["function"]["name"] = call.name
        return entry | {"index": call.index} if self.streamed else entry

    def _logprobs(self, delta: Delta) -> dict[str, bytes]:
        entries = (self._entry(t.id, t.logprobs) for t in delta.tokens if t.logprobs)
        return {"content": b",".join(entries)}

    def _entry(self, token_id: int, found: Logprobs) -> bytes:
        tokenizer, wants_ids = self.model.tokenizer, self._wants_ids
        ids, logprobs = [token_id, *found.top_ids], [found.logprob, *found.top_logprobs]
        if self.job.sampling.logprob_token_ids and token_id not in found.top_ids:
            ids, logprobs = [token_id, *ids], [found.logprob, *logprobs]  # vLLM lists it too
        numbers = json_items(logprobs).split(b",")
        chosen, *others = (
            _entry_start(tokenizer, i, wants_ids) + number
            for i, number in zip(ids, numbers, strict=True)
        )
        return b'%b,"top_logprobs":[%b]}' % (chosen, b",".join(other + b"}" for other in others))


@functools.lru_cache(1 << 16)
def _entry_start(tokenizer: Tokenizer, token_id: int, with_id: bool) -> bytes:
    """A token's entry in the log-probabilities, up to its number. One reply may have millions."""
    data = tokenizer.bytes_of(token_id)
    entry: Json = {"token": data.decode(errors="replace"), "bytes": list(data)}
    return to_json(entry | {"id": token_id} if with_id else entry)[:-1] + b',"logprob":'
