"""Operations that pass over each row once."""

import torch
import torch.nn.functional as F
from torch import Tensor


def embed(out: Tensor, tokens: Tensor, sampled: Tensor, table: Tensor, first_id: int) -> None:
    """Fills fp32 `out` from a `table` of the ids from `first_id`, and with zeros for other ids.

    A negative token -1 - n stands for `sampled[n]`.
    """
    rows = torch.where(tokens < 0, sampled[(-1 - tokens).clamp_(min=0)], tokens) - first_id
    held = (rows >= 0) & (rows < len(table))
    out.copy_(table[rows * held]).masked_fill_(~held[:, None], 0)


def add_norm(
    residual: Tensor,
    update: Tensor | None,
    weight: Tensor,
    eps: float,
    *,
    scale: Tensor | None = None,
    bias: Tensor | None = None,
    center: bool = False,
    offset: float = 0.0,
) -> Tensor:
    """Adds `update * scale` to the fp32 `residual` [n, width] in place, and returns its norm.

    That is RMSNorm, or LayerNorm with `center`, in the dtype of `weight`. Its gain is
    `weight + offset`.
    """
    if update is not None:
        residual += update if scale is None else update.float() * scale
    width = residual.shape[-1:]
    normed = F.layer_norm(residual, width, eps=eps) if center else rms_norm(residual, eps)
    normed *= weight.float() + offset if offset else weight
    return (normed if bias is None else normed.add_(bias)).to(weight.dtype)


def rms_norm(x: Tensor, eps: float) -> Tensor:
    return x * x.square().mean(-1, keepdim=True).add_(eps).rsqrt_()


def silu_mul(gate_up: Tensor) -> Tensor:
    """[n, 2 * width] to [n, width]: SiLU of the first half, times the second."""
    gate, up = gate_up.float().chunk(2, dim=-1)
    return F.silu(gate).mul_(up).to(gate_up.dtype)


def sigmoid_mul(x: Tensor, gate: Tensor) -> Tensor:
    return (x.float() * gate.float().sigmoid()).to(x.dtype)


def logsumexp(logits: Tensor) -> Tensor:
    """[n, 1]: what turns each row of fp32 logits into log-probabilities when it is subtracted."""
    return logits.logsumexp(1, keepdim=True)
