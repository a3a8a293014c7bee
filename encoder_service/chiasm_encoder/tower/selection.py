"""Selects a tower's kernels. Each is checked in the variants that will serve."""

import torch
from torch import Tensor

from chiasm.models import VisionSpec
from chiasm_kernels import Kernels, Probes, select_kernels
from chiasm_kernels.probes import Operation, random_normal


def select_tower_kernels(spec: VisionSpec, device: torch.device, dtype: torch.dtype) -> Kernels:
    """Linear layers, norms and attention in fixed tiles are selected later, as the tower loads."""
    probes = Probes(
        device,
        dtype,
        hidden=spec.hidden,
        heads=spec.heads,
        head_size=spec.hidden // spec.heads,
        resize_filter=spec.resize_filter,
    )
    native = ["rotate_heads", "varlen_attention"] if spec.tile_px is None else []
    return select_kernels(["resize", *native], probes)


def select_norm(
    kernels: Kernels, width: int, *, biased: bool, center: bool, scaled: bool
) -> Operation:
    """`add_norm`, which is compiled for each of these settings, with an update and without."""

    def probe(operation: Operation, device: torch.device, dtype: torch.dtype) -> list[Tensor]:
        residual = random_normal(0, (3, width), device, dtype).float() + 0.5
        update = random_normal(1, (3, width), device, dtype)
        weight, bias, scale = (random_normal(seed, (width,), device, dtype) for seed in (2, 3, 4))
        settings = {"bias": bias if biased else None, "center": center}
        return [
            operation(residual, None, weight, 1e-6, **settings),
            operation(residual, update, weight, 1e-6, scale=scale if scaled else None, **settings),
            residual,
        ]

    return kernels.for_weights("add_norm", (width, biased, center, scaled), probe)


def select_tile_attention(kernels: Kernels, spec: VisionSpec, tokens: int) -> Operation:
    """`tile_attention`, which is compiled for a tile's tokens and heads, and for their strides."""

    def probe(operation: Operation, device: torch.device, dtype: torch.dtype) -> list[Tensor]:
        shape = (2, tokens, 3, spec.heads, spec.hidden // spec.heads)
        q, k, v = random_normal(0, shape, device, dtype).unbind(2)
        if "q_norm" in spec.tensors:
            q, k = q.contiguous(), k.contiguous()
        return [operation(q, k, v)]

    return kernels.for_weights("tile_attention", tokens, probe)
