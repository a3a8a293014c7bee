"""Whether an image request could be answered now, and if not, why."""

import asyncio
import io
import time

import PIL.Image

from chiasm.errors import ChiasmError, Code, FatalError
from chiasm.generation import Image
from chiasm.replicas import RETRYABLE
from chiasm_gateway.chat import Chat, Settings
from chiasm_gateway.prompt import Message


class Health:
    def __init__(self, chat: Chat) -> None:
        self.draining = False
        self._chat = chat
        self._tested = False

    def problem(self) -> str | None:
        if self.draining:
            return "The gateway is shutting down."
        untested = None if self._tested else "The first end-to-end request has not finished."
        return self._backend_problem() or untested

    async def test(self, timeout_s: float) -> None:
        """Waits for the other services, and sends one small request through all of them."""
        parts: list[str | Image] = ["Hi"]
        if self._chat.spec.vision:
            file = io.BytesIO()
            PIL.Image.linear_gradient("L").save(file, "JPEG")
            parts.insert(0, Image(file.getvalue(), max_tiles=1))
        while not self._tested:
            await asyncio.sleep(0.05)
            if self._backend_problem():
                continue
            try:
                prompt = self._chat.prompts.build([Message("user", parts)])
                deadline = time.monotonic() + timeout_s
                async for _ in self._chat.answer(prompt, Settings(max_tokens=1), deadline):
                    self._tested = True
            except ChiasmError as error:
                if error.code == Code.CONTEXT_LENGTH_EXCEEDED and len(parts) > 1:
                    del parts[0]  # a session too short for any image can still serve text
                elif error.code not in (*RETRYABLE, Code.TIMEOUT):
                    raise FatalError(f"The end-to-end self-test failed: {error}") from None

    def _backend_problem(self) -> str | None:
        replicas = self._chat.llm.replicas
        problems = [info.encoder_problem for _, info in replicas.up()]
        return replicas.problem() or (problems[0] if all(problems) else None)
