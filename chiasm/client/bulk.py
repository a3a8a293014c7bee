"""Sends any number of requests, a bounded few at a time, through restarts of the server."""

import asyncio
import contextlib
import logging
import random
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator
from functools import partial
from typing import Protocol

from chiasm.client.gateway import Gateway, Json, encode
from chiasm.core.errors import ChiasmError, Code, FatalError, invalid

log = logging.getLogger(__name__)

# No more pictures are read while requests of this size together are in flight.
_BUDGET_BYTES = 256 << 20
# Requests whose pictures are being read at once.
_READERS = 16
# A request may itself be what crashes the server. Those that have failed this often are retried one
# at a time, so that such a request cannot use up the others' attempts.
_SHARED_ATTEMPTS = 2
_ATTEMPTS = 4
_PAUSE_S = 0.5


def in_flight_for(max_batch_size: int) -> int:
    """A full batch and half as many queued, so that the server never waits for the client."""
    return max_batch_size + max(8, max_batch_size // 2)


class BulkRequest(Protocol):
    """One request of a job, which stores its own outcome."""

    def body(self) -> Json:
        """Builds the request. It runs in a thread, since it reads pictures."""

    async def send(self, gateway: Gateway, body: bytes) -> None:
        """Sends it and stores the answer. It is called again after a temporary failure."""

    def fail(self, error: ChiasmError) -> None:
        """Stores an error in place of the answer."""


class Bulk:
    """Sends one job's requests, `in_flight` at a time.

    A server that is down gets `wait_s` to come back.
    """

    def __init__(self, gateway: Gateway, in_flight: int, wait_s: float) -> None:
        self._gateway = gateway
        self._in_flight = in_flight
        self._wait_s = wait_s
        self._readers = asyncio.Semaphore(_READERS)
        self._in_flight_bytes = 0
        self._has_room = asyncio.Event()
        self._has_room.set()
        self._lone_retry = asyncio.Lock()
        self._recovery = asyncio.Lock()
        self._down = False
        self._answered_at = 0.0

    async def run(self, requests: Iterable[BulkRequest]) -> None:
        """Answers or fails each request once. Raises `FatalError` if no more can be answered."""
        waiting = iter(requests)
        try:
            async with asyncio.TaskGroup() as workers:
                for _ in range(self._in_flight):
                    workers.create_task(self._work(waiting))
        except ExceptionGroup as group:
            raise group.exceptions[0] from None

    async def _work(self, waiting: Iterator[BulkRequest]) -> None:
        while await self._serve_next(waiting):
            pass

    async def _serve_next(self, waiting: Iterator[BulkRequest]) -> bool:
        async with self._readers:
            while not self._has_room.is_set():
                await self._has_room.wait()
            if (request := next(waiting, None)) is None:
                return False
            body = await asyncio.to_thread(_prepare, request)
        if isinstance(body, ChiasmError):
            request.fail(body)
            return True
        self._count_bytes(len(body))
        try:
            await self._retry(partial(request.send, self._gateway, body))
        except ChiasmError as error:
            if error.code in (Code.INVALID_API_KEY, Code.MODEL_NOT_FOUND):
                raise FatalError(error.message) from None  # every other request would fail too
            request.fail(error)
        finally:
            self._count_bytes(-len(body))
        return True

    def _count_bytes(self, size_bytes: int) -> None:
        self._in_flight_bytes += size_bytes
        (self._has_room.set if self._in_flight_bytes < _BUDGET_BYTES else self._has_room.clear)()

    async def _retry(self, send: Callable[[], Awaitable[None]]) -> None:
        failures, began = 0, time.monotonic()
        while True:
            async with (
                self._lone_retry if failures >= _SHARED_ATTEMPTS else contextlib.nullcontext()
            ):
                await self._recover()
                try:
                    await send()
                    self._answered_at = time.monotonic()
                    return
                except ChiasmError as error:
                    if error.code in (Code.BACKEND_UNAVAILABLE, Code.TIMEOUT):
                        self._down, failures = True, failures + 1
                        if failures < _ATTEMPTS:
                            continue
                        message = f"{error} It was tried {failures} times."
                        raise ChiasmError(error.code, message) from None
                    if error.code != Code.OVERLOADED:
                        raise
                    if time.monotonic() - max(began, self._answered_at) > self._wait_s:
                        raise self._giving_up(error) from None
            await asyncio.sleep(_PAUSE_S * random.uniform(1, 3))

    async def _recover(self) -> None:
        """After a failure, one request polls the server's health and the others wait behind it."""
        async with self._recovery:
            deadline, told = time.monotonic() + self._wait_s, False
            while self._down:
                await asyncio.sleep(_PAUSE_S)  # /health may not show the failure at once
                try:
                    await self._gateway.check_health()
                    self._down = False
                except ChiasmError as error:
                    if time.monotonic() > deadline:
                        raise self._giving_up(error) from None
                    if not told:
                        log.warning("%s Waiting up to %g s for the server.", error, self._wait_s)
                        told = True

    def _giving_up(self, error: ChiasmError) -> FatalError:
        return FatalError(f"The server has taken no request for {self._wait_s:g} s: {error}")


def _prepare(request: BulkRequest) -> bytes | ChiasmError:
    try:
        return encode(request.body())
    except ChiasmError as error:
        return error
    except Exception as error:  # a caller's objects can raise anything, and the rest must finish
        return invalid(f"The request cannot be built: {type(error).__name__}: {error}.")
