"""The vision transformer and its projector, shaped by a `VisionSpec`."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from chiasm.device.weights import Weights, with_progress
from chiasm.models import VisionSpec
from chiasm_kernels import Kernels, make_linear

Linear = Callable[[Tensor], Tensor]

_PROJECTOR_NORM_EPS = 1e-5


@dataclass(frozen=True)
class Affine:
    """The parameters of a linear layer or a norm."""

    weight: Tensor
    bias: Tensor | None

    def __call__(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight, self.bias)


@dataclass(frozen=True)
class Layer:
    attention_norm: Affine
    qkv: Linear
    q_norm: Tensor | None
    k_norm: Tensor | None
    out: Linear
    attention_scale: Tensor | None
    mlp_norm: Affine
    # With the activation.
    up: Linear
    down: Linear
    mlp_scale: Tensor | None


@dataclass(frozen=True)
class _Reader:
    spec: VisionSpec
    weights: Weights
    kernels: Kernels
    layer: int = 0

    def tensor(self, role: str) -> Tensor:
        return self.weights.read(self.spec.tensors[role].format(self.layer))

    def maybe(self, role: str) -> Tensor | None:
        return self.tensor(role) if role in self.spec.tensors else None

    def affine(self, role: str) -> Affine:
        return Affine(self.tensor(role), self.maybe(f"{role}.bias"))

    def maybe_affine(self, role: str) -> Affine | None:
        return self.affine(role) if role in self.spec.tensors else None

    def read_layer(self) -> Layer:
        return Layer(
            attention_norm=self.affine("attention_norm"),
            qkv=self._linear(self.maybe_affine("qkv") or self._joined("q", "k", "v")),
            q_norm=self.maybe("q_norm"),
            k_norm=self.maybe("k_norm"),
            out=self._linear(self.affine("out")),
            attention_scale=self.maybe("attention_scale"),
            mlp_norm=self.affine("mlp_norm"),
            up=self._activated(self.affine("up")),
            down=self._linear(self.affine("down")),
            mlp_scale=self.maybe("mlp_scale"),
        )

    def _linear(self, affine: Affine) -> Linear:
        return make_linear(self.kernels, affine.weight, affine.bias)

    def _activated(self, affine: Affine) -> Linear:
        activation = self.spec.activation
        return make_linear(self.kernels, affine.weight, affine.bias, activation=activation)

    def _joined(self, *roles: str) -> Affine:
        parts = [self.affine(role) for role in roles]
        biases = [part.bias for part in parts if part.bias is not None]
        return Affine(torch.cat([p.weight for p in parts]), torch.cat(biases) if biases else None)


class Tower:
    """The residual stream is fp32 in every dtype: it is what grows out of fp16's range."""

    def __init__(self, spec: VisionSpec, columns: int, weights: Weights, kernels: Kernels) -> None:
        self.spec = spec
        self.device, self.dtype = weights.device, weights.dtype
        self.pixel_dtype = torch.float32 if spec.raw_thumbnail else torch.uint8
        self._kernels = kernels
        self._side = spec.tile_px // spec.patch_px
        read = _Reader(spec, weights, kernels)

        self._mean = 255 * torch.tensor(spec.mean, device=self.device)
        self._gain = 1 / (255 * torch.tensor(spec.std, device=self.device))
        # Patches do not overlap, so the convolution is a linear layer. Its inputs are padded to
        # the alignment that tensor cores need.
        patches = read.affine("patches")
        flat = patches.weight.permute(0, 2, 3, 1).flatten(1)
        self._padding = (0, -flat.shape[1] % 8)
        self._patches = Affine(F.pad(flat, self._padding), patches.bias)
        self._start = read.tensor("positions").float()
        if (class_token := read.maybe("class_token")) is not None:
            self._start[0] += class_token
        self._first_norm = read.maybe_affine("first_norm")

        self._layers = [
            _Reader(spec, weights, kernels, layer).read_layer()
            for layer in with_progress(spec.used_layers, "vision tower")
        ]
        self._final_norm = read.maybe_affine("final_norm")
        self._projector_norm = read.maybe_affine("projector_norm")
        self._projector_in = read.affine("projector_in")
        self._projector_out = read.maybe_affine("projector_out")
        # The feature rows that `tiling.SEPARATORS` stands for.
        self.separators = torch.empty(0, columns)
        if "line_end" in spec.tensors:
            ends = torch.stack([read.tensor("line_end"), read.tensor("grid_end")])
            self.separators = self._project_rows(ends)

    def embed(self, pixels: Tensor) -> Tensor:
        """Levels of 0 to 255 [tiles, px, px, 3], to the fp32 residual [tiles * tokens, width]."""
        tiles, side, patch = len(pixels), self._side, self.spec.patch_px
        x = ((pixels - self._mean) * self._gain).to(self.dtype)
        x = x.view(tiles, side, patch, side, patch * 3).transpose(2, 3).reshape(tiles, side**2, -1)
        residual = self._start.repeat(tiles, 1, 1)
        residual[:, -(side**2) :] += self._patches(F.pad(x, self._padding))
        residual = residual.flatten(0, 1)
        if self._first_norm is None:
            return residual
        return self._add_norm(residual, None, None, self._first_norm).float()

    def transform(self, residual: Tensor, on_layer: Callable[[], None]) -> Tensor:
        """Returns fp32 [tiles, patches, width], without the class token."""
        spec, tokens = self.spec, len(self._start)
        update, scale = None, None
        for layer in self._layers:
            x = self._add_norm(residual, update, scale, layer.attention_norm)
            update = layer.out(self._attend(layer, layer.qkv(x).view(-1, tokens, 3, spec.hidden)))
            x = self._add_norm(residual, update, layer.attention_scale, layer.mlp_norm)
            update, scale = layer.down(layer.up(x)), layer.mlp_scale
            on_layer()
        if self._final_norm is not None:
            residual = self._add_norm(residual, update, scale, self._final_norm).float()
        elif update is not None:
            residual += update if scale is None else update.float() * scale
        return residual.view(-1, tokens, spec.hidden)[:, -(self._side**2) :]

    def project(self, patches: Tensor) -> Tensor:
        """Merges squares of patches into features [tiles, rows, columns]."""
        tiles, merge, side = len(patches), self.spec.merge, self._side // self.spec.merge
        x = patches.reshape(tiles, side, merge, side, -1).transpose(2, 3)
        if self.spec.by_column:
            x = x.transpose(1, 2)
        rows = self._project_rows(x.reshape(tiles * side**2, -1).contiguous())
        return rows.view(tiles, side**2, -1)

    def _project_rows(self, x: Tensor) -> Tensor:
        if (norm := self._projector_norm) is not None:
            x = self._kernels.add_norm(
                x, None, norm.weight, _PROJECTOR_NORM_EPS, bias=norm.bias, center=True
            )
        x = self._projector_in(x.to(self.dtype))
        return x if self._projector_out is None else self._projector_out(F.gelu(x))

    def _attend(self, layer: Layer, qkv: Tensor) -> Tensor:
        q, k, v = qkv.unbind(2)
        if layer.q_norm is not None and layer.k_norm is not None:
            q, k = self._qk_norm(q, layer.q_norm), self._qk_norm(k, layer.k_norm)
        q, k, v = (x.unflatten(2, (self.spec.heads, -1)) for x in (q, k, v))
        return self._kernels.tile_attention(q, k, v)

    def _qk_norm(self, x: Tensor, weight: Tensor) -> Tensor:
        """Over all of a token's channels, not per head. transformers fixes this eps."""
        rows = x.flatten(0, 1).float().contiguous()
        return self._kernels.add_norm(rows, None, weight, 1e-6).view(x.shape)

    def _add_norm(
        self, residual: Tensor, update: Tensor | None, scale: Tensor | None, norm: Affine
    ) -> Tensor:
        return self._kernels.add_norm(
            residual,
            update,
            norm.weight,
            self.spec.norm_eps,
            scale=scale,
            bias=norm.bias,
            center=not self.spec.rms_norm,
        )
