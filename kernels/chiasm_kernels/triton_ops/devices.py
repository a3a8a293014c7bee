"""Tells whether a card is the kind that some kernels are tuned for."""

import functools

import torch


@functools.cache
def hopper_multiprocessors(device: torch.device) -> int:
    """0 on any other device."""
    if device.type != "cuda":
        return 0
    card = torch.cuda.get_device_properties(device)
    return int(card.multi_processor_count) if card.major == 9 else 0
