"""The invariant forms for a CPU, made of reference ops.

PyTorch computes the last few elements of a tensor, and of each thread's share, by other code than
the rest. So operations go row by row, but for products, which would be too slow.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from chiasm_kernels import cpu_ops, reference
from chiasm_kernels.invariant.products import Product
from chiasm_kernels.probes import Operation
from chiasm_kernels.quantized import Weight

# For each operation, the arguments that have a row for each token.
_ROW_ARGUMENTS = {
    "add_lora": (0, 1, 3),
    "add_norm": (0, 1),
    "experts": (0, 1, 3, 4),
    "logsumexp": (0,),
    "rope_and_store": (0, 1, 2),
    "sigmoid_mul": (0, 1),
}
_PRODUCT_ROWS = 16


def forms(name: str) -> list[Operation]:
    """The operation's invariant forms, the fastest first."""
    operation: Operation = getattr(cpu_ops if name == "deltanet" else reference, name)
    if name in _ROW_ARGUMENTS:
        return [partial(_row_by_row, operation, _ROW_ARGUMENTS[name])]
    if name == "gated_linear":
        operation = partial(_gating, reference.linear, gated=True)
    elif name == "quantized_linear":
        operation = partial(_gating, operation)
    elif name not in ("linear", "logits"):
        return [operation]  # it takes one token, or one block of a prompt, at a time
    return [Product(operation, [rows]) for rows in (_PRODUCT_ROWS, 1)]


def _row_by_row(
    operation: Operation, by_row: tuple[int, ...], *arguments: Any, **settings: Any
) -> Tensor:
    def of_row(row: int) -> list[Any]:
        return [
            x[row : row + 1] if place in by_row and x is not None and len(x) > 1 else x
            for place, x in enumerate(arguments)
        ]

    return torch.cat([operation(*of_row(row), **settings) for row in range(len(arguments[0]))])


def _gating(
    product: Callable[..., Tensor],
    x: Tensor,
    weight: Weight,
    bias: Tensor | None = None,
    *,
    gated: bool = False,
) -> Tensor:
    out = product(x, weight, bias)
    return _row_by_row(reference.silu_mul, (0,), out) if gated else out
