"""The native-resolution tower against transformers, in every way that a batch can be laid out."""

import asyncio
import dataclasses
import random
from fractions import Fraction

import numpy as np
import pytest
import torch

from chiasm.core.errors import Code, FatalError
from chiasm.core.generation import ImageLimits
from chiasm.planning.encoder_memory import PROCESS_BYTES, encoder_bytes
from chiasm_encoder.canary import watch_for_drift
from chiasm_encoder.runner import TowerRunner
from chiasm_encoder.tower.tables import MAX_TILES_IN_BATCH, TableLayout
from tests.support.pictures import file_of, picture

# (height, width) in squares: one square, single lines, whole windows, and ragged ones.
GRIDS = [(1, 1), (1, 9), (7, 1), (4, 8), (9, 6)]
# Rounding the features to fp16 alone makes 2e-4.
FLOAT32_ERROR = 4e-4


def error(rows, expected):
    assert rows.shape == expected.shape
    return np.linalg.norm(rows - expected) / np.linalg.norm(expected)


def pictures_of(qwen, grids):
    px = qwen.spec.vision.square_px
    return [picture(seed, width * px, height * px) for seed, (height, width) in enumerate(grids)]


def tiles_of(pictures, device="cpu"):
    return [torch.from_numpy(np.array(image)).to(device) for image in pictures]


def encode(runner, tiles):
    return list(runner.collect(runner.launch(tiles)))


@torch.inference_mode()
def encode_in_steps(runner, tile, between=lambda: None):
    steps = runner.run_in_steps(tile)
    while True:
        try:
            next(steps)
        except StopIteration as end:
            return end.value
        between()


async def rows_of(encoder, data, wanted=None, limits=None, salt=b""):
    source = await encoder.open(data, limits or ImageLimits(), salt)
    parts = [rows async for _, rows in encoder.encode(source, wanted or range(source.plan.rows))]
    return np.concatenate(parts)


@pytest.mark.parametrize("chunk_rows", [256, 13], ids=["whole", "in chunks"])
def test_a_padded_batch_matches_transformers(qwen, chunk_rows):
    tower, pictures = qwen.tower(), pictures_of(qwen, GRIDS)
    tower.layout = dataclasses.replace(tower.layout, chunk_rows=chunk_rows)
    results = encode(TowerRunner(tower, bucketed=True, graphs=False), tiles_of(pictures))
    for rows, image in zip(results, pictures, strict=True):
        assert error(rows, qwen.features(image)) < FLOAT32_ERROR


def test_rows_that_several_threads_copy_are_the_same(qwen, monkeypatch):
    runner = TowerRunner(qwen.tower(), bucketed=True, graphs=False)
    tiles = tiles_of(pictures_of(qwen, GRIDS))
    expected = encode(runner, tiles)
    monkeypatch.setattr("chiasm_encoder.runner._COPY_BYTES", 1)
    assert all(map(np.array_equal, encode(runner, tiles), expected))


def test_a_large_tile_is_unharmed_by_the_batches_between_its_steps(qwen):
    tower, (large, small) = qwen.tower(), pictures_of(qwen, [(11, 9), (1, 2)])
    tower.layout = dataclasses.replace(tower.layout, chunk_rows=64)
    runner, between = TowerRunner(tower, bucketed=False, graphs=False), []
    (tile,), others = tiles_of([large]), tiles_of([small])
    rows = encode_in_steps(runner, tile, lambda: between.extend(encode(runner, others)))
    assert error(rows, qwen.features(large)) < FLOAT32_ERROR
    assert len(between) >= 2 * 2 * qwen.spec.vision.layers
    assert all(np.array_equal(rows, between[0]) for rows in between)


