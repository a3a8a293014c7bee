"""What each layer keeps for a request. The memory plan and the cache follow from this."""

from collections.abc import Sequence
from dataclasses import dataclass

from chiasm.models import DecoderSpec
from chiasm.planning.sharding import Shard

# Records begin on a multiple of this, so that kernels can load them in whole vectors.
_RECORD_ALIGNMENT_BYTES = 64
# The longest draft that a step verifies for one request.
MAX_DRAFT_TOKENS = 15
# As in chiasm_kernels/recurrent.py, which describes the records.
_LOGGED_GATES, _DEFERRED_UPDATES, _FADE_WORDS = 8, 3, 8


@dataclass(frozen=True)
class PagedKv:
    """A key and a value for every token."""

    kv_heads: int
    head_size: int
    itemsize: int

    @property
    def token_bytes(self) -> int:
        return 2 * self.kv_heads * self.head_size * self.itemsize


@dataclass(frozen=True)
class RecurrentState:
    """A state whose size does not depend on the tokens, as one record for each head."""

    records: int
    record_bytes: int
    # A record of the log in which a draft's tokens wait until they are accepted.
    log_bytes: int


CacheSpec = PagedKv | RecurrentState


def cache_specs(
    spec: DecoderSpec, shard: Shard, itemsize: int, *, fp8: bool = False
) -> list[CacheSpec]:
    """One for each layer, any MTP layer last. `fp8` is for keys and values, not for a state."""
    specs: list[CacheSpec] = [
        PagedKv(len(shard.kv_heads), spec.head_size, 1 if fp8 else itemsize)
    ] * spec.layers
    if delta := spec.deltanet:
        inputs = 2 * delta.key_size + delta.value_size
        update = delta.key_size + delta.value_size + _FADE_WORDS
        words = (delta.key_size + 1) * delta.value_size + _DEFERRED_UPDATES * update
        record = 4 * words + (delta.conv_width - 1) * inputs * itemsize
        log = MAX_DRAFT_TOKENS * (inputs + _LOGGED_GATES) * itemsize
        sizes = (size + -size % _RECORD_ALIGNMENT_BYTES for size in (record, log))
        state = RecurrentState(len(shard.value_heads), *sizes)
        specs = [state if layer in delta.layers else kv for layer, kv in enumerate(specs)]
    return specs + (cache_specs(spec.mtp, shard, itemsize, fp8=fp8) if spec.mtp else [])


@dataclass(frozen=True)
class CacheLayout:
    """One rank's cache blocks. A block holds every layer's KV for some tokens, or else records.

    So KV, live states and snapshots of states all draw on one pool.
    """

    specs: Sequence[CacheSpec]
    block_tokens: int

    @property
    def record_bytes(self) -> int:
        return max((s.record_bytes for s in self.specs if isinstance(s, RecurrentState)), default=0)

    @property
    def log_bytes(self) -> int:
        return max((s.log_bytes for s in self.specs if isinstance(s, RecurrentState)), default=0)

    @property
    def block_bytes(self) -> int:
        token_bytes = sum(s.token_bytes for s in self.specs if isinstance(s, PagedKv))
        return max(self.block_tokens * token_bytes, self.record_bytes, self.log_bytes)

    @property
    def state_blocks(self) -> int:
        """The blocks that one state takes."""
        return self._blocks_of(self.record_bytes)

    @property
    def log_blocks(self) -> int:
        """The blocks that one draft log takes."""
        return self._blocks_of(self.log_bytes)

    def _blocks_of(self, record_bytes: int) -> int:
        records = sum(s.records for s in self.specs if isinstance(s, RecurrentState))
        return records and -(-records // (self.block_bytes // record_bytes))
