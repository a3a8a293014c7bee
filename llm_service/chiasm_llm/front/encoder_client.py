"""Pulls feature rows from whichever encoder can give them."""

import asyncio
import math
import time
from collections.abc import AsyncGenerator
from dataclasses import dataclass
from weakref import WeakValueDictionary

import grpc
import msgspec
import numpy as np

from chiasm.core.errors import ChiasmError, Code
from chiasm.models.checkpoint import Identity
from chiasm.observe.origin import onward_headers
from chiasm.transport import codec, excerpts, features
from chiasm.transport.replicas import PROBE_TIMEOUT_S, Replica, Replicas
from chiasm.transport.tls import Tls
from chiasm.v1 import encoder_pb2, encoder_pb2_grpc
from chiasm_llm.front.intake import CheckedImage
from chiasm_llm.front.timeline import Timeline

# An encoder that drops a file this often before it is used has too many of them.
_MAX_STORES = 3
_STORE_TIMEOUT_S = 120
_ENCODE = "/chiasm.v1.EncoderService/Encode"


@dataclass(frozen=True)
class EncoderInfo:
    """What an encoder says of itself."""

    identity: Identity
    kernel_fallbacks: dict[str, str]
    batch_invariant: bool


async def _probe(channel: grpc.aio.Channel) -> EncoderInfo:
    stub = encoder_pb2_grpc.EncoderServiceStub(channel)
    info = await stub.Info(encoder_pb2.EncoderServiceInfoRequest())
    return EncoderInfo(
        codec.identity_of_message(info.model), dict(info.kernel_fallbacks), info.batch_invariant
    )


class _FileUpload:
    """The sending of one file to one encoder, shared by the excerpts that are being fetched."""

    def __init__(self) -> None:
        self._task: asyncio.Task[None] | None = None
        self._stored_at = -math.inf

    async def store(
        self, replica: Replica[EncoderInfo], image: CheckedImage, *, missed_at: float
    ) -> None:
        """`missed_at` is when the call began that found no file. It may have arrived since."""
        if self._stored_at > missed_at:
            return
        if self._task is None or self._task.done():
            self._task = asyncio.create_task(self._send(replica, image))
            # Read here, so that asyncio does not log an error that every caller has left.
            self._task.add_done_callback(lambda task: task.cancelled() or task.exception())
        await asyncio.shield(self._task)

    async def _send(self, replica: Replica[EncoderInfo], image: CheckedImage) -> None:
        salt = image.cache_salt.encode()
        request = encoder_pb2.StoreRequest(file=image.image.data, cache_salt=salt)
        stub = encoder_pb2_grpc.EncoderServiceStub(replica.channel)
        await stub.Store(request, timeout=_STORE_TIMEOUT_S)
        self._stored_at = time.monotonic()


class EncoderClient:
    """The LLM service's client of its encoders."""

    def __init__(
        self,
        targets: str,
        identity: Identity,
        columns: int,
        tls: Tls | None = None,
        stall_timeout_s: float = math.inf,
        *,
        batch_invariant: bool = False,
    ) -> None:
        def objection(info: EncoderInfo) -> str | None:
            if batch_invariant and not info.batch_invariant:
                return "lacks --batch-invariant, which this service has. Give it to both"
            return None

        # Short enough that /health names a frozen encoder within --stall-timeout.
        timeout_s = min(PROBE_TIMEOUT_S, stall_timeout_s / 2)
        self.replicas = Replicas("encoder", targets, identity, _probe, tls, timeout_s, objection)
        self._columns = columns
        # Store calls in flight, by address, file and salt.
        self._uploads = WeakValueDictionary[tuple[str, bytes, str], _FileUpload]()

    async def rows(
        self, image: CheckedImage, wanted: range, deadline: float, timeline: Timeline
    ) -> AsyncGenerator[np.ndarray]:
        """Yields exactly the wanted rows, in order. If a replica fails, another takes over.

        The caller must await nothing else between the rows, since a frozen encoder interrupts it.
        """
        tried: list[Replica[EncoderInfo]] = []
        row = wanted.start
        while row < wanted.stop:
            # All excerpts of a file go to one encoder, so that the file travels once.
            replica = self.replicas.choose(image.file_digest, tried)
            tried.append(replica)
            responses = self._encode(replica, image, range(row, wanted.stop), deadline)
            try:
                with replica.loaded():
                    async with replica.while_responsive():
                        async for response, data in responses:
                            rows = self._read(response, data, range(row, wanted.stop))
                            if row == wanted.start:
                                timeline.encoder_took(response.decode_s, response.encode_s)
                            row += len(rows)
                            yield rows
                if row < wanted.stop:
                    raise _broken(f"ended at row {row} of {wanted.stop}")
            except (grpc.aio.AioRpcError, ChiasmError) as failure:
                error = (
                    failure if isinstance(failure, ChiasmError) else codec.error_of_call(failure)
                )
                if error.code == Code.BACKEND_UNAVAILABLE:
                    self.replicas.mark_down(replica, error.message)
                    error = ChiasmError(
                        error.code, f"the encoder at {replica.address} failed: {error}"
                    )
                if row < wanted.stop and not self.replicas.may_retry(error, tried):
                    raise error from None
            finally:
                await responses.aclose()

    async def _encode(
        self, replica: Replica[EncoderInfo], image: CheckedImage, wanted: range, deadline: float
    ) -> AsyncGenerator[tuple[encoder_pb2.EncodeResponse, memoryview]]:
        """A picture goes with the call. An excerpt's file is stored only if the encoder asks."""
        excerpt = image.image.excerpt
        request = encoder_pb2.EncodeRequest(
            image=None if excerpt else image.image.data,
            excerpt=excerpts.to_message(excerpt) if excerpt else None,
            file_digest=image.file_digest if excerpt else None,
            **msgspec.structs.asdict(image.image.limits),
            cache_salt=image.cache_salt.encode(),
            adapter=image.adapter,
            row_start=wanted.start,
            row_stop=wanted.stop,
        )
        key = replica.address, image.file_digest, image.cache_salt
        upload = self._uploads.setdefault(key, _FileUpload()) if excerpt else None
        encode = replica.channel.unary_stream(
            _ENCODE, type(request).SerializeToString, features.parse
        )
        for _ in range(_MAX_STORES):
            started = time.monotonic()
            call = encode(
                request,
                timeout=deadline - time.monotonic(),
                metadata=tuple(onward_headers().items()),
            )
            try:
                async for response in call:
                    yield response
                return
            except grpc.aio.AioRpcError as failure:
                if not (upload and failure.code() == grpc.StatusCode.NOT_FOUND):
                    raise
            finally:
                call.cancel()
            await upload.store(replica, image, missed_at=started)
        raise ChiasmError(Code.OVERLOADED, "the encoder has no room for more documents and videos.")

    def _read(
        self, response: encoder_pb2.EncodeResponse, data: memoryview, missing: range
    ) -> np.ndarray:
        tensor = response.features
        dtype = codec.FEATURE_TYPES.get(tensor.data_type)
        if (
            dtype is None
            or response.row_start != missing.start
            or tensor.rows > len(missing)
            or len(data) != tensor.rows * self._columns * np.dtype(dtype).itemsize
        ):
            raise _broken(
                f"sent {tensor.rows}×{tensor.columns} values from row {response.row_start}"
            )
        return np.frombuffer(data, dtype).reshape(-1, self._columns)


def _broken(what: str) -> ChiasmError:
    return ChiasmError(Code.INTERNAL_ERROR, f"the encoder {what}, which is not what was asked for.")
