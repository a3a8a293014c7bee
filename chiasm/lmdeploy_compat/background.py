"""Runs a list of requests on another thread's event loop, so that the caller's does not matter."""

import asyncio
import contextlib
import logging
import queue
import threading
from collections.abc import Callable, Generator, Sequence

import uvloop

from chiasm.client.bulk import Bulk
from chiasm.client.gateway import Gateway, Json
from chiasm.core.errors import ChiasmError, Code, FatalError
from chiasm.lmdeploy_compat.answers import Response, Whole, failure
from chiasm.options.client import WAIT_S

log = logging.getLogger(__name__)


def responses(
    gateway: Gateway, in_flight: int, kind: type[Whole], bodies: Sequence[Callable[[], Json]]
) -> Generator[Response]:
    """In the order of arrival. Closing the generator, or Ctrl-C, cancels what is unanswered."""
    arrivals: queue.SimpleQueue[Response | None] = queue.SimpleQueue()

    async def send() -> None:
        requests = (kind(index, body, arrivals.put) for index, body in enumerate(bodies))
        async with gateway:
            await Bulk(gateway, in_flight, WAIT_S).run(requests)

    def run() -> None:
        try:
            loop.run_until_complete(asyncio.wait([task]))
            loop.run_until_complete(loop.shutdown_asyncgens())
        finally:
            loop.close()
            arrivals.put(None)

    loop = uvloop.new_event_loop()  # nest_asyncio patches the standard one
    task = loop.create_task(send())
    threading.Thread(target=run, name="pipeline", daemon=True).start()
    unfinished = set(range(len(bodies)))
    try:
        while response := arrivals.get():
            if response.finish_reason:
                unfinished.remove(response.index)
            yield response
    finally:
        with contextlib.suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(task.cancel)
    try:
        task.result()
    except FatalError as error:  # raising it would lose the answers that are already in
        log.error("%d prompt(s) cannot be answered. %s", len(unfinished), error)
        for index in sorted(unfinished):
            yield failure(index, ChiasmError(Code.BACKEND_UNAVAILABLE, str(error)))
