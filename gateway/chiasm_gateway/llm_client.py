"""Runs generations on the LLM replicas, over one gRPC stream to each."""

import asyncio
import contextlib
import contextvars
import itertools
import logging
import time
from collections import deque
from collections.abc import AsyncGenerator, Iterator
from dataclasses import dataclass

import grpc
import msgspec

from chiasm.core.errors import ChiasmError, Code, internal
from chiasm.core.generation import FinishReason, Generation, Logprobs, Prefill, Token
from chiasm.models.checkpoint import Identity
from chiasm.observe.origin import onward_headers
from chiasm.runtime.process import first_to_end
from chiasm.transport import codec
from chiasm.transport.replicas import PROBE_TIMEOUT_S, Replica, Replicas
from chiasm.transport.tls import Tls
from chiasm.v1 import llm_pb2, llm_pb2_grpc
from chiasm_gateway.pacing import Pacer

log = logging.getLogger(__name__)

# Image bytes in one message. More would hold up the other requests on the stream.
_PAYLOAD_BYTES = 1 << 20
# Keeps a reply to a slow client under 4 MiB, even with 20 alternatives for each token.
_TOKENS_AT_ONCE = 256
_FINISH_REASONS: dict[int, FinishReason] = {
    llm_pb2.FINISH_REASON_STOP: "stop",
    llm_pb2.FINISH_REASON_LENGTH: "length",
}


@dataclass(frozen=True)
class LlmInfo:
    identity: Identity
    max_model_len: int
    max_model_len_reason: str
    encoder_problem: str
    running: int
    waiting: int
    used_blocks: int
    total_blocks: int


async def _probe(channel: grpc.aio.Channel) -> LlmInfo:
    stub = llm_pb2_grpc.LlmServiceStub(channel)
    info = await stub.Info(llm_pb2.LlmServiceInfoRequest(), timeout=PROBE_TIMEOUT_S)
    return LlmInfo(
        codec.identity_of_message(info.model),
        info.max_model_len,
        info.max_model_len_reason,
        info.encoder_problem,
        info.load.running,
        info.load.waiting,
        info.load.used_blocks,
        info.load.total_blocks,
    )


class LlmClient:
    def __init__(self, targets: str, identity: Identity, tls: Tls | None = None) -> None:
        self.replicas = Replicas("LLM service", targets, identity, _probe, tls)
        self._streams: dict[Replica[LlmInfo], _Stream] = {}
        self._pacer = Pacer()
        self._closed: ChiasmError | None = None

    def limits(self) -> LlmInfo:
        """Those of the most limited replica, which hold wherever a request goes."""
        if problem := self.replicas.problem():
            raise ChiasmError(Code.BACKEND_UNAVAILABLE, problem)
        return min((info for _, info in self.replicas.up()), key=lambda info: info.max_model_len)

    def close(self, error: ChiasmError) -> None:
        """Ends every generation, running or future, with this error."""
        self._closed = error
        for stream in self._streams.values():
            stream.fail(error)

    async def generate(
        self, generation: Generation, deadline: float
    ) -> AsyncGenerator[list[Token]]:
        """Yields tokens as they come. If a replica is lost, another resumes after those yielded."""
        tried: list[Replica[LlmInfo]] = []
        output: list[int] = []
        while self._closed is None:
            replica = self._choose(generation, tried)
            tried.append(replica)
            resumed = msgspec.structs.replace(generation, output_ids=output)
            try:
                with replica.loaded(), self._stream(replica).open(resumed, deadline) as inbox:
                    while True:
                        tokens = await inbox.take()
                        output += [token.id for token in tokens]
                        yield tokens
                        if tokens[-1].finish_reason:
                            return
            except ChiasmError as error:
                if not self.replicas.may_retry(error, tried):
                    if error.code == Code.BACKEND_UNAVAILABLE and self._closed is None:
                        await self.replicas.refresh(replica)
                    raise
        raise self._closed

    def _choose(self, generation: Generation, tried: list[Replica[LlmInfo]]) -> Replica[LlmInfo]:
        if not generation.images:
            return self.replicas.choose(repr(generation.prompt_ids[:128]).encode(), tried)
        blind = tried + [replica for replica, info in self.replicas.up() if info.encoder_problem]
        # With no encoder anywhere, the picture may still be in a prefix cache.
        avoid = blind if self.replicas.has_other(blind) else tried
        return self.replicas.choose(generation.images[0].data[-1024:], avoid)

    def _stream(self, replica: Replica[LlmInfo]) -> "_Stream":
        if replica not in self._streams or self._streams[replica].ended:
            self._streams = {r: s for r, s in self._streams.items() if not s.ended}
            self._streams[replica] = _Stream(replica, self.replicas, self._pacer)
        return self._streams[replica]


