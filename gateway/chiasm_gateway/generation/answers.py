"""Runs a job on the LLM service, and turns its tokens into text, reasoning and tool calls."""

import asyncio
import contextlib
import re
import time
from collections.abc import AsyncGenerator, AsyncIterator, Iterator

import msgspec

from chiasm.core.errors import ChiasmError, Code, prompt_too_long
from chiasm.core.generation import Generation, Image, Logprobs, Token
from chiasm.core.limits import MAX_CHOICES
from chiasm.models.tokenizer import Tokenizer
from chiasm_gateway.backend.llm_client import LlmClient
from chiasm_gateway.backend.stream import Caller
from chiasm_gateway.generation.detokenizer import Detokenizer
from chiasm_gateway.generation.job import Delta, Job, PromptScore
from chiasm_gateway.generation.reasoning import ReasoningParser
from chiasm_gateway.generation.text_layers import TextLayers
from chiasm_gateway.generation.tool_calls import CallParser
from chiasm_gateway.memory import Account
from chiasm_gateway.prompting.prompt import Prompt
from chiasm_gateway.prompting.syntax import AFTER_THINKING, THINK_CLOSE

# The longest that the choices of one request keep the event loop from other requests.
_YIELD_EVERY_S = 0.005
# A long prompt's scores are written out in parts, between which other requests are served.
_SCORES_AT_ONCE = 256


class Answers:
    """Generates the answers to jobs."""

    def __init__(self, llm: LlmClient, tokenizer: Tokenizer, text_layers: TextLayers) -> None:
        self._llm = llm
        self._text_layers = text_layers
        self._tokenizer = tokenizer
        self._closing_ids = tokenizer.encode([THINK_CLOSE + AFTER_THINKING])

    def check_length(self, job: Job) -> None:
        """Raises if a prompt leaves no room for an answer, or if no LLM service is up."""
        limits = self._llm.limits()
        for prompt in job.prompts:
            if len(prompt.ids) >= limits.max_model_len:
                raise prompt_too_long(
                    len(prompt.ids) - prompt.image_tokens,
                    prompt.image_tokens,
                    limits.max_model_len,
                    limits.max_model_len_reason,
                )

    def stream(self, job: Job, deadline: float, account: Account) -> AsyncGenerator[Delta]:
        """Each choice's last delta has a finish reason. Closing the generator cancels them all."""
        self.check_length(job)
        caller = Caller(deadline, account)
        is_single = len(job.prompts) == job.n == 1
        deltas = self._answer(job, 0, caller) if is_single else self._merged(job, caller)
        if (pages := self._text_layers.pages_of(job)) and self._llm.speculates():
            return self._predicting(deltas, pages, job.n, caller)
        return deltas

    async def _predicting(
        self, deltas: AsyncGenerator[Delta], pages: list[Image], choices: int, caller: Caller
    ) -> AsyncGenerator[Delta]:
        """Passes the deltas on, while the pages' text is read and sent after the prompt."""
        reading = self._text_layers.prediction(pages, choices, caller.account)
        caller.prediction = asyncio.ensure_future(reading)
        try:
            async with contextlib.aclosing(deltas):
                async for delta in deltas:
                    yield delta
        finally:
            caller.prediction.cancel()

    async def _merged(self, job: Job, caller: Caller) -> AsyncGenerator[Delta]:
        deltas: asyncio.Queue[Delta | Exception] = asyncio.Queue(MAX_CHOICES)
        prefilled = [asyncio.Event() for _ in job.prompts]

        async def run(index: int) -> None:
            number, choice = divmod(index, job.n)
            if choice:  # it can then take the prompt from the prefix cache
                await prefilled[number].wait()
            try:
                async with contextlib.aclosing(self._answer(job, index, caller)) as answer:
                    async for delta in answer:
                        await deltas.put(delta)
                        if not delta.prompt_scores:
                            prefilled[number].set()
            except Exception as error:
                await deltas.put(error)

        with contextlib.ExitStack() as stack:
            stack.enter_context(caller.sharing_images())
            unfinished = job.n * len(job.prompts)
            for index in range(unfinished):
                stack.callback(asyncio.ensure_future(run(index)).cancel)
            yielded_at = time.monotonic()
            while unfinished:
                if isinstance(delta := await deltas.get(), Exception):
                    raise delta
                unfinished -= delta.finish_reason is not None
                yield delta
                if time.monotonic() - yielded_at > _YIELD_EVERY_S:
                    await asyncio.sleep(0)
                    yielded_at = time.monotonic()

    async def _answer(self, job: Job, index: int, caller: Caller) -> AsyncGenerator[Delta]:
        number, choice = divmod(index, job.n)
        limit = self._llm.limits().max_model_len
        generation = _generation(job, job.prompts[number], choice, limit)
        reader = _AnswerReader(job, self._tokenizer, index)
        async with self._generate(generation, job.prompts[number], caller) as batches:
            async for tokens in batches:
                if (found := tokens[0].prompt_logprobs) is not None:
                    for scores in _prompt_scores(job.prompts[number], found):
                        yield Delta("", [], None, index=index, prompt_scores=scores)
                        await asyncio.sleep(0)
                if job.prompt_only:  # the one token that came is a by-product of the prefill
                    yield Delta("", [], "length", index=index, prefill=tokens[0].prefill)
                    return
                delta = reader.read(tokens)
                if reader.over_budget:
                    break
                yield delta
                if delta.finish_reason:
                    return
        # The thinking has used up its budget. Cancelling that generation and starting another
        # costs nothing in the engine's steps, and nothing at all to answers within their budget.
        room = min(generation.max_tokens or limit, limit - len(generation.prompt_ids))
        closing_ids = self._closing_ids[: room - len(reader.thought_ids)]
        reader.close_thinking(delta, closing_ids)
        output_ids = reader.thought_ids + closing_ids
        if len(output_ids) >= room:
            delta.finish_reason = "length"
        yield delta
        if not delta.finish_reason:
            generation = _after_thinking(generation, job, output_ids, room)
            async with self._generate(generation, job.prompts[number], caller) as batches:
                async for tokens in batches:
                    yield (delta := reader.read(tokens))
                    if delta.finish_reason:
                        return

    @contextlib.asynccontextmanager
    async def _generate(
        self, generation: Generation, prompt: Prompt, caller: Caller
    ) -> AsyncIterator[AsyncGenerator[list[Token]]]:
        """The LLM service's errors count images. The client is told of the files that it sent."""
        try:
            async with contextlib.aclosing(self._llm.generate(generation, caller)) as batches:
                yield batches
        except ChiasmError as error:
            if not (found := re.match("Image ([0-9]+): ", error.message)):
                raise
            cause = ChiasmError(error.code, error.message[found.end() :], error.param)
            raise cause.about(prompt.labels[int(found[1]) - 1].name) from None


