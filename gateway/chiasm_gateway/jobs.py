"""The one path from a request to its answers, which REST and gRPC share."""

import asyncio
import contextlib
import json
import logging
import secrets
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import msgspec

from chiasm.core.errors import ChiasmError, Code, FatalError, internal, invalid
from chiasm.core.generation import Image, ImageLimits, Sampling
from chiasm.core.limits import MAX_CHOICES, MAX_IMAGES
from chiasm.models.checkpoint import Checkpoint
from chiasm_gateway import schema
from chiasm_gateway.capacity import Capacity, Hold
from chiasm_gateway.chat import Chat, Delta, Settings
from chiasm_gateway.formats import callable_functions, grammar_of
from chiasm_gateway.media import Files, Media
from chiasm_gateway.prompt import Message, Prompt
from chiasm_gateway.schema import ChatMessage, ChatRequest, ImageUrl, Json, TextRequest

log = logging.getLogger(__name__)

# The LLM service's own timeout says where the time went, so it gets the chance to come first.
GRACE_S = 2.0
_DETAIL_TILES = {"auto": 0, "low": 6, "medium": 12, "high": 24}
_FROM_CHECKPOINT = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")

Request = ChatRequest | TextRequest


@dataclass(frozen=True)
class Job:
    """Choice `index` answers prompt `index // request.n`."""

    request: Request
    prompts: list[Prompt]
    settings: Settings


@contextlib.asynccontextmanager
async def bounded(timeout_s: float) -> AsyncIterator[None]:
    """The block ends in time, and fails with nothing but a `ChiasmError`."""
    try:
        async with asyncio.timeout(timeout_s + GRACE_S):
            yield
    except ChiasmError:
        raise
    except TimeoutError:
        message = f"The request's {timeout_s:g} s (--request-timeout) ran out."
        raise ChiasmError(Code.TIMEOUT, message) from None
    except Exception as error:
        log.exception("a request failed")
        raise internal(error) from None


class Jobs:
    def __init__(self, checkpoint: Checkpoint, chat: Chat, media: Media, model_name: str) -> None:
        self.capacity = Capacity()
        self.chat = chat
        self.model_name = model_name
        self._media = media
        self._defaults = _defaults_of(checkpoint)

    async def prepare(self, kind: type[Request], read: Callable[[], Json], hold: Hold) -> Job:
        """Does its work, `read` included, in one hop to a thread, or two if there are downloads."""

        def begin() -> Job | tuple[Request, Files]:
            request = schema.check(kind, read(), self._defaults)
            self.check_model(request.model)
            files = Files(self._media, [image.url for image in _images(request)], hold)
            return (request, files) if files.urls else self._finish(request, files)

        try:
            with self.capacity.preparing():
                if isinstance(begun := await self.capacity.in_turn(begin), Job):
                    return begun
                await begun[1].download()
                return await self.capacity.in_turn(partial(self._finish, *begun))
        except RecursionError:
            raise invalid("The request is nested too deeply.") from None

    def answers(self, job: Job, deadline: float) -> AsyncGenerator[Delta]:
        """Each choice's last delta has a finish reason. Closing the generator cancels them all."""
        if len(job.prompts) == job.request.n == 1:
            return self.chat.answer(job.prompts[0], job.settings, deadline)
        return self._merged(job, deadline)

    async def _merged(self, job: Job, deadline: float) -> AsyncGenerator[Delta]:
        n, sampling = job.request.n, job.settings.sampling
        for prompt in job.prompts:
            self.chat.limit_for(prompt)
        deltas: asyncio.Queue[Delta | Exception] = asyncio.Queue(MAX_CHOICES)
        cached = [asyncio.Event() for _ in job.prompts]

        async def run(index: int) -> None:
            number, choice = divmod(index, n)
            if choice:  # it can then take the prompt from the prefix cache
                await cached[number].wait()
            seeded = msgspec.structs.replace(sampling, seed=(sampling.seed + choice) % 2**64)
            settings = replace(job.settings, sampling=seeded)
            answer = self.chat.answer(job.prompts[number], settings, deadline)
            try:
                async with contextlib.aclosing(answer):
                    async for delta in answer:
                        cached[number].set()
                        delta.index = index
                        await deltas.put(delta)
            except Exception as error:
                await deltas.put(error)

        tasks = [asyncio.ensure_future(run(index)) for index in range(n * len(job.prompts))]
        try:
            unfinished = len(tasks)
            while unfinished:
                if isinstance(delta := await deltas.get(), Exception):
                    raise delta
                unfinished -= delta.finish_reason is not None
                yield delta
        finally:
            for task in tasks:
                task.cancel()

    def check_model(self, model: str | None) -> None:
        name = self.model_name
        if model not in (None, name, name.rstrip("/").rpartition("/")[2]):
            message = f"There is no model {model!r:.200}. This server has: {name}."
            raise ChiasmError(Code.MODEL_NOT_FOUND, message, "model")

    def _finish(self, request: Request, files: Files) -> Job:
        settings, builder = self._settings(request), self.chat.prompts
        if isinstance(request, ChatRequest):
            tiles = request.mm_processor_kwargs.max_dynamic_patch or request.max_dynamic_patch or 0
            data = iter(files.data)
            messages = [_message(message, data, tiles) for message in request.messages]
            offered = request.tools if callable_functions(request) else []
            tools = [tool.model_dump(exclude_unset=True) for tool in offered]
            prompt = builder.build(messages, tools, request.chat_template_kwargs)
            request.messages.clear()  # a queued request need not keep its base64
            return Job(request, [prompt], settings)
        if len(request.prompt) * request.n > MAX_CHOICES:
            raise invalid(f"n times the number of prompts is limited to {MAX_CHOICES}.", "prompt")
        self._check_ids("prompt", (i for p in request.prompt if isinstance(p, list) for i in p))
        return Job(request, builder.build_raw(request.prompt), settings)

    def _settings(self, request: Request) -> Settings:
        max_tokens, top_logprobs = request.max_tokens, None
        calls: Literal["after text", "alone"] | None = None
        if isinstance(request, TextRequest):
            top_logprobs = request.logprobs
            if request.echo and top_logprobs is not None:
                raise invalid("echo with logprobs is not supported: a prompt has none.", "echo")
        else:
            max_tokens = request.max_completion_tokens or max_tokens
            if request.logprobs:
                top_logprobs = request.top_logprobs
            elif request.top_logprobs:
                raise invalid("top_logprobs needs logprobs to be true.", "top_logprobs")
            if callable_functions(request):
                calls = "after text" if request.response_format.type == "text" else "alone"
        if max_tokens and request.min_tokens > max_tokens:
            raise invalid(f"min_tokens exceeds max_tokens, which is {max_tokens}.", "min_tokens")
        bias = {int(token): value for token, value in request.logit_bias.items()}
        self._check_ids("logit_bias", bias)
        self._check_ids("stop_token_ids", request.stop_token_ids)
        sampling = Sampling(
            # Fixed here, so that another replica can resume with the same draws.
            seed=secrets.randbits(64) if request.seed is None else request.seed % 2**64,
            temperature=request.temperature,
            top_k=min(max(0, request.top_k), 2**31),
            top_p=request.top_p,
            min_p=request.min_p,
            top_logprobs=top_logprobs,
            presence_penalty=request.presence_penalty,
            frequency_penalty=request.frequency_penalty,
            repetition_penalty=request.repetition_penalty,
            logit_bias=bias,
            min_tokens=request.min_tokens,
            banned_sequences=self.chat.prompts.spellings(request.bad_words),
            grammar=grammar_of(request),
        )
        tokenizer = self.chat.tokenizer
        # A grammar takes grounding tags for text, and would be broken without them.
        hidden = (
            frozenset(tokenizer.controls.values()) if sampling.grammar else tokenizer.special_ids
        )
        return Settings(
            sampling,
            max_tokens or 0,
            stop=[stop for stop in request.stop if stop],
            stop_token_ids=request.stop_token_ids,
            # A grammar can come to a point where nothing else is allowed.
            ignore_eos=request.ignore_eos and not sampling.grammar,
            keep_stop=request.include_stop_str_in_output,
            hidden_ids=hidden if request.skip_special_tokens else frozenset(),
            drop_space=tokenizer.adds_space
            and isinstance(request, ChatRequest)
            and not sampling.grammar,
            calls=calls,
        )

    def _check_ids(self, field: str, ids: Iterable[int]) -> None:
        vocab = self.chat.spec.decoder.vocab
        if not all(0 <= token < vocab for token in ids):
            raise invalid(f"{field} holds an id outside the vocabulary, 0..{vocab - 1}.", field)


