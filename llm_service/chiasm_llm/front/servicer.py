"""`LlmService` over `Requests`."""

import asyncio
import contextlib
import logging
import secrets
from collections.abc import AsyncIterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import grpc
import msgspec

from chiasm.core.errors import ChiasmError, Code, internal, invalid
from chiasm.core.generation import Generation, Image, ImageLimits, Sampling, Span, Token
from chiasm.core.limits import MAX_IMAGES, MAX_REQUEST_BYTES
from chiasm.models.checkpoint import Identity
from chiasm.observe.origin import Origin
from chiasm.transport import codec
from chiasm.transport.rpc import Server
from chiasm.v1 import common_pb2, llm_pb2, llm_pb2_grpc
from chiasm_llm.front.intake import Intake
from chiasm_llm.front.requests import OpenRequest, Requests

log = logging.getLogger(__name__)

SERVICE = "chiasm.v1.LlmService"
# Keeps a message under 4 MiB, even with 20 log-probabilities or an error in each update.
_UPDATES_PER_MESSAGE = 4096
# A client that has this many updates to read gets no more requests started.
_MAX_UNSENT_UPDATES = 65536
_INLINE_CHECK_BYTES = 1 << 20
_FINISH_REASONS = {
    "stop": llm_pb2.FINISH_REASON_STOP,
    "length": llm_pb2.FINISH_REASON_LENGTH,
}

_Context = grpc.aio.ServicerContext[Any, Any]


class Servicer(llm_pb2_grpc.LlmServiceServicer):
    """Refuses calls until `attach` gives it a model."""

    _requests: Requests
    _intake: Intake
    _identity: Identity

    def __init__(self, server: Server) -> None:
        self._server = server
        llm_pb2_grpc.add_LlmServiceServicer_to_server(self, server.grpc)

    def attach(self, requests: Requests, intake: Intake, identity: Identity) -> None:
        self._requests, self._intake, self._identity = requests, intake, identity

    async def Info(
        self, request: llm_pb2.LlmServiceInfoRequest, context: _Context
    ) -> llm_pb2.LlmServiceInfoResponse:
        if refusal := self._server.refusal():
            await codec.abort(context, refusal)
        spec, ready = self._intake.spec, self._intake.ready
        return llm_pb2.LlmServiceInfoResponse(
            model=codec.identity_to_message(self._identity),
            max_model_len=ready.max_model_len,
            max_model_len_reason=ready.reason,
            vocab_size=spec.decoder.vocab,
            hidden_size=spec.feature_width,
            encoder_problem=self._requests.fetcher.encoder_problem() if spec.vision else None,
            load=msgspec.structs.asdict(self._requests.load),
        )

    async def Generate(
        self, request_iterator: AsyncIterator[llm_pb2.GenerateRequest], context: _Context
    ) -> None:
        if refusal := self._server.refusal():
            await codec.abort(context, refusal)
        stream = _Stream(self._server, self._requests, self._intake)
        reading = asyncio.ensure_future(stream.read(request_iterator))
        try:
            await stream.write(context)
        except ChiasmError as error:
            await codec.abort(context, error)
        finally:
            reading.cancel()
            stream.cancel_all()


@dataclass
class _Entry:
    live: OpenRequest
    # Both are kept until the payloads are whole.
    submit: llm_pb2.Submit | None
    parts: list[list[bytes]]
    missing_bytes: list[int]


