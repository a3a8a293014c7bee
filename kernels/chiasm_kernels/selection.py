"""Chooses between each kernel and its reference op, by testing the kernel on this very device."""

import logging
from collections.abc import Callable, Sequence
from functools import partial

from torch import Tensor

from chiasm_kernels import cpu_ops, reference
from chiasm_kernels.probes import Operation, Probes, disagreement

log = logging.getLogger(__name__)

_PREPACKED = ("activated_linear", "gated_linear", "linear")


class Kernels:
    """The implementation of each operation: its reference, until `select_kernels` replaces it."""

    prepacks = False

    def __init__(self) -> None:
        self.activated_linear = reference.activated_linear
        self.add_norm = reference.add_norm
        self.decode_attention = reference.decode_attention
        self.embed = reference.embed
        self.fp8_linear = reference.fp8_linear
        self.gated_linear = reference.gated_linear
        self.linear = reference.linear
        self.logits = reference.logits
        self.packed_linear = reference.packed_linear
        self.prefill_attention = reference.prefill_attention
        self.resize = reference.resize
        self.rope_and_store = reference.rope_and_store
        self.sample = reference.sample
        self.tile_attention = reference.tile_attention

    def prepack(self, weight: Tensor) -> Tensor:
        """Lays a matrix out for `linear` and its variants. Nothing else may read the result."""
        return cpu_ops.prepack(weight) if self.prepacks else weight

    @property
    def decoder_is_capturable(self) -> bool:
        """These reference ops read their tables on the host, which a CUDA graph cannot do."""
        names = ("decode_attention", "prefill_attention", "rope_and_store")
        return all(getattr(self, name) is not getattr(reference, name) for name in names)


def check_kernel(name: str, probes: Probes) -> str | None:
    """Why the Triton kernel for this operation cannot be used, if it cannot."""
    return _check(name, probes, lambda: _triton_kernel(name))


def check_cpu_op(name: str, probes: Probes) -> str | None:
    """The same for an operation of `cpu_ops`."""
    operation = getattr(cpu_ops, name)
    if name in _PREPACKED:
        return _check(name, probes, lambda: partial(_prepacking, operation))
    return _check(name, probes, lambda: operation)


def select_kernels(names: Sequence[str], probes: Probes) -> Kernels:
    """Gives each named operation this device's fastest implementation that passes its probe."""
    kernels = Kernels()
    if probes.device.type != "cuda":
        _select_for_cpu(kernels, [name for name in names if name in vars(cpu_ops)], probes)
        return kernels
    for name in names:
        if problem := check_kernel(name, probes):
            log.warning("kernel %s falls back to slower PyTorch code: %s", name, problem)
        else:
            setattr(kernels, name, _triton_kernel(name))
    return kernels


def _select_for_cpu(kernels: Kernels, names: list[str], probes: Probes) -> None:
    """oneDNN lacks some dtypes on some processors, which is no fault to warn of."""
    problems = {name: check_cpu_op(name, probes) for name in names}
    prepacking = [problems[name] for name in _PREPACKED if name in problems]
    kernels.prepacks = bool(prepacking) and not any(prepacking)
    for name, problem in problems.items():
        if problem:
            log.debug("%s falls back to its reference op: %s", name, problem)
        else:
            setattr(kernels, name, getattr(cpu_ops, name))


def _triton_kernel(name: str) -> Operation:
    from chiasm_kernels import triton_ops

    kernel: Operation = getattr(triton_ops, name)
    return kernel


def _prepacking(operation: Operation, x: Tensor, weight: Tensor, *rest: object) -> Tensor:
    return operation(x, cpu_ops.prepack(weight), *rest)


def _check(name: str, probes: Probes, find: Callable[[], Operation]) -> str | None:
    probe = getattr(probes, name)
    try:
        actual = probe(find())
    except Exception as error:  # no Triton, no C compiler, too little shared memory, ...
        lines = str(error).strip().splitlines() or [""]
        return f"{type(error).__name__}: {lines[-1]}"
    difference = disagreement(actual, probe(getattr(reference, name)), probes.dtype)
    return difference and f"it differs from its PyTorch reference op by {difference}"
