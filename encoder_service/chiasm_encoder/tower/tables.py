"""The table that tells a native-resolution tower how a batch is laid out.

Its shape depends only on the batch's padded size, so that a CUDA graph can read it. It is int32
[entries, 4], and has three sections for each chunk of the batch:

- a row for each square of patches, in the order in which the tower holds them;
- the attention kernel's query blocks for whole tiles;
- those for windows, if the tower has any.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
from torch import Tensor

from chiasm_kernels.attention_metadata import VARLEN_BLOCK_TOKENS, VARLEN_GROUP_TOKENS

Ints = npt.NDArray[np.int64]

# The most tiles in one batch, which bounds the number of query blocks.
MAX_TILES_IN_BATCH = 32
# The queries of a block, where the kernel does not run in waves.
_PLAIN_BLOCK_TOKENS = 128


class ChunkTables(NamedTuple):
    """One chunk's sections of the table."""

    # The first square of the chunk, in the batch.
    start: int
    # Each is (index in raster order, that of its tile's first, the tile's height, its width).
    squares: Tensor
    # Each is (first query in the chunk, queries, first key in the batch, end of the keys).
    tile_blocks: Tensor
    window_blocks: Tensor


@dataclass(frozen=True)
class TableLayout:
    """Writes the table on the host, and finds its sections on the device. Sizes are in squares."""

    square_patches: int
    # 0: no windows.
    window_side: int
    chunk_rows: int
    # The query blocks that the device attends to at once, if it says.
    wave: Fraction | None = None

    def write(self, grids: Sequence[tuple[int, int]], rows: int) -> npt.NDArray[np.int32]:
        """For tiles of these (height, width), followed by padding up to `rows`."""
        # Padding belongs to no attention block, and counts as tiles of one square.
        squares = np.ones((rows, 4), np.int64)
        squares[:, :2] = np.arange(rows)[:, None]
        first, windows = 0, []
        for height, width in grids:
            tile = squares[first : first + height * width]
            tile[:, 1:] = first, height, width
            if self.window_side:
                order, sizes = _window_order(height, width, self.window_side)
                tile[:, 0] = first + order
                windows.append(sizes)
            first += height * width
        tiles = np.array([height * width for height, width in grids])
        lengths = [tiles, np.concatenate(windows) if windows else tiles[:0]]
        sections = []
        for start, (count, *capacities) in self._sections(rows):
            sections.append(squares[start : start + count])
            queries = range(start * self.square_patches, (start + count) * self.square_patches)
            for segments, capacity in zip(lengths, capacities, strict=True):
                blocks = self._blocks(segments * self.square_patches, queries)
                sections += [blocks, np.zeros((capacity - len(blocks), 4), np.int64)]
        return np.concatenate(sections, dtype=np.int32)

    def read(self, table: Tensor, rows: int) -> list[ChunkTables]:
        chunks = []
        for start, sizes in self._sections(rows):
            squares, tiles, windows, table = table.split([*sizes, len(table) - sum(sizes)])
            chunks.append(ChunkTables(start, squares, tiles, windows))
        return chunks

    def _blocks(self, lengths: Ints, queries: range) -> Ints:
        """The last wave's blocks are as small as still fit it, so that it ends sooner."""
        if self.wave is None:
            return _query_blocks(lengths, queries, _PLAIN_BLOCK_TOKENS)
        blocks = _query_blocks(lengths, queries, VARLEN_BLOCK_TOKENS)
        if not len(blocks):
            return blocks
        waves = math.ceil(len(blocks) / self.wave)
        kept = int((waves - 1) * self.wave)
        for size in range(VARLEN_GROUP_TOKENS, VARLEN_BLOCK_TOKENS, VARLEN_GROUP_TOKENS):
            last = _query_blocks(lengths, queries, size, skipped=blocks[kept, 0])
            if kept + len(last) <= waves * self.wave:
                return np.concatenate([blocks[:kept], last])
        return blocks

    def _sections(self, rows: int) -> Iterator[tuple[int, tuple[int, int, int]]]:
        """Each chunk's first square, and the entries in its three sections."""
        for start in range(0, rows, self.chunk_rows):
            count = min(self.chunk_rows, rows - start)
            # Each segment of attention ends with at most one block that is not full.
            tiles = count * self.square_patches // _PLAIN_BLOCK_TOKENS
            tiles += min(count, MAX_TILES_IN_BATCH) + math.ceil(self.wave or 0)
            # Only a tile's last window, or one cut by the chunk, has under `window_side` squares.
            windows = tiles + count // self.window_side + 2 if self.window_side else 0
            yield start, (count, tiles, windows)


def _window_order(height: int, width: int, side: int) -> tuple[Ints, Ints]:
    """A tile's squares listed window by window, and the number in each window."""
    windows_across = -(-width // side)
    window = (
        np.arange(height)[:, None] // side * windows_across + np.arange(width) // side
    ).ravel()
    return window.argsort(kind="stable"), np.bincount(window)


def _query_blocks(lengths: Ints, queries: range, size: int, skipped: int = 0) -> Ints:
    """Cuts these queries into blocks, none of which crosses from one segment into the next."""
    stops = lengths.cumsum()
    starts = stops - lengths
    first, last = (bound.clip(queries.start + skipped, queries.stop) for bound in (starts, stops))
    counts = -(-(last - first) // size)
    segment = np.repeat(np.arange(len(lengths)), counts)
    within = np.arange(len(segment)) - (counts.cumsum() - counts)[segment]
    begin = first[segment] + within * size
    sizes = np.minimum(last[segment] - begin, size)
    return np.stack([begin - queries.start, sizes, starts[segment], stops[segment]], 1)
