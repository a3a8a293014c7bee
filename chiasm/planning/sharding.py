"""Which slice of the decoder each rank holds, for any number of ranks up to the query heads."""

import itertools
from dataclasses import dataclass, replace

from chiasm.core.errors import FatalError
from chiasm.models import DecoderSpec

# Matrix products run fastest on multiples of this, and it is the size of a quantised group.
_ALIGNMENT = 128


@dataclass(frozen=True)
class Shard:
    """One rank's slice of the decoder."""

    heads: range
    kv_heads: range
    mlp: range
    vocab: range
    # Of DeltaNet.
    value_heads: range = range(0)
    key_heads: range = range(0)
    # Ranks hold whole experts, so no quantised block is ever cut, and the usual sum joins them.
    experts: range = range(0)


def split_decoder(spec: DecoderSpec, ranks: int) -> list[Shard]:
    delta, none = spec.deltanet, [range(0)] * ranks
    attention = _split_heads(spec.heads, spec.kv_heads, ranks, "attention heads")
    recurrent = list(zip(none, none, strict=True))
    if delta:
        recurrent = _split_heads(delta.value_heads, delta.key_heads, ranks, "DeltaNet heads")
    if spec.experts and ranks > spec.experts.count:
        raise FatalError(f"--tp {ranks} is more than the model's {spec.experts.count} experts.")
    experts = _split(spec.experts.count, ranks) if spec.experts else none
    mlp, vocab = _split(spec.mlp, ranks, _ALIGNMENT), _split(spec.vocab, ranks, _ALIGNMENT)
    return [
        Shard(*attention[rank], mlp[rank], vocab[rank], *recurrent[rank], experts[rank])
        for rank in range(ranks)
    ]


def _split_heads(heads: int, groups: int, ranks: int, what: str) -> list[tuple[range, range]]:
    """Ranks take whole groups of heads. With more ranks than groups, several share one."""
    if ranks > heads:
        raise FatalError(f"--tp {ranks} is more than the model's {heads} {what}.")
    size = heads // groups
    if ranks <= groups:
        return [(range(own.start * size, own.stop * size), own) for own in _split(groups, ranks)]
    return [
        (range(group * size + own.start, group * size + own.stop), range(group, group + 1))
        for group, sharers in enumerate(_split(ranks, groups))
        for own in _split(size, len(sharers))
    ]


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
