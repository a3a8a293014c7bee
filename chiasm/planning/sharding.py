"""Which slice of the decoder each rank holds, for any number of ranks up to the query heads."""

import itertools
from dataclasses import dataclass, replace

from chiasm.core.errors import FatalError
from chiasm.models import DecoderSpec

# Matrix products run fastest on multiples of this, and it is the size of an AWQ group.
_ALIGNMENT = 128


@dataclass(frozen=True)
class Shard:
    heads: range
    kv_heads: range
    mlp: range
    vocab: range


def split_decoder(spec: DecoderSpec, ranks: int) -> list[Shard]:
    """Ranks take whole KV groups. With more ranks than groups, several share a copy of one."""
    if ranks > spec.heads:
        raise FatalError(f"--tp {ranks} is more than the model's {spec.heads} attention heads.")
    group = spec.heads // spec.kv_heads
    if ranks <= spec.kv_heads:
        attention = [
            (range(kv.start * group, kv.stop * group), kv) for kv in _split(spec.kv_heads, ranks)
        ]
    else:
        attention = [
            (range(kv * group + heads.start, kv * group + heads.stop), range(kv, kv + 1))
            for kv, sharers in enumerate(_split(ranks, spec.kv_heads))
            for heads in _split(group, len(sharers))
        ]
    mlp, vocab = _split(spec.mlp, ranks, _ALIGNMENT), _split(spec.vocab, ranks, _ALIGNMENT)
    return [Shard(*attention[rank], mlp[rank], vocab[rank]) for rank in range(ranks)]


def shift_mlp(shards: list[Shard], source: int, target: int) -> list[Shard]:
    """Moves one aligned unit of the MLP between two ranks, unless that leaves `source` none."""
    widths = [len(shard.mlp) for shard in shards]
    if widths[source] > _ALIGNMENT:
        widths[source] -= _ALIGNMENT
        widths[target] += _ALIGNMENT
    bounds = itertools.pairwise(itertools.accumulate(widths, initial=0))
    return [replace(shard, mlp=range(*mlp)) for shard, mlp in zip(shards, bounds, strict=True)]


def _split(total: int, parts: int, unit: int = 1) -> list[range]:
    """Nearly equal ranges, the larger first, that start on multiples of `unit` if none is empty."""
    if total < parts * unit:
        unit = 1
    size, larger = divmod(-(-total // unit), parts)
    bounds = [min(total, unit * (part * size + min(part, larger))) for part in range(parts + 1)]
    return [range(start, stop) for start, stop in itertools.pairwise(bounds)]
