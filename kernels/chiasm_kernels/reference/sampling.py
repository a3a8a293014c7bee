"""Sampling by the Gumbel-max trick, with noise that depends only on a key and the token id."""

import torch
from torch import Tensor


def sample(logits: Tensor, settings: Tensor, keys: Tensor) -> Tensor:
    """Samples an int32 token for each row of fp32 `logits`; -1 for a row that is not finite.

    A row of `settings` is fp32 (temperature, top_k, top_p, min_p), and a row of `keys` two int32
    that fix its random numbers. The token is the one with the largest sum of scaled logit and
    Gumbel noise.
    """
    tokens = logits.argmax(-1).int()
    for row, (temperature, top_k, top_p, min_p) in enumerate(settings.tolist()):
        if temperature > 0:
            scaled = (logits[row] - logits[row].max()) / temperature
            keep = scaled.exp() >= min_p
            if top_k or top_p < 1:
                ranked = scaled.sort(descending=True).values
                if 0 < top_k < len(ranked):
                    ranked = ranked[ranked >= ranked[int(top_k) - 1]]
                if top_p < 1:
                    mass = ranked.double().exp().cumsum(0)
                    ranked = ranked[: int((mass < top_p * mass[-1:]).sum()) + 1]
                if len(ranked):  # NaN leaves none
                    keep &= scaled >= ranked[-1]
            noisy = scaled + _gumbel(keys[row], len(scaled))
            tokens[row] = noisy.masked_fill_(~keep, -torch.inf).argmax()
    return tokens.masked_fill_(~logits.isfinite().all(-1), -1)


def rule_out(logits: Tensor, rows: Tensor, masks: Tensor, term: float) -> None:
    """In each of the int32 `rows`, adds `term` to the logits whose bit in its mask is clear.

    A row of `masks` is int32 words, the lowest bit first.
    """
    shifts = torch.arange(8, dtype=torch.uint8, device=logits.device)
    banned = (~masks.view(torch.uint8)[..., None] >> shifts & 1).flatten(1)
    logits.index_add_(0, rows, banned[:, : logits.shape[1]].float(), alpha=term)


def _gumbel(key: Tensor, count: int) -> Tensor:
    low, high = key.long() & 0xFFFFFFFF
    bits = _mix(_mix(torch.arange(count, device=key.device) ^ low) ^ high)
    uniform = ((bits.float() + 0.5) * 2.0**-32).clamp_(max=1 - 2.0**-24)
    return -torch.log(-torch.log1p(-uniform))


def _mix(bits: Tensor) -> Tensor:
    """MurmurHash3's 32-bit finalizer."""
    bits = (bits ^ bits >> 16) * 0x85EBCA6B & 0xFFFFFFFF
    bits = (bits ^ bits >> 13) * 0xC2B2AE35 & 0xFFFFFFFF
    return bits ^ bits >> 16
