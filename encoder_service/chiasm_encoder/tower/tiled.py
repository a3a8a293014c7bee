"""The tower for square tiles of one size: InternViT, SigLIP and CLIP."""

from collections.abc import Sequence

import torch
from torch import Tensor

from chiasm.planning.encoder_memory import BATCH_TILES
from chiasm_encoder.tower.base import Encoded, Steps, VisionTower, peaks_of
from chiasm_encoder.tower.layers import Residual, TowerLayer, TowerReader
from chiasm_encoder.tower.selection import select_tile_attention


class TiledTower(VisionTower):
    """A vision tower with a learned position for each patch. A batch is a stack of tiles."""

    def __init__(self, read: TowerReader, columns: int) -> None:
        super().__init__(read, columns)
        spec = self.spec
        assert spec.tile_px is not None
        self._tile_px = spec.tile_px
        self._side = spec.tile_px // spec.patch_px
        self.buckets = [tiles * spec.page_rows for tiles in range(1, BATCH_TILES + 1)]
        self._positions = read.tensor("positions").float()
        if (class_token := read.optional("class_token")) is not None:
            self._positions[0] += class_token
        self._attention = select_tile_attention(read.kernels, spec, len(self._positions))
        self._first_norm = read.optional_norm("first_norm")
        self._final_norm = read.optional_norm("final_norm")
        self._projector = read.projector("projector", norm_eps=1e-5)
        self._ends = [read.tensor(r) for r in ("line_end", "grid_end") if r in spec.tensors]

    def separators(self) -> Tensor:
        return self._projector(torch.stack(self._ends)) if self._ends else super().separators()

    def grey_tiles(self, rows: int) -> list[Tensor]:
        shape = (self._tile_px, self._tile_px, 3)
        tile = torch.full(shape, 128, dtype=self.pixel_dtype, device=self.device)
        return [tile] * (rows // self.rows(tile))

    def pack(self, tiles: Sequence[Tensor], rows: int) -> list[Tensor]:
        # Every number of tiles has a bucket, so there is no padding.
        return [torch.stack([tile.to(self.pixel_dtype) for tile in tiles])]

    def forward(self, inputs: Sequence[Tensor]) -> Steps:
        x = self._embed(inputs[0])
        for layer in self._layers:
            layer.after_attention(x, self._attend(layer, layer.before_attention(x)))
            yield
        squares = self._merge(x.settled() if self._final_norm is None else self._final_norm(x))
        features = self._projector(squares)
        return Encoded(features, peaks_of(squares, features))

    def _embed(self, pixels: Tensor) -> Residual:
        tiles, side, patch = len(pixels), self._side, self.spec.patch_px
        # As the convolution does, this ignores a margin that fills no whole patch.
        x = self._normalized(pixels[:, : side * patch, : side * patch])
        x = x.reshape(tiles, side, patch, side, patch * 3)
        patches = self._patch_embedding(x.transpose(2, 3).reshape(tiles * side**2, -1))
        tokens = self._positions.repeat(tiles, 1, 1)
        tokens[:, -(side**2) :] += patches.view(tiles, side**2, -1)
        residual = Residual(tokens.flatten(0, 1))
        if self._first_norm is None:
            return residual
        return Residual(self._first_norm(residual).float())

    def _attend(self, layer: TowerLayer, qkv: Tensor) -> Tensor:
        q, k, v = qkv.view(-1, 3, self.spec.hidden).unbind(1)
        if layer.q_norm is not None and layer.k_norm is not None:
            # These norms span all of a token's channels, not one head's.
            q = layer.q_norm(Residual(q.float().contiguous()))
            k = layer.k_norm(Residual(k.float().contiguous()))
        shape = (-1, len(self._positions), self.spec.heads, self.spec.hidden // self.spec.heads)
        return self._attention(q.view(shape), k.view(shape), v.view(shape))

    def _merge(self, tokens: Tensor) -> Tensor:
        """Drops the class token, and joins each square of patches into one row."""
        width, merge, side = self.spec.hidden, self.spec.merge, self._side // self.spec.merge
        patches = tokens.view(-1, len(self._positions), width)[:, -(self._side**2) :]
        squares = patches.reshape(-1, side, merge, side, merge * width).transpose(2, 3)
        if self.spec.by_column:
            squares = squares.transpose(1, 2)
        return squares.reshape(-1, merge**2 * width).contiguous()
