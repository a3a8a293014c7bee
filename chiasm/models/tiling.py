"""How an image is cut into tiles, and where their rows go in the prompt."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

from chiasm.core.generation import ImageLimits


class Run(NamedTuple):
    """Consecutive feature rows of one tile."""

    tile: int
    start: int
    stop: int


# A model's learned separator rows pass for a tile of this number.
SEPARATORS = -1
LINE_END, GRID_END = Run(SEPARATORS, 0, 1), Run(SEPARATORS, 1, 2)


@dataclass(frozen=True)
class TilePlan:
    """Tiles are numbered row by row, and the thumbnail comes last."""

    grid_columns: int
    grid_rows: int
    # The (width, height) that the picture takes in turn. The last is centred on a white canvas
    # of whole tiles, if it does not fill one.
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
        return sum(run.stop - run.start for part in self.parts() for run in part)

    def parts(self) -> list[list[Run]]:
        """The image's rows in order, grouped so that no two parts need the same tile."""
        return [[Run(tile, 0, self.rows_per_tile)] for tile in range(self.tiles)]

    def parts_for(self, rows: range) -> list[tuple[int, list[Run]]]:
        """The parts that hold any of these rows, each with the number of its first row."""
        found, start = [], 0
        for part in self.parts():
            stop = start + sum(run.stop - run.start for run in part)
            if start < rows.stop and rows.start < stop:
                found.append((start, part))
            start = stop
        return found


class Tiler(Protocol):
    @property
    def rows_per_tile(self) -> int: ...

    def plan(self, width: int, height: int, limits: ImageLimits) -> TilePlan:
        """`width` and `height` are those of the upright picture."""
        ...

    def layout(self, plan: TilePlan) -> tuple[str, list[int]]:
        """The image's text in the prompt, with one placeholder per span, and the spans' lengths."""
        ...
