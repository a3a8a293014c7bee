"""The one request type. Every dialect parses into it, and it has the shape of none of them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from chiasm.core.limits import (
    LOGIT_BIAS_RANGE,
    MAX_BANNED_SEQUENCES,
    MAX_CHOICES,
    MAX_LOGPROB_TOKEN_IDS,
    MAX_PATTERN_TOKENS,
    MAX_TOP_LOGPROBS,
    SAMPLING_RANGES,
)
from chiasm_gateway.media.sizing import SizeSetting
from chiasm_gateway.prompting.conversation import Conversation, OutputFormat
from chiasm_gateway.validation import Fields, FrozenFields, Ignored, or_string

Phrase = Annotated[str, Field(max_length=256)]
TopLogprobs = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]
# JSON's keys are strings, so a token id is converted from one.
_TokenKey = Annotated[int, Field(strict=False)]
_Bias = Annotated[float, Field(ge=LOGIT_BIAS_RANGE.api[0], le=LOGIT_BIAS_RANGE.api[1])]


def _in_range(name: str, default: float, description: str | None = None) -> Any:
    least, most = SAMPLING_RANGES[name].api
    return Field(default=default, ge=least, le=most, description=description)


class Repetition(FrozenFields):
    """Ends an answer once its last tokens are one pattern, repeated."""

    max_pattern_size: int = Field(
        default=0, ge=0, le=MAX_PATTERN_TOKENS, description="In tokens. 0 turns detection off."
    )
    min_pattern_size: int = Field(default=0, ge=0, description="0 means 1.")
    min_count: int = Field(default=0, ge=0, lt=2**31, description="Repeats in a row: 2 or more.")

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if self.min_pattern_size > self.max_pattern_size:
            raise ValueError("min_pattern_size exceeds max_pattern_size")
        if self.max_pattern_size and self.min_count < 2:
            raise ValueError("min_count must be at least 2")
        return self


class Scoring(Fields):
    """Log-probabilities beyond OpenAI's, for the protocols whose replies can hold them."""

    prompt_logprobs: TopLogprobs | None = Field(
        default=None, description="Score the prompt's tokens too, with this many alternatives."
    )
    logprob_token_ids: list[int] = Field(
        default=[],
        max_length=MAX_LOGPROB_TOKEN_IDS,
        description="Report these tokens as the alternatives, in place of the likeliest.",
    )


class Decoding(Fields):
    """How answers are sampled, stopped and scheduled. Most protocols use these same names.

    A field that the client did not set may take its default from the checkpoint.
    """

    n: int = Field(default=1, ge=1, le=MAX_CHOICES, description="Answers to each prompt.")
    max_tokens: int | None = Field(default=None, ge=0, description="0 only reads the prompt.")
    min_tokens: int = Field(
        default=0, ge=0, lt=2**31, description="Nothing stops the answer before this."
    )
    temperature: float = _in_range("temperature", 1.0, "0 is greedy.")
    top_k: int = Field(default=0, ge=-1, description="0 or -1 keeps all tokens.")
    top_p: float = _in_range("top_p", 1.0)
    min_p: float = _in_range("min_p", 0.0)
    seed: int | None = Field(default=None, ge=-(2**63), lt=2**64)
    presence_penalty: float = _in_range("presence_penalty", 0.0)
    frequency_penalty: float = _in_range("frequency_penalty", 0.0)
    repetition_penalty: float = _in_range("repetition_penalty", 1.0)
    logit_bias: dict[_TokenKey, _Bias] = Field(
        default={}, max_length=1024, description="By token id."
    )
    allowed_token_ids: list[int] | None = Field(
        default=None, min_length=1, description="Only these tokens are chosen."
    )
    bad_words: list[Phrase] = Field(default=[], max_length=MAX_BANNED_SEQUENCES // 2)
    stop: Annotated[list[Phrase], or_string(lambda stop: [stop], list[Phrase])] = Field(
        default=[], max_length=32
    )
    stop_token_ids: list[int] = Field(default=[], max_length=256)
    repetition_detection: Repetition = Repetition()
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = Field(
        default=True, description="false keeps <ref> and <box> in the text."
    )
    thinking_token_budget: int | None = Field(
        default=None,
        ge=-1,
        description="The thinking is closed after this many tokens. -1 is no limit.",
    )
    truncate_prompt_tokens: int | None = Field(
        default=None,
        ge=-1,
        description="Keep this many of the prompt's last tokens. -1 is all that fit.",
    )
    priority: int = Field(default=0, ge=-(2**63), lt=2**63, description="Lower goes first.")
    cache_salt: str = Field(
        default="",
        max_length=1024,
        description="Only requests with the same salt share cached prompts.",
    )


@dataclass(frozen=True)
class Tenant:
    """Whose request it is."""

    name: str = "default"
    # Its share of the LLM service while others wait too.
    weight: float = 1.0
    # Tenants share cached prefixes and features only if these are equal.
    cache_scope: str = ""


@dataclass(frozen=True)
class Request:
    """What a client asks for."""

    # A conversation, or raw prompts, each a text or token ids.
    input: Conversation | Sequence[str | list[int]]
    decoding: Decoding = field(default_factory=Decoding)
    # None means the served model.
    model: str | None = None
    # For when neither the request nor the checkpoint sets one. 0 is the model's limit.
    default_max_tokens: int = 0
    # If set, each token comes with its log-probability and this many alternatives.
    top_logprobs: int | None = None
    # The alternatives to report for each token, in place of the likeliest.
    logprob_token_ids: Sequence[int] = ()
    # If set, the prompt's tokens are scored too, each with this many alternatives.
    prompt_logprobs: int | None = None
    output_format: OutputFormat | None = None
    # A guess at the answer, as text or token ids, for speculative decoding.
    prediction: str | list[int] = ""
    # For every image, after the image's own settings.
    sizing: Sequence[SizeSetting] = ()
    # For raw text: whether the tokenizer's BOS goes before it.
    add_special_tokens: bool = True
    unknown_fields: Ignored = field(default_factory=dict)
