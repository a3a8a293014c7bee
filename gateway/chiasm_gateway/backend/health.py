"""Whether an image request could be answered now, and if not, why."""

import asyncio
import logging
from collections.abc import Awaitable, Callable

from chiasm.core.errors import ChiasmError, Code, FatalError
from chiasm.transport.replicas import RETRYABLE
from chiasm_gateway.backend.llm_client import LlmClient

log = logging.getLogger(__name__)

_POLL_S = 0.05
_RETEST_S = 5.0


class Health:
    """The state behind /health and /readyz."""

    def __init__(self, llm: LlmClient) -> None:
        self.draining = False
        self._replicas = llm.replicas
        self._untested: str | None = "The first end-to-end request has not finished."

    def own_problem(self) -> str | None:
        """Why this process takes no requests, whatever the other services do."""
        return "The gateway is shutting down." if self.draining else None

    def problem(self) -> str | None:
        return self.own_problem() or self._backend_problem() or self._untested

    async def test(self, ask: Callable[[], Awaitable[None]]) -> None:
        """Waits for the other services, and returns once `ask` has had an answer from them."""
        while self._untested:
            await asyncio.sleep(_POLL_S)
            if self._backend_problem():
                continue
            try:
                await ask()
                self._untested = None
            except ChiasmError as error:
                if error.code not in (*RETRYABLE, Code.TIMEOUT):
                    self._untested = f"The end-to-end self-test failed: {error}"
                    if self._replicas.fixed:
                        raise FatalError(self._untested) from None
                    log.error("%s", self._untested)
                    await asyncio.sleep(_RETEST_S)

    def _backend_problem(self) -> str | None:
        problems = [info.encoder_problem for _, info in self._replicas.up()]
        return self._replicas.problem() or (problems[0] if all(problems) else None)
