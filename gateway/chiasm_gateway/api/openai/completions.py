"""`/v1/completions`."""

import codecs
from collections import defaultdict
from collections.abc import Sequence
from typing import Annotated, Any

from pydantic import Field, PlainValidator

from chiasm.core.generation import Logprobs
from chiasm_gateway.api.openai.replies import CompletionDialect, JsonList, json_items
from chiasm_gateway.api.openai.schema import CompletionRequest, checked_body
from chiasm_gateway.generation.job import Delta, Job, PromptScore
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
    max_tokens: int = Field(
        default=_DEFAULT_MAX_TOKENS, ge=0, description="0 only reads the prompt."
    )
    logprobs: TopLogprobs | None = None
    echo: bool = Field(default=False, description="Begin the text and logprobs with the prompt.")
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
        scored = [body.prompt_logprobs, body.logprobs if body.echo else None]
        self._echoed = body.prompt if body.echo else []
        return Request(
            body.prompt,
            body,
            model=body.model,
            default_max_tokens=_DEFAULT_MAX_TOKENS,
            top_logprobs=body.logprobs,
            logprob_token_ids=body.logprob_token_ids,
            prompt_logprobs=max((count for count in scored if count is not None), default=None),
            output_format=body.output_format(),
            prediction=body.prediction.guess() if body.prediction else "",
            add_special_tokens=body.add_special_tokens,
            unknown_fields=body.unknown_fields(),
        )

    def begin(self, job: Job) -> None:
        super().begin(job)
        self._offsets: dict[int, _TextOffset] = {}
        self._echo_offsets: dict[int, _TextOffset] = {}
        self._echo_logprobs: dict[int, dict[str, JsonList]] = defaultdict(
            lambda: defaultdict(JsonList)
        )
        self._echoes = [
            p if isinstance(p, str) else self.model.tokenizer.decode(p) for p in self._echoed
        ]
        if not self.streamed:
            self.kept_bytes += job.n * _ECHO_BYTES_PER_CHARACTER * sum(map(len, self._echoes))

    def _content(self, delta: Delta, first: bool) -> Json:
        choice: Json = {"text": delta.text}
        number = delta.index // self.job.n
        if first:
            choice |= self._about_prompt(number)
        if first and self._echoes:
            choice["text"] = self._echoes[number] + delta.text
        return choice

    def _keep_scores(self, number: int, scores: Sequence[PromptScore]) -> None:
        super()._keep_scores(number, scores)
        if not self._echoes or (alternatives := self.job.sampling.top_logprobs) is None:
            return
        if number not in self._echo_offsets:
            # The tokens may begin with a BOS or a space that the text lacks, or be only its end.
            spelled = b"".join(map(self.model.tokenizer.bytes_of, self.job.prompts[number].ids))
            start = len(self._echoes[number]) - len(spelled.decode(errors="replace"))
            self._echo_offsets[number] = _TextOffset(start)
        lists = self._lists(scores, self._echo_offsets[number], frozenset(), alternatives)
        for name, items in lists.items():
            self._echo_logprobs[number][name].extend(items)
            self.kept_bytes += len(items)

    def _logprobs(self, delta: Delta) -> dict[str, bytes]:
        number, first = delta.index // self.job.n, delta.index not in self._offsets
        if first:
            self._offsets[delta.index] = _TextOffset(
                len(self._echoes[number]) if self._echoes else 0
            )
        found = [(token.id, token.logprobs) for token in delta.tokens]
        lists = self._lists(found, self._offsets[delta.index], self.job.hidden_ids, None)
        if first and self._echoes:
            for name, echoed in self._echo_logprobs[number].items():
                lists[name] = b",".join(filter(None, [echoed.items(), lists[name]]))
        return lists

    def _lists(
        self,
        found: Sequence[tuple[int, Logprobs | None]],
        offset: "_TextOffset",
        hidden_ids: frozenset[int],
        alternatives: int | None,
    ) -> dict[str, bytes]:
        bytes_of = self.model.tokenizer.bytes_of
        shown = [b"" if i in hidden_ids else bytes_of(i) for i, _ in found]
        return {
            "tokens": json_items([self._spelling(token_id) for token_id, _ in found]),
            "token_logprobs": json_items([logprobs and logprobs.logprob for _, logprobs in found]),
            "top_logprobs": json_items([p and self._top(i, p, alternatives) for i, p in found]),
            "text_offset": json_items([offset.advance(data) for data in shown]),
        }

    def _top(self, token_id: int, found: Logprobs, alternatives: int | None) -> object:
        """Bytes that are not a character all spell alike. Of those, the likeliest is reported."""
        pairs = [*zip(found.top_logprobs, found.top_ids, strict=True)][:alternatives]
        return {self._spelling(i): p for p, i in sorted([*pairs, (found.logprob, token_id)])}


class _TextOffset:
    """The place in an answer's text. Tokens that share a character all have that one's offset."""

    def __init__(self, start: int) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._characters = start

    def advance(self, data: bytes) -> int:
        """Returns the offset of the token that has these bytes."""
        if data and not 0x80 <= data[0] < 0xC0:  # any unfinished character before it is broken
            self._characters += len(self._decoder.decode(b"", True))
        offset = self._characters
        self._characters += len(self._decoder.decode(data))
        return max(0, offset)
