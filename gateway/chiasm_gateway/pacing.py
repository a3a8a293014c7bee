"""Keeps streaming from filling the event loop.

Each chunk costs a write to a socket, and many fast answers bring more tokens than one loop can send
one by one. The backlog would grow without end, with every new request's first token behind it.
"""

import asyncio
import time
from collections.abc import Iterable

# A pause of the whole process is not the answers' work, and must not be doubled.
_LONGEST_REST_S = 0.05


class Pacer:
    """Wakes answers in rounds, and rests after each for as long as it took.

    Tokens that come meanwhile share a chunk. While the loop is under half busy, none waits.
    """

    def __init__(self) -> None:
        self._due: list[asyncio.Event] = []
        self._idle = True

    def set_soon(self, events: Iterable[asyncio.Event]) -> None:
        self._due += events
        if self._idle:
            self._idle = False
            self._round()

    def _round(self) -> None:
        due, self._due = self._due, []
        for event in due:
            event.set()
        if due:
            # Callbacks run in order, so this one follows the tasks that have just been woken.
            asyncio.get_running_loop().call_soon(self._rest, time.monotonic())
        else:
            self._idle = True

    def _rest(self, began: float) -> None:
        rest_s = min(time.monotonic() - began, _LONGEST_REST_S)
        asyncio.get_running_loop().call_later(rest_s, self._round)
