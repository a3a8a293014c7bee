"""The encoder's batching, over a runner that stands in for a GPU."""

import asyncio
import threading
from types import SimpleNamespace

import pytest

from chiasm.core.errors import FatalError
from chiasm_encoder.batcher import Batcher, EncodeTask


class TowerRunner:
    """A tile is a letter, and its features are the capital. A large tile takes 50 steps."""

    batch_rows, batch_tiles, large_rows, progress = 8, 6, 10, 0

    def __init__(self, wait=lambda: None, ready_after=0):
        self.batches, self.ready_after, self._wait = [], ready_after, wait

    def attach(self):
        pass

    def launch(self, tiles, adapter):
        self.batches.append(tiles)
        return SimpleNamespace(tiles=tiles, ready=lambda: len(self.batches) >= self.ready_after)

    def collect(self, launched):
        self._wait()
        return [tile.upper() for tile in launched.tiles]

    def run_in_steps(self, tile, adapter):
        for _ in range(50):
            self.batches.append([tile])
            self._wait()
            yield
        return tile.upper()


async def encode(runner, images, cancelled="", orders=None, rows=None):
    batcher, loop = Batcher(runner, stall_timeout_s=0.3), asyncio.get_running_loop()
    futures = {tile: loop.create_future() for image in images for tile in image}
    for image, order in zip(images, orders or range(len(images)), strict=True):
        batcher.submit([EncodeTask(t, (rows or {}).get(t, 1), futures[t], order) for t in image])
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
    assert asyncio.run(encode(runner, ["ab", "vwxyz", "cde"], orders=[0, 1, 0])) == "ABVWXYZCDE"
    assert ["".join(batch) for batch in runner.batches] == ["abcde", "vwxyz"]


def test_a_batch_keeps_to_its_budget_of_rows_and_tiles_unless_it_is_one_tile():
    runner = TowerRunner()
    asyncio.run(encode(runner, "abcde", rows={"a": 3, "b": 6, "c": 2, "d": 10}))
    assert ["".join(batch) for batch in runner.batches] == ["a", "bc", "d", "e"]
    runner = TowerRunner()
    asyncio.run(encode(runner, "abcdefg"))
    assert ["".join(batch) for batch in runner.batches] == ["abcdef", "g"]


@pytest.mark.parametrize("cancel", [False, True])
def test_a_small_tile_runs_between_the_steps_of_a_large_one(cancel):
    async def run():
        loop, permits = asyncio.get_running_loop(), threading.Semaphore(3)
        runner = TowerRunner(permits.acquire)
        batcher, (large, small, last) = Batcher(runner, 10), [loop.create_future() for _ in "xay"]
        running = asyncio.ensure_future(batcher.run())
        batcher.submit([EncodeTask("x", 11, large, 0), EncodeTask("y", 11, last, 1)])
        while len(runner.batches) < 4:
            await asyncio.sleep(0.001)
        batcher.submit([EncodeTask("a", 1, small, 2)])
        if cancel:
            large.cancel()
        permits.release(1000)
        assert await asyncio.gather(small, last) == ["A", "Y"]
        order = "".join(tile for batch in runner.batches for tile in batch)
        assert order == "xxxxa" + "x" * (0 if cancel else 46) + "y" * 50
        assert cancel or large.result() == "X"
        running.cancel()

    asyncio.run(run())


def test_tiles_that_come_during_a_batch_are_launched_behind_it():
    async def run():
        runner, loop = TowerRunner(ready_after=2), asyncio.get_running_loop()
        batcher, futures = Batcher(runner, 10), [loop.create_future() for _ in "ab"]
        running = asyncio.ensure_future(batcher.run())
        batcher.submit([EncodeTask("a", 1, futures[0])])
        await asyncio.sleep(0.1)
        assert not futures[0].done()
        batcher.submit([EncodeTask("b", 1, futures[1])])
        assert await asyncio.gather(*futures) == ["A", "B"]
        running.cancel()

    asyncio.run(run())


def test_a_batch_that_never_ends_ends_the_service():
    with pytest.raises(FatalError, match=r"no progress for 0\.3 s"):
        asyncio.run(encode(runner := TowerRunner(ready_after=2), ["a"]))
    runner.ready_after = 0


def test_a_tower_that_hangs_ends_the_service():
    with pytest.raises(FatalError, match=r"no progress for 0\.3 s"):
        asyncio.run(encode(TowerRunner(threading.Event().wait), ["a"]))


def test_a_stall_is_reported_before_the_timeout_and_withdrawn_when_it_ends():
    async def run():
        resume, result = threading.Event(), asyncio.get_running_loop().create_future()
        batcher = Batcher(TowerRunner(resume.wait), stall_timeout_s=2)
        running = asyncio.ensure_future(batcher.run())
        batcher.submit([EncodeTask("a", 1, result)])
        while not (batcher.problem or running.done()):
            await asyncio.sleep(0.01)
        assert "no progress for 2 s" in batcher.problem
        resume.set()
        while batcher.problem and not running.done():
            await asyncio.sleep(0.01)
        assert not running.done() and await result == "A"

    asyncio.run(run())


def test_a_tower_that_fails_ends_the_service():
    with pytest.raises(FatalError, match="ZeroDivisionError"):
        asyncio.run(encode(TowerRunner(lambda: 1 / 0), ["a"]))
