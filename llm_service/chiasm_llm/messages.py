"""What the front and the ranks say to each other. Each link keeps its order."""

from msgspec import Struct

from chiasm.core.errors import Code
from chiasm.core.generation import Logprobs, Sampling, Span, Token
from chiasm.options import CommonOptions, ComputeOptions, LlmOptions, NodeOptions


class RankConfig(Struct, frozen=True):
    """A rank's command line."""

    model: str
    folder: str
    common: CommonOptions
    compute: ComputeOptions
    llm: LlmOptions
    nodes: NodeOptions
    # The folder of each LoRA adapter, by its name.
    adapters: dict[str, str] = {}
    rank: int = 0
    link_fd: int = -1
    # The ranks' rendezvous: a file's URL or, with several nodes, the HOST:PORT of rank 0's store.
    rendezvous: str = ""
    # Only rank 0 has these: the feature buffer, and the socket on which that store listens.
    arena_fd: int = -1
    store_fd: int | None = None


class _Message(Struct, tag=True, array_like=True):
    pass


class Start(_Message):
    """Whatever shares the ranks' GPUs has taken its memory, so the cache can be sized."""


class Submit(_Message):
    """A checked request, for the scheduler."""

    request: int
    # int32 ids of the prompt and of any tokens generated earlier.
    tokens: bytes
    # int64: what each of those positions holds, for the prefix cache. Image rows are negative.
    keys: bytes
    prompt_tokens: int
    # The request ends when it has this many tokens, prompt included.
    limit: int
    spans: list[Span]
    sampling: Sampling
    stop_token_ids: frozenset[int]
    # The canary has a queue of its own, and neither reads nor feeds the prefix cache.
    canary: bool = False
    tenant: str = ""
    tenant_weight: float = 1.0
    priority: int = 0
    cache_salt: str = ""
    # Ascending.
    cache_points: list[int] = []
    # M-RoPE: int32 (time, height, width) of each position up to the end of the last picture, and
    # what is added to each later position.
    mrope_positions: bytes = b""
    mrope_delta: int = 0
    # As numbered by `Adapters`.
    adapter: int = 0
    # int32 ids: a guess at the answer.
    prediction: bytes = b""


class Predict(_Message):
    """Replaces a request's prediction."""

    request: int
    prediction: bytes


class Abort(_Message):
    """The front has ended the request."""

    request: int


class Arrived(_Message):
    """A slice's rows are in its page or, if they overflow float16, here."""

    ticket: int
    float32: bytes | None = None


class EncodersUp(_Message):
    """How many encoders take calls now."""

    count: int


class Started(_Message):
    """The request's prefill has started, or started again after a preemption."""

    request: int
    cached_tokens: int


class Fetch(_Message):
    """Asks for consecutive rows of one image, as slices of (ticket, page, rows)."""

    request: int
    image: int
    row_start: int
    slices: list[tuple[int, int, int]]


class DropFetches(_Message):
    """The request's pages are no longer its own; a later `Fetch` may name them."""

    request: int


class Refused(_Message):
    """The request cannot go on. The front ends it, and ignores later outputs."""

    request: int
    message: str
    code: Code = Code.INVALID_REQUEST


class Scored(_Message):
    """The log-probabilities of the next tokens of the request's prompt."""

    request: int
    entries: list[Logprobs]


class Verified(_Message):
    """A step has checked a draft of this request, and accepted so many of its tokens."""

    request: int
    source: str
    drafted: int
    accepted: int


class Load(Struct, frozen=True, array_like=True):
    """As `Load` in llm.proto."""

    running: int = 0
    waiting: int = 0
    used_blocks: int = 0
    total_blocks: int = 0
    preemptions: int = 0


Notice = Started | Fetch | DropFetches | Refused | Scored | Verified


class Report(_Message):
    """What has happened on rank 0 since its last report."""

    notices: list[Notice]
    # (request, token). None: its logits were not finite, and it has ended.
    outputs: list[tuple[int, Token | None]]
    load: Load


class Ready(_Message):
    """The ranks can serve. `reason` says what sets `max_model_len`."""

    max_model_len: int
    reason: str
    dtype: str
    # Kernels that failed their start-up check, each with the reason.
    fallbacks: dict[str, str] = {}
    uses_predictions: bool = False


class Beat(_Message):
    """A heartbeat. `progress` counts up while the rank computes, as it must if `busy`."""

    progress: int
    busy: bool


class Failed(_Message):
    """A rank cannot go on."""

    message: str
    # The rank was killed, or its node is gone. Otherwise it may only have missed another.
    lost: bool = False


ToRank = Start | Submit | Predict | Abort | Arrived | EncodersUp
ToFront = Report | Ready | Beat | Failed
