"""Tile grids and their text, against transformers' processors."""

import random

import pytest
import transformers
from PIL import Image
from transformers.models.got_ocr2.image_processing_got_ocr2 import get_optimal_tiled_canvas

from chiasm.core.generation import ImageLimits
from chiasm.models.families.idefics3 import Idefics3Tiler
from chiasm.models.families.internvl import InternVLTiler
from chiasm.models.families.phi3_vision import Phi3Tiler

rng = random.Random(0)
SIZES = [(1, 1), (22, 3), (1093, 5), (5, 1093), (633, 633), (634, 634), (951, 951), (1600, 900)]
SIZES += [(rng.randint(1, 1500), rng.randint(1, 1500)) for _ in range(60)]


@pytest.mark.parametrize("max_tiles", [1, 6, 12, 40])
def test_internvl_grid(max_tiles):
    tiler = InternVLTiler(tile_px=448, rows_per_tile=256, min_tiles=1, max_tiles=12)
    for width, height in SIZES:
        plan = tiler.plan(width, height, ImageLimits(max_tiles))
        columns, rows = get_optimal_tiled_canvas((height, width), (448, 448), 1, max_tiles)
        assert (plan.grid_columns, plan.grid_rows) == (columns, rows)
        assert plan.rows == 256 * (columns * rows + (columns * rows > 1))


def test_idefics3_grid():
    tiler = Idefics3Tiler(tile_px=32, rows_per_tile=4, longest_px=128, split=True)
    processor = transformers.Idefics3ImageProcessor(
        size={"longest_edge": 128}, max_image_size={"longest_edge": 32}
    )
    for size in SIZES:
        plan = tiler.plan(*size, ImageLimits(0))
        theirs = processor([[Image.new("RGB", size)]], return_row_col_info=True)
        assert (plan.grid_columns, plan.grid_rows) == (theirs["cols"][0][0], theirs["rows"][0][0])
        assert plan.tiles == len(theirs["pixel_values"][0])


def test_idefics3_takes_the_largest_grid_within_a_limit():
    tiler = Idefics3Tiler(tile_px=512, rows_per_tile=64, longest_px=2048, split=True)
    assert [tiler.plan(800, 600, ImageLimits(most)).tiles for most in (0, 12, 11, 4, 1)] == [
        13,
        13,
        10,
        5,
        1,
    ]
    fence = "<fake_token_around_image>"
    assert tiler.layout(tiler.plan(800, 600, ImageLimits(1))) == (
        f"{fence}<global-img><image>{fence}",
        [64],
    )


@pytest.mark.parametrize(
    "size, grid, rows",
    [
        ((500, 500), (4, 4), 2509),
        ((640, 480), (4, 3), 1921),
        ((1920, 1080), (5, 3), 2353),
        ((1080, 1920), (3, 5), 2377),
        ((4000, 100), (16, 1), 2473),
        ((100, 4000), (1, 16), 2653),
        # The model's own processor would scale this one to no height at all.
        ((6000, 1), (16, 1), 2473),
    ],
)
def test_phi3_vision_grid(size, grid, rows):
    plan = Phi3Tiler(max_tiles=16).plan(*size, ImageLimits(0))
    assert ((plan.grid_columns, plan.grid_rows), plan.rows) == (grid, rows)
    assert min(min(size) for size in plan.resizes) > 0


def test_phi3_vision_needs_only_the_tiles_of_the_wanted_rows():
    plan = Phi3Tiler(max_tiles=16).plan(640, 480, ImageLimits(0))
    strip = 12 * (4 * 12 + 1)
    ((first, runs),) = plan.parts_for(range(strip, strip + 5))
    assert first == strip
    assert {run.tile for run in runs if run.tile >= 0} == {4, 5, 6, 7}
    assert len(plan.parts_for(range(strip - 1, 3 * strip + 1))) == 4
