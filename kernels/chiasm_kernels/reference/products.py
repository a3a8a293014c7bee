"""Linear layers. In a quantised one, `gated` makes it a `gated_linear`."""

import torch
import torch.nn.functional as F
from torch import Tensor

from chiasm_kernels.quantized import Fp8Weight, Int4Weight
from chiasm_kernels.reference.pointwise import silu_mul


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return F.linear(x, weight, bias)


def activate(x: Tensor, activation: str) -> Tensor:
    if activation == "swiglu":
        return silu_mul(x)
    if activation == "quick_gelu":
        return x * torch.sigmoid(1.702 * x)
    return F.gelu(x, approximate={"gelu": "none", "gelu_tanh": "tanh"}[activation])


def activated_linear(x: Tensor, weight: Tensor, bias: Tensor | None, activation: str) -> Tensor:
    return activate(F.linear(x, weight, bias), activation)


def gated_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`weight` holds the gate's rows, then the up projection's."""
    return silu_mul(F.linear(x, weight, bias))


def logits(x: Tensor, weight: Tensor) -> Tensor:
    """A linear layer with an fp32 result."""
    return F.linear(x, weight).float()


def quantized_linear(
    x: Tensor, weight: Fp8Weight | Int4Weight, bias: Tensor | None = None, *, gated: bool = False
) -> Tensor:
    """Only the weights are quantised (W8A16 or W4A16)."""
    out = F.linear(x, weight.dequantize()[:, : x.shape[1]].to(x.dtype), bias)
    return silu_mul(out) if gated else out


def w8a8_linear(
    x: Tensor,
    weight: Fp8Weight,
    bias: Tensor | None = None,
    *,
    gated: bool = False,
    input_activation: str | None = None,
) -> Tensor:
    """The input is rounded to FP8 too, with scales as fine as the weight's.

    `activate` is applied to `x` first, if there is an `input_activation`.
    """
    x = activate(x, input_activation) if input_activation else x
    rounded = Fp8Weight.quantize(x, grouped=weight.grouped).dequantize()
    out = F.linear(rounded, weight.dequantize(), None if bias is None else bias.float())
    return silu_mul(out.to(x.dtype)) if gated else out.to(x.dtype)
