"""Keeps streaming from filling the event loop.

Each chunk costs a write to a socket, and many fast answers bring more tokens than one loop can send
one by one. The backlog would grow without end, with every new request's first token behind it.
"""

import asyncio
import time
from collections.abc import Iterable

# If the whole process was paused during a round, resting as long would double the delay.
_LONGEST_REST_S = 0.05


class Pacer:
    """A throttle that gives streaming at most about half of the event loop's time.

    It wakes the answers that have new tokens in rounds, and after each round rests for as long as
    that took. Tokens that arrive during a rest share one chunk.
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
