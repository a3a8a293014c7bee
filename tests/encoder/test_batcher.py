"""The encoder's batching, over a runner that stands in for a GPU."""

import asyncio
import threading
from types import SimpleNamespace

import pytest

from chiasm.core.errors import FatalError
from chiasm_encoder.batcher import Batcher, EncodeTask


class TowerRunner:
    max_tiles, progress = 8, 0

    def __init__(self, wait=lambda: None, ready_after=0):
        self.batches, self.ready_after, self._wait = [], ready_after, wait

    def attach(self):
        pass

    def launch(self, tiles):
        self.batches.append(tiles)
        return SimpleNamespace(tiles=tiles, ready=lambda: len(self.batches) >= self.ready_after)

    def collect(self, launched):
        self._wait()
        return [tile.upper() for tile in launched.tiles]


async def encode(runner, images, cancelled="", turns=None):
    batcher, loop = Batcher(runner, stall_timeout_s=1), asyncio.get_running_loop()
    futures = {tile: loop.create_future() for image in images for tile in image}
    for image, turn in zip(images, turns or range(len(images)), strict=True):
        batcher.submit([EncodeTask(tile, futures[tile], turn) for tile in image])
    for tile in cancelled:
        futures.pop(tile).cancel()
    results = asyncio.gather(*futures.values())
    tasks = [results, asyncio.ensure_future(batcher.run())]
    (done,), _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    return "".join(done.result())


def test_tiles_of_different_images_share_equal_batches():
    runner = TowerRunner()
    assert asyncio.run(encode(runner, ["abc", "defg", "hij"], cancelled="b")) == "ACDEFGHIJ"
    assert ["".join(batch) for batch in runner.batches] == ["acdef", "ghij"]


def test_an_image_that_was_asked_for_first_goes_first_though_it_was_decoded_later():
    runner = TowerRunner()
    assert asyncio.run(encode(runner, ["ab", "vwxyz", "cde"], turns=[0, 1, 0])) == "ABVWXYZCDE"
    assert ["".join(batch) for batch in runner.batches] == ["abcde", "vwxyz"]


def test_tiles_that_come_during_a_batch_are_launched_behind_it():
    async def run():
        runner, loop = TowerRunner(ready_after=2), asyncio.get_running_loop()
        batcher, futures = Batcher(runner, 10), [loop.create_future() for _ in "ab"]
        running = asyncio.ensure_future(batcher.run())
        batcher.submit([EncodeTask("a", futures[0])])
        await asyncio.sleep(0.1)
        assert not futures[0].done()
        batcher.submit([EncodeTask("b", futures[1])])
        assert await asyncio.gather(*futures) == ["A", "B"]
        running.cancel()

    asyncio.run(run())


def test_a_batch_that_never_ends_ends_the_service():
    with pytest.raises(FatalError, match="no progress for 1 s"):
        asyncio.run(encode(runner := TowerRunner(ready_after=2), ["a"]))
    runner.ready_after = 0


def test_a_tower_that_hangs_ends_the_service():
    with pytest.raises(FatalError, match="no progress for 1 s"):
        asyncio.run(encode(TowerRunner(threading.Event().wait), ["a"]))


def test_a_tower_that_fails_ends_the_service():
    with pytest.raises(FatalError, match="ZeroDivisionError"):
        asyncio.run(encode(TowerRunner(lambda: 1 / 0), ["a"]))
