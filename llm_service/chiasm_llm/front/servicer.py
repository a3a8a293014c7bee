"""Serves `LlmService`: turns its messages into requests, and their tokens into updates."""

import asyncio
import logging
import secrets
from collections.abc import AsyncIterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import grpc
import msgspec

from chiasm.core.errors import ChiasmError, internal, invalid
from chiasm.core.generation import Generation, RepetitionDetection, Sampling, Span, Token
from chiasm.models.checkpoint import Identity
from chiasm.observe.origin import Origin
from chiasm.transport import codec
from chiasm.transport.rpc import Server
from chiasm.v1 import common_pb2, llm_pb2, llm_pb2_grpc
from chiasm_llm.front.intake import Intake, check_tenant
from chiasm_llm.front.repetition import RepetitionDetector
from chiasm_llm.front.requests import Event, OpenRequest, Requests
from chiasm_llm.front.uploads import Upload

log = logging.getLogger(__name__)

SERVICE = "chiasm.v1.LlmService"
# Keeps a message under 4 MiB, even with 128 log-probabilities or an error in each update, and the
# scores of one whole chunk of a prompt in the last.
_UPDATES_PER_MESSAGE = 2048
# A client that has this many updates to read gets no more requests started.
_MAX_UNSENT_UPDATES = 65536
_FINISH_REASONS = {
    "stop": llm_pb2.FINISH_REASON_STOP,
    "length": llm_pb2.FINISH_REASON_LENGTH,
    "repetition": llm_pb2.FINISH_REASON_REPETITION,
}

_Context = grpc.aio.ServicerContext[Any, Any]


class Servicer(llm_pb2_grpc.LlmServiceServicer):
    """The gRPC servicer. It refuses calls until `attach` gives it a model."""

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
            kernel_fallbacks=ready.fallbacks | self._requests.fetcher.kernel_fallbacks(),
            speculates=ready.uses_predictions,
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


@dataclass(eq=False)
class _Entry:
    """A request on one stream."""

    request: OpenRequest
    # Both are kept until its images are whole.
    submit: llm_pb2.Submit | None
    upload: Upload | None


class _Stream:
    """One `Generate` call, which carries any number of requests."""

    def __init__(self, server: Server, requests: Requests, intake: Intake) -> None:
        self._server = server
        self._requests = requests
        self._intake = intake
        self._entries: dict[int, _Entry] = {}
        self._shares: dict[int, Upload] = {}
        self._unsent: list[tuple[int, Event | None]] = []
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
                    self._requests.fail(entry.request, invalid("The stream closed mid-payload."))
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
                if isinstance(event, list):
                    break
            del self._unsent[: len(response.updates)]
            self._drained.set()
            await context.write(response)

    def cancel_all(self) -> None:
        for entry in self._entries.values():
            self._requests.cancel(entry.request)
        self._entries.clear()
        for share_id in list(self._shares):
            self._unshare(share_id)

    async def _handle(self, message: llm_pb2.GenerateRequest) -> None:
        request_id, action = message.request_id, message.WhichOneof("action")
        entry, share = self._entries.get(request_id), self._shares.get(request_id)
        if action is None:
            raise invalid("A GenerateRequest has no action.")
        if action in ("submit", "share") and (entry or share):
            raise invalid(f"request_id {request_id} is already in use on this stream.")
        if action == "submit":
            await self._submit(request_id, message.submit)
        elif action == "share":
            self._share(request_id, message.share)
        elif action == "payload":
            if upload := share or (entry and entry.upload):
                upload.add(message.payload)
                if upload.is_settled():
                    for waiting in [e for e in self._entries.values() if e.upload is upload]:
                        await self._start(waiting)
        elif action == "predict":
            if entry:
                self._predict(entry, message.predict.prediction_ids[:])
        elif entry:
            self._requests.cancel(entry.request)
            self._emit(request_id, None)
        elif share:
            self._unshare(request_id)

    def _predict(self, entry: _Entry, ids: list[int]) -> None:
        if entry.submit:
            entry.submit.prediction_ids[:] = ids
            return
        try:
            self._requests.predict(entry.request, self._intake.check_prediction(ids))
        except ChiasmError as error:
            self._requests.fail(entry.request, error)

    def _share(self, share_id: int, share: llm_pb2.Share) -> None:
        upload = self._shares[share_id] = Upload(share.images)
        try:
            upload.check_declared()
            self._requests.hold(upload.files)
        except ChiasmError as error:
            upload.fail(error)

    def _unshare(self, share_id: int) -> None:
        upload = self._shares.pop(share_id)
        if not upload.is_settled():
            for entry in [entry for entry in self._entries.values() if entry.upload is upload]:
                self._requests.fail(entry.request, invalid("Its Share ended mid-payload."))
        # A refused Share was never held, and no request was opened with it.
        if upload.files.holders:
            self._requests.release(upload.files)

    async def _submit(self, request_id: int, submit: llm_pb2.Submit) -> None:
        origin = Origin.of(submit.metadata)
        try:
            if refusal := self._server.refusal():
                raise refusal
            if not submit.timeout_s >= 0:
                raise invalid("timeout_s must not be negative or NaN.")
            check_tenant(submit.tenant, submit.tenant_weight or 1.0)
            upload = self._upload_for(submit)
            sink = partial(self._emit, request_id)
            request = self._requests.open(
                sink, origin, submit.tenant, upload.files, submit.timeout_s
            )
        except ChiasmError as error:
            self._requests.refuse(origin, error)
            self._emit(request_id, error)
            return
        entry = self._entries[request_id] = _Entry(request, submit, upload)
        if upload.is_settled():
            await self._start(entry)

    def _upload_for(self, submit: llm_pb2.Submit) -> Upload:
        if not submit.HasField("shared_images"):
            upload = Upload(submit.images)
        elif submit.images or submit.shared_images not in self._shares:
            raise invalid("shared_images must name a Share on this stream, in place of images.")
        else:
            upload = self._shares[submit.shared_images]
        upload.check_declared()
        return upload

    async def _start(self, entry: _Entry) -> None:
        request, submit, upload = entry.request, entry.submit, entry.upload
        assert submit and upload
        entry.submit = entry.upload = None
        try:
            images = await upload.checked(self._intake)
            generation = _generation(submit)
            checked = self._intake.check(request.id, generation, images)
            if (detection := generation.repetition_detection).max_pattern_size:
                request.repetition = RepetitionDetector(detection, generation.output_ids)
            own = [replace(i, cache_salt=submit.cache_salt, adapter=submit.adapter) for i in images]
            self._requests.start(request, checked, own)
        except ChiasmError as error:
            self._requests.fail(request, error)
        except Exception as error:
            with request.current():
                log.exception("taking in a request failed")
            self._requests.fail(request, internal(error))

    def _emit(self, request_id: int, event: Event | None) -> None:
        """None stands for a cancellation."""
        if event.finish_reason if isinstance(event, Token) else not isinstance(event, list):
            self._entries.pop(request_id, None)
        self._unsent.append((request_id, event))
        self._wake.set()


