"""`EncoderService` over an `Encoder`."""

import contextlib
import logging
from collections.abc import AsyncIterator
from typing import Any

import grpc

from chiasm import wire
from chiasm.checkpoint import Identity
from chiasm.errors import ChiasmError, internal
from chiasm.rpc import Server
from chiasm.v1 import encoder_pb2, encoder_pb2_grpc
from chiasm_encoder.encoder import Encoder
from chiasm_encoder.runner import Rows

log = logging.getLogger(__name__)

SERVICE = "chiasm.v1.EncoderService"
_MESSAGE_BYTES = 2 << 20

_Context = grpc.aio.ServicerContext[Any, Any]


class Servicer(encoder_pb2_grpc.EncoderServiceServicer):
    """Refuses calls until `attach` gives it an encoder."""

    _encoder: Encoder
    _identity: Identity

    def __init__(self, server: Server, columns: int) -> None:
        self._server = server
        self._columns = columns
        self._calls = 0
        encoder_pb2_grpc.add_EncoderServiceServicer_to_server(self, server.grpc)

    def attach(self, encoder: Encoder, identity: Identity) -> None:
        self._encoder, self._identity = encoder, identity

    async def Info(
        self, request: encoder_pb2.EncoderServiceInfoRequest, context: _Context
    ) -> encoder_pb2.EncoderServiceInfoResponse:
        if refusal := self._server.refusal():
            await wire.abort(context, refusal)
        return encoder_pb2.EncoderServiceInfoResponse(
            model=wire.identity_to_message(self._identity),
            hidden_size=self._columns,
            calls=self._calls,
            tiles_encoded=self._encoder.batcher.tiles_encoded,
            tiles_waiting=self._encoder.tiles_waiting,
            cache_bytes=self._encoder.cache.size_bytes,
        )

    async def Encode(
        self, request: encoder_pb2.EncodeRequest, context: _Context
    ) -> AsyncIterator[encoder_pb2.EncodeResponse]:
        if refusal := self._server.refusal():
            await wire.abort(context, refusal)
        self._calls += 1
        try:
            source = await self._encoder.open(request.image, request.max_tiles)
            stop = request.row_stop if request.HasField("row_stop") else source.plan.rows
            tiles = self._encoder.encode(source, range(request.row_start, stop))
            async with contextlib.aclosing(tiles):
                async for first, rows in tiles:
                    step = max(1, _MESSAGE_BYTES // rows[0].nbytes)
                    for start in range(0, len(rows), step):
                        yield _response(first + start, rows[start : start + step], source.plan.rows)
        except ChiasmError as error:
            await wire.abort(context, error)
        except Exception as error:
            log.exception("Encode failed")
            await wire.abort(context, internal(error))


def _response(row_start: int, rows: Rows, image_rows: int) -> encoder_pb2.EncodeResponse:
    # Filled in place: passing a Tensor to the constructor would copy the rows once more.
    response = encoder_pb2.EncodeResponse(row_start=row_start, image_rows=image_rows)
    tensor = response.features
    tensor.data_type = wire.DATA_TYPES["float16" if rows.itemsize == 2 else "float32"]
    tensor.rows, tensor.columns = rows.shape
    tensor.data = rows.tobytes()
    return response