def _generation(job: Job, prompt: Prompt, choice: int, limit: int) -> Generation:
    sampling = job.sampling
    if choice:
        seed = (sampling.seed + choice) % 2**64
        sampling = msgspec.structs.replace(sampling, seed=seed, prompt_logprobs=None)
    return Generation(
        prompt_ids=prompt.ids,
        images=prompt.images,
        spans=prompt.spans,
        sampling=sampling,
        max_tokens=min(job.max_tokens, limit),
        stop_token_ids=list(job.stop_token_ids),
        tenant=job.tenant.name,
        tenant_weight=job.tenant.weight,
        priority=job.priority,
        cache_salt=job.cache_salt,
        cache_points=prompt.cache_points,
        adapter=job.adapter,
        repetition_detection=job.repetition_detection,
        prediction_ids=job.prediction_ids,
    )


def _prompt_scores(prompt: Prompt, found: list[Logprobs]) -> Iterator[list[PromptScore]]:
    logprobs: list[Logprobs | None] = [None, *found]
    if len(logprobs) != len(prompt.ids):
        message = "The LLM service did not score the prompt. It may be of an older release."
        raise ChiasmError(Code.BACKEND_UNAVAILABLE, message)
    for span in prompt.spans:
        logprobs[span.position : span.position + span.length] = [None] * span.length
    for start in range(0, len(prompt.ids), _SCORES_AT_ONCE):
        part = slice(start, start + _SCORES_AT_ONCE)
        yield list(map(PromptScore, prompt.ids[part], logprobs[part]))


