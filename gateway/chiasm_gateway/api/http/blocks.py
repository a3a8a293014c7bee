"""Replies that are a list of blocks, as in OpenAI's Responses and Anthropic's Messages."""

import abc
from dataclasses import dataclass, field
from typing import Literal

from chiasm_gateway.api.http.dialect import AnswerDialect
from chiasm_gateway.generation.job import Delta, Job, Usage

# A token's text, as a Python string and in the events that repeat the whole of it.
_BYTES_PER_TOKEN = 160


@dataclass
class Block:
    """The reasoning, the text or one tool call of an answer."""

    kind: Literal["reasoning", "text", "call"]
    # Its place in the reply.
    index: int
    call_id: str = ""
    name: str = ""
    parts: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        """For a call, its arguments as JSON."""
        return "".join(self.parts)


class BlockDialect(AnswerDialect):
    """A dialect with one answer, whose stream opens, extends and closes one block at a time."""

    def begin(self, job: Job) -> None:
        super().begin(job)
        self.blocks: list[Block] = []
        self.last: Delta | None = None

    def add(self, delta: Delta, usage: Usage) -> bytes:
        events = self._started(usage) if self.streamed and not self.last else b""
        self.last = delta
        self.kept_bytes += _BYTES_PER_TOKEN * len(delta.tokens)
        if delta.reasoning:
            events += self._extend("reasoning", delta.reasoning)
        if delta.text:
            events += self._extend("text", delta.text)
        for call in delta.calls:
            events += self._extend("call", call.arguments, call.id, call.name)
        if delta.finish_reason and not self.blocks:
            events += self._extend("text", "")
        if delta.finish_reason and self.streamed:
            events += self._closed(self.blocks[-1])
        return events

    def _extend(
        self,
        kind: Literal["reasoning", "text", "call"],
        text: str,
        call_id: str = "",
        name: str = "",
    ) -> bytes:
        events = b""
        if name or not self.blocks or self.blocks[-1].kind != kind:
            self.blocks.append(Block(kind, len(self.blocks), call_id, name))
            if self.streamed:
                events = b"".join(map(self._closed, self.blocks[-2:-1]))
                events += self._opened(self.blocks[-1])
        self.blocks[-1].parts.append(text)
        return events + self._grew(self.blocks[-1], text) if self.streamed and text else events

    @abc.abstractmethod
    def _started(self, usage: Usage) -> bytes:
        """The events before the first block."""

    @abc.abstractmethod
    def _opened(self, block: Block) -> bytes: ...

    @abc.abstractmethod
    def _grew(self, block: Block, text: str) -> bytes: ...

    @abc.abstractmethod
    def _closed(self, block: Block) -> bytes: ...
