"""LoRA: each row gets the low-rank update of its own adapter."""

import torch.nn.functional as F
from torch import Tensor

from chiasm_kernels.lora import LoraWeights
from chiasm_kernels.reference.pointwise import silu_mul


def add_lora(x: Tensor, y: Tensor, weights: LoraWeights, ids: Tensor) -> Tensor:
    """Adds the updates for the inputs `x` to the base layer's outputs `y`, which it may overwrite.

    `ids` is as in `AdapterSelection`. With gated weights, `silu_mul` is applied to the sum.
    """
    for number in set(ids.tolist()) - {0}:
        rows = (ids.expand(len(x)) == number).nonzero()[:, 0]
        low = F.linear(x[rows], weights.a[number - 1]).unflatten(1, (-1, weights.rank)).float()
        b = weights.b[number - 1].float()
        for start, stop, part in weights.runs:
            y[rows, start:stop] = (y[rows, start:stop] + low[:, part] @ b[:, start:stop]).to(
                y.dtype
            )
    return silu_mul(y) if weights.gated else y
