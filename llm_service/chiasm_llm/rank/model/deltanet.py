"""The Gated DeltaNet mixer, which keeps a state of fixed size in place of keys and values."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from chiasm_kernels import Kernels, Linear, make_linear
from chiasm_kernels.recurrent import DeltaNetWeights
from chiasm_llm.rank.cache import Cache
from chiasm_llm.rank.inputs import Inputs
from chiasm_llm.rank.model.reader import LayerReader, Rows, scaled

# Matrix products are fast only for outputs of a multiple of this.
_OUTPUT_ALIGNMENT = 16


@dataclass(frozen=True)
class DeltaNet:
    """One layer's Gated DeltaNet, over this rank's heads."""

    kernels: Kernels
    layer: int
    # Gives the `qkvz` and `gates` of the kernel.
    project: Callable[[Tensor], tuple[Tensor, ...]]
    weights: DeltaNetWeights
    out: Linear

    def mix(self, x: Tensor, inputs: Inputs, cache: Cache) -> Tensor:
        state = cache.states[self.layer]
        return self.kernels.deltanet(*self.project(x), self.weights, state, inputs.states)


def read_deltanet(read: LayerReader) -> DeltaNet:
    spec, heads = read.spec.deltanet, read.shard.value_heads
    assert spec
    all_keys, values = spec.key_heads * spec.key_size, scaled(heads, spec.value_size)
    channels = [scaled(read.shard.key_heads, spec.key_size, start) for start in (0, all_keys)]
    channels.append(scaled(heads, spec.value_size, 2 * all_keys))
    conv = torch.cat([read.tensor("delta_conv", part) for part in channels])
    weights = DeltaNetWeights(
        key_heads=len(read.shard.key_heads),
        key_size=spec.key_size,
        conv=conv[:, 0].T.contiguous(),
        rates=-read.tensor("delta_log_rates", heads, dtype=torch.float32).exp(),
        dt_bias=read.tensor("delta_dt_bias", heads, dtype=torch.float32),
        norm=read.tensor("delta_norm"),
        eps=read.spec.norm_eps,
    )
    parts = [*(Rows("delta_qkv", part) for part in channels), Rows("delta_z", values)]
    out = read.output_linear("delta_out", values)
    return DeltaNet(read.kernels, read.layer, _projection(read, parts), weights, out)


def _projection(read: LayerReader, parts: list[Rows]) -> Callable[[Tensor], tuple[Tensor, ...]]:
    """The small gates are never quantised. Beside an unquantised matrix, they join its product."""
    hidden = range(read.spec.hidden)
    gate_parts = [Rows(role, read.shard.value_heads) for role in ("delta_b", "delta_a")]
    qkvz = read.matrix(parts, hidden)
    gates = torch.cat([read.tensor(part.role, part.rows) for part in gate_parts])
    gates = F.pad(gates, (0, 0, 0, -len(gates) % _OUTPUT_ALIGNMENT))
    if isinstance(qkvz, Tensor):
        lora, width = read.lora(parts + gate_parts, hidden), len(qkvz)
        both = make_linear(read.kernels, torch.cat([qkvz, gates]), lora=lora)
        return lambda x: both(x).tensor_split([width], 1)
    large = make_linear(read.kernels, qkvz, lora=read.lora(parts, hidden))
    small = make_linear(read.kernels, gates, lora=read.lora(gate_parts, hidden))
    return lambda x: (large(x), small(x))
