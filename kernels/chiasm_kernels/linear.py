"""The one factory of linear layers, for the decoder and the vision towers, in any weight format."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from chiasm_kernels import reference
from chiasm_kernels.experts import ExpertWeights
from chiasm_kernels.lora import Lora, LoraWeights
from chiasm_kernels.probes import Operation, Probes
from chiasm_kernels.quantized import GROUP, Fp8Weight, Weight, tensors_of
from chiasm_kernels.selection import Kernels

Linear = Callable[[Tensor], Tensor]
# Takes the hidden state, the router's logits, the shared expert's result, and the tokens' slots.
Experts = Callable[[Tensor, Tensor, Tensor | None, Tensor | None], Tensor]

# Between them, these batches reach each way in which a kernel multiplies.
_PROBE_TOKENS = (1, 5, 16, 32, 64, 100, 520)
# A single token's product is bound by reading the weights, so its input is never rounded to FP8.
_ONE_TOKEN, _MANY_TOKENS = _PROBE_TOKENS[:1], _PROBE_TOKENS[1:]
_MOST_FINELY_SCALED_TOKENS = 256


def make_linear(
    kernels: Kernels,
    weight: Weight,
    bias: Tensor | None = None,
    *,
    gated: bool = False,
    activation: str | None = None,
    input_activation: str | None = None,
    lora: Lora | None = None,
) -> Linear:
    """With `gated`, `weight` is a gate's rows and then an up projection's, joined by SwiGLU.

    An `input_activation` is free where the input is rounded to FP8.
    """
    if input_activation:
        if not lora and _rounds_inputs(kernels, weight):
            return _w8a8(kernels, weight, bias=bias, input_activation=input_activation)
        plain = make_linear(kernels, weight, bias, lora=lora)
        return lambda x: plain(reference.activate(x, input_activation))
    if lora:
        adapted = with_lora(kernels, make_linear(kernels, weight, bias), lora, gated=gated)
        return (lambda x: reference.activate(adapted(x), activation)) if activation else adapted
    if isinstance(weight, Tensor):
        weight = kernels.prepack(weight)
        if activation:
            return _bind(kernels, "activated_linear", weight, bias=bias, activation=activation)
        return _bind(kernels, "gated_linear" if gated else "linear", weight, bias=bias)
    assert not activation
    if not _rounds_inputs(kernels, weight):
        return _bind(kernels, "quantized_linear", weight, bias=bias, gated=gated)
    large = _w8a8(kernels, weight, bias=bias, gated=gated)
    if kernels.invariant:
        return large
    small = _bind(kernels, "quantized_linear", weight, _ONE_TOKEN, bias=bias, gated=gated)
    return lambda x: small(x) if len(x) == 1 else large(x)


def with_lora(kernels: Kernels, base: Linear, lora: Lora | None, *, gated: bool = False) -> Linear:
    """Adds each row's adapter to a layer's result. With `gated`, SwiGLU follows."""
    if lora is None:
        return base
    weights, selection = LoraWeights.of(lora.a, lora.b, lora.runs, gated=gated), lora.selection

    def probe(operation: Operation, device: torch.device, dtype: torch.dtype) -> list[Tensor]:
        return Probes(device, dtype).run_lora(operation, weights, (1, 100, 520))

    variant = (lora.a.shape, lora.b.shape, lora.runs, gated)
    operation = kernels.for_weights("add_lora", variant, probe)
    return lambda x: operation(x, base(x), weights, selection.ids)


def make_gated_mlp(kernels: Kernels, gate_up: Weight, down: Weight) -> Linear:
    """The down projection of SiLU of the gate projection, times the up projection."""
    if not _rounds_inputs(kernels, gate_up, down):
        first, second = make_linear(kernels, gate_up, gated=True), make_linear(kernels, down)
        return lambda x: second(first(x))
    # cuBLAS cannot gate its result, so the pass that rounds it for the next product does.
    ungated = _w8a8(kernels, gate_up)
    gating = _w8a8(kernels, down, input_activation="swiglu")
    if kernels.invariant:
        return lambda x: gating(ungated(x))
    first = _bind(kernels, "quantized_linear", gate_up, _ONE_TOKEN, gated=True)
    second = _bind(kernels, "quantized_linear", down, _ONE_TOKEN)
    return lambda x: second(first(x)) if len(x) == 1 else gating(ungated(x))


def make_head(kernels: Kernels, weight: Tensor) -> Linear:
    """A layer with an fp32 result: the output head, or a router. `weight` stays readable."""
    return _bind(kernels, "logits", weight, _PROBE_TOKENS[:-1])


def make_experts(kernels: Kernels, weights: ExpertWeights, hidden: int, *, shared: bool) -> Experts:
    def probe(operation: Operation, device: torch.device, dtype: torch.dtype) -> list[Tensor]:
        # The kernel's blocks follow the tokens that each expert gets.
        batches = (1, *(n * weights.held // weights.per_token + 1 for n in (4, 8, 16, 32, 64)))
        return Probes(device, dtype, hidden).run_experts(operation, weights, batches, shared=shared)

    variant = tuple(
        tensor.shape for w in (weights.gate_up, weights.down) for tensor in tensors_of(w)
    )
    operation = kernels.for_weights("experts", variant, probe)
    return lambda x, logits, added, slots: operation(x, logits, weights, added, slots)


def _w8a8(kernels: Kernels, weight: Weight, **settings: Any) -> Linear:
    """A small batch gets a scale for each GROUP of its inputs, even if the weights have none.

    The kernels for that are up to 1.8 times as fast there on an H200.
    """
    assert isinstance(weight, Fp8Weight)
    whole = _bind(kernels, "w8a8_linear", weight, _MANY_TOKENS, **settings)
    if weight.grouped or weight.shape[1] % GROUP or kernels.invariant:
        return whole
    repeated = Fp8Weight(weight.values, weight.scales.repeat(1, weight.shape[1] // GROUP))
    fine = _bind(kernels, "w8a8_linear", repeated, _MANY_TOKENS, **settings)
    return lambda x: fine(x) if len(x) <= _MOST_FINELY_SCALED_TOKENS else whole(x)


def _rounds_inputs(kernels: Kernels, *weights: Weight) -> bool:
    """FP8 products need sizes that are multiples of 16."""
    return kernels.fp8_products and all(
        isinstance(weight, Fp8Weight) and not any(size % 16 for size in weight.shape)
        for weight in weights
    )


def _bind(
    kernels: Kernels,
    name: str,
    weight: Weight,
    batches: tuple[int, ...] = _PROBE_TOKENS,
    **more: Any,
) -> Linear:
    return partial(kernels.for_product(name, weight, batches, more), weight=weight, **more)
