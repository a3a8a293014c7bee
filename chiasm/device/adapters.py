"""Reads LoRA adapters' tensors, and stacks them for one linear layer at a time."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from chiasm.device.tensor_files import map_tensors
from chiasm.models import ModelSpec
from chiasm.models.adapters import Adapters
from chiasm.models.shapes import decoder_shapes, stored_shapes

# Ranks are padded to a multiple of this, which is the least depth of a tensor core's product.
_RANK_MULTIPLE = 16


class StackedAdapters(NamedTuple):
    """Every adapter's update to a layer that joins several matrices, with zeros where it has none.

    Each matrix that any adapter changes is a part, with `rank` rows of `a`.
    """

    # [adapters, parts × rank, inputs]
    a: Tensor
    # [adapters, rank, outputs], transposed and scaled.
    b: Tensor
    # (first output, end of outputs, part), for the outputs that have an update.
    runs: tuple[tuple[int, int, int], ...]


class AdapterWeights:
    """All adapters' tensors. One that does not fit the model is refused at once."""

    def __init__(
        self, adapters: Adapters, spec: ModelSpec, device: torch.device, dtype: torch.dtype
    ) -> None:
        self._adapters, self._device, self._dtype = adapters, device, dtype
        self._tensors = [map_tensors(adapter.weight_file, adapter.files) for adapter in adapters]
        self._updates = [
            adapter.updates(spec, {name: tuple(tensor.shape) for name, tensor in tensors.items()})
            for adapter, tensors in zip(adapters, self._tensors, strict=True)
        ]
        self._shapes = stored_shapes(spec) if adapters else {}
        self._in_decoder = decoder_shapes(spec.decoder).keys() if adapters else set()

    def adapts_tower(self, number: int) -> bool:
        """Whether this adapter changes a picture's features. 0 is the base model."""
        return number > 0 and not self._updates[number - 1].keys() <= self._in_decoder

    def size_bytes(self, *, tower: bool) -> int:
        """About what the tower's or the decoder's stacks take, if one device holds them whole."""
        names = {name for updates in self._updates for name in updates}
        own = [name for name in names if (name not in self._in_decoder) == tower]
        values = sum(self._rank([name]) * sum(self._shapes[name]) for name in own)
        return len(self._adapters) * values * self._dtype.itemsize

    def stack(
        self, outputs: Sequence[tuple[str, range] | int], inputs: range
    ) -> StackedAdapters | None:
        """None if no adapter changes the layer.

        Its `outputs` are rows of named matrices, or a number of rows of padding. `inputs` past the
        matrices' last are padding too.
        """
        named = dict.fromkeys(piece[0] for piece in outputs if not isinstance(piece, int))
        parts = [name for name in named if any(name in updates for updates in self._updates)]
        if not parts:
            return None
        placed, width = [], 0
        for piece in outputs:
            if not isinstance(piece, int) and piece[0] in parts:
                placed.append((width, piece[1], parts.index(piece[0])))
            width += piece if isinstance(piece, int) else len(piece[1])
        rank, count = self._rank(parts), len(self._adapters)
        a = torch.zeros(
            count, len(parts), rank, len(inputs), dtype=self._dtype, device=self._device
        )
        b = a.new_zeros(count, rank, width)
        for index, (tensors, updates) in enumerate(zip(self._tensors, self._updates, strict=True)):
            for part, name in enumerate(parts):
                if update := updates.get(name):
                    own_a = tensors[update.a][:, inputs.start : inputs.stop].to(self._device)
                    a[index, part, : update.rank, : own_a.shape[1]] = own_a
                    own_b = tensors[update.b].to(self._device).T.float() * update.scale
                    for start, rows, _ in (place for place in placed if place[2] == part):
                        target = b[index, : update.rank, start : start + len(rows)]
                        target.copy_(own_b[:, rows.start : rows.stop])
        # Kernels multiply other adapters' factors by zero, so a NaN would reach every request.
        finite = (a.isfinite().flatten(1).all(1) & b.isfinite().flatten(1).all(1)).tolist()
        if not all(finite):
            problem = f"holds NaN or infinity, in {self._dtype}, for {' or '.join(parts)}."
            raise self._adapters[finite.index(False)].refusal(problem)
        return StackedAdapters(a.flatten(1, 2), b, _runs(placed))

    def _rank(self, names: list[str]) -> int:
        rank = max(
            updates[name].rank for updates in self._updates for name in names if name in updates
        )
        return rank + -rank % _RANK_MULTIPLE


def _runs(placed: list[tuple[int, range, int]]) -> tuple[tuple[int, int, int], ...]:
    """Joins neighbouring outputs of one part."""
    runs: list[tuple[int, int, int]] = []
    for start, rows, part in placed:
        first = runs.pop()[0] if runs and runs[-1][1:] == (start, part) else start
        runs.append((first, start + len(rows), part))
    return tuple(runs)
