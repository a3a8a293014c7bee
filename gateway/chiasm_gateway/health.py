"""Whether an image request could be answered now, and if not, why."""

import asyncio
import io
import logging
import time

import PIL.Image

from chiasm.core.errors import ChiasmError, Code, FatalError
from chiasm.core.generation import Image, ImageLimits
from chiasm.transport.replicas import RETRYABLE
from chiasm_gateway.chat import Chat, Settings
from chiasm_gateway.prompt import Message

log = logging.getLogger(__name__)

_RETEST_S = 5.0


class Health:
    def __init__(self, chat: Chat) -> None:
        self.draining = False
        self._chat = chat
        self._untested: str | None = "The first end-to-end request has not finished."

    def own_problem(self) -> str | None:
        return "The gateway is shutting down." if self.draining else None

    def problem(self) -> str | None:
        return self.own_problem() or self._backend_problem() or self._untested

    async def test(self, timeout_s: float) -> None:
        """Waits for the other services, and sends one small request through all of them."""
        parts: list[str | Image] = ["Hi"]
        if self._chat.spec.vision:
            file = io.BytesIO()
            PIL.Image.linear_gradient("L").save(file, "JPEG")
            parts.insert(0, Image(file.getvalue(), ImageLimits(max_tiles=1)))
        while self._untested:
            await asyncio.sleep(0.05)
            if self._backend_problem():
                continue
            try:
                prompt = self._chat.prompts.build([Message("user", parts)])
                deadline = time.monotonic() + timeout_s
                async for _ in self._chat.answer(prompt, Settings(max_tokens=1), deadline):
                    self._untested = None
            except ChiasmError as error:
                if error.code == Code.CONTEXT_LENGTH_EXCEEDED and len(parts) > 1:
                    del parts[0]  # a session too short for any image can still serve text
                elif error.code not in (*RETRYABLE, Code.TIMEOUT):
                    self._untested = f"The end-to-end self-test failed: {error}"
                    if self._chat.llm.replicas.fixed:
                        raise FatalError(self._untested) from None
                    log.error("%s", self._untested)
                    await asyncio.sleep(_RETEST_S)

    def _backend_problem(self) -> str | None:
        replicas = self._chat.llm.replicas
        problems = [info.encoder_problem for _, info in replicas.up()]
        return replicas.problem() or (problems[0] if all(problems) else None)
