"""Measures the host CPU that a token, a photo and a watched replica cost each service.

    python -m benchmarks.costs

It needs no GPU. The model is tiny, but its features are as wide as InternVL3-8B's, so the services
move as many bytes. The ranks and the tower, which a GPU would stand in for, are not counted.
"""

import asyncio
import tempfile
import time
from pathlib import Path

import aiohttp
import numpy as np

from benchmarks import checkpoint
from benchmarks.load import Inputs, Server, photo_requests
from tests.support.servers import CPU_FLOAT32, NO_CANARY, Gateway, serving

TOWER_THREAD_ONLY = {"OMP_NUM_THREADS": "1"}
WATCHED = 100


def cpu_s(process):
    return sum(process.cpu_times()[:2])


def loop_s(process):
    """Python runs one thread at a time, and the event loop's is the one that fills up."""
    return next(t.user_time + t.system_time for t in process.threads() if t.id == process.pid)


async def under_load(running):
    inputs = Inputs(None)
    services = {name: running.titled(f"chiasm-{name}")[0] for name in ("gateway", "llm", "encoder")}

    def clocks():
        return {name: np.array([loop_s(p), cpu_s(p)]) for name, p in services.items()}

    async def report(unit, count, requests, clients):
        before, (_, seconds), after = clocks(), await server.drain(requests, clients), clocks()
        for name in services:
            loop_ms, all_ms = 1e3 * (after[name] - before[name] - idle[name] * seconds) / count
            print(f"{unit}, {name}: {loop_ms:.3f} ms on its loop, {all_ms:.3f} ms in all")

    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as http:
        server = Server(http, running.url, None)
        await server.drain(photo_requests(server, inputs, 2, 2), 2)
        before, _, after = clocks(), await asyncio.sleep(20), clocks()
        idle = {name: (after[name] - before[name]) / 20 for name in services}
        # In this small vocabulary a word is nearly five tokens.
        texts = [server.request([inputs.text(104)], 1) for _ in range(200)]
        await report("a request of 500 tokens", 200, texts, 16)
        streams = [server.request([inputs.text(4)], 1000) for _ in range(64)]
        await report("a streamed token", 64_000, streams, 64)
        alone = [server.request([inputs.text(4)], 1000) for _ in range(4)]
        await report("a token in a message of its own", 4000, alone, 1)
        await report("a request with a photo", 64, photo_requests(server, inputs, 64, 1), 8)


def watching(running, model, folder):
    """The one LLM service stands for many, under as many names."""
    names = [Path(folder, str(n)) for n in range(WATCHED)]
    for name in names:
        name.symlink_to(running.address("llm").removeprefix("unix:"))
    targets = ",".join(f"unix:{name}" for name in names)
    with Gateway("chiasm_gateway", model, f"--llm={targets}") as gateway:
        gateway.wait_until(gateway.healthy)
        ends = {"caller": gateway.family()[0], "replica": running.titled("chiasm-llm")[0]}
        before = {end: loop_s(process) for end, process in ends.items()}
        time.sleep(20)
        for end, process in ends.items():
            spent_ms = 1e3 * (loop_s(process) - before[end]) / 20 / WATCHED
            print(f"a second of one watching another, {end}: {spent_ms:.3f} ms on its loop")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        wide = f"{scratch}/model"
        checkpoint.write("tiny-wide", wide)
        with serving(wide, *CPU_FLOAT32, NO_CANARY, env=TOWER_THREAD_ONLY) as started:
            asyncio.run(under_load(started))
            watching(started, wide, scratch)
