"""The two kinds of MLP: a gated one, and a mixture of experts."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from chiasm_kernels import Linear, make_linear
from chiasm_kernels.experts import ExpertWeights
from chiasm_kernels.linear import Experts, make_experts, make_gated_mlp, make_head, with_lora
from chiasm_kernels.quantized import Weight, like, tensors_of
from chiasm_llm.rank.model.reader import LayerReader, Rows, scaled

# The router's rows are padded to this, so that its product is one aligned call.
_ROUTER_ALIGNMENT = 32


@dataclass(frozen=True)
class GatedMlp:
    """This rank's slice of a SwiGLU MLP."""

    linear: Linear

    def __call__(self, x: Tensor, slots: Tensor) -> Tensor:
        return self.linear(x)


@dataclass(frozen=True)
class MixtureOfExperts:
    """This rank's experts, and its slice of any shared one. Every rank routes alike."""

    # Gives each expert's logit, and then that of the shared expert's gate.
    router: Linear
    experts: Experts
    shared: Linear | None

    def __call__(self, x: Tensor, slots: Tensor) -> Tensor:
        shared = self.shared(x) if self.shared else None
        return self.experts(x, self.router(x), shared, slots)


def read_gated_mlp(read: LayerReader) -> GatedMlp:
    own, hidden = read.shard.mlp, range(read.spec.hidden)
    parts = [Rows("gate", own), Rows("up", own)]
    if "gate_up" in read.spec.tensors:
        parts = [Rows("gate_up", scaled(own, 1, start)) for start in (0, read.spec.mlp)]
    gate_up, lora, down = (
        read.matrix(parts, hidden),
        read.lora(parts, hidden),
        [Rows("down", hidden)],
    )
    if read.whole_groups("down", own) == own and not (lora or read.lora(down, own)):
        return GatedMlp(make_gated_mlp(read.kernels, gate_up, read.matrix(down, own)))
    first = make_linear(read.kernels, gate_up, gated=True, lora=lora)
    second = read.output_linear("down", own)
    return GatedMlp(lambda x: second(first(x)))


def read_experts(read: LayerReader) -> MixtureOfExperts:
    spec, own = read.spec.experts, read.shard.experts
    assert spec
    hidden, width = range(read.spec.hidden), range(spec.width)

    def stacked(roles: tuple[str, ...], outputs: range, inputs: range) -> Weight:
        weight = read.matrix([Rows(role, outputs, n) for n in own for role in roles], inputs)
        return like(weight, [tensor.unflatten(0, (len(own), -1)) for tensor in tensors_of(weight)])

    weights = ExpertWeights(
        gate_up=stacked(("expert_gate", "expert_up"), width, hidden),
        down=stacked(("expert_down",), hidden, width),
        first=own.start,
        total=spec.count,
        per_token=spec.per_token,
        normalize=spec.normalize,
    )
    gates = [Rows("router", range(spec.count)), Rows("shared_gate", range(1))][: 1 + spec.shared]
    router = torch.cat([read.tensor(part.role) for part in gates])
    head = make_head(read.kernels, F.pad(router, (0, 0, 0, -len(router) % _ROUTER_ALIGNMENT)))
    return MixtureOfExperts(
        router=with_lora(read.kernels, head, read.lora(gates, hidden)),
        experts=make_experts(read.kernels, weights, read.spec.hidden, shared=spec.shared),
        shared=read_gated_mlp(read).linear if spec.shared else None,
    )
