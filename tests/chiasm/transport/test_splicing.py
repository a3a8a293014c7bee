"""Spliced messages are the ones that protobuf itself reads and writes."""

import random

import pytest
from google.protobuf.message import DecodeError

from chiasm.transport import splicing
from chiasm.v1.common_pb2 import DATA_TYPE_FLOAT16, Tensor
from chiasm.v1.encoder_pb2 import EncodeRequest, EncodeResponse

# Around each size at which a length takes one more byte.
SIZES = [0, 1, 119, 127, 128, 16_370, 16_383, 16_384, 2**21 - 1, 2**21]
TENSOR = {"data_type": DATA_TYPE_FLOAT16, "rows": 256, "columns": 3584}
HEAD = {"row_start": 512, "image_rows": 2304, "decode_s": 0.5}


def read(raw):
    response, data = splicing.read_response(raw)
    response.features.data = bytes(data)
    return response


@pytest.mark.parametrize("size", SIZES)
def test_protobuf_reads_what_is_written(size):
    data = random.Random(size).randbytes(size)
    raw = splicing.write_request(EncodeRequest(max_tiles=6, row_stop=0), data)
    assert EncodeRequest.FromString(raw) == EncodeRequest(image=data, max_tiles=6, row_stop=0)

    raw = splicing.write_response(EncodeResponse(**HEAD), Tensor(**TENSOR), data)
    expected = EncodeResponse(**HEAD, features=Tensor(**TENSOR, data=data))
    assert EncodeResponse.FromString(raw) == expected == read(raw)
    assert splicing.read_response(raw)[1].obj is raw


@pytest.mark.parametrize("head", [HEAD, {}])
@pytest.mark.parametrize("tensor", [TENSOR, {}])
def test_what_protobuf_writes_is_read(head, tensor):
    for size in SIZES:
        response = EncodeResponse(**head, features=Tensor(**tensor, data=b"\x12" * size))
        assert read(response.SerializeToString()) == response


def test_a_message_that_is_cut_short_is_refused():
    raw = splicing.write_response(EncodeResponse(), Tensor(**TENSOR), bytes(300))
    for size in range(1, len(raw)):
        with pytest.raises(DecodeError):
            splicing.read_response(raw[:size])
