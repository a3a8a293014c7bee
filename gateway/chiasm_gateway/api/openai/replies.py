"""The replies of chat and text completions, as far as they are alike."""

import abc
import secrets
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import ClassVar

from msgspec import Raw

from chiasm_gateway.api.http.dialect import AnswerDialect, event, to_json
from chiasm_gateway.api.openai.schema import CompletionRequest
from chiasm_gateway.generation.job import Delta, Job, PromptScore, Usage
from chiasm_gateway.generation.tool_calls import CallDelta
from chiasm_gateway.validation import Json

# A kept token's id and text, as Python objects and then in the encoded reply.
_BYTES_PER_TOKEN = 160
# Encoded JSON is held once in the choice, and up to twice while the reply's buffer grows.
_COPIES = 3


class JsonList:
    """A list that is encoded as it grows.

    As objects, log-probabilities would take ten times the memory, and encoding them all at the
    end would block the event loop for seconds.
    """

    def __init__(self) -> None:
        self._data = bytearray(b"[]")

    def extend(self, items: bytes) -> None:
        """Takes `json_items`."""
        if items:
            self._data[-1:] = b"%b%b]" % (b"," if len(self._data) > 2 else b"", items)

    def items(self) -> bytes:
        return bytes(self._data[1:-1])

    def raw(self) -> Raw:
        return Raw(self._data)


@dataclass
class _KeptChoice:
    """An answer that is not streamed, as it grows."""

    texts: list[str] = field(default_factory=list)
    reasonings: list[str] = field(default_factory=list)
    ids: list[int] = field(default_factory=list)
    calls: dict[int, list[CallDelta]] = field(default_factory=lambda: defaultdict(list))
    logprobs: dict[str, JsonList] = field(default_factory=lambda: defaultdict(JsonList))
    last: Delta | None = None

    def add(self, delta: Delta, logprobs: dict[str, bytes]) -> None:
        self.texts.append(delta.text)
        self.reasonings += [delta.reasoning] if delta.reasoning else []
        self.ids += [token.id for token in delta.tokens]
        for call in delta.calls:
            self.calls[call.index].append(call)
        for name, items in logprobs.items():
            self.logprobs[name].extend(items)
        self.last = delta

    def joined(self) -> Delta:
        assert self.last
        calls = [
            CallDelta(index, "".join(part.arguments for part in parts), parts[0].id, parts[0].name)
            for index, parts in self.calls.items()
        ]
        text, reasoning = "".join(self.texts), "".join(self.reasonings)
        return Delta(text, [], self.last.finish_reason, reasoning, 0, calls, index=self.last.index)


