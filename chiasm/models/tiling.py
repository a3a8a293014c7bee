"""How an image is cut into tiles, and where their rows go in the prompt."""

from dataclasses import dataclass
from typing import Protocol


@dataclass(frozen=True)
class TilePlan:
    """Tiles are numbered row by row, and the thumbnail comes last."""

    grid_columns: int
    grid_rows: int
    # The (width, height) that the picture takes in turn. The last is the canvas that is cut up.
    resizes: tuple[tuple[int, int], ...]
    # The thumbnail shrinks the picture after this many of the resizes. None: there is none.
    thumbnail_after: int | None
    rows_per_tile: int

    @property
    def tiles(self) -> int:
        return self.grid_columns * self.grid_rows + (self.thumbnail_after is not None)

    @property
    def rows(self) -> int:
        """The image's feature rows."""
        return self.tiles * self.rows_per_tile

    def tiles_for(self, rows: range) -> range:
        return range(rows.start // self.rows_per_tile, -(-rows.stop // self.rows_per_tile))


class Tiler(Protocol):
    @property
    def rows_per_tile(self) -> int: ...

    def plan(self, width: int, height: int, max_tiles: int) -> TilePlan:
        """`max_tiles` does not count the thumbnail; 0 means the checkpoint's default."""
        ...

    def layout(self, plan: TilePlan) -> tuple[str, list[int]]:
        """The image's text in the prompt, with one placeholder per span, and the spans' lengths."""
        ...
