"""`EncoderService` over an `Encoder`."""

import contextlib
import logging
import time
from operator import methodcaller
from typing import Any

import grpc
import numpy as np

from chiasm.core.errors import ChiasmError, Code, internal
from chiasm.core.generation import ImageLimits
from chiasm.models.checkpoint import Identity
from chiasm.observe.observer import Call, Observer, Outcome
from chiasm.observe.origin import Origin
from chiasm.transport import codec, excerpts, features
from chiasm.transport.rpc import Server
from chiasm.v1 import encoder_pb2
from chiasm_encoder.encoder import Encoder, Source
from chiasm_encoder.files import MissingFileError
from chiasm_encoder.runner import Rows

log = logging.getLogger(__name__)

SERVICE = "chiasm.v1.EncoderService"
# Small enough that the caller copies one message while the next is on its way.
_MESSAGE_BYTES = 1 << 20

_Context = grpc.aio.ServicerContext[Any, Any]


class Servicer:
    """The gRPC handlers of an encoder. They refuse calls until `attach` has been called."""

    _encoder: Encoder
    _identity: Identity
    _fallbacks: dict[str, str]
    _adapters: dict[str, int]

    def __init__(
        self, server: Server, columns: int, observer: Observer, *, batch_invariant: bool
    ) -> None:
        self._batch_invariant = batch_invariant
        self._observer = observer
        self._server = server
        self._columns = columns
        self._calls = 0
        # The generated code's registration would not let `Encode` serialize its own replies.
        unary, stream = grpc.unary_unary_rpc_method_handler, grpc.unary_stream_rpc_method_handler
        to_bytes = methodcaller("SerializeToString")
        methods: dict[str, grpc.RpcMethodHandler[Any, Any]] = {
            "Info": unary(self.Info, encoder_pb2.EncoderServiceInfoRequest.FromString, to_bytes),
            "Store": unary(self.Store, encoder_pb2.StoreRequest.FromString, to_bytes),
            "Encode": stream(self.Encode, encoder_pb2.EncodeRequest.FromString),
        }
        server.grpc.add_generic_rpc_handlers(
            [grpc.method_handlers_generic_handler(SERVICE, methods)]
        )

    def attach(
        self,
        encoder: Encoder,
        identity: Identity,
        fallbacks: dict[str, str],
        adapters: dict[str, int],
    ) -> None:
        """`adapters` has the tower's number for each LoRA adapter's name."""
        self._adapters = {"": 0, **adapters}
        self._encoder, self._identity, self._fallbacks = encoder, identity, fallbacks

    async def Info(
        self, request: encoder_pb2.EncoderServiceInfoRequest, context: _Context
    ) -> encoder_pb2.EncoderServiceInfoResponse:
        if refusal := self._server.refusal():
            await codec.abort(context, refusal)
        if problem := self._encoder.batcher.problem:
            await codec.abort(context, ChiasmError(Code.BACKEND_UNAVAILABLE, problem))
        return encoder_pb2.EncoderServiceInfoResponse(
            model=codec.identity_to_message(self._identity),
            hidden_size=self._columns,
            calls=self._calls,
            tiles_encoded=self._encoder.tiles_encoded,
            tiles_waiting=self._encoder.tiles_waiting,
            cache_bytes=self._encoder.cache.size_bytes,
            kernel_fallbacks=self._fallbacks,
            batch_invariant=self._batch_invariant,
        )

    async def Store(
        self, request: encoder_pb2.StoreRequest, context: _Context
    ) -> encoder_pb2.StoreResponse:
        if refusal := self._server.refusal():
            await codec.abort(context, refusal)
        await self._encoder.store(request.file, request.cache_salt)
        return encoder_pb2.StoreResponse()

    async def Encode(self, request: encoder_pb2.EncodeRequest, context: _Context) -> None:
        if refusal := self._server.refusal():
            await codec.abort(context, refusal)
        self._calls += 1
        call = Call(self._observer, "Encode", Origin.of_metadata(context.invocation_metadata()))
        stages_s: dict[str, float] = {}
        outcome: Outcome = "cancelled"
        with call.origin.current():
            try:
                await self._stream(request, context, call.began, stages_s)
                outcome = "ok"
            except MissingFileError:
                outcome = "ok"  # the usual answer to the first call about a file
                context.set_code(grpc.StatusCode.NOT_FOUND)
                context.set_details("This encoder lacks the file. Store it, and call again.")
            except ChiasmError as error:
                outcome = error
            except grpc.aio.InternalError:  # a write fails in this way when the caller has left
                pass
            except Exception as error:
                log.exception("Encode failed")
                outcome = internal(error)
            finally:
                call.end(outcome, stages_s)
        if isinstance(outcome, ChiasmError):
            await codec.abort(context, outcome)

    async def _open(self, request: encoder_pb2.EncodeRequest) -> Source:
        if (adapter := self._adapters.get(request.adapter)) is None:
            message = f"This encoder has no adapter named {request.adapter[:100]!r}."
            raise ChiasmError(Code.MODEL_NOT_FOUND, message)
        limits = ImageLimits(request.max_tiles, request.min_pixels, request.max_pixels)
        salt = request.cache_salt
        if not request.HasField("excerpt"):
            return await self._encoder.open(request.image, limits, salt, adapter)
        digest = request.file_digest or await self._encoder.store(request.image, salt)
        excerpt = excerpts.of_message(request.excerpt)
        return self._encoder.open_excerpt(digest, excerpt, limits, salt, adapter)

    async def _stream(
        self,
        request: encoder_pb2.EncodeRequest,
        context: _Context,
        began: float,
        stages_s: dict[str, float],
    ) -> None:
        source = await self._open(request)
        stop = request.row_stop if request.HasField("row_stop") else source.plan.rows
        tiles = self._encoder.encode(source, range(request.row_start, stop))
        async with contextlib.aclosing(tiles):
            async for first, rows in tiles:
                step = max(1, _MESSAGE_BYTES // rows[0].nbytes)
                for start in range(0, len(rows), step):
                    reply = encoder_pb2.EncodeResponse(
                        row_start=first + start, image_rows=source.plan.rows
                    )
                    if not stages_s:
                        decoded_at = max(began, source.decoded_at)
                        reply.decode_s = stages_s["decode"] = decoded_at - began
                        reply.encode_s = stages_s["encode"] = time.monotonic() - decoded_at
                    await context.write(_with_rows(reply, rows[start : start + step]))


def _with_rows(reply: encoder_pb2.EncodeResponse, rows: Rows) -> bytes:
    tensor = reply.features
    tensor.data_type = codec.DATA_TYPES["float16" if rows.itemsize == 2 else "float32"]
    tensor.rows, tensor.columns = rows.shape
    return features.serialize(reply, np.ascontiguousarray(rows).data)
