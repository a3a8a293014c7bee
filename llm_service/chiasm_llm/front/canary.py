"""Repeats one fixed request, past the prefix cache, to notice a replica that has gone wrong."""

import asyncio
import random
import statistics

import msgspec

from chiasm.core.errors import ChiasmError, Code, FatalError
from chiasm.core.generation import Generation, Logprobs, Sampling, Token
from chiasm_llm.front.intake import Intake
from chiasm_llm.front.requests import Event, Requests

_PROMPT_TOKENS = 150
_ANSWER_TOKENS = 2
# The median change of a log-probability that rounding in another batch cannot explain.
_TOLERANCE = {"float32": 0.02, "float16": 0.2, "bfloat16": 0.5, "fp8": 1.5}


class Canary:
    """A fixed request, whose log-probabilities must stay what they were at start-up."""

    def __init__(self, requests: Requests, intake: Intake) -> None:
        self._requests = requests
        self._intake = intake
        length = max(1, min(_PROMPT_TOKENS, intake.ready.max_model_len - _ANSWER_TOKENS))
        ids = range(min(intake.spec.decoder.vocab, 5000))
        prompt = random.Random(0).choices(ids, k=length)
        # The bias fixes the answer, so that a near-tie cannot make two runs part ways.
        sampling = Sampling(top_logprobs=20, logit_bias={prompt[0]: 1e6})
        self._generation = Generation(prompt, sampling=sampling, max_tokens=_ANSWER_TOKENS)
        self._baseline: list[Logprobs] = []

    async def calibrate(self) -> None:
        """The start-up self-test: the first run must work, and later ones must match it."""
        try:
            self._baseline = await self._ask()
        except ChiasmError as error:
            raise FatalError(f"The language model failed its self-test: {error}") from None

    async def run(self, interval_s: float) -> None:
        """Raises when two runs in a row have drifted."""
        while True:
            await asyncio.sleep(interval_s)
            if await self._drift() and (drift := await self._drift()):
                raise FatalError(
                    f"The canary request no longer gives the answer it gave at start-up: {drift}. "
                    "This replica's device or memory cannot be trusted."
                )

    async def _drift(self) -> str | None:
        try:
            answer = await self._ask()
        except ChiasmError as error:
            # A full queue says nothing about the model.
            return "its logits are not finite" if error.code == Code.NUMERIC_FAULT else None
        change = max(map(_change, self._baseline, answer))
        if change > _TOLERANCE[self._intake.ready.dtype]:
            return f"its log-probabilities moved by {change:.2g}"
        return None

    async def _ask(self) -> list[Logprobs]:
        events: asyncio.Queue[Event] = asyncio.Queue()
        request = self._requests.open_own(events.put_nowait)
        submit = self._intake.check(request.id, self._generation, [])
        self._requests.start(request, msgspec.structs.replace(submit, canary=True), [])
        answer = []
        while isinstance(event := await events.get(), Token):
            assert event.logprobs is not None
            answer.append(event.logprobs)
            if event.finish_reason:
                return answer
        assert isinstance(event, ChiasmError)
        raise event


def _change(before: Logprobs, now: Logprobs) -> float:
    """The median change over the five likeliest tokens.

    One that has left the top 20 counts as if it were now the 20th.
    """
    found = dict(zip(now.top_ids, now.top_logprobs, strict=True))
    pairs = zip(before.top_ids[:5], before.top_logprobs, strict=False)
    last = now.top_logprobs[-1]
    return statistics.median(abs(found.get(token, last) - old) for token, old in pairs)
