"""The parts that every vision transformer shares, and how they are read from a checkpoint."""

from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from chiasm.device.adapters import AdapterWeights
from chiasm.device.weights import Weights
from chiasm.models import VisionSpec
from chiasm_encoder.tower.selection import select_norm
from chiasm_kernels import AdapterSelection, Kernels, Linear, make_linear
from chiasm_kernels.probes import Operation
from chiasm_kernels.quantized import Fp8Weight

# Tensor cores need a matrix's rows aligned, which Qwen2.5-VL's MLP of 3420 is not.
_ALIGNMENT = 8
_GATED_ALIGNMENT = 128


@dataclass
class Residual:
    """The residual stream [tokens, width], and the update that the next norm adds to it.

    It is fp32 in every dtype, because it is what grows out of fp16's range.
    """

    values: Tensor
    update: Tensor | None = None
    # InternViT's learned weight for each channel of the update.
    scale: Tensor | None = None

    def settled(self) -> Tensor:
        """The values, with the update added."""
        if (update := self.update) is not None:
            self.values += update if self.scale is None else update.float() * self.scale
            self.update = self.scale = None
        return self.values


@dataclass(frozen=True)
class Norm:
    """A LayerNorm, or without `center` an RMSNorm, fused with the residual stream's addition."""

    add_norm: Operation
    weight: Tensor
    bias: Tensor | None
    eps: float
    center: bool

    def __call__(self, x: Residual) -> Tensor:
        update, scale, x.update, x.scale = x.update, x.scale, None, None
        return self.add_norm(
            x.values, update, self.weight, self.eps, scale=scale, bias=self.bias, center=self.center
        )


@dataclass(frozen=True)
class TowerLayer:
    """A pre-norm transformer layer. The tower computes attention between its two halves."""

    attention_norm: Norm
    qkv: Linear
    q_norm: Norm | None
    k_norm: Norm | None
    out: Linear
    attention_scale: Tensor | None
    mlp_norm: Norm
    # Between them, these two apply the activation or the gate.
    up: Linear
    down: Linear
    mlp_scale: Tensor | None

    def before_attention(self, x: Residual) -> Tensor:
        """Returns the queries, keys and values, [tokens, 3 * width]."""
        return self.qkv(self.attention_norm(x))

    def after_attention(self, x: Residual, attended: Tensor) -> None:
        x.update, x.scale = self.out(attended), self.attention_scale
        x.update, x.scale = self.down(self.up(self.mlp_norm(x))), self.mlp_scale


@dataclass(frozen=True)
class Projector:
    """Turns merged squares of patches, [rows, merge² * width], into the decoder's features."""

    norm: Norm | None
    linears: list[Linear]
    dtype: torch.dtype

    def __call__(self, x: Tensor) -> Tensor:
        x = x.to(self.dtype) if self.norm is None else self.norm(Residual(x.float()))
        for linear in self.linears:
            x = linear(x)
        return x


