"""The cache blocks on a rank's device, and each layer's view of them."""

import torch
from torch import Tensor

from chiasm.planning.cache import CacheLayout, PagedKv
from chiasm_kernels.recurrent import StateCache


class Cache:
    """One pool of blocks. The scheduler decides whether a block holds KV or a part of a state."""

    def __init__(self, layout: CacheLayout, blocks: int, like: Tensor) -> None:
        # Where layers are alike, each has a plane for its part of all blocks, in fewer pages.
        first = layout.specs[0]
        are_alike = isinstance(first, PagedKv) and all(spec == first for spec in layout.specs)
        planes = len(layout.specs) if are_alike else 1
        self.pool = like.new_empty(planes, blocks, layout.block_bytes // planes // like.itemsize)
        # By layer: keys and values, each [blocks, kv_heads, block tokens, head_size]; or its state.
        self.kv: dict[int, tuple[Tensor, ...]] = {}
        self.states: dict[int, StateCache] = {}
        start = records = 0
        for layer, spec in enumerate(layout.specs):
            plane = self.pool[layer % planes]
            if isinstance(spec, PagedKv):
                shape = torch.Size((2, spec.kv_heads, layout.block_tokens, spec.head_size))
                plane = plane.view(torch.float8_e4m3fn) if spec.itemsize == 1 else plane
                part = plane.narrow(1, 0 if are_alike else start, shape.numel())
                self.kv[layer] = part.unflatten(1, shape).unbind(1)
                start += shape.numel()
            else:
                self.states[layer] = StateCache.of(
                    plane, spec.record_bytes, records, spec.log_bytes
                )
                records += spec.records

    def copy_blocks(self, targets: list[int], sources: list[int]) -> None:
        """One by one: a step rarely has many, and indexing by a tensor is slow to launch."""
        blocks = [self.pool[:, source] for source in sources]
        if not set(targets).isdisjoint(sources):
            blocks = [block.clone() for block in blocks]
        for target, block in zip(targets, blocks, strict=True):
            self.pool[:, target].copy_(block)