def _defaults_of(checkpoint: Checkpoint) -> Json:
    config = checkpoint.json("generation_config.json")
    defaults = {name: config.get(name) for name in _FROM_CHECKPOINT}
    defaults["max_tokens"] = config.get("max_new_tokens")
    if config.get("do_sample") is False:
        defaults["temperature"] = 0
    try:
        schema.check(schema.Request, defaults, {})
    except ChiasmError as error:
        raise FatalError(
            f"The generation_config.json of {checkpoint.name} has a bad {error}"
        ) from None
    return {name: value for name, value in defaults.items() if value is not None}


def _images(request: Request) -> list[ImageUrl]:
    messages = request.messages if isinstance(request, ChatRequest) else []
    images = [image for m in messages for part in m.content if (image := part.image)]
    if len(images) > MAX_IMAGES:
        message = f"The request has {len(images)} images; the limit is {MAX_IMAGES}."
        raise ChiasmError(Code.REQUEST_TOO_LARGE, message, "messages")
    return images


def _message(message: ChatMessage, files: Iterator[bytes], max_tiles: int) -> Message:
    parts: list[str | Image] = [
        Image(
            next(files),
            ImageLimits(image.max_dynamic_patch or _DETAIL_TILES[image.detail] or max_tiles),
        )
        if (image := part.image)
        else part.text or ""
        for part in message.content
    ]
    fields: Json = {"tool_call_id": message.tool_call_id} if message.role == "tool" else {}
    for call in message.tool_calls:
        function = {"name": call.function.name, "arguments": _parsed(call.function.arguments)}
        entry = {"id": call.id, "type": "function", "function": function}
        fields.setdefault("tool_calls", []).append(entry)
    return Message("system" if message.role == "developer" else message.role, parts, fields)


def _parsed(arguments: str) -> Any:
    """Templates expect an object. Those of a call that was cut short stay a string."""
    try:
        return json.loads(arguments or "{}")
    except ValueError:
        return arguments
