"""Which slice of the decoder each rank holds, for any number of ranks up to the query heads."""

import itertools
from dataclasses import dataclass

from chiasm.errors import FatalError
from chiasm.models import DecoderSpec

# Matrix products run fastest on multiples of this.
_ALIGNMENT = 128


@dataclass(frozen=True)
class Shard:
    heads: range
    kv_heads: range
    mlp: range
    vocab: range

    def parameters(self, spec: DecoderSpec) -> int:
        """Without the norms and biases."""
        attention = 2 * (len(self.heads) + len(self.kv_heads)) * spec.head_size
        return spec.hidden * (spec.layers * (attention + 3 * len(self.mlp)) + 2 * len(self.vocab))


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


def _split(total: int, parts: int, unit: int = 1) -> list[range]:
    """Nearly equal ranges, the larger first, that start on multiples of `unit` if none is empty."""
    if total < parts * unit:
        unit = 1
    size, larger = divmod(-(-total // unit), parts)
    bounds = [min(total, unit * (part * size + min(part, larger))) for part in range(parts + 1)]
    return [range(start, stop) for start, stop in itertools.pairwise(bounds)]