@dataclass(frozen=True)
class TowerReader:
    """Reads a tower's tensors by role. `index` fills the `{}` in their names."""

    spec: VisionSpec
    weights: Weights
    kernels: Kernels
    adapters: AdapterWeights | None
    selection: AdapterSelection
    # Whether the layers' matrices are rounded to FP8. The embedding's and the projector's never
    # are.
    fp8: bool = False
    index: int = 0

    def at(self, index: int) -> "TowerReader":
        return replace(self, index=index)

    def tensor(self, role: str) -> Tensor:
        return self.weights.read(self.spec.tensors[role].format(self.index))

    def optional(self, role: str) -> Tensor | None:
        return self.tensor(role) if role in self.spec.tensors else None

    def norm(self, role: str, eps: float | None = None, center: bool | None = None) -> Norm:
        """By default, of the same kind as the layers' norms."""
        center = not self.spec.rms_norm if center is None else center
        weight, bias = self._affine(role)
        scaled = "attention_scale" in self.spec.tensors
        add_norm = select_norm(
            self.kernels, len(weight), biased=bias is not None, center=center, scaled=scaled
        )
        return Norm(add_norm, weight, bias, eps or self.spec.norm_eps, center)

    def optional_norm(
        self, role: str, eps: float | None = None, center: bool | None = None
    ) -> Norm | None:
        return self.norm(role, eps, center) if role in self.spec.tensors else None

    def patch_embedding(self) -> Linear:
        """Patches do not overlap, so the convolution is a linear layer. Channels come last."""
        weight, bias = self._affine("patches")
        weight = weight.movedim(1, -1).flatten(1)
        padding = (0, -weight.shape[1] % _ALIGNMENT)
        linear = make_linear(self.kernels, F.pad(weight, padding), bias)
        return (lambda x: linear(F.pad(x, padding))) if any(padding) else linear

    def layer(self) -> TowerLayer:
        qkv = ["qkv"] if "qkv" in self.spec.tensors else ["q", "k", "v"]
        up, down = self._mlp() if self.spec.activation else self._gated_mlp()
        return TowerLayer(
            attention_norm=self.norm("attention_norm"),
            qkv=self._linear(*qkv),
            # transformers fixes this eps.
            q_norm=self.optional_norm("q_norm", eps=1e-6, center=False),
            k_norm=self.optional_norm("k_norm", eps=1e-6, center=False),
            out=self._linear("out"),
            attention_scale=self.optional("attention_scale"),
            mlp_norm=self.norm("mlp_norm"),
            up=up,
            down=down,
            mlp_scale=self.optional("mlp_scale"),
        )

    def projector(self, name: str, norm_eps: float) -> Projector:
        """Of the roles NAME_norm, NAME_in and NAME_out. A GELU lies between two linear layers."""
        norm = self.optional_norm(f"{name}_norm", norm_eps, center=True)
        linear = replace(self, fp8=False)._linear
        if f"{name}_out" not in self.spec.tensors:
            return Projector(norm, [linear(f"{name}_in")], self.weights.dtype)
        linears = [linear(f"{name}_in", activation="gelu"), linear(f"{name}_out")]
        return Projector(norm, linears, self.weights.dtype)

    def _mlp(self) -> tuple[Linear, Linear]:
        if self.fp8:  # cuBLAS cannot activate an FP8 product's result
            return self._linear("up"), self._linear("down", input_activation=self.spec.activation)
        return self._linear("up", activation=self.spec.activation), self._linear("down")

    def _gated_mlp(self) -> tuple[Linear, Linear]:
        """Padded with channels of zeros, which add nothing."""
        padding = -self.spec.mlp % _GATED_ALIGNMENT
        up = self._linear("gate", "up", more_outputs=padding, gated=True)
        return up, self._linear("down", more_inputs=padding)

    def _affine(self, role: str) -> tuple[Tensor, Tensor | None]:
        return self.tensor(role), self.optional(f"{role}.bias")

    def _linear(
        self, *roles: str, more_inputs: int = 0, more_outputs: int = 0, **settings: Any
    ) -> Linear:
        """One layer with the outputs of all these roles, each followed by `more_outputs` zeros."""
        parts = [self._affine(role) for role in roles]
        weight = torch.cat([F.pad(w, (0, more_inputs, 0, more_outputs)) for w, _ in parts])
        biases = [F.pad(bias, (0, more_outputs)) for _, bias in parts if bias is not None]
        outputs: list[tuple[str, range] | int] = []
        for role, (part, _) in zip(roles, parts, strict=True):
            outputs += [
                (self.spec.tensors[role].format(self.index), range(len(part))),
                more_outputs,
            ]
        stacked = self.adapters.stack(outputs, range(weight.shape[1])) if self.adapters else None
        bias = torch.cat(biases) if biases else None
        matrix = Fp8Weight.quantize(weight) if self.fp8 else weight
        return make_linear(
            self.kernels, matrix, bias, lora=self.selection.bind(stacked), **settings
        )
