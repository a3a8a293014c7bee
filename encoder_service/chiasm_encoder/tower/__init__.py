"""The vision towers: one for tiles of a fixed size, and one for native resolution."""

from chiasm.device.weights import Weights
from chiasm.models import VisionSpec
from chiasm_encoder.tower.base import Encoded, Steps, VisionTower
from chiasm_encoder.tower.native import NativeTower
from chiasm_encoder.tower.tiled import TiledTower
from chiasm_kernels import Kernels

__all__ = ["Encoded", "Steps", "VisionTower", "load_tower"]


def load_tower(spec: VisionSpec, columns: int, weights: Weights, kernels: Kernels) -> VisionTower:
    """`columns` is the decoder's hidden size."""
    kind = NativeTower if spec.tile_px is None else TiledTower
    return kind(spec, columns, weights, kernels)


Tower = load_tower