def _after_thinking(first: Generation, job: Job, output_ids: list[int], room: int) -> Generation:
    """The generation of the answer, whose prompt ends in the closed thinking."""
    sampling = msgspec.structs.replace(
        first.sampling,
        grammar=job.grammar.answer_source,
        prompt_logprobs=None,
        min_tokens=max(0, first.sampling.min_tokens - len(output_ids)),
    )
    return msgspec.structs.replace(
        first,
        prompt_ids=first.prompt_ids + output_ids,
        sampling=sampling,
        max_tokens=room - len(output_ids),
    )


class _AnswerReader:
    """Takes one answer's tokens through the detokenizer and the reasoning and call parsers."""

    def __init__(self, job: Job, tokenizer: Tokenizer, index: int) -> None:
        # Whether the last read stopped early, because the thinking has reached its budget.
        self.over_budget = False
        # The answer's tokens so far, kept only while a budget may yet be reached.
        self.thought_ids: list[int] = []
        self._job = job
        self._bytes_of = tokenizer.bytes_of
        self._index = index
        self._detokenizer = Detokenizer(
            job.stop, keep_stop=job.keep_stop, min_tokens=job.sampling.min_tokens
        )
        self._reasoning = ReasoningParser(job.thinking) if job.thinking != "none" else None
        self._reasoning_tokens = 0
        self._calls = CallParser.of(job.grammar)
        self._drop_space = job.drop_space

    def read(self, tokens: list[Token]) -> Delta:
        """The delta leaves out any tokens after a stop string or the thinking's budget."""
        reason, prefill = tokens[-1].finish_reason, tokens[0].prefill
        delta = Delta("", tokens, reason, index=self._index, prefill=prefill)
        job, detokenizer = self._job, self._detokenizer
        for count, token in enumerate(tokens, 1):
            is_stop = token.finish_reason == "stop" and not job.keep_stop
            data = b"" if is_stop or token.id in job.hidden_ids else self._bytes_of(token.id)
            text = detokenizer.push(data, last=token.finish_reason is not None)
            if self._drop_space and text:
                text, self._drop_space = text.removeprefix(" "), False
            stopped = detokenizer.stopped
            if self._reasoning:
                last = bool(stopped or token.finish_reason)
                text = self._read_reasoning(self._reasoning, delta, token, text, last)
            delta.text += text
            if stopped or self.over_budget:
                delta.tokens, delta.stop_string = tokens[:count], stopped
                delta.finish_reason = "stop" if stopped else None
                break
        if self._calls:
            delta.text, delta.calls = self._calls.push(delta.text, last=bool(delta.finish_reason))
            if self._calls.complete and delta.finish_reason == "stop":
                delta.finish_reason = "tool_calls"
        return delta

    def close_thinking(self, delta: Delta, closing_ids: list[int]) -> None:
        """Adds the tokens that close the thinking. They are forced, so their probability is 1."""
        assert self._reasoning
        rest = self._detokenizer.flush()
        delta.reasoning += self._reasoning.close() + rest
        logprobs = None if self._job.sampling.top_logprobs is None else Logprobs(0.0, [], [])
        delta.tokens += [Token(token_id, logprobs=logprobs) for token_id in closing_ids]
        self._reasoning, self.over_budget = None, False

    def _read_reasoning(
        self, parser: ReasoningParser, delta: Delta, token: Token, text: str, last: bool
    ) -> str:
        """Adds the token's reasoning to the delta, and returns its part of the answer."""
        was_thinking = parser.thinking
        reasoning, text = parser.push(text, last=last)
        delta.reasoning += reasoning
        if was_thinking and parser.thinking and token.finish_reason != "stop":
            delta.reasoning_tokens += 1
            self._reasoning_tokens += 1
        if (budget := self._job.thinking_budget) is not None:
            self.thought_ids.append(token.id)
            self.over_budget = parser.thinking and self._reasoning_tokens >= budget and not last
        if text:  # the parser has nothing more to do
            self._reasoning = None
        return text
