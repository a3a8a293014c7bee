"""Makes a PDF's own text the prediction for a request about its pages."""

import asyncio
import contextlib
import functools
from concurrent.futures import ThreadPoolExecutor

from chiasm.core.errors import ChiasmError
from chiasm.core.generation import Image
from chiasm.core.limits import MAX_PREDICTION_TOKENS
from chiasm.core.media import Document, Workers
from chiasm.core.media.kinds import is_pdf
from chiasm_gateway.generation.job import Job
from chiasm_gateway.memory import Account, Memory
from chiasm_gateway.prompting.prompt import (
    BYTES_PER_ID,
    BYTES_PER_SENT_ID,
    PREDICTION_WORKSPACE_BYTES,
    PromptEncoder,
)

# A page of small print has a third of this.
_MAX_PAGE_CHARACTERS = 32_768


class TextLayers:
    """Reads the text layers of a job's pages, while the job already runs.

    The model never sees that text, so a wrong or missing layer costs only speed.
    """

    def __init__(self, encoder: PromptEncoder, workers: Workers, memory: Memory) -> None:
        self._encoder = encoder
        self._workers = workers
        self._memory = memory
        # The other workers stay free to plan new requests, whose first tokens wait for them.
        self._threads = ThreadPoolExecutor(max(1, workers.count // 2), "text-layer")

    @staticmethod
    def pages_of(job: Job) -> list[Image]:
        """The PDF pages whose text could speed the job up. The client's prediction outranks it."""
        if job.prediction_ids or job.max_tokens == 1:
            return []
        return [
            image
            for prompt in job.prompts
            for image in prompt.images
            if image.excerpt and image.excerpt.page and is_pdf(image.data)
        ]

    async def prediction(self, pages: list[Image], choices: int, account: Account) -> list[int]:
        """The pages' tokens, up to the first page that cannot be read or finds no memory."""
        run = functools.partial(asyncio.get_running_loop().run_in_executor, self._threads)
        documents: dict[int, Document] = {}
        ids: list[int] = []
        with contextlib.suppress(ChiasmError):
            for page in pages:
                assert page.excerpt
                if id(page.data) not in documents:  # this hashes the file
                    documents[id(page.data)] = await run(Document, self._workers, page.data)
                document, number = documents[id(page.data)], page.excerpt.page
                if not (text := await run(document.text, number, _MAX_PAGE_CHARACTERS)):
                    continue
                encode = functools.partial(self._encoder.encode_prediction, text + "\n\n")
                found = await self._memory.run(encode, PREDICTION_WORKSPACE_BYTES)
                account.charge(len(found) * (BYTES_PER_ID + choices * BYTES_PER_SENT_ID))
                ids += found
                if len(ids) >= MAX_PREDICTION_TOKENS:
                    break
        return ids[:MAX_PREDICTION_TOKENS]
