"""How the LoRA adapters of one linear layer lie in memory, and which of them each row gets."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

# The outputs that one program of the expand kernel computes.
TILE_OUTPUTS = 128
# Loads are fastest where this many 16-bit values are known to be aligned.
_VECTOR = 8

Runs = tuple[tuple[int, int, int], ...]


@dataclass(frozen=True)
class LoraWeights:
    """Every adapter's factors for a layer that joins several matrices, its parts."""

    # [adapters, parts × rank, inputs]. The rank is a multiple of 16.
    a: Tensor
    # [adapters, rank, outputs], with the adapter's scale in it.
    b: Tensor
    # (first output, end of outputs, part), for the outputs that have an update.
    runs: Runs
    # Whether the outputs are a gate's and then an up projection's, which SwiGLU joins.
    gated: bool
    # int32 [tiles, 3]: the runs cut to TILE_OUTPUTS, with outputs counted in units of `alignment`.
    # If gated, they cover the whole gate, and the last part is the up projection's.
    tiles: Tensor
    alignment: int

    @classmethod
    def of(cls, a: Tensor, b: Tensor, runs: Runs, *, gated: bool = False) -> "LoraWeights":
        covered = ((0, b.shape[2] // 2, 0),) if gated else runs
        unit = math.gcd(_VECTOR, *(bound for run in covered for bound in run[:2]))
        tiles = [
            (first // unit, stop // unit, part)
            for start, stop, part in covered
            for first in range(start, stop, TILE_OUTPUTS)
        ]
        return cls(a, b, runs, gated, torch.tensor(tiles, dtype=torch.int32, device=a.device), unit)

    @property
    def rank(self) -> int:
        return self.b.shape[1]


@dataclass(eq=False)
class AdapterSelection:
    """The adapter of each row in the batch at hand. A model's layers all share one.

    `ids` is int32 on the device, with one entry for each row or a single one for all. 0 is the base
    model, and n the adapter at index n - 1. A CUDA graph reads the one that it was captured with.
    Kernels read it early, so it must come from a copy, or be followed by an ordinary kernel.
    """

    ids: Tensor

    def bind(self, stacked: tuple[Tensor, Tensor, Runs] | None) -> "Lora | None":
        """Makes the `lora` argument of `make_linear` from a layer's `a`, `b` and `runs`."""
        return None if stacked is None else Lora(*stacked, self)


class Lora(NamedTuple):
    """One layer's adapters, as in `LoraWeights`, and what chooses among them."""

    a: Tensor
    b: Tensor
    runs: Runs
    selection: AdapterSelection
