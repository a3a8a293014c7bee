"""Plans what each rank's GPU holds. Pure arithmetic, so it needs neither a GPU nor weights."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from chiasm.models import DecoderSpec, ModelSpec
from chiasm.models.shapes import UNQUANTIZED_ROLES, layer_roles
from chiasm.planning.cache import CacheLayout, cache_specs
from chiasm.planning.encoder_memory import PROCESS_BYTES, encoder_bytes
from chiasm.planning.sharding import Shard, shift_mlp, split_decoder

# A step lasts as long as its slowest rank, so the MLP is split evenly if the cache then holds this.
_ENOUGH_TOKENS = 131_072
# For estimates of what is measured at start-up: a process's CUDA context with its libraries, and
# the largest step, batch of answers and batch of tiles.
_STEP_TOKENS, _ANSWERS = 4096, 256
# A prompt is scored this many rows of logits at a time.
SCORED_ROWS = 128
# The table of penalties has an entry for each distinct token of a request, and 100,000 tokens of
# prose have about this many. An entry takes 12 bytes: three times that while the table doubles, and
# four times more in the temporaries of a step.
_PENALISED_TOKENS, _PENALTY_BYTES = 8192, 7 * 12


@dataclass(frozen=True)
class GpuPlan:
    """What one rank's GPU holds."""

    shard: Shard
    weight_bytes: int
    working_bytes: int
    encoder_bytes: int
    # What is left after those three. Negative if they do not fit.
    spare_bytes: int
    cache: CacheLayout

    @property
    def token_bytes(self) -> float:
        """This GPU's part of the cache for one token."""
        return self.cache.block_bytes / self.cache.block_tokens

    @property
    def room_tokens(self) -> float:
        return self.spare_bytes / self.token_bytes


@dataclass(frozen=True)
class MemoryPlan:
    """Each rank's GPU, and the tokens that the cache then holds."""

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
    fp8_cache: bool = False,
    adapter_bytes: int = 0,
    cache_share: float = 0.8,
    block_tokens: int = 64,
    even: bool = False,
) -> MemoryPlan:
    """`free_bytes` has an entry for each rank, and `encoders_beside` a rank for each encoder that
    is yet to load on that rank's GPU. While the cache is short, the fullest GPU gives up MLP,
    unless the split is to be `even`.

    Each rank counts all `adapter_bytes`, though of each pair of factors it holds only one whole.
    """
    decoder, encoder = spec.decoder, encoder_bytes(spec, itemsize) if encoders_beside else 0

    def gpu(rank: int, shard: Shard) -> GpuPlan:
        taken = (
            weight_bytes(decoder, shard, itemsize, fp8=fp8) + adapter_bytes,
            working_bytes(_step_bytes(decoder, shard, itemsize), decoder.vocab, _ANSWERS)
            + PROCESS_BYTES,
            encoders_beside.count(rank) * encoder,
        )
        spare = free_bytes[rank] - sum(taken)
        specs = cache_specs(decoder, shard, itemsize, fp8=fp8_cache)
        return GpuPlan(shard, *taken, spare, CacheLayout(specs, block_tokens))

    def room(gpus: list[GpuPlan]) -> list[float]:
        return [gpu.room_tokens for gpu in gpus]

    gpus = [gpu(*item) for item in enumerate(split_decoder(decoder, len(free_bytes)))]
    while not even and cache_share * min(tokens := room(gpus)) < _ENOUGH_TOKENS:
        fullest, emptiest = tokens.index(min(tokens)), tokens.index(max(tokens))
        shards = shift_mlp([gpu.shard for gpu in gpus], fullest, emptiest)
        shifted = [gpu(*item) for item in enumerate(shards)]
        if sorted(room(shifted)) <= sorted(tokens):
            break
        gpus = shifted
    return MemoryPlan(gpus, max(0, int(cache_share * min(room(gpus)))))


def weight_bytes(spec: DecoderSpec, shard: Shard, itemsize: int, *, fp8: bool = False) -> int:
    """Without the norms and biases. A tied head counts, since it may be stored all the same."""
    layers = sum(_layers_bytes(each, shard, itemsize, fp8) for each in (spec, spec.mtp) if each)
    return 2 * len(shard.vocab) * spec.hidden * itemsize + layers


def _layers_bytes(spec: DecoderSpec, shard: Shard, itemsize: int, fp8: bool) -> int:
    total, shares = 0.0, _shares(spec, shard)
    for layer in range(spec.layers):
        for role, shape in layer_roles(spec, layer).items():
            if role in shares:
                size: float = itemsize
                if role not in UNQUANTIZED_ROLES and spec.quantization:
                    covered = spec.quantization.covers(spec.tensors[role].format(layer, 0))
                    size = min(spec.quantization.itemsizes) if covered else itemsize
                elif role not in UNQUANTIZED_ROLES and fp8:
                    size = 1
                total += shares[role] * math.prod(shape) * size
    return int(total)


def _shares(spec: DecoderSpec, shard: Shard) -> dict[str, float]:
    """How much of the matrix with each role a rank holds. Of an expert's, it holds many."""
    heads, kv_heads = len(shard.heads), len(shard.kv_heads)
    fused = (heads + 2 * kv_heads) / (spec.heads + 2 * spec.kv_heads)
    shares = {
        **dict.fromkeys(("q", "gated_q", "out"), heads / spec.heads),
        **dict.fromkeys(("k", "v"), kv_heads / spec.kv_heads),
        **dict.fromkeys(("qkv", "grouped_qkv"), fused),
        **dict.fromkeys(("gate", "up", "gate_up", "down"), len(shard.mlp) / spec.mlp),
        **dict.fromkeys(("expert_gate", "expert_up", "expert_down"), len(shard.experts)),
        **dict.fromkeys(("router", "join"), 1),
    }
    if delta := spec.deltanet:
        roles = "delta_qkv", "delta_z", "delta_b", "delta_a", "delta_out"
        shares |= dict.fromkeys(roles, len(shard.value_heads) / delta.value_heads)
    return shares


def _step_bytes(spec: DecoderSpec, shard: Shard, itemsize: int) -> int:
    """An estimate of the largest step's peak."""
    widest = 3 * len(shard.mlp)
    if experts := spec.experts:
        widest = max(widest, experts.per_token * (experts.width + spec.hidden))
    if delta := spec.deltanet:  # the projection, and the chunked kernels' scratch
        widest = max(widest, len(shard.value_heads) * (4 * delta.key_size + 5 * delta.value_size))
    step = _STEP_TOKENS * (widest * itemsize + spec.hidden * (4 + 4 * itemsize))
    # A large batch multiplies by a dequantised copy of 4-bit weights.
    is_int4 = spec.quantization is not None and spec.quantization.has_int4
    unpacked = 2 * len(shard.mlp) * spec.hidden * itemsize if is_int4 else 0
    return step + unpacked + _ANSWERS * spec.vocab * 8


def working_bytes(step_bytes: int, vocab: int, requests: int) -> int:
    """What a rank needs beside its weights and its cache, given the peak of its largest step.

    That counts twice: in the CUDA graphs' pool, and outside it, where sampling and scoring run.
    """
    scoring = 3 * SCORED_ROWS * vocab * 4
    penalties = requests * min(vocab, _PENALISED_TOKENS) * _PENALTY_BYTES
    return step_bytes + max(step_bytes, scoring) + penalties


def _gib(size_bytes: int) -> str:
    return f"{size_bytes / 2**30:.1f} GiB"
