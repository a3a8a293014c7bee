"""The one gRPC stream to an LLM replica, which all requests to it share."""

import asyncio
import contextlib
import contextvars
import functools
import itertools
import logging
import time
from collections import deque
from collections.abc import Iterator, Sequence

import grpc
import msgspec

from chiasm.core.errors import ChiasmError, Code, internal
from chiasm.core.generation import (
    FinishReason,
    Generation,
    Image,
    Logprobs,
    Prefill,
    Token,
)
from chiasm.observe.origin import onward_headers
from chiasm.runtime.process import first_to_end
from chiasm.transport import codec, excerpts
from chiasm.transport.replicas import Replica, Replicas
from chiasm.v1 import common_pb2, llm_pb2, llm_pb2_grpc
from chiasm_gateway.backend.inbox import Inbox
from chiasm_gateway.backend.llm_info import LlmInfo
from chiasm_gateway.backend.pacing import Pacer
from chiasm_gateway.memory import Account

log = logging.getLogger(__name__)

# Image bytes in one message. More would hold up the other requests on the stream.
_PAYLOAD_BYTES = 1 << 20
_FINISH_REASONS: dict[int, FinishReason] = {
    llm_pb2.FINISH_REASON_STOP: "stop",
    llm_pb2.FINISH_REASON_LENGTH: "length",
    llm_pb2.FINISH_REASON_REPETITION: "repetition",
}


class Caller:
    """What the generations of one request have in common."""

    def __init__(self, deadline: float, account: Account) -> None:
        self.deadline = deadline
        self.account = account
        # While the generations share their images: the id of the Share on each stream.
        self.shares: dict[Stream, int] | None = None
        # A prediction that is still being made when the generations start.
        self.prediction: asyncio.Future[list[int]] | None = None

    @contextlib.contextmanager
    def sharing_images(self) -> Iterator[None]:
        """In the block, all generations have the same images, which go to a replica only once."""
        shares: dict[Stream, int] = {}
        self.shares = shares
        try:
            yield
        finally:
            for stream, share_id in shares.items():
                stream.cancel(share_id)


