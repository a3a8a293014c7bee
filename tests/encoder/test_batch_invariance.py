"""With --batch-invariant, a picture's features have the same bits whatever else is encoded."""

import asyncio
from unittest import mock

import numpy as np
import pytest

from chiasm.core.generation import ImageLimits
from chiasm.models import describe
from chiasm.models.checkpoint import Checkpoint
from chiasm.options import ComputeOptions, EncoderOptions
from chiasm_encoder import service
from chiasm_encoder.runner import TowerRunner
from tests.support.pictures import file_of, picture

LIMITS = ImageLimits(max_tiles=2, min_pixels=1)
SIZES = [(64, 64), (900, 450), (33, 190), (96, 160), (300, 600)]
FILES = [file_of(picture(seed, *size), "JPEG") for seed, size in enumerate(SIZES)]


def loaded(folder, compute, **options):
    checkpoint = Checkpoint.open(str(folder))
    return service.load(
        checkpoint, describe(checkpoint), compute, EncoderOptions(**options)
    ).encoder


async def is_invariant(encoder):
    """Alone, then all at once, and then with each picture's last row of features cached first."""

    async def rows_of(data, salt, first=0):
        source = await encoder.open(data, LIMITS, salt)
        parts = encoder.encode(source, range(source.plan.rows)[first:])
        return np.concatenate([rows async for _, rows in parts]).tobytes()

    async def all_at_once(tiles):
        """The tiles are held back until all are ready, or they might never meet in a batch."""
        held = []
        with mock.patch.object(encoder.batcher, "submit", held.extend):
            results = asyncio.gather(*(rows_of(data, b"together") for data in FILES))
            async with asyncio.timeout(60):
                while len(held) < tiles:
                    await asyncio.sleep(0.01)
        encoder.batcher.submit(held)
        return await results

    batching = asyncio.ensure_future(encoder.batcher.run())
    try:
        before = encoder.tiles_encoded
        alone = [await rows_of(data, b"alone") for data in FILES]
        together = await all_at_once(encoder.tiles_encoded - before)
        await asyncio.gather(*(rows_of(data, b"in parts", -2) for data in FILES))
        in_parts = await asyncio.gather(*(rows_of(data, b"in parts") for data in FILES))
    finally:
        batching.cancel()
    return alone == together == in_parts


@pytest.mark.parametrize("flag", [True, False])
@pytest.mark.parametrize("shape", ["tiny", "tiny-qwen2.5-vl"])
def test_only_the_flag_hides_the_batch(write_checkpoint, shape, flag):
    """The CPU pads and batches as a GPU does, and one product's result depends on its rows."""

    def as_on_a_gpu(tower, **settings):
        embed = tower._patch_embedding
        tower._patch_embedding = lambda x: embed(x) * (1 + 1e-5 * len(x))
        return TowerRunner(tower, **settings | {"bucketed": True})

    compute = ComputeOptions(device="cpu", dtype="float32", batch_invariant=flag)
    with mock.patch.object(service, "TowerRunner", as_on_a_gpu):
        encoder = loaded(write_checkpoint(shape), compute)
    assert asyncio.run(is_invariant(encoder)) == flag


@pytest.mark.gpu
@pytest.mark.parametrize("quantization", [None, "fp8"])
@pytest.mark.parametrize("tower", ["tiled", "native"])
def test_the_bits_are_the_same_on_a_gpu(tiny, write_qwen, tower, quantization):
    sizes = {"hidden_size": 1152, "intermediate_size": 4304, "num_heads": 16}
    folder = tiny if tower == "tiled" else write_qwen("qwen3.5", **sizes).folder
    compute = ComputeOptions(device="cuda:0", batch_invariant=True, require_kernels=True)
    assert asyncio.run(is_invariant(loaded(folder, compute, encoder_quantization=quantization)))
