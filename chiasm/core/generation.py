"""What the gateway asks of the LLM service and what comes back, as plain data."""

from typing import Literal

from msgspec import Struct

from chiasm.core.media import Excerpt

FinishReason = Literal["stop", "length", "repetition"]
FeatureType = Literal["float16", "float32"]


class Sampling(Struct, frozen=True):
    """As `Sampling` in llm.proto, with the seed fixed."""

    seed: int = 0
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    top_logprobs: int | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: dict[int, float] = {}
    min_tokens: int = 0
    banned_sequences: list[list[int]] = []
    grammar: str = ""
    allowed_token_ids: list[int] = []
    logprob_token_ids: list[int] = []
    prompt_logprobs: int | None = None

    def has_penalty(self) -> bool:
        return bool(self.presence_penalty or self.frequency_penalty or self.repetition_penalty != 1)

    def adjusts_logits(self) -> bool:
        """Whether it has a penalty, a bias or a forbidden token."""
        forbids = self.min_tokens or self.banned_sequences
        return bool(self.has_penalty() or self.logit_bias or forbids)


class RepetitionDetection(Struct, frozen=True):
    """As `RepetitionDetection` in llm.proto."""

    max_pattern_size: int = 0
    min_pattern_size: int = 0
    min_count: int = 0


class Span(Struct, frozen=True, array_like=True):
    """`length` rows of an image, from `row_start`, at the prompt's `position`."""

    image: int
    row_start: int
    position: int
    length: int


class ImageLimits(Struct, frozen=True):
    """Bounds on how a picture is resized. 0 means the checkpoint's default."""

    # Without the thumbnail.
    max_tiles: int = 0
    # For towers that read a picture at its own resolution: the area that it is resized into.
    min_pixels: int = 0
    max_pixels: int = 0


class Image(Struct, frozen=True):
    """An image file or, if `features` is set, ready-made rows of that type."""

    data: bytes
    limits: ImageLimits = ImageLimits()
    features: FeatureType | None = None
    # The (time, height, width) in which those rows lie. A model with M-RoPE needs it.
    grid: tuple[int, int, int] | None = None
    # If the file is a document or a video: the part of it that this image is.
    excerpt: Excerpt | None = None


class Generation(Struct, frozen=True):
    """As `Submit` in llm.proto."""

    prompt_ids: list[int]
    images: list[Image] = []
    spans: list[Span] = []
    sampling: Sampling = Sampling()
    max_tokens: int = 0
    stop_token_ids: list[int] = []
    output_ids: list[int] = []
    tenant: str = ""
    tenant_weight: float = 1.0
    priority: int = 0
    cache_salt: str = ""
    cache_points: list[int] = []
    adapter: str = ""
    repetition_detection: RepetitionDetection = RepetitionDetection()
    prediction_ids: list[int] = []


class Logprobs(Struct, frozen=True, array_like=True):
    """As `Logprobs` in common.proto."""

    logprob: float
    top_ids: list[int]
    top_logprobs: list[float]
    rank: int = 0


class Prefill(Struct, frozen=True, array_like=True):
    """As `Prefill` in llm.proto."""

    cached_tokens: int = 0
    hash_s: float = 0.0
    queue_s: float = 0.0
    decode_s: float = 0.0
    encode_s: float = 0.0
    transfer_s: float = 0.0
    prefill_s: float = 0.0

    def stages_s(self) -> dict[str, float]:
        return {name.removesuffix("_s"): getattr(self, name) for name in self.__struct_fields__[1:]}


class Token(Struct, frozen=True, array_like=True, gc=False):
    """One token of an answer. The first has a `prefill`, and the last a `finish_reason`."""

    id: int
    finish_reason: FinishReason | None = None
    logprobs: Logprobs | None = None
    prefill: Prefill | None = None
    # With the first token, if asked for: one entry for each prompt position but the first.
    prompt_logprobs: list[Logprobs] | None = None
    # As in llm.proto's `Update`: counts since the token before, which add up to the answer's.
    accepted_prediction_tokens: int = 0
    rejected_prediction_tokens: int = 0
