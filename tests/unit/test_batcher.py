"""The encoder's batching, over a runner that stands in for a GPU."""

import asyncio
import threading

import pytest

from chiasm.errors import FatalError
from chiasm_encoder.batcher import Batcher


class Runner:
    asynchronous, max_tiles, progress = True, 8, 0

    def __init__(self, wait=lambda: None):
        self.batches, self._wait = [], wait

    def attach(self):
        pass

    def launch(self, tiles):
        self.batches.append(tiles)
        return tiles

    def collect(self, tiles):
        self._wait()
        return [tile.upper() for tile in tiles]


async def encode(runner, images, cancelled=""):
    batcher, loop = Batcher(runner, stall_timeout_s=1), asyncio.get_running_loop()
    futures = {tile: loop.create_future() for image in images for tile in image}
    for image in images:
        batcher.submit([(tile, futures[tile]) for tile in image])
    for tile in cancelled:
        futures.pop(tile).cancel()
    results = asyncio.gather(*futures.values())
    tasks = [results, asyncio.ensure_future(batcher.run())]
    (done,), _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    return "".join(done.result())


def test_tiles_of_different_images_share_equal_batches():
    runner = Runner()
    assert asyncio.run(encode(runner, ["abc", "defg", "hij"], cancelled="b")) == "ACDEFGHIJ"
    assert ["".join(batch) for batch in runner.batches] == ["acdef", "ghij"]


def test_a_tower_that_hangs_ends_the_service():
    with pytest.raises(FatalError, match="no progress for 1 s"):
        asyncio.run(encode(Runner(threading.Event().wait), ["a"]))


def test_a_tower_that_fails_ends_the_service():
    with pytest.raises(FatalError, match="ZeroDivisionError"):
        asyncio.run(encode(Runner(lambda: 1 / 0), ["a"]))
