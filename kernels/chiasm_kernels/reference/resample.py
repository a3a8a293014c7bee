"""Pillow's antialiased resize."""

import torch
from torch import Tensor

FILTER_SUPPORT = {"bilinear": 1.0, "bicubic": 2.0, "lanczos": 3.0}
# Pillow's weights are fixed-point numbers with this for 1, which decides how ties round.
RESIZE_ONE = 1 << 22


def resize(image: Tensor, width: int, height: int, filter: str) -> Tensor:
    """Resizes uint8 [height, width, 3] as Pillow does: across, then down, rounding each time."""
    for axis, size in ((1, width), (0, height)):
        if image.shape[axis] != size:
            weights = _resize_weights(image.shape[axis], size, filter, image.device)
            resized = torch.tensordot(weights, image.double(), ([1], [axis])).movedim(0, axis)
            image = (resized + 0.5).clamp_(0, 255).to(torch.uint8).contiguous()
    return image


def _resize_weights(old: int, new: int, filter: str, device: torch.device) -> Tensor:
    centers = (torch.arange(new, device=device, dtype=torch.float64) + 0.5) * (old / new)
    x = (torch.arange(old, device=device) + 0.5 - centers[:, None]).abs() / max(1, old / new)
    if filter == "bilinear":
        weights = 1 - x
    elif filter == "bicubic":
        weights = torch.where(x < 1, (1.5 * x - 2.5) * x * x + 1, ((2.5 - 0.5 * x) * x - 4) * x + 2)
    else:
        weights = torch.sinc(x) * torch.sinc(x / 3)
    weights *= x < FILTER_SUPPORT[filter]
    return (weights / weights.sum(1, keepdim=True) * RESIZE_ONE + 0.5).floor_() / RESIZE_ONE
