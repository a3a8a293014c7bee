"""Writes and reads an `EncodeResponse` without protobuf's copies of its feature rows.

The generated code copies them three times to write a message, and twice to read one. So the rows go
first, as a `features` field that has only `data`, and protobuf writes the other fields after them.
Every parser merges the two `features`, so a peer that uses generated code notices nothing.
"""

import re

from chiasm.v1.encoder_pb2 import EncodeResponse

# The tags of `EncodeResponse.features` and `Tensor.data`. A length follows each, as a varint.
_FEATURES, _DATA = b"\x12", b"\x22"
_VARINT = rb"[\x80-\xff]{0,4}[\x00-\x7f]"
_OPENING = re.compile(b"%b%b%b(%b)" % (_FEATURES, _VARINT, _DATA, _VARINT))


def serialize(response: EncodeResponse, data: memoryview) -> bytes:
    """The response, with `data` as its `features.data`."""
    return b"".join([_opening(data.nbytes), data, response.SerializeToString()])


def parse(message: bytes) -> tuple[EncodeResponse, memoryview]:
    """The response, and apart from it, its `features.data`. The fields may be in any order."""
    data, rest = memoryview(b""), message
    if found := _OPENING.match(message):
        size = sum((byte & 0x7F) << 7 * place for place, byte in enumerate(found[1]))
        if found[0] == _opening(size) and (stop := found.end() + size) <= len(message):
            data, rest = memoryview(message)[found.end() : stop], message[stop:]
    response = EncodeResponse.FromString(rest)
    return response, memoryview(response.features.data or data)


def _opening(size_bytes: int) -> bytes:
    inner = _DATA + _varint(size_bytes)
    return _FEATURES + _varint(len(inner) + size_bytes) + inner


def _varint(number: int) -> bytes:
    return (
        bytes([number]) if number < 0x80 else bytes([number & 0x7F | 0x80]) + _varint(number >> 7)
    )