class CompletionDialect(AnswerDialect):
    """A reply with a list of choices: either a chunk for each delta, or the whole at the end."""

    _ID: ClassVar[str]
    _WHOLE: ClassVar[str]
    _CHUNK: ClassVar[str]

    def _note(self, body: CompletionRequest) -> None:
        """Notes how the client wants its reply."""
        self.streamed = body.stream
        self._wants_usage = body.stream_options.include_usage
        self._wants_ids = body.return_token_ids
        self._prompt_alternatives = body.prompt_logprobs

    def begin(self, job: Job) -> None:
        super().begin(job)
        self._head: Json = {
            "id": f"{self._ID}-{secrets.token_hex(12)}",
            "created": int(time.time()),
            "model": job.model,
            "object": self._CHUNK if self.streamed else self._WHOLE,
        }
        if self.streamed and self._wants_usage:
            self._head["usage"] = None
        self._wants_logprobs = job.sampling.top_logprobs is not None
        self._started: set[int] = set()
        self._kept: dict[int, _KeptChoice] = defaultdict(_KeptChoice)
        self._prompt_logprobs: dict[int, JsonList] = defaultdict(JsonList)

    def add(self, delta: Delta, usage: Usage) -> bytes:
        if delta.prompt_scores:
            self._keep_scores(delta.index // self.job.n, delta.prompt_scores)
            return b""
        logprobs = self._logprobs(delta) if self._wants_logprobs else {}
        if not self.streamed:
            self._kept[delta.index].add(delta, logprobs)
            self.kept_bytes += _BYTES_PER_TOKEN * len(delta.tokens)
            self.kept_bytes += _COPIES * sum(map(len, logprobs.values()))
            return b""
        head, first = self._head, delta.index not in self._started
        if first:
            head = head if self._started else head | self._opening()
            self._started.add(delta.index)
        elif (
            not (delta.text or delta.finish_reason or delta.reasoning or delta.calls or logprobs)
            and not self._wants_ids
        ):
            return b""
        choice = self._choice(delta, first)
        if logprobs:
            choice["logprobs"] = {name: Raw(b"[%b]" % items) for name, items in logprobs.items()}
        if self._wants_ids:
            choice["token_ids"] = [token.id for token in delta.tokens]
        return event(head | {"choices": [choice]})

    def last_events(self, usage: Usage) -> bytes:
        done = b"data: [DONE]\n\n"
        if not self._wants_usage:
            return done
        return event(self._head | {"choices": [], "usage": _usage(usage)}) + done

    def whole(self, usage: Usage) -> Json:
        choices = []
        for _, kept in sorted(self._kept.items()):
            choices.append(choice := self._choice(kept.joined(), first=True))
            if kept.logprobs:
                choice["logprobs"] = {name: items.raw() for name, items in kept.logprobs.items()}
            if self._wants_ids:
                choice["token_ids"] = kept.ids
        self._kept.clear()
        return self._head | {"choices": choices, "usage": _usage(usage)} | self._opening()

    def _choice(self, delta: Delta, first: bool) -> Json:
        choice = self._content(delta, first)
        choice["index"], choice["finish_reason"] = delta.index, delta.finish_reason
        choice["logprobs"] = None
        return choice

    def _keep_scores(self, number: int, scores: Sequence[PromptScore]) -> None:
        """Keeps the next scores of prompt `number`, until its answers begin."""
        if self._prompt_alternatives is not None:
            items = json_items([self._by_id(score, self._prompt_alternatives) for score in scores])
            self._prompt_logprobs[number].extend(items)
            self.kept_bytes += _COPIES * self.job.n * len(items)

    def _by_id(self, score: PromptScore, alternatives: int) -> object:
        """An entry of vLLM's `prompt_logprobs`: the prompt's own token, then the likeliest."""
        if (found := score.logprobs) is None:
            return None
        entries = {score.id: (found.logprob, found.rank)}
        for rank, token_id in enumerate(found.top_ids[:alternatives], 1):
            entries[token_id] = found.top_logprobs[rank - 1], rank
        return {
            token_id: {"logprob": logprob, "rank": rank, "decoded_token": self._spelling(token_id)}
            for token_id, (logprob, rank) in entries.items()
        }

    def _spelling(self, token_id: int) -> str:
        return self.model.tokenizer.bytes_of(token_id).decode(errors="replace")

    def _about_prompt(self, number: int) -> Json:
        fields: Json = {"prompt_token_ids": self.job.prompts[number].ids} if self._wants_ids else {}
        if self._prompt_alternatives is not None:
            fields["prompt_logprobs"] = self._prompt_logprobs[number].raw()
        return fields

    def _opening(self) -> Json:
        """More fields for the whole reply, or for its first chunk."""
        return {}

    @abc.abstractmethod
    def _content(self, delta: Delta, first: bool) -> Json:
        """The fields of a choice that hold its text."""

    @abc.abstractmethod
    def _logprobs(self, delta: Delta) -> dict[str, bytes]:
        """The lists in a choice's `logprobs`, each as `json_items`."""


def json_items(values: Sequence[object]) -> bytes:
    """A JSON list without its brackets."""
    return to_json(values)[1:-1]


def _usage(usage: Usage) -> Json:
    details: Json = {"cached_tokens": usage.cached_tokens}
    if plans := usage.image_plans:
        details["image_tokens"] = usage.image_tokens
        details["image_grids"] = [{"columns": p.grid_columns, "rows": p.grid_rows} for p in plans]
        details["image_sizes"] = usage.image_sizes
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": details,
        "completion_tokens_details": {
            "reasoning_tokens": usage.reasoning_tokens,
            "accepted_prediction_tokens": usage.accepted_prediction_tokens,
            "rejected_prediction_tokens": usage.rejected_prediction_tokens,
        },
    }
