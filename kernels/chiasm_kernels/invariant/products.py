"""A library's matrix products, held to a few batch sizes so that every one can be checked.

No library promises that a row's result is independent of the batch's size, or of its place there.
"""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from chiasm_kernels.probes import Operation
from chiasm_kernels.quantized import Weight

# A larger batch goes in parts, so that the check of an output head needs little memory.
_MOST_RESULTS = 1 << 28
# Another order of summation changes about one in 10,000 results that are rounded to 16 bits.
_COMPARED_RESULTS = 1 << 18


@dataclass(frozen=True)
class Product:
    """An operation on (x, weight) that is only ever given one of these numbers of rows."""

    operation: Operation
    sizes: Sequence[int]

    def __call__(self, x: Tensor, weight: Weight, *more: Any, **settings: Any) -> Tensor:
        sizes, results = self._sizes(weight), []
        for part in x.split(sizes[-1]):
            padding = sizes[bisect_left(sizes, len(part))] - len(part)
            # A copy is also aligned, which a CPU's libraries look at.
            padded = F.pad(part, (0, 0, 0, padding)) if padding or not x.is_cuda else part
            results.append(self.operation(padded, weight, *more, **settings)[: len(part)])
        return torch.cat(results) if len(results) > 1 else results[0]

    def is_invariant(self, inputs: Callable[[int], Tensor], weight: Weight, **more: Any) -> bool:
        """Whether every size gives the same rows the same results, in other places."""
        sizes = self._sizes(weight)
        x = inputs(max(sizes[-1], 64) + 1)
        expected = self(x, weight, **more)
        for size in sizes:
            rows = min(len(x), max(size, _COMPARED_RESULTS // expected.shape[1]) + 1)
            for start in range(1, rows - size + 1, size):
                actual = self(x[start : start + size].clone(), weight, **more)
                if not same_bits(actual, expected[start : start + size]):
                    return False
        return True

    def _sizes(self, weight: Weight) -> Sequence[int]:
        return self.sizes[: max(1, bisect_left(self.sizes, _MOST_RESULTS // weight.shape[0]))]


def same_bits(a: Tensor, b: Tensor) -> bool:
    """NaN equals itself here, since weights that give it are another check's to report."""
    return torch.equal(*(x.contiguous().view(torch.uint8) for x in (a, b)))
