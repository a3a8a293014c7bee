"""Converts what all services exchange (errors, identities, types) to and from gRPC."""

from dataclasses import fields
from typing import Any, NoReturn

import grpc

from chiasm.core.errors import ChiasmError, Code
from chiasm.core.generation import FeatureType
from chiasm.models.checkpoint import Identity
from chiasm.v1 import common_pb2

_CODE_KEY = "chiasm-error-code"
_PARAM_KEY = "chiasm-error-param"

_STATUS = {
    Code.INVALID_REQUEST: grpc.StatusCode.INVALID_ARGUMENT,
    Code.INVALID_IMAGE: grpc.StatusCode.INVALID_ARGUMENT,
    Code.CONTEXT_LENGTH_EXCEEDED: grpc.StatusCode.INVALID_ARGUMENT,
    Code.INVALID_API_KEY: grpc.StatusCode.UNAUTHENTICATED,
    Code.MODEL_NOT_FOUND: grpc.StatusCode.NOT_FOUND,
    Code.REQUEST_TOO_LARGE: grpc.StatusCode.INVALID_ARGUMENT,
    Code.OVERLOADED: grpc.StatusCode.RESOURCE_EXHAUSTED,
    Code.NUMERIC_FAULT: grpc.StatusCode.INTERNAL,
    Code.INTERNAL_ERROR: grpc.StatusCode.INTERNAL,
    Code.BACKEND_UNAVAILABLE: grpc.StatusCode.UNAVAILABLE,
    Code.TIMEOUT: grpc.StatusCode.DEADLINE_EXCEEDED,
}

DATA_TYPES: dict[FeatureType, common_pb2.DataType] = {
    "float16": common_pb2.DATA_TYPE_FLOAT16,
    "float32": common_pb2.DATA_TYPE_FLOAT32,
}
FEATURE_TYPES = {number: name for name, number in DATA_TYPES.items()}


async def abort(context: grpc.aio.ServicerContext[Any, Any], error: ChiasmError) -> NoReturn:
    metadata = [(_CODE_KEY, error.code.value)] + (
        [(_PARAM_KEY, error.param)] if error.param else []
    )
    await context.abort(_STATUS[error.code], error.message, tuple(metadata))


def error_of_call(error: grpc.aio.AioRpcError) -> ChiasmError:
    """A status without our code comes from the transport: the peer was not reached."""
    code = dict(tuple(error.trailing_metadata() or ())).get(_CODE_KEY)
    if code in tuple(Code):
        return ChiasmError(Code(str(code)), error.details() or "")
    if error.code() == grpc.StatusCode.DEADLINE_EXCEEDED:
        return ChiasmError(Code.TIMEOUT, "no answer in time")
    return ChiasmError(Code.BACKEND_UNAVAILABLE, f"{error.code().name}: {error.details()}")


def error_to_message(error: ChiasmError) -> common_pb2.Error:
    return common_pb2.Error(code=f"ERROR_CODE_{error.code.name}", message=error.message)


def error_of_message(message: common_pb2.Error) -> ChiasmError:
    known = (c for c in Code if common_pb2.ErrorCode.Value(f"ERROR_CODE_{c.name}") == message.code)
    return ChiasmError(next(known, Code.INTERNAL_ERROR), message.message)


def identity_to_message(identity: Identity) -> common_pb2.ModelIdentity:
    return common_pb2.ModelIdentity(**vars(identity))


def identity_of_message(message: common_pb2.ModelIdentity) -> Identity:
    return Identity(**{field.name: getattr(message, field.name) for field in fields(Identity)})
