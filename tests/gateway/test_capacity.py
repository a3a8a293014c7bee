"""What the gateway may hold at once."""

import asyncio
import contextlib
import threading
from functools import partial

import pytest

from chiasm.core.errors import ChiasmError, Code
from chiasm_gateway import capacity as module
from chiasm_gateway.capacity import MAX_HELD_BYTES, MAX_PREPARING, Capacity


def test_bytes_are_shared_and_come_back():
    capacity = Capacity()
    with capacity.share() as first, capacity.share() as second:
        first(MAX_HELD_BYTES - 1)
        with pytest.raises(ChiasmError) as caught:
            second(2)
        assert caught.value.code == Code.OVERLOADED
        first(-1)
        second(2)
    first(1)  # from a thread that outlived its request
    with capacity.share() as third:
        third(MAX_HELD_BYTES)


def test_the_line_for_preparing_is_bounded():
    capacity = Capacity()
    for _ in range(2):
        with contextlib.ExitStack() as stack:
            for _ in range(MAX_PREPARING):
                stack.enter_context(capacity.preparing())
            with pytest.raises(ChiasmError, match="full"):
                stack.enter_context(capacity.preparing())


def test_a_burst_is_prepared_a_few_at_a_time_and_in_order(monkeypatch):
    monkeypatch.setattr(module, "_TURN_S", 60)
    begun, gates = [], [threading.Event() for _ in range(6)]

    def work(number):
        begun.append(number)
        return gates[number].wait(10) and number

    async def until_begun(count):
        while len(begun) < count:
            await asyncio.sleep(0.01)
        await asyncio.sleep(0.1)
        return sorted(begun)

    async def run():
        capacity = Capacity()
        tasks = [asyncio.ensure_future(capacity.in_turn(partial(work, n))) for n in range(6)]
        assert await until_begun(3) == [0, 1, 2]
        tasks.pop(3).cancel()  # one that waits never runs
        tasks.pop(0).cancel()  # one that runs frees its turn
        assert await until_begun(4) == [0, 1, 2, 4]
        for gate in gates:
            gate.set()
        assert await asyncio.gather(*tasks) == [1, 2, 4, 5]

    asyncio.run(asyncio.wait_for(run(), 20))


def test_slow_work_holds_up_no_other():
    async def run():
        capacity, gate = Capacity(), threading.Event()
        slow = [asyncio.ensure_future(capacity.in_turn(partial(gate.wait, 10))) for _ in range(4)]
        await asyncio.sleep(0)
        await capacity.in_turn(gate.set)
        assert await asyncio.gather(*slow) == [True] * 4

    asyncio.run(run())
