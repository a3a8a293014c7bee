"""A rank's connection to the front, and the heartbeat that travels on it."""

import os
import select
import socket
import threading
import time

from chiasm_llm.framing import Deframer, frame
from chiasm_llm.messages import Beat, ToFront, ToRank

_BEAT_EVERY_S = 0.25


class Link:
    """A rank's socket to the front.

    The heartbeat has a thread of its own, so it goes on while the rank waits in a collective.
    """

    def __init__(self, descriptor: int) -> None:
        # Whether the rank has work that should be making progress.
        self.busy = False
        self._progress = 0
        self._socket = socket.socket(fileno=descriptor)
        self._socket.setblocking(True)
        self._deframer = Deframer(ToRank)
        self._sending = threading.Lock()
        threading.Thread(target=self._beat, name="heartbeat", daemon=True).start()

    def advance(self) -> None:
        """Counts progress, for the watchdog."""
        self._progress += 1

    def send(self, message: ToFront) -> None:
        try:
            with self._sending:
                self._socket.sendall(frame(message))
        except OSError:
            os._exit(1)  # the front is gone

    def receive(self, timeout_s: float | None) -> list[ToRank]:
        """Whatever has come, after waiting this long at most for the first bytes."""
        messages: list[ToRank] = []
        while select.select([self._socket], [], [], timeout_s)[0]:
            if not (data := self._socket.recv(1 << 17)):
                os._exit(1)
            messages += self._deframer.feed(data)
            timeout_s = 0
        return messages

    def _beat(self) -> None:
        while True:
            self.send(Beat(self._progress, self.busy))
            time.sleep(_BEAT_EVERY_S)
