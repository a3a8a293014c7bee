"""The account of the gateway's memory."""

import asyncio
import threading
import types
from functools import partial

import pytest

from chiasm.core.errors import ChiasmError, Code
from chiasm_gateway import memory as module
from chiasm_gateway.memory import Memory

MIB = 1 << 20


def code_of(call, *arguments):
    with pytest.raises(ChiasmError, match="--request-memory-mib") as caught:
        call(*arguments)
    return caught.value.code


def test_bytes_are_shared_and_come_back():
    memory = Memory(256 * MIB)
    with memory.account() as first, memory.account() as second:
        first.charge(95 * MIB)
        assert code_of(second.charge, MIB) == Code.OVERLOADED
        first.refund(MIB)
        second.charge(MIB)
    first.charge(1)  # from a thread that outlived its request
    assert memory.kept_bytes == 0


def test_what_could_never_fit_is_not_worth_a_retry():
    memory = Memory(256 * MIB)
    with memory.account() as account:
        assert code_of(account.charge, 96 * MIB) == Code.REQUEST_TOO_LARGE
    assert code_of(asyncio.run, memory.run(print, 97 * MIB)) == Code.REQUEST_TOO_LARGE


class Gated:
    """Numbered pieces of work, each of which runs until its gate opens."""

    def __init__(self, memory, workspaces):
        self.begun, self.gates = [], [threading.Event() for _ in workspaces]
        self.tasks = [
            asyncio.ensure_future(memory.run(partial(self._work, n), size))
            for n, size in enumerate(workspaces)
        ]

    def _work(self, number):
        self.begun.append(number)
        return self.gates[number].wait(10) and number

    async def until_begun(self, count):
        while len(self.begun) < count:
            await asyncio.sleep(0.01)
        await asyncio.sleep(0.1)
        return sorted(self.begun)


def test_a_burst_is_prepared_a_few_at_a_time_and_in_order(monkeypatch):
    monkeypatch.setattr(module, "_SLOT_S", 60)

    async def run():
        work = Gated(memory := Memory(MIB), [1] * 6)
        assert await work.until_begun(3) == [0, 1, 2]
        work.tasks.pop(3).cancel()  # one that waits never runs
        work.tasks.pop(0).cancel()  # one that runs frees its slot
        assert await work.until_begun(4) == [0, 1, 2, 4]
        for gate in work.gates:
            gate.set()
        assert await asyncio.gather(*work.tasks) == [1, 2, 4, 5]
        while memory.workspace_bytes:
            await asyncio.sleep(0.01)

    asyncio.run(asyncio.wait_for(run(), 20))


def test_work_waits_for_workspace_which_a_cancelled_thread_keeps():
    async def run():
        work = Gated(Memory(256), [60, 60, 30])
        assert await work.until_begun(2) == [0, 2]
        work.tasks.pop(0).cancel()
        assert await work.until_begun(2) == [0, 2]
        for gate in work.gates:
            gate.set()
        assert await asyncio.gather(*work.tasks) == [1, 2]

    asyncio.run(asyncio.wait_for(run(), 20))


def test_each_of_a_burst_is_woken_only_for_its_turn():
    wakes = []

    @types.coroutine
    def counting(coroutine):
        for future in coroutine.__await__():
            wakes.append(1)
            yield future

    async def one(memory):
        await counting(memory.run(int, 40))

    async def run():
        memory = Memory(256)
        await asyncio.gather(*(one(memory) for _ in range(300)))

    asyncio.run(run())
    assert len(wakes) <= 3 * 300


def test_work_that_is_cancelled_around_its_turn_keeps_no_workspace():
    async def run():
        work = Gated(memory := Memory(256), [90] * 4)
        await work.until_begun(1)
        work.tasks[1].cancel()
        free = memory._free

        def free_and_cancel(size_bytes):
            free(size_bytes)
            work.tasks[2].cancel()  # it has its workspace, but has not run again

        memory._free = free_and_cancel
        for gate in work.gates:
            gate.set()
        assert await work.tasks[3] == 3 and work.begun == [0, 3]
        assert memory.workspace_bytes == 0

    asyncio.run(asyncio.wait_for(run(), 20))


def test_slow_work_holds_up_no_other():
    async def run():
        memory, gate = Memory(MIB), threading.Event()
        slow = [asyncio.ensure_future(memory.run(partial(gate.wait, 10), 0)) for _ in range(4)]
        await asyncio.sleep(0)
        await memory.run(gate.set, 0)
        assert await asyncio.gather(*slow) == [True] * 4

    asyncio.run(run())