class _Inbox:
    """One request's tokens. They pile up while its client is slow, which stalls no other."""

    def __init__(self) -> None:
        self.tokens: list[Token] = []
        self.error: ChiasmError | None = None
        self.arrived = asyncio.Event()

    async def take(self) -> list[Token]:
        while not self.tokens:
            if self.error:
                raise ChiasmError(self.error.code, self.error.message)
            self.arrived.clear()
            await self.arrived.wait()
        tokens, self.tokens = self.tokens[:_TOKENS_AT_ONCE], self.tokens[_TOKENS_AT_ONCE:]
        return tokens


class _Stream:
    def __init__(
        self, replica: Replica[LlmInfo], replicas: Replicas[LlmInfo], pacer: Pacer
    ) -> None:
        self.ended = False
        self._pacer = pacer
        self._call = llm_pb2_grpc.LlmServiceStub(replica.channel).Generate()
        self._inboxes: dict[int, _Inbox] = {}
        self._ids = itertools.count()
        self._urgent: deque[llm_pb2.GenerateRequest] = deque()
        self._payloads: deque[tuple[int, int, memoryview]] = deque()
        self._wake = asyncio.Event()
        # It outlives the request that opens it, whose id must not mark its log lines.
        running = self._run(replica, replicas)
        self._task = asyncio.create_task(running, context=contextvars.Context())

    @contextlib.contextmanager
    def open(self, generation: Generation, deadline: float) -> Iterator[_Inbox]:
        """Leaving the block before the request has ended cancels it."""
        request_id = next(self._ids)
        message = llm_pb2.GenerateRequest(request_id=request_id, submit=_submit(generation))
        message.submit.timeout_s = max(1e-3, deadline - time.monotonic())
        room = _PAYLOAD_BYTES
        for index, image in enumerate(generation.images):
            data = image.data[:room]
            message.submit.images.add(
                data=data, size=len(image.data), max_tiles=image.limits.max_tiles
            )
            for start in range(len(data), len(image.data), _PAYLOAD_BYTES):
                part = memoryview(image.data)[start : start + _PAYLOAD_BYTES]
                self._payloads.append((request_id, index, part))
            room -= len(data)
        inbox = self._inboxes[request_id] = _Inbox()
        self._send(message)
        try:
            yield inbox
        finally:
            if self._inboxes.pop(request_id, None):
                self._send(llm_pb2.GenerateRequest(request_id=request_id, cancel={}))

    def fail(self, error: ChiasmError) -> None:
        self.ended = True
        self._call.cancel()
        for inbox in self._inboxes.values():
            inbox.error = error
            inbox.arrived.set()
        self._inboxes.clear()

    def _send(self, message: llm_pb2.GenerateRequest) -> None:
        self._urgent.append(message)
        self._wake.set()

    async def _run(self, replica: Replica[LlmInfo], replicas: Replicas[LlmInfo]) -> None:
        problem = "its stream ended"
        try:
            await first_to_end(self._read(), self._write())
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
                    if request_id in self._inboxes:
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
                else:
                    inbox.tokens.append(_token(update))
                if inbox.error or update.finish_reason:
                    del self._inboxes[update.request_id]
                # An answer's first token and its end never wait.
                if inbox.error or update.finish_reason or inbox.tokens[-1].prefill:
                    inbox.arrived.set()
                else:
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
    )


def _token(update: llm_pb2.Update) -> Token:
    logprobs = prefill = None
    if update.HasField("logprobs"):
        found = update.logprobs
        logprobs = Logprobs(found.logprob, list(found.top_ids), list(found.top_logprobs))
    if update.HasField("prefill"):
        prefill = Prefill(*(getattr(update.prefill, name) for name in Prefill.__struct_fields__))
    return Token(update.token_id, _FINISH_REASONS.get(update.finish_reason), logprobs, prefill)
