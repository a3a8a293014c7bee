"""The tower that reads a picture at its own resolution: that of the Qwen models."""

import math
from collections.abc import Generator, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from chiasm.planning.encoder_memory import BATCH_ROWS, CHUNK_ROWS
from chiasm_encoder.tower.base import Encoded, Steps, VisionTower, peaks_of
from chiasm_encoder.tower.layers import Residual, TowerLayer, TowerReader
from chiasm_encoder.tower.tables import ChunkTables, TableLayout
from chiasm_kernels.attention_metadata import varlen_wave

# A step of this many feature rows against the largest tile takes a small CPU a few seconds, which
# is well within --stall-timeout.
_CPU_CHUNK_ROWS = 256


@dataclass(frozen=True)
class _Chunk:
    """Consecutive patches of a batch, on their way through the layers."""

    tables: ChunkTables
    # Where the patches lie in the batch.
    patches: slice
    # The feature row that each square becomes.
    rows: Tensor
    # fp32 [patches, head_size]: the rotary embedding's cosines, then its sines.
    angles: Tensor
    residual: Residual


class NativeTower(VisionTower):
    """A vision tower with 2D rotary positions. A batch packs tiles of any size into one sequence.

    The patches of a square are neighbours in that sequence, and so are the squares of a window.
    """

    # Padding costs at most 256 patches, and less in small batches.
    buckets = (*range(32, 512, 32), *range(512, BATCH_ROWS + 1, 64))

    def __init__(self, read: TowerReader, columns: int) -> None:
        super().__init__(read, columns)
        spec = self.spec
        chunk_rows = CHUNK_ROWS if self.device.type == "cuda" else _CPU_CHUNK_ROWS
        wave = varlen_wave(self.device, spec.heads)
        self.layout = TableLayout(spec.merge**2, spec.window_side, chunk_rows, wave)
        self._positions = read.tensor("positions").float() if spec.positions else None
        self._final_norm = read.norm("final_norm")
        self._projector = read.projector("projector", spec.norm_eps)
        self._deepstack = [
            read.at(level).projector("deepstack", spec.norm_eps)
            for level in range(len(spec.deepstack))
        ]
        # Half of a head's frequencies go to each axis.
        half = spec.hidden // spec.heads // 2
        self._frequencies = (1 / spec.rope_theta ** (torch.arange(0, half, 2) / half)).to(
            self.device
        )
        # [merge², 2]: the (y, x) of each patch within its square.
        steps = torch.arange(spec.merge)
        self._offsets = torch.cartesian_prod(steps, steps).to(self.device)

    def grey_tiles(self, rows: int) -> list[Tensor]:
        shape = (self.spec.square_px, rows * self.spec.square_px, 3)
        return [torch.full(shape, 128, dtype=torch.uint8, device=self.device)]

    def pack(self, tiles: Sequence[Tensor], rows: int) -> list[Tensor]:
        """The squares' pixels, [rows, frames, px, px, 3] in raster order, and their table."""
        px, frames = self.spec.square_px, self.spec.patch_frames
        grids = [(tile.shape[0] // px, tile.shape[1] // px) for tile in tiles]
        # Any bytes will do for padding.
        squares = torch.empty(rows, frames, px, px, 3, dtype=torch.uint8, device=self.device)
        first = 0
        for tile, (height, width) in zip(tiles, grids, strict=True):
            target = squares[first : first + height * width].view(height, width, frames, px, px, 3)
            # A still picture has one frame, which the copy repeats.
            target.copy_(tile.reshape(height, px, width, px, -1, 3).permute(0, 2, 4, 1, 3, 5))
            first += height * width
        table = torch.from_numpy(self.layout.write(grids, rows))
        if self.device.type == "cuda":
            # A copy from pageable memory would wait for the batch before this one.
            table = table.pin_memory().to(self.device, non_blocking=True)
        return [squares, table]

    def forward(self, inputs: Sequence[Tensor]) -> Steps:
        squares, table = inputs
        spec, rows = self.spec, len(squares)
        chunks = [self._embed(squares, tables) for tables in self.layout.read(table, rows)]
        shape = (rows, 1 + len(spec.deepstack), self._columns)
        features = torch.empty(shape, dtype=self.dtype, device=self.device)
        merged = spec.merge**2 * spec.hidden
        for index, layer in enumerate(self._layers):
            yield from self._run_layer(layer, chunks, windowed=index in spec.windowed_layers)
            if index in spec.deepstack:
                level = spec.deepstack.index(index)
                for chunk in chunks:
                    x = chunk.residual.settled().view(-1, merged)
                    features[:, 1 + level].index_copy_(0, chunk.rows, self._deepstack[level](x))
                    yield
        peaks = torch.empty(rows, 2, device=self.device)
        for chunk in chunks:
            x = self._final_norm(chunk.residual).view(-1, merged)
            features[:, 0].index_copy_(0, chunk.rows, self._projector(x))
            written = features.index_select(0, chunk.rows).flatten(1)
            peaks.index_copy_(0, chunk.rows, peaks_of(x, written))
            yield
        return Encoded(features.flatten(1), peaks)

    def _run_layer(
        self, layer: TowerLayer, chunks: list[_Chunk], *, windowed: bool
    ) -> Generator[None, None, None]:
        """Every chunk's keys and values come first, since each chunk attends to them all."""
        if len(chunks) == 1:
            qkv = self._rotated_qkv(layer, chunks[0])
        else:
            heads = self.spec.heads
            shape = (chunks[-1].patches.stop, 3, heads, self.spec.hidden // heads)
            qkv = torch.empty(shape, dtype=self.dtype, device=self.device)
            for chunk in chunks:
                qkv[chunk.patches] = self._rotated_qkv(layer, chunk)
                yield
        q, k, v = qkv.unbind(1)
        for chunk in chunks:
            blocks = chunk.tables.window_blocks if windowed else chunk.tables.tile_blocks
            attended = self._kernels.varlen_attention(q[chunk.patches], k, v, blocks)
            layer.after_attention(chunk.residual, attended)
            yield

    def _rotated_qkv(self, layer: TowerLayer, chunk: _Chunk) -> Tensor:
        qkv = layer.before_attention(chunk.residual).view(len(chunk.angles), 3, self.spec.heads, -1)
        self._kernels.rotate_heads(qkv, chunk.angles)
        return qkv

    def _embed(self, squares: Tensor, tables: ChunkTables) -> _Chunk:
        merge, px, frames = self.spec.merge, self.spec.patch_px, self.spec.patch_frames
        entries = tables.squares.long()
        rows, index, grid = (
            entries[:, 0].contiguous(),
            entries[:, 0] - entries[:, 1],
            entries[:, 2:],
        )
        pixels = self._normalized(squares.index_select(0, rows))
        pixels = pixels.view(-1, frames, merge, px, merge, px * 3).permute(0, 2, 4, 1, 3, 5)
        residual = self._patch_embedding(pixels.reshape(-1, frames * px * px * 3)).float()
        corner = torch.stack([index // grid[:, 1], index % grid[:, 1]], 1)
        # [squares, merge², 2]: each patch's (y, x) in its tile.
        at = merge * corner[:, None] + self._offsets
        if self._positions is not None:
            residual += _interpolate(self._positions, at, merge * grid[:, None])
        phases = (at.view(-1, 2, 1) * self._frequencies).flatten(1)
        first = tables.start * merge**2
        return _Chunk(
            tables=tables,
            patches=slice(first, first + len(residual)),
            rows=rows,
            angles=torch.cat([phases.cos(), phases.sin()], 1),
            residual=Residual(residual),
        )


def _interpolate(table: Tensor, at: Tensor, grid: Tensor) -> Tensor:
    """Stretches a square table bilinearly over grids, corner to corner, and reads it at (y, x)."""
    side = math.isqrt(len(table))
    source = (at.float() * (side - 1) / (grid - 1).clamp(min=1)).view(-1, 2)
    low = source.floor()
    # [patches, axis, 2]: the neighbours along each axis, and their weights.
    taps = torch.stack([low, low + 1], 2).clamp(max=side - 1).long()
    weights = torch.stack([1 - (source - low), source - low], 2)
    entries = (taps[:, 0, :, None] * side + taps[:, 1, None]).flatten(1)
    shares = (weights[:, 0, :, None] * weights[:, 1, None]).flatten(1)
    return F.embedding_bag(entries, table, mode="sum", per_sample_weights=shares)
