"""The pacer, on a clock that only the answers' work advances."""

import asyncio
from types import SimpleNamespace

import pytest

from chiasm_gateway.backend import pacing


async def settle():
    for _ in range(5):
        await asyncio.sleep(0)


@pytest.mark.parametrize("work_s, rest_s", [(0.004, 0.008), (30, 0.05)])
def test_a_round_is_followed_by_a_rest_as_long(monkeypatch, work_s, rest_s):
    now, rests, woken = 0.0, [], []
    monkeypatch.setattr(pacing, "time", SimpleNamespace(monotonic=lambda: now))

    async def answer(name, event):
        nonlocal now
        while await event.wait():
            event.clear()
            woken.append(name)
            now += work_s

    async def end_rest():
        rests.pop()[1]()
        await settle()

    async def scenario():
        loop = asyncio.get_running_loop()
        monkeypatch.setattr(loop, "call_later", lambda *timer: rests.append(timer))
        pacer, a, b = pacing.Pacer(), asyncio.Event(), asyncio.Event()
        tasks = [loop.create_task(answer("a", a)), loop.create_task(answer("b", b))]
        await settle()

        pacer.set_soon([a, b])
        await settle()
        assert woken == ["a", "b"] and [seconds for seconds, _ in rests] == [rest_s]

        for _ in range(3):
            pacer.set_soon([b])
            await settle()
        assert woken == ["a", "b"]
        await end_rest()
        assert woken == ["a", "b", "b"]

        await end_rest()
        assert not rests
        pacer.set_soon([a])
        assert a.is_set()
        for task in tasks:
            task.cancel()

    asyncio.run(scenario())
