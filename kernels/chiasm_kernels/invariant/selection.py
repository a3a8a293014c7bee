"""Chooses each operation's fastest invariant form that passes its checks on this very device."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

from torch import Tensor

from chiasm_kernels.invariant import cpu
from chiasm_kernels.invariant.products import Product
from chiasm_kernels.probes import Operation, Probes, random_normal
from chiasm_kernels.quantized import Weight
from chiasm_kernels.selection import Kernels, WeightProbe, check, product_probe, reference_op


class InvariantKernels(Kernels):
    """A decoder's operations. Any entry in `fallbacks` means that they are not invariant."""

    invariant = True

    def __init__(self, names: Sequence[str], probes: Probes) -> None:
        super().__init__(probes)
        self._device, self._dtype, self._forms = probes.device, probes.dtype, cpu.forms
        if probes.device.type == "cuda":
            from chiasm_kernels.invariant import gpu

            gpu.forbid_split_sums()
            self._forms = gpu.forms
        for name in names:
            setattr(self, name, self._choose(name, getattr(probes, name)))

    def for_weights(self, name: str, variant: Hashable, probe: WeightProbe) -> Operation:
        return self._for_variant(name, variant, probe, lambda _: True)

    def for_product(
        self, name: str, weight: Weight, batches: tuple[int, ...], settings: dict[str, Any]
    ) -> Operation:
        variant, width, probe = product_probe(weight, batches, settings)

        def inputs(rows: int) -> Tensor:
            return random_normal(0, (rows, width), self._device, self._dtype)

        def is_invariant(form: Operation) -> bool:
            assert isinstance(form, Product)
            return form.is_invariant(inputs, weight, **settings)

        return self._for_variant(name, variant, probe, is_invariant)

    def _for_variant(
        self,
        name: str,
        variant: Hashable,
        probe: WeightProbe,
        is_invariant: Callable[[Operation], bool],
    ) -> Operation:
        if (name, variant) not in self._checked:
            self._checked[name, variant] = self._choose(
                name, lambda form: probe(form, self._device, self._dtype), is_invariant
            )
        return self._checked[name, variant]

    def _choose(
        self,
        name: str,
        probe: Callable[[Operation], list[Tensor]],
        is_invariant: Callable[[Operation], bool] = lambda _: True,
    ) -> Operation:
        for form in self._forms(name):
            # A CPU's forms are reference ops, which there is nothing to compare with.
            problem = None
            if self._device.type == "cuda":
                problem = check(name, probe, self._dtype, lambda form=form: form)  # type: ignore[misc]
            if not problem and is_invariant(form):
                return form
        self.fallbacks[name] = problem or "its results depend on the batch"
        return reference_op(name)
