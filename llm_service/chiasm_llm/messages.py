"""What the front and the ranks say to each other. Each link keeps its order."""

from msgspec import Struct

from chiasm.core.generation import Sampling, Span, Token
from chiasm.options import CommonOptions, ComputeOptions, LlmOptions, NodeOptions


class RankConfig(Struct, frozen=True):
    """A rank's command line."""

    model: str
    folder: str
    common: CommonOptions
    compute: ComputeOptions
    llm: LlmOptions
    nodes: NodeOptions
    rank: int = 0
    link_fd: int = -1
    # Where the ranks meet: a file's URL or, with several nodes, the HOST:PORT of rank 0's store.
    rendezvous: str = ""
    # Only rank 0 has these: the feature buffer, and the socket on which that store listens.
    arena_fd: int = -1
    store_fd: int | None = None


class _Message(Struct, tag=True, array_like=True):
    pass


class Start(_Message):
    """Whatever shares the ranks' cards has taken its memory, so the cache can be sized."""


class Submit(_Message):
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
    # A canary goes first, and neither reads nor feeds the prefix cache.
    canary: bool = False


class Abort(_Message):
    request: int


class Arrived(_Message):
    """A piece's rows are in its page or, if they overflow fp16, here in fp32."""

    ticket: int
    wide: bytes | None = None


class Admitted(_Message):
    request: int
    cached_tokens: int


class Fetch(_Message):
    """Asks for consecutive rows of one image, as pieces of (ticket, page, rows)."""

    request: int
    image: int
    row_start: int
    pieces: list[tuple[int, int, int]]


class DropFetches(_Message):
    """The request's pages are no longer its own; a later `Fetch` may name them."""

    request: int


class Refused(_Message):
    """The request's grammar cannot be followed. The front ends it, and ignores later outputs."""

    request: int
    message: str


class Load(Struct, frozen=True, array_like=True):
    """As `Load` in llm.proto."""

    running: int = 0
    waiting: int = 0
    used_blocks: int = 0
    total_blocks: int = 0
    preemptions: int = 0


Notice = Admitted | Fetch | DropFetches | Refused


class Report(_Message):
    notices: list[Notice]
    # (request, token). None: its logits were not finite, and it has ended.
    outputs: list[tuple[int, Token | None]]
    load: Load


class Ready(_Message):
    max_model_len: int
    reason: str
    dtype: str
    # Kernels that failed their start-up check, each with the reason.
    fallbacks: dict[str, str] = {}


class Beat(_Message):
    progress: int
    busy: bool


class Failed(_Message):
    message: str
    # The rank was killed, or its node is gone. Otherwise it may only have missed another.
    lost: bool = False


ToRank = Start | Submit | Abort | Arrived
ToFront = Report | Ready | Beat | Failed
