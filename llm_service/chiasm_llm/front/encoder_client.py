"""Pulls feature rows from whichever encoder can give them."""

import math
import time
from collections.abc import AsyncGenerator
from dataclasses import dataclass

import grpc
import msgspec
import numpy as np

from chiasm.core.errors import ChiasmError, Code
from chiasm.models.checkpoint import Identity
from chiasm.observe.origin import onward_headers
from chiasm.transport import codec
from chiasm.transport.replicas import PROBE_TIMEOUT_S, Replica, Replicas
from chiasm.transport.tls import Tls
from chiasm.v1 import encoder_pb2, encoder_pb2_grpc
from chiasm_llm.front.intake import CheckedImage
from chiasm_llm.front.timeline import Timeline


@dataclass(frozen=True)
class EncoderInfo:
    """What an encoder says of itself."""

    identity: Identity
    kernel_fallbacks: dict[str, str]


async def _probe(channel: grpc.aio.Channel) -> EncoderInfo:
    stub = encoder_pb2_grpc.EncoderServiceStub(channel)
    info = await stub.Info(encoder_pb2.EncoderServiceInfoRequest())
    return EncoderInfo(codec.identity_of_message(info.model), dict(info.kernel_fallbacks))


class EncoderClient:
    """The LLM service's client of its encoders."""

    def __init__(
        self,
        targets: str,
        identity: Identity,
        columns: int,
        tls: Tls | None = None,
        stall_timeout_s: float = math.inf,
    ) -> None:
        # Short enough that /health names a frozen encoder within --stall-timeout.
        timeout_s = min(PROBE_TIMEOUT_S, stall_timeout_s / 2)
        self.replicas = Replicas("encoder", targets, identity, _probe, tls, timeout_s)
        self._columns = columns

    async def rows(
        self, image: CheckedImage, wanted: range, deadline: float, timeline: Timeline
    ) -> AsyncGenerator[np.ndarray]:
        """Yields exactly the wanted rows, in order. If a replica fails, another takes over.

        The caller must await nothing else between the rows, since a frozen encoder interrupts it.
        """
        tried: list[Replica[EncoderInfo]] = []
        row = wanted.start
        while row < wanted.stop:
            replica = self.replicas.choose(image.digest, tried)
            tried.append(replica)
            request = encoder_pb2.EncodeRequest(
                image=image.image.data,
                **msgspec.structs.asdict(image.image.limits),
                cache_salt=image.cache_salt.encode(),
                row_start=row,
                row_stop=wanted.stop,
            )
            call = encoder_pb2_grpc.EncoderServiceStub(replica.channel).Encode(
                request,
                timeout=deadline - time.monotonic(),
                metadata=tuple(onward_headers().items()),
            )
            try:
                with replica.loaded():
                    async with replica.while_responsive():
                        async for response in call:
                            rows = self._read(response, range(row, wanted.stop))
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
                call.cancel()

    def _read(self, response: encoder_pb2.EncodeResponse, missing: range) -> np.ndarray:
        tensor = response.features
        data = tensor.data  # each access copies it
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
