"""The one path from messages to an answer, whatever the protocol in front of it."""

import contextlib
from collections.abc import AsyncGenerator, Sequence
from dataclasses import dataclass, field

from chiasm.checkpoint import Checkpoint
from chiasm.errors import prompt_too_long
from chiasm.generation import FinishReason, Generation, Prefill, Sampling, Token
from chiasm.models import ModelSpec
from chiasm.tokenizer import load_tokenizer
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
    ignore_eos: bool = False


@dataclass(slots=True)
class Delta:
    """The next tokens of an answer, and the text that they complete."""

    text: str
    tokens: list[Token]
    finish_reason: FinishReason | None


@dataclass
class Usage:
    prompt_tokens: int
    completion_tokens: int = 0
    prefill: Prefill = field(default_factory=lambda: Prefill(0, 0, 0, 0))

    def add(self, delta: Delta) -> None:
        if not self.completion_tokens:
            self.prefill = delta.tokens[0].prefill or self.prefill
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
        self._hidden_ids = frozenset(controls.values())
        # No single source lists every token that ends a turn.
        listed = checkpoint.json("generation_config.json").get("eos_token_id")
        end_ids = set(listed if isinstance(listed, list) else [listed])
        end_ids |= {
            controls.get(t) for t in (*spec.stop_tokens, template.tokens.get("eos_token", ""))
        }
        self._end_ids = sorted(i for i in end_ids if i is not None and i < spec.decoder.vocab)

    async def answer(
        self, prompt: Prompt, settings: Settings, deadline: float
    ) -> AsyncGenerator[Delta]:
        """The last delta has a finish reason. Closing the generator cancels the request."""
        limits = self.llm.limits()
        if len(prompt.ids) >= limits.max_model_len:
            text_tokens = len(prompt.ids) - prompt.image_tokens
            raise prompt_too_long(
                text_tokens, prompt.image_tokens, limits.max_model_len, limits.max_model_len_reason
            )
        generation = Generation(
            prompt.ids,
            prompt.images,
            prompt.spans,
            settings.sampling,
            min(settings.max_tokens, limits.max_model_len),
            [] if settings.ignore_eos else self._end_ids,
        )
        detokenizer = Detokenizer(settings.stop)
        async with contextlib.aclosing(self.llm.generate(generation, deadline)) as batches:
            async for tokens in batches:
                yield self._delta(tokens, detokenizer)
                if detokenizer.stopped:
                    return

    def _delta(self, tokens: list[Token], detokenizer: Detokenizer) -> Delta:
        text = ""
        for count, token in enumerate(tokens, 1):
            hidden = token.id in self._hidden_ids or token.finish_reason == "stop"
            data = b"" if hidden else self.tokenizer.bytes_of(token.id)
            text += detokenizer.push(data, last=token.finish_reason is not None)
            if detokenizer.stopped:
                return Delta(text, tokens[:count], "stop")
        return Delta(text, tokens, tokens[-1].finish_reason)
