"""The invariant forms for a GPU.

Tensor cores add up a product's terms in order, whatever the size of their blocks, unless the terms
are split among programs. So a product is first tried with the usual kernels, forbidden to split,
and else goes to the slower `matmul`, which never does. Most other kernels give each row a program
of its own.
"""

import os
from functools import partial

import torch

from chiasm_kernels import triton_ops
from chiasm_kernels.invariant.products import Product
from chiasm_kernels.probes import Operation
from chiasm_kernels.triton_ops.matmul import matmul

# The sizes of the steps' CUDA graphs, which therefore need no padding. One row is not among them:
# it would go to a kernel without tensor cores.
_SIZES = [2, 4, 8, 16, 24, *range(32, 256, 16), *range(256, 512, 64), *range(512, 4097, 128)]


def forbid_split_sums() -> None:
    """For this whole process. Call it before its first product, when cuBLAS reads the variable."""
    # In KiB. Partial sums would need this workspace, and FP8 products have no other switch.
    os.environ["CUBLASLT_WORKSPACE_SIZE"] = "1"
    torch.backends.cuda.preferred_blas_library("cublaslt")
    torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = (False, False)
    torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = (False, False)


def forms(name: str) -> list[Operation]:
    """The operation's invariant forms, the fastest first."""
    kernel: Operation = getattr(triton_ops, name)
    if name in ("add_lora", "decode_attention", "experts"):
        return [partial(kernel, invariant=True)]
    unsplit, in_order = partial(kernel, invariant=True), partial(matmul, invariant=True)
    products: dict[str, list[Operation]] = {
        "linear": [unsplit, in_order],
        "gated_linear": [unsplit, partial(in_order, gated=True)],
        "logits": [unsplit, partial(in_order, dtype=torch.float32)],
        "w8a8_linear": [kernel, unsplit],
        "quantized_linear": [in_order],
    }
    return [Product(form, _SIZES) for form in products[name]] if name in products else [kernel]
