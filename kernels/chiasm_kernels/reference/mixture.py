"""A mixture of experts."""

import torch
import torch.nn.functional as F
from torch import Tensor

from chiasm_kernels.experts import ExpertWeights
from chiasm_kernels.quantized import Weight, like, tensors_of
from chiasm_kernels.reference.pointwise import silu_mul


def experts(
    x: Tensor,
    logits: Tensor,
    weights: ExpertWeights,
    shared: Tensor | None = None,
    slots: Tensor | None = None,
) -> Tensor:
    """The weighted sum of each token's chosen experts, of those that this rank holds.

    fp32 `logits` has a column for each expert. The next one gates `shared`, which is added. A token
    whose slot is negative is padding, and goes to no expert.
    """
    shares, chosen = logits[:, : weights.total].softmax(-1).topk(weights.per_token)
    if weights.normalize:
        shares /= shares.sum(-1, keepdim=True)
    chosen -= weights.first
    if slots is not None:
        chosen[slots < 0] = -1
    out = torch.zeros_like(x, dtype=torch.float32)
    for expert in chosen.unique().tolist():
        if 0 <= expert < weights.held:
            rows, places = (chosen == expert).nonzero(as_tuple=True)
            hidden = silu_mul(_project(x[rows], weights.gate_up, expert))
            out[rows] += _project(hidden, weights.down, expert) * shares[rows, places, None]
    if shared is not None:
        out += logits[:, weights.total, None].sigmoid() * shared
    return out.to(x.dtype)


def _project(x: Tensor, weights: Weight, expert: int) -> Tensor:
    weight = like(weights, [tensor[expert] for tensor in tensors_of(weights)])
    if not isinstance(weight, Tensor):
        weight = weight.dequantize()[:, : x.shape[1]].to(x.dtype)
    return F.linear(x, weight)