def _generation(submit: llm_pb2.Submit) -> Generation:
    """All but its images."""
    # Fields that are unset, or zero without being optional, keep their defaults.
    given = {field.name: value for field, value in submit.sampling.ListFields()}
    given["logit_bias"] = dict(submit.sampling.logit_bias)
    given["banned_sequences"] = [list(banned.ids) for banned in submit.sampling.banned_sequences]
    given["allowed_token_ids"] = submit.sampling.allowed_token_ids[:]
    given["logprob_token_ids"] = submit.sampling.logprob_token_ids[:]
    detection = {field.name: value for field, value in submit.repetition_detection.ListFields()}
    given.setdefault("seed", secrets.randbits(64))
    return Generation(
        prompt_ids=submit.prompt_ids[:],
        spans=[Span(s.image, s.row_start, s.position, s.length) for s in submit.spans],
        sampling=Sampling(**given),
        max_tokens=submit.max_tokens,
        stop_token_ids=list(submit.stop_token_ids),
        output_ids=list(submit.output_ids),
        tenant=submit.tenant,
        tenant_weight=submit.tenant_weight or 1.0,
        priority=submit.priority,
        cache_salt=submit.cache_salt,
        cache_points=submit.cache_points[:],
        adapter=submit.adapter,
        repetition_detection=RepetitionDetection(**detection),
        prediction_ids=submit.prediction_ids[:],
    )


def _fill(update: llm_pb2.Update, event: Event | None) -> None:
    if event is None:
        update.finish_reason = llm_pb2.FINISH_REASON_CANCELLED
    elif isinstance(event, ChiasmError):
        update.error.CopyFrom(codec.error_to_message(event))
    elif isinstance(event, list):
        for entry in event:
            update.prompt_logprobs.add(**msgspec.structs.asdict(entry))
    else:
        update.token_id = event.id
        if event.finish_reason:
            update.finish_reason = _FINISH_REASONS[event.finish_reason]
        if event.accepted_prediction_tokens:
            update.accepted_prediction_tokens = event.accepted_prediction_tokens
        if event.rejected_prediction_tokens:
            update.rejected_prediction_tokens = event.rejected_prediction_tokens
        if event.logprobs:
            update.logprobs.CopyFrom(common_pb2.Logprobs(**msgspec.structs.asdict(event.logprobs)))
        if event.prefill:
            update.prefill.CopyFrom(llm_pb2.Prefill(**msgspec.structs.asdict(event.prefill)))
