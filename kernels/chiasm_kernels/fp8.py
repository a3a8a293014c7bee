"""FP8 (E4M3) numbers, with one scale for each row."""

import torch
from torch import Tensor

FP8_MAX = torch.finfo(torch.float8_e4m3fn).max


def round_rows(x: Tensor) -> tuple[Tensor, Tensor]:
    """Returns FP8 values, and the fp32 scales that multiply their rows."""
    scales = x.abs().amax(1).float().clamp_(min=1e-12) * (1 / FP8_MAX)
    return (x * scales.reciprocal()[:, None]).to(torch.float8_e4m3fn), scales


def restore_rows(values: Tensor, scales: Tensor) -> Tensor:
    return values.float().mul_(scales[:, None])
