"""Gated DeltaNet. `recurrent.py` describes the state and the tables."""

from torch import Tensor

from chiasm_kernels.recurrent import DeltaNetWeights, StateCache, StateMetadata
from chiasm_kernels.triton_ops.delta_net.decode import decode
from chiasm_kernels.triton_ops.delta_net.prefill import prefill


def deltanet(
    qkvz: Tensor,
    gates: Tensor,
    weights: DeltaNetWeights,
    cache: StateCache,
    metadata: StateMetadata,
) -> Tensor:
    out = qkvz.new_empty(len(qkvz), weights.value_heads * weights.value_size)
    if len(metadata.decodes):
        decode(out, qkvz, gates, weights, cache, metadata)
    if len(metadata.chunks):
        prefill(out, qkvz, gates, weights, cache, metadata)
    return out
