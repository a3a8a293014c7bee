"""A request that is ready to run, and what its answers come back as."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from chiasm.core.generation import (
    FinishReason,
    Logprobs,
    Prefill,
    RepetitionDetection,
    Sampling,
    Token,
)
from chiasm_gateway.generation.request import Tenant
from chiasm_gateway.generation.tool_calls import CallDelta
from chiasm_gateway.prompting.grammars import Grammar
from chiasm_gateway.prompting.prompt import Prompt
from chiasm_gateway.prompting.syntax import Thinking
from chiasm_gateway.validation import Ignored


@dataclass(frozen=True)
class Job:
    """A checked and tokenized request. Choice `index` answers prompt `index // n`."""

    prompts: list[Prompt]
    # The name that replies carry.
    model: str = ""
    # The LoRA adapter's name. Empty for the base model.
    adapter: str = ""
    n: int = 1
    sampling: Sampling = field(default_factory=Sampling)
    grammar: Grammar = field(default_factory=Grammar)
    # 0 means up to the model's limit.
    max_tokens: int = 0
    # Whether the answers have no tokens at all, as for scoring a prompt.
    prompt_only: bool = False
    repetition_detection: RepetitionDetection = field(default_factory=RepetitionDetection)
    prediction_ids: list[int] = field(default_factory=list)
    stop: Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    # Whether the text includes its stop string or stop token.
    keep_stop: bool = False
    # Tokens that the text leaves out.
    hidden_ids: frozenset[int] = frozenset()
    # Whether a space before the first word comes from the tokenizer, and is to be dropped.
    drop_space: bool = False
    thinking: Thinking = "none"
    thinking_budget: int | None = None
    tenant: Tenant = field(default_factory=Tenant)
    priority: int = 0
    cache_salt: str = ""
    ignored_fields: Ignored = field(default_factory=dict)

    @property
    def prompt_tokens(self) -> int:
        return sum(len(prompt.ids) for prompt in self.prompts)


class PromptScore(NamedTuple):
    """A prompt's token. The first, and those that stand for images, have no log-probabilities."""

    id: int
    logprobs: Logprobs | None


@dataclass(slots=True)
class Delta:
    """The next tokens of one answer, and the text that they complete.

    If a prompt is scored, its first choice begins with deltas that hold only `prompt_scores`.
    These come before any delta of its other choices.
    """

    text: str
    tokens: list[Token]
    finish_reason: FinishReason | Literal["tool_calls"] | None
    # It comes before `text`, which comes before `calls`.
    reasoning: str = ""
    # How many of the tokens are thinking.
    reasoning_tokens: int = 0
    calls: Sequence[CallDelta] = ()
    # The stop string that ended the answer.
    stop_string: str | None = None
    # Which of the request's choices.
    index: int = 0
    # With an answer's first tokens.
    prefill: Prefill | None = None
    prompt_scores: Sequence[PromptScore] = ()


class Usage:
    """The token counts of a request, over all of its choices."""

    def __init__(self, job: Job) -> None:
        self.prompt_tokens = job.prompt_tokens
        self.image_tokens = sum(prompt.image_tokens for prompt in job.prompts)
        self.image_plans = [plan for prompt in job.prompts for plan in prompt.plans]
        self.image_sizes = [size for prompt in job.prompts for size in _image_sizes(prompt)]
        self.completion_tokens = 0
        self.reasoning_tokens = 0
        self.accepted_prediction_tokens = self.rejected_prediction_tokens = 0
        self.choices = job.n * len(job.prompts)
        self.first_token_at = 0.0
        self._n = job.n
        self._prefills: dict[int, Prefill] = {}

    @property
    def cached_tokens(self) -> int:
        return sum(prefill.cached_tokens for prefill in self._prefills.values())

    @property
    def prefill(self) -> Prefill:
        """The prefill that gave the request's first token."""
        return next(iter(self._prefills.values()), Prefill())

    def add(self, delta: Delta) -> None:
        if prefill := delta.prefill:
            self.first_token_at = self.first_token_at or time.monotonic()
            self._prefills.setdefault(delta.index // self._n, prefill)
        self.completion_tokens += len(delta.tokens)
        self.reasoning_tokens += delta.reasoning_tokens
        for token in delta.tokens:
            self.accepted_prediction_tokens += token.accepted_prediction_tokens
            self.rejected_prediction_tokens += token.rejected_prediction_tokens


def _image_sizes(prompt: Prompt) -> Iterator[dict[str, int]]:
    """Each image's size as the model sees it and, if it is only part of a file, which part."""
    for image, plan, label in zip(prompt.images, prompt.plans, prompt.labels, strict=True):
        size = {"width": plan.resized[0], "height": plan.resized[1]}
        if image.excerpt:
            size["file"] = label.number
        if image.excerpt and image.excerpt.page:
            size["page"] = image.excerpt.page
        yield size
