"""The running softmax of the attention kernels, in base 2.

Weights are relative to a peak, which usually follows the highest score so far. That takes a maximum
and a rescaling for each block of keys, and holds up the tensor cores. In a dtype with float32's
range any peak will do that is no higher and not far lower. So a kernel may keep the peak of its
first block, and start again, following it, only if the weights have then grown too large.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from chiasm_kernels import gpus

# The largest sum of a row's weights under a kept peak. It leaves room for values of up to 2^47.
MOST_MASS = tl.constexpr(2.0**80)


def softmax_scale(head_size: int) -> float:
    return math.log2(math.e) / math.sqrt(head_size)


def may_keep_peak(q: Tensor) -> bool:
    return q.dtype != torch.float16 and gpus.has_tensor_cores(q.device)


@triton.jit
def weigh(scores, scale, mass, peak, FOLLOW: tl.constexpr):
    """A block's weights, the factor by which earlier sums fade, and the new mass and peak."""
    fade = 1.0
    if FOLLOW:
        new_peak = tl.maximum(peak, tl.max(scores, 1) * scale)
        fade = tl.exp2(peak - new_peak)
        mass, peak, fade = mass * fade, new_peak, fade[:, None]
    weights = tl.exp2(scores * scale - peak[:, None])
    return weights, fade, mass + tl.sum(weights, 1), peak


@triton.jit
def outgrown(mass):
    """Whether a kept peak was too low."""
    return tl.max(mass) > MOST_MASS