def test_the_table_has_one_shape_for_a_bucket_and_covers_each_query_once():
    rng = random.Random(0)
    for _ in range(300):
        wave = rng.choice([None, *(Fraction(n, 12) for n in (9, 26, 99, 792))])
        layout = TableLayout(4, rng.choice([0, 1, 3, 4]), rng.choice([17, 64, 4096]), wave)
        most = rng.choice([1, 5, 12])
        count = rng.choice([1, 3, MAX_TILES_IN_BATCH])
        grids = [(rng.randint(1, most), rng.randint(1, 12)) for _ in range(count)]
        used = sum(height * width for height, width in grids)
        rows = used + rng.choice([0, 30])
        table = layout.write(grids, rows)
        assert table.shape == layout.write([(1, 1)], rows).shape
        chunks = layout.read(torch.from_numpy(table), rows)
        assert sorted(torch.cat([c.squares[:, 0] for c in chunks]).tolist()) == list(range(rows))
        for kind in ["tile_blocks", "window_blocks"][: 1 + bool(layout.window_side)]:
            queries = []
            for chunk in chunks:
                for first, size, start, stop in getattr(chunk, kind).tolist():
                    first += 4 * chunk.start
                    assert not size or start <= first < first + size <= stop
                    queries += range(first, first + size)
            assert queries == list(range(4 * used))


@pytest.mark.parametrize(
    "squares, wave, sizes",
    [
        (1400, Fraction(132, 16), [192] * 24 + [128] * 7 + [96]),
        (1584, Fraction(132, 16), [192] * 33),
        (100, Fraction(132, 16), [64] * 6 + [16]),
        (3120, Fraction(26, 12), [192] * 65),
    ],
)
def test_the_last_wave_of_attention_has_the_smallest_blocks_that_fit_it(squares, wave, sizes):
    layout = TableLayout(4, 0, 4096, wave)
    [chunk] = layout.read(torch.from_numpy(layout.write([(1, squares)], squares)), squares)
    counts = chunk.tile_blocks[:, 1].tolist()
    assert counts == sizes + [0] * (len(counts) - len(sizes))


def test_one_pictures_nan_stays_out_of_its_neighbours(qwen, monkeypatch):
    tower, pictures = qwen.tower(), pictures_of(qwen, [(2, 3), (3, 3), (5, 2)])
    runner, tiles = TowerRunner(tower, bucketed=True, graphs=False), tiles_of(pictures)
    before, normalized = encode(runner, tiles), tower._normalized

    def poisoned(squares):
        pixels = normalized(squares)
        pixels[7] = pixels[25:] = torch.nan  # a square of the second picture, and the padding
        return pixels

    monkeypatch.setattr(tower, "_normalized", poisoned)
    first, second, third = encode(runner, tiles)
    assert second.code == Code.NUMERIC_FAULT and "vision tower" in second.message
    assert np.array_equal(first, before[0]) and np.array_equal(third, before[2])


def test_features_beyond_float16_stay_float32(write_qwen):
    qwen = write_qwen("qwen3")
    tower, (image,) = qwen.tower(), pictures_of(qwen, [(3, 4)])
    tower._deepstack[1].linears.append(lambda x: x * 1e6)
    runner, (tile,) = TowerRunner(tower, bucketed=False, graphs=False), tiles_of([image])
    expected = qwen.features(image) * np.repeat([1, 1, 1e6], 64)
    for rows in (*encode(runner, [tile]), encode_in_steps(runner, tile)):
        assert rows.dtype == np.float32 and error(rows, expected) < 1e-5


def test_a_file_gives_the_features_of_transformers_processor(qwen):
    image = picture(0, 333, 190)

    async def run():
        async with qwen.encoder() as encoder:
            for least, most in [(784, 1 << 24), (784, 20_000), (100_000, 200_000)]:
                limits = ImageLimits(min_pixels=least, max_pixels=most)
                rows = await rows_of(encoder, file_of(image), limits=limits)
                size = {"shortest_edge": least, "longest_edge": most}
                # torchvision's resize rounds a few pixels the other way from Pillow's.
                assert error(rows, qwen.features(image, size=size)) < 3e-3

    asyncio.run(run())


def test_a_tile_that_is_read_in_windows_is_encoded_once_without_a_cache(write_qwen):
    data = file_of(picture(0, 320, 320))

    async def run():
        async with write_qwen("qwen3").encoder(feature_cache_mib=0) as encoder:
            whole = await rows_of(encoder, data)
            windows = [await rows_of(encoder, data, range(n, n + 25)) for n in range(0, 100, 25)]
            assert np.array_equal(np.concatenate(windows), whole)
            assert encoder.tiles_encoded == 2

    asyncio.run(run())


