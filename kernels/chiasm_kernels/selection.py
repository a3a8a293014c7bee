"""Chooses between each kernel and its reference op, by testing the kernel on this very device."""

import logging
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from chiasm_kernels import cpu_ops, gpus, reference
from chiasm_kernels.probes import Operation, Probes, disagreement, random_normal
from chiasm_kernels.quantized import Weight, tensors_of

log = logging.getLogger(__name__)

_PREPACKED = ("activated_linear", "gated_linear", "linear")
# On a GPU these are compiled for each size of matrix, so they are checked as layers are made.
_WITH_WEIGHTS = (*_PREPACKED, "add_lora", "experts", "logits", "quantized_linear", "w8a8_linear")
# These reference ops read their tables on the host, which a CUDA graph cannot do.
_READ_ON_HOST = {
    "add_lora",
    "decode_attention",
    "deltanet",
    "experts",
    "prefill_attention",
    "rope_and_store",
    "varlen_attention",
}
OPERATIONS = tuple(name for name in reference.__all__ if hasattr(Probes, name))

WeightProbe = Callable[[Operation, torch.device, torch.dtype], list[Tensor]]


class Kernels:
    """The implementation of each operation: its reference, until `select_kernels` replaces it."""

    # Whether a row's result is the same bit for bit in any batch.
    invariant = False

    def __init__(self, probes: Probes | None = None) -> None:
        self.add_norm = reference.add_norm
        self.decode_attention = reference.decode_attention
        self.deltanet: Operation = reference.deltanet
        self.embed = reference.embed
        self.logsumexp = reference.logsumexp
        self.prefill_attention = reference.prefill_attention
        self.resize = reference.resize
        self.rope_and_store = reference.rope_and_store
        self.rotate_heads = reference.rotate_heads
        self.rule_out = reference.rule_out
        self.sample = reference.sample
        self.sigmoid_mul = reference.sigmoid_mul
        self.tile_attention = reference.tile_attention
        self.varlen_attention = reference.varlen_attention
        # The kernels that failed their check on a GPU, each with the reason.
        self.fallbacks: dict[str, str] = {}
        # Whether layers with FP8 weights round their inputs to FP8 too.
        self.fp8_products = bool(
            probes and gpus.has_fp8(probes.device) and probes.dtype.itemsize == 2
        )
        self._probes = probes
        self._on_cpu: dict[str, Operation] = {}
        self._checked: dict[Hashable, Operation] = {}

    @property
    def capturable(self) -> bool:
        """Whether a CUDA graph can hold every operation that was selected."""
        return _READ_ON_HOST.isdisjoint(self.fallbacks)

    def prepack(self, weight: Tensor) -> Tensor:
        """Lays a matrix out for `linear` and its variants. Nothing else may read the result."""
        return cpu_ops.prepack(weight) if "linear" in self._on_cpu else weight

    def for_weights(self, name: str, variant: Hashable, probe: WeightProbe) -> Operation:
        """The operation for one layer. Each `variant` is probed once, on real weights."""
        if self._probes is None or self._probes.device.type != "cuda":
            return self._on_cpu.get(name) or reference_op(name)
        if (name, variant) not in self._checked:
            device, dtype, find = (
                self._probes.device,
                self._probes.dtype,
                partial(_triton_kernel, name),
            )
            problem = check(name, lambda operation: probe(operation, device, dtype), dtype, find)
            self._checked[name, variant] = self._verdict(name, problem)
        return self._checked[name, variant]

    def for_product(
        self, name: str, weight: Weight, batches: tuple[int, ...], settings: dict[str, Any]
    ) -> Operation:
        """The same for an operation on (x, weight, **settings), probed with these many rows."""
        variant, _, probe = product_probe(weight, batches, settings)
        return self.for_weights(name, variant, probe)

    def _verdict(self, name: str, problem: str | None) -> Operation:
        if problem is None:
            return _triton_kernel(name)
        log.warning("kernel %s falls back to slower PyTorch code: %s", name, problem)
        self.fallbacks[name] = problem
        return reference_op(name)


def select_kernels(names: Sequence[str], probes: Probes) -> Kernels:
    """Gives each named operation this device's fastest implementation that passes its probe.

    Linear layers need no naming: `make_linear` selects theirs.
    """
    kernels, names = Kernels(probes), [name for name in names if name not in _WITH_WEIGHTS]
    if probes.device.type == "cuda":
        for name in names:
            setattr(kernels, name, kernels._verdict(name, check_kernel(name, probes)))
        return kernels
    for name in names:
        if hasattr(cpu_ops, name) and _works_on_cpu(name, probes):
            setattr(kernels, name, getattr(cpu_ops, name))
    for together in (_PREPACKED, ["logits"]):
        if all(_works_on_cpu(name, probes) for name in together):
            kernels._on_cpu |= {name: getattr(cpu_ops, name) for name in together}
    return kernels


def product_probe(
    weight: Weight, batches: tuple[int, ...], settings: dict[str, Any]
) -> tuple[Hashable, int, WeightProbe]:
    """A linear layer's variant, the width of its input, and its probe."""
    width = weight.shape[1] * (2 if settings.get("input_activation") == "swiglu" else 1)

    def probe(operation: Operation, device: torch.device, dtype: torch.dtype) -> list[Tensor]:
        inputs = (random_normal(0, (rows, width), device, dtype) for rows in batches)
        return [operation(x, weight, **settings) for x in inputs]

    flags = [(key, isinstance(value, Tensor) or value) for key, value in settings.items()]
    return (*(tensor.shape for tensor in tensors_of(weight)), *flags), width, probe


def check_kernel(name: str, probes: Probes) -> str | None:
    """Why the Triton kernel for this operation cannot be used, if it cannot."""
    return check(name, getattr(probes, name), probes.dtype, partial(_triton_kernel, name))


def check_cpu_op(name: str, probes: Probes) -> str | None:
    """The same for an operation of `cpu_ops`."""
    operation = getattr(cpu_ops, name)
    if name in _PREPACKED:
        operation = partial(_prepacking, operation)
    return check(name, getattr(probes, name), probes.dtype, lambda: operation)


def _works_on_cpu(name: str, probes: Probes) -> bool:
    """oneDNN lacks some dtypes on some processors, which is no fault to warn of."""
    if problem := check_cpu_op(name, probes):
        log.debug("%s falls back to its reference op: %s", name, problem)
    return not problem


def reference_op(name: str) -> Operation:
    operation: Operation = getattr(reference, name)
    return operation


def _triton_kernel(name: str) -> Operation:
    from chiasm_kernels import triton_ops

    kernel: Operation = getattr(triton_ops, name)
    return kernel


def _prepacking(operation: Operation, x: Tensor, weight: Tensor, *rest: object) -> Tensor:
    return operation(x, cpu_ops.prepack(weight), *rest)


def check(
    name: str,
    probe: Callable[[Operation], list[Tensor]],
    dtype: torch.dtype,
    find: Callable[[], Operation],
) -> str | None:
    """Why the operation that `find` returns cannot stand in for the reference op, if it cannot."""
    try:
        actual = probe(find())
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # no Triton, no C compiler, too little shared memory, ...
        lines = str(error).strip().splitlines() or [""]
        return f"{type(error).__name__}: {lines[-1]}"
    expected = probe(reference_op(name))
    if name in _WITH_WEIGHTS and not all(result.isfinite().all() for result in expected):
        return None  # the weights are at fault, which the model's self-test reports
    difference = disagreement(actual, expected, dtype)
    return difference and f"it differs from its reference op by {difference}"
