"""How a picture is resized and cut into tiles, and where their feature rows go in the prompt.

A tile is what the vision tower attends over: a grid of patches. Most families cut a picture into
squares of one size. Those that read it at its own resolution make the whole picture one tile.
"""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple, Protocol

from chiasm.core.generation import ImageLimits

# The most pixels in a tile of native resolution, for which an encoder sets GPU memory aside. It is
# the largest default of any published processor.
MAX_RESIZED_PIXELS = 1 << 24


class Run(NamedTuple):
    """Consecutive feature rows of one tile."""

    tile: int
    start: int
    stop: int


# The tile number that stands for a model's learned separator rows.
SEPARATORS = -1
LINE_END, GRID_END = Run(SEPARATORS, 0, 1), Run(SEPARATORS, 1, 2)


@dataclass(frozen=True)
class TilePlan:
    """The preprocessing of one picture, worked out from its size alone.

    Tiles are numbered left to right and top to bottom, and the thumbnail comes last.
    """

    grid_columns: int
    grid_rows: int
    # The (width, height) of each resize, in order. The last is centred on a white canvas of whole
    # tiles, if it does not fill one.
    resizes: tuple[tuple[int, int], ...]
    # The thumbnail shrinks the picture after this many of the resizes. None: there is none.
    thumbnail_after: int | None
    rows_per_tile: int
    # The (time, height, width) grid that the feature rows form, for M-RoPE. None: the model gives
    # them consecutive positions, as it does text.
    row_grid: tuple[int, int, int] | None = None

    @property
    def resized(self) -> tuple[int, int]:
        """The (width, height) at which the model sees the picture."""
        return self.resizes[-1]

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
    """A model family's rule for planning pictures."""

    # The fields of `ImageLimits` that `plan` reads. The others do not apply to this family.
    limits: ClassVar[frozenset[str]]

    def plan(self, width: int, height: int, limits: ImageLimits) -> TilePlan:
        """Takes the upright picture's size. Raises `ChiasmError` if the model cannot read it."""
        ...

    def layout(self, plan: TilePlan) -> tuple[str, list[int]]:
        """The image's text in the prompt, with one placeholder per span, and the spans' lengths."""
        ...