def test_only_equal_salts_and_sizes_share_features(write_qwen):
    data = file_of(picture(0, 96, 96))

    async def run():
        async with write_qwen("qwen3").encoder() as encoder:
            counts = []
            for salt, most in [(b"a", 0), (b"a", 10**6), (b"b", 0), (b"", 0), (b"a", 4096)]:
                await rows_of(encoder, data, limits=ImageLimits(max_pixels=most), salt=salt)
                counts.append(encoder.tiles_encoded)
            assert counts == [1, 1, 2, 3, 4]

    asyncio.run(run())


def test_the_canary_ends_an_encoder_whose_weights_have_changed(write_qwen):
    async def run():
        async with write_qwen("qwen3.5").encoder() as encoder:
            runner = encoder.batcher._runner
            watching, began = (
                asyncio.ensure_future(watch_for_drift(encoder, "float32", 0)),
                runner.progress,
            )
            while runner.progress < began + 30 and not watching.done():  # several healthy runs
                await asyncio.sleep(0.01)
            assert not watching.done() and encoder.tiles_encoded == 0
            runner.tower._layers[1].mlp_norm.weight.mul_(1.2)
            with pytest.raises(FatalError, match="no longer gives the features"):
                await watching

    asyncio.run(run())


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_graphs_and_steps_on_a_gpu_are_as_exact_as_transformers(qwen, dtype):
    runner = TowerRunner(qwen.tower("cuda:0", dtype), bucketed=True, graphs=True)
    # Two batches of one bucket, a photo, a tile past the last bucket, and one of two chunks.
    batches = [GRIDS, [(10, 11)], [(28, 50)], [(55, 39)], [(70, 67)]]
    others = tiles_of(pictures_of(qwen, GRIDS), "cuda:0")
    for grids in batches:
        pictures = pictures_of(qwen, grids)
        tiles = tiles_of(pictures, "cuda:0")
        if grids is batches[-1]:
            results = [encode_in_steps(runner, *tiles, lambda: encode(runner, others))]
        else:
            results = encode(runner, tiles)
        exact, rounded = (
            np.concatenate([qwen.features(image, "cuda:0", kind) for image in pictures])
            for kind in (torch.float32, dtype)
        )
        assert error(np.concatenate(results), exact) < 2 * error(rounded, exact), grids


@pytest.mark.gpu
@pytest.mark.parametrize(
    "name, sizes",
    [
        ("qwen3", {"hidden_size": 1152, "intermediate_size": 4304}),
        ("qwen2.5", {"hidden_size": 1280, "intermediate_size": 3420}),
    ],
)
def test_any_size_fits_the_reserved_memory_and_compiles_nothing(write_qwen, name, sizes):
    """At the published widths. More layers would add weights, and no activations."""
    from triton import knobs

    qwen, compiled = write_qwen(name, columns=4096, num_heads=16, **sizes), []
    shapes = [(4090, 4090), (2000, 2000), (1240, 1754), (1600, 900), (333, 190), (31, 45)]
    files = [file_of(picture(0, 64, 64).resize(shape), "JPEG") for shape in shapes]
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved()

    async def run():
        async with qwen.encoder("cuda:0", "bfloat16") as encoder:
            reserved = torch.cuda.memory_reserved()
            assert reserved - before <= encoder_bytes(qwen.spec) - PROCESS_BYTES // 2
            with knobs.runtime.scope():
                knobs.runtime.jit_post_compile_hook = lambda **about: compiled.append(about["repr"])
                results = await asyncio.gather(*(rows_of(encoder, file) for file in files))
            assert all(np.isfinite(rows[::97]).all() for rows in results) and not compiled
            # Uploads come from another stream's pool, which start-up does not fill.
            assert torch.cuda.memory_reserved() - reserved <= 256 << 20

    asyncio.run(run())
