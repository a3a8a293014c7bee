"""Chooses between each kernel and its twin, by testing the kernel on this very device."""

import logging
from collections.abc import Sequence

from chiasm_kernels import twins
from chiasm_kernels.probes import Probes, disagreement

log = logging.getLogger(__name__)


class Kernels:
    """The implementation of each operation: the twin, until `select_kernels` replaces it."""

    def __init__(self) -> None:
        self.add_norm = twins.add_norm
        self.decode_attention = twins.decode_attention
        self.embed = twins.embed
        self.fp8_linear = twins.fp8_linear
        self.gated_linear = twins.gated_linear
        self.linear = twins.linear
        self.logits = twins.logits
        self.packed_linear = twins.packed_linear
        self.prefill_attention = twins.prefill_attention
        self.resize = twins.resize
        self.rope_and_store = twins.rope_and_store
        self.sample = twins.sample

    @property
    def decoder_is_capturable(self) -> bool:
        """These twins read their tables on the host, which a CUDA graph cannot do."""
        names = ("decode_attention", "prefill_attention", "rope_and_store")
        return all(getattr(self, name) is not getattr(twins, name) for name in names)


def check_kernel(name: str, probes: Probes) -> str | None:
    """Why the Triton kernel for this operation cannot be used, if it cannot."""
    probe = getattr(probes, name)
    try:
        from chiasm_kernels import triton_ops

        actual = probe(getattr(triton_ops, name))
    except Exception as error:  # no Triton, no C compiler, too little shared memory, ...
        lines = str(error).strip().splitlines() or [""]
        return f"{type(error).__name__}: {lines[-1]}"
    difference = disagreement(actual, probe(getattr(twins, name)), probes.dtype)
    return difference and f"it differs from its PyTorch twin by {difference}"


def select_kernels(names: Sequence[str], probes: Probes) -> Kernels:
    """On a GPU, uses Triton for each named operation that passes its probe."""
    kernels = Kernels()
    if probes.device.type != "cuda":
        return kernels
    for name in names:
        if problem := check_kernel(name, probes):
            log.warning("kernel %s falls back to slower PyTorch code: %s", name, problem)
        else:
            from chiasm_kernels import triton_ops

            setattr(kernels, name, getattr(triton_ops, name))
    return kernels
