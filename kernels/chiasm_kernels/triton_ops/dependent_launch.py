"""Programmatic dependent launch: on Hopper and later, a kernel starts while the last one ends.

A step at batch 1 is hundreds of kernels of a few microseconds, so the gaps between them count.
"""

import torch
import triton
import triton.language as tl

from chiasm_kernels import gpus


def pdl_arguments(device: torch.device) -> dict[str, bool]:
    """The launch arguments of a kernel that calls `await_inputs`."""
    if gpus.capability(device) >= (9, 0):
        return {"PDL": True, "launch_pdl": True}
    return {"PDL": False}


@triton.jit
def await_inputs(PDL: tl.constexpr):
    """Every program must call this before it writes, returns, or reads a kernel's result."""
    if PDL:
        tl.extra.cuda.gdc_launch_dependents()
        tl.extra.cuda.gdc_wait()
