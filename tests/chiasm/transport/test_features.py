"""The hand-framed `EncodeResponse`, against protobuf's generated code."""

import random

import pytest
from google.protobuf.message import DecodeError

from chiasm.transport import features
from chiasm.v1.encoder_pb2 import EncodeResponse


def response(row_start=0, **tensor):
    return EncodeResponse(row_start=row_start, image_rows=9, decode_s=0.5, features=tensor)


def whole(message):
    parsed, data = features.parse(message)
    parsed.features.data = bytes(data)
    return parsed


# Around the sizes at which either length takes another byte.
@pytest.mark.parametrize("size", [0, 1, 125, 126, 127, 128, 16380, 16381, 16384, 1 << 20, 2 << 20])
@pytest.mark.parametrize("row_start", [0, 300])
def test_each_side_understands_generated_code(size, row_start):
    data = random.Random(size).randbytes(size)
    expected = response(row_start, rows=3, columns=4, data=data)
    message = features.serialize(response(row_start, rows=3, columns=4), memoryview(data))
    assert EncodeResponse.FromString(message) == whole(message) == expected
    assert whole(expected.SerializeToString()) == expected


def test_the_rows_are_read_in_place():
    message = features.serialize(response(rows=1), memoryview(bytes(1000)))
    assert features.parse(message)[1].obj is message


def test_other_fields_may_follow_the_data_within_its_tensor():
    tensor = b"\x22\x02ab" + b"\x10\x07"
    message = bytes([0x12, len(tensor)]) + tensor
    assert whole(message) == EncodeResponse(features={"rows": 7, "data": b"ab"})


def test_a_message_that_ends_within_its_rows_is_refused():
    with pytest.raises(DecodeError):
        features.parse(features.serialize(response(rows=1), memoryview(bytes(1000)))[:500])
