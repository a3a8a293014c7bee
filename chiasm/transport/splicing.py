"""Puts a large bytes field into a protobuf message, or finds it there, without copying it.

protobuf copies such a field three times on each side. Its wire format allows fields in any order,
so this one goes first, where it is easy to find, and protobuf handles the rest.
"""

from chiasm.v1.common_pb2 import Tensor
from chiasm.v1.encoder_pb2 import EncodeRequest, EncodeResponse

Buffer = bytes | memoryview


def write_request(request: EncodeRequest, image: bytes) -> bytes:
    """`request`, with this as its image."""
    field = _field(EncodeRequest.IMAGE_FIELD_NUMBER, image)
    return b"".join([*field, request.SerializeToString()])


def write_response(response: EncodeResponse, tensor: Tensor, data: Buffer) -> bytes:
    """`response` with `tensor` as its features, which has these bytes as its data."""
    features = [*_field(Tensor.DATA_FIELD_NUMBER, data), tensor.SerializeToString()]
    field = _field(EncodeResponse.FEATURES_FIELD_NUMBER, *features)
    return b"".join([*field, response.SerializeToString()])


def read_response(raw: bytes) -> tuple[EncodeResponse, Buffer]:
    """The response and its features' data, in whatever order its writer put the fields."""
    tensor, rest = _split(EncodeResponse.FEATURES_FIELD_NUMBER, memoryview(raw))
    data, tensor_rest = _split(Tensor.DATA_FIELD_NUMBER, tensor)
    field = _field(EncodeResponse.FEATURES_FIELD_NUMBER, tensor_rest)
    response = EncodeResponse.FromString(b"".join([*field, rest]))
    return response, response.features.data or data


def _field(number: int, *parts: Buffer) -> list[Buffer]:
    head, size = [_tag(number)], sum(map(len, parts))
    while size > 0x7F:
        head.append(size & 0x7F | 0x80)
        size >>= 7
    return [bytes([*head, size]), *parts]


def _split(number: int, message: memoryview) -> tuple[memoryview, memoryview]:
    """That field's content and the other fields, if it comes first; else nothing and them all."""
    if message[:1] == bytes([_tag(number)]):
        size = 0
        for index, byte in enumerate(message[1:6]):
            size |= (byte & 0x7F) << 7 * index
            start = index + 2
            if byte < 0x80:
                if start + size <= len(message):
                    return message[start : start + size], message[start + size :]
                break
    return message[:0], message


def _tag(number: int) -> int:
    """Of a field that has a length. One byte holds the numbers up to 15."""
    return number << 3 | 2