class Stream:
    """The Generate call to one replica, which carries all of the requests to it."""

    def __init__(
        self, replica: Replica[LlmInfo], replicas: Replicas[LlmInfo], pacer: Pacer
    ) -> None:
        self.ended = False
        self._replica = replica
        self._pacer = pacer
        self._call = llm_pb2_grpc.LlmServiceStub(replica.channel).Generate()
        self._inboxes: dict[int, Inbox] = {}
        self._ids = itertools.count()
        # Submissions and cancellations, which overtake the payloads of large images.
        self._urgent: deque[llm_pb2.GenerateRequest] = deque()
        self._payloads: deque[tuple[int, int, memoryview]] = deque()
        self._share_ids: set[int] = set()
        self._wake = asyncio.Event()
        # The task outlives the request that starts it, whose id must not be in its log lines.
        running = self._run(replica, replicas)
        self._task = asyncio.create_task(running, context=contextvars.Context())

    @contextlib.contextmanager
    def open(self, generation: Generation, caller: Caller) -> Iterator[Inbox]:
        """Leaving the block before the generation has ended cancels it."""
        request_id = next(self._ids)
        message = llm_pb2.GenerateRequest(request_id=request_id, submit=_submit(generation))
        message.submit.timeout_s = max(1e-3, caller.deadline - time.monotonic())
        if caller.shares is None or not generation.images:
            self._add_images(message.submit, request_id, generation.images)
        else:
            if self not in caller.shares:
                caller.shares[self] = self._share(generation.images)
            message.submit.shared_images = caller.shares[self]
        inbox = Inbox(caller.account, generation.sampling)
        self._inboxes[request_id] = inbox
        self._send(message)
        del message
        predict = functools.partial(self._predict, request_id)
        if caller.prediction:
            caller.prediction.add_done_callback(predict)
        try:
            yield inbox
        finally:
            if caller.prediction:
                caller.prediction.remove_done_callback(predict)
            if self._inboxes.pop(request_id, None):
                self.cancel(request_id)

    def cancel(self, request_id: int) -> None:
        self._share_ids.discard(request_id)
        if self._payloads:  # they would keep the files of a request that has ended
            self._payloads = deque(part for part in self._payloads if part[0] != request_id)
        self._send(llm_pb2.GenerateRequest(request_id=request_id, cancel={}))

    def fail(self, error: ChiasmError) -> None:
        self.ended = True
        self._call.cancel()
        for inbox in self._inboxes.values():
            inbox.error = error
            inbox.arrived.set()
        self._inboxes.clear()

    def _predict(self, request_id: int, prediction: "asyncio.Future[list[int]]") -> None:
        # A replica of an older release would end the stream at an action that it does not know.
        wanted = request_id in self._inboxes and (info := self._replica.info) and info.speculates
        if wanted and not prediction.cancelled() and (ids := prediction.result()):
            predict = llm_pb2.Predict(prediction_ids=ids)
            self._send(llm_pb2.GenerateRequest(request_id=request_id, predict=predict))

    def _share(self, images: Sequence[Image]) -> int:
        message = llm_pb2.GenerateRequest(request_id=next(self._ids), share={})
        self._add_images(message.share, message.request_id, images)
        self._share_ids.add(message.request_id)
        self._send(message)
        return message.request_id

    def _add_images(
        self, message: llm_pb2.Submit | llm_pb2.Share, request_id: int, images: Sequence[Image]
    ) -> None:
        """What does not fit the message is queued as payloads."""
        room = _PAYLOAD_BYTES
        # The pages of a document, and the patches of a video, have the very same bytes object.
        first_with_file: dict[int, int] = {}
        for index, image in enumerate(images):
            added = message.images.add(**msgspec.structs.asdict(image.limits))
            if image.excerpt:
                added.excerpt.CopyFrom(excerpts.to_message(image.excerpt))
                if (first := first_with_file.setdefault(id(image.data), index)) != index:
                    added.same_file_as = first
                    continue
            added.data = data = image.data[:room]
            added.size = len(image.data)
            for start in range(len(data), len(image.data), _PAYLOAD_BYTES):
                part = memoryview(image.data)[start : start + _PAYLOAD_BYTES]
                self._payloads.append((request_id, index, part))
            room -= len(data)

    def _send(self, message: llm_pb2.GenerateRequest) -> None:
        self._urgent.append(message)
        self._wake.set()

    async def _run(self, replica: Replica[LlmInfo], replicas: Replicas[LlmInfo]) -> None:
        problem = "its stream ended"
        try:
            async with replica.while_responsive():
                await first_to_end(self._read(), self._write())
        except ChiasmError as error:
            problem = error.message
        except grpc.aio.AioRpcError as failure:
            problem = codec.error_of_call(failure).message
            replicas.mark_down(replica, problem)
        except Exception as error:
            log.exception("the stream to %s failed", replica.address)
            self.fail(internal(error))
        finally:
            message = f"The LLM service at {replica.address} was lost ({problem})."
            self.fail(ChiasmError(Code.BACKEND_UNAVAILABLE, message))

    async def _write(self) -> None:
        # When the call breaks, the reader learns why.
        with contextlib.suppress(grpc.aio.AioRpcError, asyncio.InvalidStateError):
            while True:
                if self._urgent:
                    await self._call.write(self._urgent.popleft())
                elif self._payloads:
                    request_id, image, data = self._payloads.popleft()
                    if request_id in self._inboxes or request_id in self._share_ids:
                        payload = llm_pb2.Payload(image=image, data=bytes(data))
                        await self._call.write(
                            llm_pb2.GenerateRequest(request_id=request_id, payload=payload)
                        )
                else:
                    self._wake.clear()
                    await self._wake.wait()
        await asyncio.Future()

    async def _read(self) -> None:
        async for response in self._call:
            paced = []
            for update in response.updates:
                if (inbox := self._inboxes.get(update.request_id)) is None:
                    continue
                if update.HasField("error"):
                    inbox.error = codec.error_of_message(update.error)
                elif update.HasField("token_id"):
                    inbox.put(_token(update))
                else:
                    inbox.put_scores([_logprobs(score) for score in update.prompt_logprobs])
                if inbox.error or update.finish_reason:
                    del self._inboxes[update.request_id]
                if inbox.overflowed:
                    self.cancel(update.request_id)
                # An answer's first token and its end never wait.
                if inbox.error or update.finish_reason or update.HasField("prefill"):
                    inbox.arrived.set()
                elif inbox.tokens:
                    paced.append(inbox.arrived)
            self._pacer.set_soon(paced)


def _submit(generation: Generation) -> llm_pb2.Submit:
    sampling = msgspec.structs.asdict(generation.sampling)
    sampling["banned_sequences"] = [{"ids": ids} for ids in generation.sampling.banned_sequences]
    return llm_pb2.Submit(
        prompt_ids=generation.prompt_ids,
        spans=[msgspec.structs.asdict(span) for span in generation.spans],
        sampling=sampling,
        max_tokens=generation.max_tokens,
        stop_token_ids=generation.stop_token_ids,
        output_ids=generation.output_ids,
        metadata=onward_headers(),
        tenant=generation.tenant,
        tenant_weight=generation.tenant_weight,
        priority=generation.priority,
        cache_salt=generation.cache_salt,
        cache_points=generation.cache_points,
        adapter=generation.adapter,
        repetition_detection=msgspec.structs.asdict(generation.repetition_detection),
        prediction_ids=generation.prediction_ids,
    )


def _logprobs(found: common_pb2.Logprobs) -> Logprobs:
    return Logprobs(found.logprob, list(found.top_ids), list(found.top_logprobs), found.rank)


def _token(update: llm_pb2.Update) -> Token:
    logprobs = prefill = None
    if update.HasField("logprobs"):
        logprobs = _logprobs(update.logprobs)
    if update.HasField("prefill"):
        prefill = Prefill(*(getattr(update.prefill, name) for name in Prefill.__struct_fields__))
    return Token(
        update.token_id,
        _FINISH_REASONS.get(update.finish_reason),
        logprobs,
        prefill,
        accepted_prediction_tokens=update.accepted_prediction_tokens,
        rejected_prediction_tokens=update.rejected_prediction_tokens,
    )
