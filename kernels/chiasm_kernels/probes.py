"""Runs each operation on fixed random inputs, so that two implementations can be compared."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from chiasm_kernels.attention_metadata import BLOCK_TOKENS, AttentionMetadata, plan_attention
from chiasm_kernels.fp8 import round_rows
from chiasm_kernels.packing import GROUP, Packed

Operation = Callable[..., Tensor]


@dataclass(frozen=True)
class Probes:
    """Each method takes an implementation of its namesake, and returns everything that it wrote.

    A model's own sizes give the very kernels that will serve it.
    """

    device: torch.device
    dtype: torch.dtype
    hidden: int = 320
    mlp: int = 200
    heads: int = 6
    kv_heads: int = 2
    head_size: int = 64
    vocab: int = 1000
    resize_filter: str = "bicubic"

    def embed(self, operation: Operation) -> list[Tensor]:
        out = self._normal(0, 7, self.hidden).float()
        tokens, draws = self._ints(16, 47, 15, 48, -1, -2, 2**31 - 1), self._ints(20, -1)
        operation(out, tokens, draws, self._normal(1, 32, self.hidden), 16)
        return [out]

    def add_norm(self, operation: Operation) -> list[Tensor]:
        residual = self._normal(0, 3, self.hidden).float() + 0.5
        update, (weight, scale, bias) = self._normal(1, 3, self.hidden), self._vectors()
        return [
            operation(residual, update, weight, 1e-6),
            operation(residual, update, weight, 1e-6, scale=scale, bias=bias, center=True),
            residual,
        ]

    def silu_mul(self, operation: Operation) -> list[Tensor]:
        return [operation(3 * self._normal(0, 3, 2 * self.mlp))]

    def linear(self, operation: Operation) -> list[Tensor]:
        return [operation(*self._product(1, 33), self._normal(2, 33))]

    def activated_linear(self, operation: Operation) -> list[Tensor]:
        arguments = *self._product(5, 40), self._normal(2, 40)
        return [operation(*arguments, name) for name in ("gelu", "gelu_tanh", "quick_gelu")]

    def gated_linear(self, operation: Operation) -> list[Tensor]:
        sizes = [(1, 66), (3, 66), (100, 272), (520, 272)]
        if self.device.type == "cuda":
            sizes.append((1100, 4096))  # more tiles than the card runs at once
        return [operation(*self._product(*size)) for size in sizes]

    def fp8_linear(self, operation: Operation) -> list[Tensor]:
        results = []
        for tokens in (1, 3):
            x, weight = self._product(tokens, 64)
            rounded, bias = round_rows(weight), self._normal(2, 64)
            results += [operation(x, *rounded, bias), operation(x, *rounded, gated=True)]
            results.append(operation(torch.cat([x, x.flip(1)], 1), *rounded, gated_input=True))
        return results

    def packed_linear(self, operation: Operation) -> list[Tensor]:
        groups = -(-self.hidden // GROUP)
        levels, zeros = (
            (8 + 4 * self._normal(1, 66, width)).clamp(0, 15).int()
            for width in (groups * GROUP, groups)
        )
        weight = Packed.of(levels, zeros, self._normal(2, 66, groups) * self.hidden**-0.5 / 4)
        results = []
        for tokens in (1, 100, 300):
            x = self._normal(0, tokens, groups * GROUP)
            results += [operation(x, weight, self._normal(3, 66)), operation(x, weight, gated=True)]
        return results

    def logits(self, operation: Operation) -> list[Tensor]:
        return [operation(*self._product(rows, 33)) for rows in (1, 3)]

    def rope_and_store(self, operation: Operation) -> list[Tensor]:
        qkv = self._normal(0, 4, self.heads + 2 * self.kv_heads, self.head_size)
        keys, values = self._cache(1, 3), self._cache(2, 3)
        positions, slots = self._ints(0, 49, 7, 0), self._ints(130, 3, 64, -1)
        angles = self._normal(3, 50, self.head_size).float()
        return [operation(qkv, positions, slots, angles, keys, values), keys, values]

    def decode_attention(self, operation: Operation) -> list[Tensor]:
        spans = [(0, 1), (63, 1), (200, 1)]
        return self._attention(operation, spans) + self._attention(operation, spans + [(1, 1)] * 6)

    def prefill_attention(self, operation: Operation) -> list[Tensor]:
        return self._attention(operation, [(0, 5), (70, 150)])

    def tile_attention(self, operation: Operation) -> list[Tensor]:
        return [operation(*self._normal(0, 2, n, 3, 2, 64).unbind(2)) for n in (257, 193, 64)]

    def sample(self, operation: Operation) -> list[Tensor]:
        logits = (2 * self._normal(0, 6, self.vocab + 3).float())[:, : self.vocab]
        logits[5, -1] = torch.nan
        settings = [(0, 0, 1, 0), (1, 0, 1, 0), (2, 5, 1, 0), (0.7, 40, 0.8, 0), (3, 0, 1, 0.3)]
        settings_tensor = torch.tensor([*settings, settings[1]], device=self.device)
        return [operation(logits, settings_tensor, self._ints(*range(-6, 6)).view(6, 2))]

    def resize(self, operation: Operation) -> list[Tensor]:
        image = (128 + 60 * self._normal(0, 37, 90, 3)).clamp(0, 255).to(torch.uint8)
        return [operation(image, 28, 56, self.resize_filter)]

    def _attention(self, operation: Operation, spans: list[tuple[int, int]]) -> list[Tensor]:
        keys, values = self._cache(1, 4 * len(spans)), self._cache(2, 4 * len(spans))
        metadata = self._paging(spans, keys, values)
        tokens = sum(count for _, count in spans)
        q = self._normal(0, tokens, self.heads + 2 * self.kv_heads, self.head_size)[:, : self.heads]
        out = q.new_full(q.shape, torch.nan)
        operation(q, keys, values, metadata, out)
        return [out]

    def _paging(self, spans: list[tuple[int, int]], *caches: Tensor) -> AttentionMetadata:
        """Interleaves the sequences' blocks, and leaves NaN behind each one's last token."""
        sequences = []
        for index, (start, count) in enumerate(spans):
            blocks = list(range(index, len(caches[0]), len(spans)))[::-1]
            last, offset = divmod(start + count, BLOCK_TOKENS)
            for cache in caches:
                cache[blocks[last], :, offset:] = torch.nan
            sequences.append((start, count, blocks))
        return plan_attention(sequences, self.kv_heads).to(self.device)

    def _cache(self, seed: int, blocks: int) -> Tensor:
        return self._normal(seed, blocks, self.kv_heads, BLOCK_TOKENS, self.head_size)

    def _vectors(self) -> list[Tensor]:
        return [self._normal(seed, self.hidden) for seed in (2, 3, 4)]

    def _product(self, rows: int, outputs: int) -> tuple[Tensor, Tensor]:
        weight = self._normal(1, outputs, self.hidden) * self.hidden**-0.5
        return self._normal(0, rows, self.hidden), weight

    def _normal(self, seed: int, *shape: int) -> Tensor:
        values = torch.randn(shape, generator=torch.Generator().manual_seed(seed))
        return values.to(self.device, self.dtype)

    def _ints(self, *values: int) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self.device)


def disagreement(actual: list[Tensor], expected: list[Tensor], dtype: torch.dtype) -> str | None:
    """How two results differ, if by more than rounding in `dtype` explains."""
    for a, e in zip(actual, expected, strict=True):
        if a.shape != e.shape or a.dtype != e.dtype:
            return f"{a.dtype} {list(a.shape)} in place of {e.dtype} {list(e.shape)}"
        difference = a.double() - e.double()
        if a.is_floating_point():
            error = float(difference.norm() / e.double().norm())
            limit = max(2 * torch.finfo(dtype).eps, 1e-5)
        else:
            # A pixel that falls between two levels may round either way.
            error, limit = float(difference.abs().max()), int(a.dtype == torch.uint8)
        if not error <= limit:
            return f"an error of {error:.2g} where {limit:.2g} is allowed"
    return None
