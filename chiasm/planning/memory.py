"""Plans what each rank's gpu holds. Pure arithmetic, so it needs neither a GPU nor weights."""

from collections.abc import Sequence
from dataclasses import dataclass

from chiasm.models import DecoderSpec, ModelSpec
from chiasm.models.shapes import AWQ_GROUP
from chiasm.planning.encoder_memory import PROCESS_BYTES, encoder_bytes
from chiasm.planning.sharding import Shard, shift_mlp, split_decoder

# A step lasts as long as its slowest rank, so the MLP is split evenly if the cache then holds this.
_ENOUGH_TOKENS = 131_072
# For estimates of what is measured at start-up: a process's CUDA context with its libraries, and
# the largest step, batch of answers and batch of tiles.
_STEP_TOKENS, _ANSWERS = 4096, 256


@dataclass(frozen=True)
class GpuPlan:
    shard: Shard
    weight_bytes: int
    working_bytes: int
    encoder_bytes: int
    # What is left after those three. Negative if they do not fit.
    spare_bytes: int
    # This GPU's part of the KV cache for one token.
    token_bytes: int

    @property
    def room_tokens(self) -> float:
        return self.spare_bytes / self.token_bytes


@dataclass(frozen=True)
class MemoryPlan:
    gpus: list[GpuPlan]
    # Zero if the model does not fit.
    cache_tokens: int

    @property
    def shards(self) -> list[Shard]:
        return [gpu.shard for gpu in self.gpus]

    def lines(self) -> list[str]:
        """One for each rank."""
        return [
            f"rank {rank}: weights {_gib(gpu.weight_bytes)} (MLP width {len(gpu.shard.mlp)}), "
            f"working memory {_gib(gpu.working_bytes)}, "
            + (f"encoder {_gib(gpu.encoder_bytes)}, " if gpu.encoder_bytes else "")
            + f"{_gib(abs(gpu.spare_bytes))} {'short' if gpu.spare_bytes < 0 else 'left'}"
            for rank, gpu in enumerate(self.gpus)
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
    is yet to load on that rank's gpu. While the cache is short, the fullest GPU gives up MLP.
    """
    decoder, encoder = spec.decoder, encoder_bytes(spec, itemsize) if encoders_beside else 0

    def gpu(rank: int, shard: Shard) -> GpuPlan:
        taken = (
            weight_bytes(decoder, shard, itemsize, fp8=fp8),
            _working_bytes(decoder, shard, itemsize),
            encoders_beside.count(rank) * encoder,
        )
        spare = free_bytes[rank] - sum(taken)
        return GpuPlan(shard, *taken, spare, token_bytes(decoder, shard, itemsize))

    def room(gpus: list[GpuPlan]) -> list[float]:
        return [gpu.room_tokens for gpu in gpus]

    gpus = [gpu(*item) for item in enumerate(split_decoder(decoder, len(free_bytes)))]
    while cache_share * min(tokens := room(gpus)) < _ENOUGH_TOKENS:
        fullest, emptiest = tokens.index(min(tokens)), tokens.index(max(tokens))
        shards = shift_mlp([gpu.shard for gpu in gpus], fullest, emptiest)
        shifted = [gpu(*item) for item in enumerate(shards)]
        if sorted(room(shifted)) <= sorted(tokens):
            break
        gpus = shifted
    return MemoryPlan(gpus, max(0, int(cache_share * min(room(gpus)))))


def weight_bytes(spec: DecoderSpec, shard: Shard, itemsize: int, *, fp8: bool = False) -> int:
    """Without the norms and biases. A tied head counts, since it may be stored all the same."""
    matrix_itemsize = 0.5 + 4 / AWQ_GROUP if spec.awq else 1 if fp8 else itemsize
    rows = 2 * (len(shard.heads) + len(shard.kv_heads)) * spec.head_size + 3 * len(shard.mlp)
    layers = spec.layers * rows * matrix_itemsize
    return int(spec.hidden * (layers + 2 * len(shard.vocab) * itemsize))


def token_bytes(spec: DecoderSpec, shard: Shard, itemsize: int) -> int:
    return 2 * spec.layers * len(shard.kv_heads) * spec.head_size * itemsize


def _working_bytes(spec: DecoderSpec, shard: Shard, itemsize: int) -> int:
    """Activations count twice: in the CUDA graphs' pool, and outside it."""
    mlp = len(shard.mlp) * itemsize
    step = _STEP_TOKENS * (3 * mlp + spec.hidden * (4 + 4 * itemsize))
    unpacked = 2 * mlp * spec.hidden if spec.awq else 0
    return 2 * (step + unpacked + _ANSWERS * spec.vocab * 8) + PROCESS_BYTES


def _gib(size_bytes: int) -> str:
    return f"{size_bytes / 2**30:.1f} GiB"
