"""Plans what each rank's card holds. Pure arithmetic, so it needs neither a GPU nor weights."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from chiasm.models import DecoderSpec, ModelSpec
from chiasm.models.shapes import AWQ_GROUP, vision_shapes
from chiasm.sharding import Shard, shift_mlp, split_decoder

# A step lasts as long as its slowest rank, so the MLP is split evenly if the cache then holds this.
_ENOUGH_TOKENS = 131_072
# For estimates of what is measured at start-up: a process's CUDA context with its libraries, and
# the largest step, batch of answers and batch of tiles.
_PROCESS_BYTES = 1 << 30
_STEP_TOKENS, _ANSWERS, _TILES = 4096, 256, 8


@dataclass(frozen=True)
class CardPlan:
    shard: Shard
    weight_bytes: int
    working_bytes: int
    encoder_bytes: int
    # What is left after those three. Negative if they do not fit.
    spare_bytes: int
    # This card's part of the KV cache for one token.
    token_bytes: int

    @property
    def room_tokens(self) -> float:
        return self.spare_bytes / self.token_bytes


@dataclass(frozen=True)
class MemoryPlan:
    cards: list[CardPlan]
    # Zero if the model does not fit.
    cache_tokens: int

    @property
    def shards(self) -> list[Shard]:
        return [card.shard for card in self.cards]

    def lines(self) -> list[str]:
        """One for each rank."""
        return [
            f"rank {rank}: weights {_gib(card.weight_bytes)} (MLP width {len(card.shard.mlp)}), "
            f"working memory {_gib(card.working_bytes)}, "
            + (f"encoder {_gib(card.encoder_bytes)}, " if card.encoder_bytes else "")
            + f"{_gib(abs(card.spare_bytes))} {'short' if card.spare_bytes < 0 else 'left'}"
            for rank, card in enumerate(self.cards)
        ]


def plan_memory(
    spec: ModelSpec,
    free_bytes: Sequence[int],
    *,
    encoders_beside: Sequence[int] = (),
    itemsize: int = 2,
    fp8: bool = False,
    cache_share: float = 0.8,
) -> MemoryPlan:
    """`free_bytes` has an entry for each rank, and `encoders_beside` a rank for each encoder that
    is yet to load on that rank's card. While the cache is short, the fullest card gives up MLP.
    """
    decoder, encoder = spec.decoder, encoder_bytes(spec, itemsize) if encoders_beside else 0

    def card(rank: int, shard: Shard) -> CardPlan:
        taken = (
            weight_bytes(decoder, shard, itemsize, fp8=fp8),
            _working_bytes(decoder, shard, itemsize),
            encoders_beside.count(rank) * encoder,
        )
        spare = free_bytes[rank] - sum(taken)
        return CardPlan(shard, *taken, spare, token_bytes(decoder, shard, itemsize))

    def room(cards: list[CardPlan]) -> list[float]:
        return [card.room_tokens for card in cards]

    cards = [card(*item) for item in enumerate(split_decoder(decoder, len(free_bytes)))]
    while cache_share * min(tokens := room(cards)) < _ENOUGH_TOKENS:
        fullest, emptiest = tokens.index(min(tokens)), tokens.index(max(tokens))
        shards = shift_mlp([card.shard for card in cards], fullest, emptiest)
        shifted = [card(*item) for item in enumerate(shards)]
        if sorted(room(shifted)) <= sorted(tokens):
            break
        cards = shifted
    return MemoryPlan(cards, max(0, int(cache_share * min(room(cards)))))


def weight_bytes(spec: DecoderSpec, shard: Shard, itemsize: int, *, fp8: bool = False) -> int:
    """Without the norms and biases. A tied head counts, since it may be stored all the same."""
    matrix_itemsize = 0.5 + 4 / AWQ_GROUP if spec.awq else 1 if fp8 else itemsize
    rows = 2 * (len(shard.heads) + len(shard.kv_heads)) * spec.head_size + 3 * len(shard.mlp)
    layers = spec.layers * rows * matrix_itemsize
    return int(spec.hidden * (layers + 2 * len(shard.vocab) * itemsize))


def token_bytes(spec: DecoderSpec, shard: Shard, itemsize: int) -> int:
    return 2 * spec.layers * len(shard.kv_heads) * spec.head_size * itemsize


def encoder_bytes(spec: ModelSpec, itemsize: int = 2) -> int:
    """An estimate of one encoder's peak, weights included. Zero for a text-only model."""
    if (vision := spec.vision) is None:
        return 0
    parameters = sum(map(math.prod, vision_shapes(vision, spec.decoder.hidden).values()))
    tokens = _TILES * (vision.tile_px // vision.patch_px) ** 2
    activations = tokens * (2 * vision.mlp * itemsize + vision.hidden * (8 + 6 * itemsize))
    return parameters * itemsize + 2 * activations + _PROCESS_BYTES


def _working_bytes(spec: DecoderSpec, shard: Shard, itemsize: int) -> int:
    """Activations count twice: in the CUDA graphs' pool, and outside it."""
    mlp = len(shard.mlp) * itemsize
    step = _STEP_TOKENS * (3 * mlp + spec.hidden * (4 + 4 * itemsize))
    unpacked = 2 * mlp * spec.hidden if spec.awq else 0
    return 2 * (step + unpacked + _ANSWERS * spec.vocab * 8) + _PROCESS_BYTES


def _gib(size_bytes: int) -> str:
    return f"{size_bytes / 2**30:.1f} GiB"
