"""Carries out the scheduler's fetches: image rows go into the arena's pages."""

import contextlib
from collections import deque
from collections.abc import AsyncGenerator

import numpy as np

from chiasm.core.errors import ChiasmError, Code
from chiasm_llm.arena import Arena
from chiasm_llm.front.encoder_client import EncoderClient
from chiasm_llm.front.intake import CheckedImage
from chiasm_llm.front.timeline import Timeline
from chiasm_llm.messages import Arrived, Fetch

_NO_ENCODER = "No encoder is available: this LLM service was started without --encoder."


class Fetcher:
    """Copies feature rows, from an encoder or from the request itself, into the arena.

    Pages are written on the event loop alone, so a cancelled fetch can never write again.
    """

    def __init__(self, arena: Arena, encoders: EncoderClient | None) -> None:
        self._arena = arena
        self._encoders = encoders

    def encoder_problem(self) -> str | None:
        return self._encoders.replicas.problem() if self._encoders else _NO_ENCODER

    def encoders_up(self) -> int:
        return len(self._encoders.replicas.up()) if self._encoders else 0

    def kernel_fallbacks(self) -> dict[str, str]:
        """Those of all encoders that are up."""
        infos = [info for _, info in self._encoders.replicas.up()] if self._encoders else []
        return {f"encoder.{name}": why for i in infos for name, why in i.kernel_fallbacks.items()}

    async def fetch(
        self, fetch: Fetch, image: CheckedImage, deadline: float, timeline: Timeline
    ) -> AsyncGenerator[Arrived]:
        slices = deque(fetch.slices)
        parts: list[np.ndarray] = []
        wanted = range(fetch.row_start, fetch.row_start + sum(rows for _, _, rows in slices))
        async with contextlib.aclosing(self._source(image, wanted, deadline, timeline)) as source:
            async for rows in source:
                while len(rows):
                    ticket, page, count = slices[0]
                    missing = count - sum(map(len, parts))
                    parts.append(rows[:missing])
                    rows = rows[missing:]
                    if len(parts[-1]) == missing:
                        yield Arrived(ticket, self._store(parts, page, count))
                        parts.clear()
                        slices.popleft()

    def _store(self, parts: list[np.ndarray], page: int, count: int) -> bytes | None:
        """Returns the rows instead, in float32, if they do not fit the page's float16."""
        if any(part.dtype != np.float16 for part in parts):
            return np.concatenate(parts, dtype=np.float32).tobytes()
        np.concatenate(parts, out=self._arena[page, :count])
        return None

    def _source(
        self, image: CheckedImage, wanted: range, deadline: float, timeline: Timeline
    ) -> AsyncGenerator[np.ndarray]:
        if image.image.features is not None:
            return _own_rows(image, wanted)
        if self._encoders is None:
            raise ChiasmError(Code.BACKEND_UNAVAILABLE, _NO_ENCODER)
        return self._encoders.rows(image, wanted, deadline, timeline)


async def _own_rows(image: CheckedImage, wanted: range) -> AsyncGenerator[np.ndarray]:
    rows = np.frombuffer(image.image.data, image.image.features).reshape(image.rows, -1)
    yield rows[wanted.start : wanted.stop]
