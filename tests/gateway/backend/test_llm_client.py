"""The gateway's client of the LLM service, while its pacer holds every token that it may."""

import asyncio
import time

from chiasm.core.generation import Generation, Sampling
from chiasm.models.checkpoint import Checkpoint
from chiasm_gateway.backend.llm_client import LlmClient
from chiasm_gateway.backend.pacing import Pacer
from chiasm_gateway.backend.stream import Caller
from chiasm_gateway.memory import Account, Memory
from tests.support.gateways import in_background


def test_the_first_token_and_the_end_do_not_wait(server, tiny, monkeypatch):
    async def batches():
        client = LlmClient(
            server.address("llm"), Checkpoint.open(str(tiny)).identity(weights=False)
        )
        watching = asyncio.ensure_future(client.replicas.run())
        await client.replicas.all_up()
        generation = Generation([5, 6, 7], [], [], Sampling(temperature=0), 200, [])
        caller = Caller(time.monotonic() + 120, Account(Memory(1 << 30)))
        async with asyncio.timeout(120):
            found = [tokens async for tokens in client.generate(generation, caller)]
        watching.cancel()
        return [[token.id for token in tokens] for tokens in found]

    paced = in_background(batches()).result()
    monkeypatch.setattr(Pacer, "set_soon", lambda *_: None)
    first, rest = in_background(batches()).result()
    assert first + rest == [token for tokens in paced for token in tokens]
    assert len(first + rest) == 200 and len(paced) > 2
