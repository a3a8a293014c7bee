"""The front's limits and clocks, with the ranks' part played by the test."""

import asyncio
from types import SimpleNamespace

import pytest

from chiasm.core.errors import ChiasmError, Code
from chiasm.observe.observer import Observer
from chiasm.observe.origin import Origin
from chiasm.options import CommonOptions, LlmOptions
from chiasm_llm.front.requests import HeldFiles, Requests
from chiasm_llm.front.timeline import Timeline
from chiasm_llm.messages import Fetch, Load, Report, Started

GIB = 1 << 30


class Front:
    def __init__(self, **options):
        async def frozen_encoder(*_):
            yield await asyncio.Future()

        fetcher, self.errors = SimpleNamespace(fetch=frozen_encoder), {}
        self.requests = Requests(
            lambda _: None, fetcher, Observer("llm"), CommonOptions(), LlmOptions(**options)
        )

    def open(self, tenant="", files=None):
        def sink(error):
            self.errors[request.id] = error

        request = self.requests.open(sink, Origin.of({}), tenant, files or HeldFiles(0), 0)
        return request

    def refuses(self, *arguments):
        with pytest.raises(ChiasmError) as caught:
            self.open(*arguments)
        return caught.value.code == Code.OVERLOADED

    def hear(self, *notices):
        self.requests.on_report(Report(list(notices), [], Load()))


def test_a_tenant_that_fills_the_queue_makes_room_for_another():
    async def scene():
        front = Front(max_batch_size=1, max_queue_size=5)
        flood = [front.open("flood") for _ in range(6)]
        front.hear(Started(flood[5].id, 0))
        assert front.refuses("flood")
        for _ in range(3):
            front.open("other")
        assert front.refuses("other") and front.refuses("flood")
        assert {n: error.code for n, error in front.errors.items()} == {
            request.id: Code.OVERLOADED for request in flood[2:5]
        }

    asyncio.run(scene())


def test_shared_files_count_once_and_until_their_last_request_ends():
    async def scene():
        front, files = Front(), HeldFiles(3 * GIB)
        choices = [front.open("", files) for _ in range(128)]
        for request in choices:
            assert front.refuses("", HeldFiles(2 * GIB))
            front.requests.cancel(request)
        flood = [front.open("flood", HeldFiles(GIB)) for _ in range(4)]
        front.open("other", HeldFiles(1))
        assert list(front.errors) == [flood[3].id]

    asyncio.run(scene())


def test_the_queue_timeout_runs_until_prefill_starts():
    async def scene():
        front = Front(queue_timeout=0.01)
        queued, fetching, started = (front.open() for _ in range(3))
        fetching.images = [None]
        front.hear(Fetch(fetching.id, 0, 0, []), Started(started.id, 0))
        await asyncio.sleep(0.05)
        assert list(front.errors) == [queued.id, fetching.id]
        assert "--queue-timeout), behind" in front.errors[queued.id].message
        assert "--queue-timeout), for the encoder" in front.errors[fetching.id].message

    asyncio.run(scene())


@pytest.mark.parametrize(
    "points, queue_s, fetch_s, prefill_s",
    [
        ({"started": 30}, 28, 0, 70),
        ({"fetching": 10, "first_rows": 15, "started": 30}, 23, 5, 70),
        ({"fetching": 10, "first_rows": 50, "started": 30}, 8, 40, 50),
        ({"fetching": 10}, 8, 90, 0),
        ({}, 98, 0, 0),
    ],
)
def test_the_timeline_counts_every_wait_for_a_step_as_queueing(points, queue_s, fetch_s, prefill_s):
    stages = Timeline(opened=1, submitted=2, **points).until(100, 0).stages_s()
    assert [stages[name] for name in ("queue", "transfer", "prefill")] == [
        queue_s,
        fetch_s,
        prefill_s,
    ]
    assert sum(stages.values()) == 99
