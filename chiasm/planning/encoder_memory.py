"""Estimates the GPU memory of an encoder."""

import math

from chiasm.models import ModelSpec
from chiasm.models.vision import vision_shapes

# A process's CUDA context, with its libraries.
PROCESS_BYTES = 1 << 30
# The largest batch.
_TILES = 8


def encoder_bytes(spec: ModelSpec, itemsize: int = 2) -> int:
    """An estimate of one encoder's peak, weights included. Zero for a text-only model."""
    if (vision := spec.vision) is None:
        return 0
    parameters = sum(map(math.prod, vision_shapes(vision, spec.decoder.hidden).values()))
    tokens = _TILES * (vision.tile_px // vision.patch_px) ** 2
    activations = tokens * (2 * vision.mlp * itemsize + vision.hidden * (8 + 6 * itemsize))
    return parameters * itemsize + 2 * activations + PROCESS_BYTES
