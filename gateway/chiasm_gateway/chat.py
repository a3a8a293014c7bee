"""From a prompt to one answer, as text."""

import contextlib
import time
from collections.abc import AsyncGenerator, Sequence
from dataclasses import dataclass, field
from typing import Literal

from chiasm.core.errors import prompt_too_long
from chiasm.core.generation import FinishReason, Generation, Prefill, Sampling, Token
from chiasm.models import ModelSpec
from chiasm.models.checkpoint import Checkpoint
from chiasm.models.tokenizer import load_tokenizer
from chiasm_gateway.calls import CallDelta, CallReader
from chiasm_gateway.detokenizer import Detokenizer
from chiasm_gateway.llm_client import LlmClient
from chiasm_gateway.prompt import Prompt, PromptBuilder
from chiasm_gateway.template import ChatTemplate


@dataclass(frozen=True)
class Settings:
    """How to answer a prompt."""

    sampling: Sampling = field(default_factory=Sampling)
    # 0 means up to the model's limit.
    max_tokens: int = 0
    stop: Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False
    # Whether the text includes its stop string or stop token.
    keep_stop: bool = False
    # Tokens that the text leaves out.
    hidden_ids: frozenset[int] = frozenset()
    # Whether a space before the first word is the tokenizer's, and not the answer's.
    drop_space: bool = False
    # Where the grammar allows tool calls.
    calls: Literal["after text", "alone"] | None = None


@dataclass(slots=True)
class Delta:
    """The next tokens of an answer, and the text that they complete."""

    text: str
    tokens: list[Token]
    finish_reason: FinishReason | Literal["tool_calls"] | None
    calls: Sequence[CallDelta] = ()
    # Of the request's choices.
    index: int = 0


class Usage:
    """Of all of a request's choices, `n` to each prompt."""

    def __init__(self, prompts: Sequence[Prompt], n: int) -> None:
        self.prompt_tokens = sum(len(prompt.ids) for prompt in prompts)
        self.image_tokens = sum(prompt.image_tokens for prompt in prompts)
        self.image_grids = [grid for prompt in prompts for grid in prompt.grids]
        self.completion_tokens = 0
        self.choices = n * len(prompts)
        self.first_token_at = 0.0
        self._n = n
        self._prefills: dict[int, Prefill] = {}

    @property
    def cached_tokens(self) -> int:
        return sum(prefill.cached_tokens for prefill in self._prefills.values())

    @property
    def prefill(self) -> Prefill:
        """That of the first token."""
        return next(iter(self._prefills.values()), Prefill())

    def add(self, delta: Delta) -> None:
        if prefill := delta.tokens[0].prefill:
            self.first_token_at = self.first_token_at or time.monotonic()
            self._prefills.setdefault(delta.index // self._n, prefill)
        self.completion_tokens += len(delta.tokens)


class Chat:
    def __init__(
        self, checkpoint: Checkpoint, spec: ModelSpec, llm: LlmClient, chat_template: str | None
    ) -> None:
        self.spec = spec
        self.llm = llm
        self.tokenizer = load_tokenizer(checkpoint)
        template = ChatTemplate.of(checkpoint, spec, chat_template)
        self.prompts = PromptBuilder(spec, self.tokenizer, template)

        controls = self.tokenizer.controls
        # No single source lists every token that ends a turn.
        listed = checkpoint.json("generation_config.json").get("eos_token_id")
        end_ids = set(listed if isinstance(listed, list) else [listed])
        end_ids |= {
            controls.get(t) for t in (*spec.stop_tokens, template.tokens.get("eos_token", ""))
        }
        self._end_ids = sorted(i for i in end_ids if i is not None and i < spec.decoder.vocab)

    def limit_for(self, prompt: Prompt) -> int:
        """The most tokens in a prompt and its answer. Raises if this prompt leaves no room."""
        limits = self.llm.limits()
        if len(prompt.ids) >= limits.max_model_len:
            text_tokens = len(prompt.ids) - prompt.image_tokens
            raise prompt_too_long(
                text_tokens, prompt.image_tokens, limits.max_model_len, limits.max_model_len_reason
            )
        return limits.max_model_len

    async def answer(
        self, prompt: Prompt, settings: Settings, deadline: float
    ) -> AsyncGenerator[Delta]:
        """The last delta has a finish reason. Closing the generator cancels the request."""
        generation = Generation(
            prompt.ids,
            prompt.images,
            prompt.spans,
            settings.sampling,
            min(settings.max_tokens, self.limit_for(prompt)),
            [*settings.stop_token_ids, *([] if settings.ignore_eos else self._end_ids)],
        )
        detokenizer = Detokenizer(
            settings.stop, keep_stop=settings.keep_stop, min_tokens=settings.sampling.min_tokens
        )
        reader = CallReader(after_text=settings.calls == "after text") if settings.calls else None
        drop_space = settings.drop_space
        async with contextlib.aclosing(self.llm.generate(generation, deadline)) as batches:
            async for tokens in batches:
                delta = self._delta(tokens, detokenizer, settings)
                if drop_space and delta.text:
                    delta.text, drop_space = delta.text.removeprefix(" "), False
                if reader:
                    delta.text, delta.calls = reader.push(
                        delta.text, last=bool(delta.finish_reason)
                    )
                    if reader.complete and delta.finish_reason == "stop":
                        delta.finish_reason = "tool_calls"
                yield delta
                if detokenizer.stopped:
                    return

    def _delta(self, tokens: list[Token], detokenizer: Detokenizer, settings: Settings) -> Delta:
        text = ""
        for count, token in enumerate(tokens, 1):
            hidden = token.id in settings.hidden_ids or (
                token.finish_reason == "stop" and not settings.keep_stop
            )
            data = b"" if hidden else self.tokenizer.bytes_of(token.id)
            text += detokenizer.push(data, last=token.finish_reason is not None)
            if detokenizer.stopped:
                return Delta(text, tokens[:count], "stop")
        return Delta(text, tokens, tokens[-1].finish_reason)
