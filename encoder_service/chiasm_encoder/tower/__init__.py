"""The vision towers: one for tiles of a fixed size, and one for native resolution."""

import torch

from chiasm.device.adapters import AdapterWeights
from chiasm.device.weights import Weights
from chiasm.models import VisionSpec
from chiasm_encoder.tower.base import Encoded, Steps, VisionTower
from chiasm_encoder.tower.layers import TowerReader
from chiasm_encoder.tower.native import NativeTower
from chiasm_encoder.tower.tiled import TiledTower
from chiasm_kernels import AdapterSelection, Kernels

__all__ = ["Encoded", "Steps", "VisionTower", "load_tower"]


def load_tower(
    spec: VisionSpec,
    columns: int,
    weights: Weights,
    kernels: Kernels,
    adapters: AdapterWeights | None = None,
    *,
    fp8: bool = False,
) -> VisionTower:
    """`columns` is the decoder's hidden size."""
    kind = NativeTower if spec.tile_px is None else TiledTower
    selection = AdapterSelection(torch.zeros(1, dtype=torch.int32, device=weights.device))
    return kind(TowerReader(spec, weights, kernels, adapters, selection, fp8), columns)