class _Stream:
    """One `Generate` call."""

    def __init__(self, server: Server, requests: Requests, intake: Intake) -> None:
        self._server = server
        self._requests = requests
        self._intake = intake
        self._entries: dict[int, _Entry] = {}
        self._unsent: list[tuple[int, Token | ChiasmError | None]] = []
        self._wake = asyncio.Event()
        self._drained = asyncio.Event()
        self._reading = True
        self._failure: ChiasmError | None = None

    async def read(self, messages: AsyncIterator[llm_pb2.GenerateRequest]) -> None:
        try:
            async for message in messages:
                await self._handle(message)
                while len(self._unsent) > _MAX_UNSENT_UPDATES:
                    self._drained.clear()
                    await self._drained.wait()
            for entry in list(self._entries.values()):
                if entry.submit is not None:
                    self._requests.fail(entry.live, invalid("The stream closed mid-payload."))
        except ChiasmError as error:
            self._failure = error
        except Exception as error:
            log.exception("reading a stream failed")
            self._failure = internal(error)
        self._reading = False
        self._wake.set()

    async def write(self, context: _Context) -> None:
        while self._reading or self._entries or self._unsent or self._failure:
            if self._failure:
                raise self._failure
            if not self._unsent:
                self._wake.clear()
                await self._wake.wait()
                continue
            response = llm_pb2.GenerateResponse()
            for request_id, event in self._unsent[:_UPDATES_PER_MESSAGE]:
                _fill(response.updates.add(request_id=request_id), event)
            del self._unsent[:_UPDATES_PER_MESSAGE]
            self._drained.set()
            await context.write(response)

    def cancel_all(self) -> None:
        for entry in self._entries.values():
            self._requests.cancel(entry.live)

    async def _handle(self, message: llm_pb2.GenerateRequest) -> None:
        request_id, action = message.request_id, message.WhichOneof("action")
        entry = self._entries.get(request_id)
        if action is None:
            raise invalid("A GenerateRequest has no action.")
        if action == "submit" and entry:
            raise invalid(f"request_id {request_id} is already in use on this stream.")
        try:
            if action == "submit":
                entry = self._entries[request_id] = self._open(request_id, message.submit)
            elif entry is None:
                return
            elif action == "payload":
                _add_payload(entry, message.payload)
            else:
                self._requests.cancel(entry.live)
                self._emit(request_id, None)
                return
            if entry.submit is not None and not any(entry.missing_bytes):
                await self._start(entry, entry.submit)
            return
        except ChiasmError as failure:
            error = failure
        except Exception as failure:
            with entry.live.current() if entry else contextlib.nullcontext():
                log.exception("taking in a request failed")
            error = internal(failure)
        if entry:
            self._requests.fail(entry.live, error)
        else:
            self._requests.refuse(Origin.of(message.submit.metadata), error)
            self._emit(request_id, error)

    def _open(self, request_id: int, submit: llm_pb2.Submit) -> _Entry:
        if refusal := self._server.refusal():
            raise refusal
        if len(submit.images) > MAX_IMAGES:
            raise ChiasmError(Code.REQUEST_TOO_LARGE, f"A request may have {MAX_IMAGES} images.")
        parts = [[image.data] for image in submit.images]
        sizes = [i.size or len(data) for i, (data,) in zip(submit.images, parts, strict=True)]
        missing = [size - len(data) for size, (data,) in zip(sizes, parts, strict=True)]
        if min(missing, default=0) < 0:
            raise invalid("An image's data is longer than its size.")
        if sum(sizes) > MAX_REQUEST_BYTES:
            message = f"The images have {sum(sizes)} bytes; the limit is {MAX_REQUEST_BYTES}."
            raise ChiasmError(Code.REQUEST_TOO_LARGE, message)
        if not submit.timeout_s >= 0:
            raise invalid("timeout_s must not be negative or NaN.")
        sink, origin = partial(self._emit, request_id), Origin.of(submit.metadata)
        live = self._requests.open(sink, origin, sum(sizes), submit.timeout_s)
        return _Entry(live, submit, parts, missing)

    async def _start(self, entry: _Entry, submit: llm_pb2.Submit) -> None:
        generation = _generation(submit, [b"".join(parts) for parts in entry.parts])
        entry.submit, entry.parts = None, []
        check = partial(self._intake.check, entry.live.id, generation)
        small = entry.live.size_bytes < _INLINE_CHECK_BYTES
        self._requests.start(entry.live, *(check() if small else await asyncio.to_thread(check)))

    def _emit(self, request_id: int, event: Token | ChiasmError | None) -> None:
        """None stands for a cancellation."""
        if not isinstance(event, Token) or event.finish_reason:
            self._entries.pop(request_id, None)
        self._unsent.append((request_id, event))
        self._wake.set()


def _add_payload(entry: _Entry, payload: llm_pb2.Payload) -> None:
    data, index = payload.data, payload.image
    if index >= len(entry.parts) or len(data) > entry.missing_bytes[index]:
        raise invalid(f"A payload brings more than images[{index}] lacks.")
    if data:
        entry.parts[index].append(data)
        entry.missing_bytes[index] -= len(data)


def _generation(submit: llm_pb2.Submit, payloads: list[bytes]) -> Generation:
    if any(image.features and image.features not in codec.FEATURE_TYPES for image in submit.images):
        raise invalid("An image's features have an unknown data type.")
    # Fields that are unset, or zero without being optional, keep their defaults.
    given = {field.name: value for field, value in submit.sampling.ListFields()}
    given["logit_bias"] = dict(submit.sampling.logit_bias)
    given["banned_sequences"] = [list(banned.ids) for banned in submit.sampling.banned_sequences]
    given.setdefault("seed", secrets.randbits(64))
    return Generation(
        prompt_ids=submit.prompt_ids[:],
        images=[
            Image(
                data,
                ImageLimits(image.max_tiles, image.min_pixels, image.max_pixels),
                codec.FEATURE_TYPES.get(image.features),
            )
            for image, data in zip(submit.images, payloads, strict=True)
        ],
        spans=[Span(s.image, s.row_start, s.position, s.length) for s in submit.spans],
        sampling=Sampling(**given),
        max_tokens=submit.max_tokens,
        stop_token_ids=list(submit.stop_token_ids),
        output_ids=list(submit.output_ids),
    )


def _fill(update: llm_pb2.Update, event: Token | ChiasmError | None) -> None:
    if event is None:
        update.finish_reason = llm_pb2.FINISH_REASON_CANCELLED
    elif isinstance(event, ChiasmError):
        update.error.CopyFrom(codec.error_to_message(event))
    else:
        update.token_id = event.id
        if event.finish_reason:
            update.finish_reason = _FINISH_REASONS[event.finish_reason]
        if event.logprobs:
            update.logprobs.CopyFrom(common_pb2.Logprobs(**msgspec.structs.asdict(event.logprobs)))
        if event.prefill:
            update.prefill.CopyFrom(llm_pb2.Prefill(**msgspec.structs.asdict(event.prefill)))
