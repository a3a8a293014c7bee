"""`EncoderService`, as a client in any language would use it."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest
import torch
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

from chiasm.v1 import common_pb2, encoder_pb2
from chiasm_encoder.cache import ExpiringCache, LruCache
from tests.support.pictures import file_of, picture, user


def encode(server, image, **fields):
    responses = list(server.encoder.Encode(encoder_pb2.EncodeRequest(image=image, **fields)))
    assert {r.features.data_type for r in responses} == {common_pb2.DATA_TYPE_FLOAT16}
    rows = [np.frombuffer(r.features.data, "<f2").reshape(r.features.rows, -1) for r in responses]
    return responses, np.concatenate(rows)


@pytest.mark.parametrize("socket, service", [("encoder-0", "Encoder"), ("llm", "Llm")])
def test_health_and_reflection(server, socket, service):
    name = f"chiasm.v1.{service}Service"
    with grpc.insecure_channel(server.address(socket)) as channel:
        for checked in ("", name, "liveness"):
            request = health_pb2.HealthCheckRequest(service=checked)
            status = health_pb2_grpc.HealthStub(channel).Check(request).status
            assert status == health_pb2.HealthCheckResponse.SERVING
        database = ProtoReflectionDescriptorDatabase(channel)
        assert name in database.get_services()
        assert database.FindFileContainingSymbol(name).package == "chiasm.v1"


def test_features_stream_by_tile_and_match_transformers(server, reference):
    image = picture(100, 896, 448)
    responses, rows = encode(server, file_of(image))
    assert [(r.row_start, r.image_rows) for r in responses] == [(0, 768), (256, 768), (512, 768)]
    with torch.inference_mode():
        pixels = reference.inputs([user(image)])["pixel_values"]
        expected = reference.model.get_image_features(pixel_values=pixels).pooler_output
    expected = torch.cat(list(expected)).numpy()
    assert np.linalg.norm(rows - expected) < 2e-3 * np.linalg.norm(expected)


def test_only_the_tiles_of_the_wanted_rows_are_encoded(server):
    image, before = file_of(picture(101, 640, 480)), server.encoder_info().tiles_encoded
    responses, part = encode(server, image, row_start=500, row_stop=520)
    assert [r.row_start for r in responses] == [500, 512]
    assert server.encoder_info().tiles_encoded == before + 2
    assert np.array_equal(part, encode(server, image)[1][500:520])
    assert server.encoder_info().tiles_encoded == before + 13


def test_identical_images_in_flight_are_encoded_once(server):
    image, before = file_of(picture(102, 640, 480)), server.encoder_info().tiles_encoded
    with ThreadPoolExecutor(6) as pool:
        results = list(pool.map(lambda _: encode(server, image)[1], range(6)))
    assert all(np.array_equal(rows, results[0]) for rows in results)
    assert server.encoder_info().tiles_encoded == before + 13


def test_a_cancelled_call_leaves_the_others_their_tiles(server):
    request = encoder_pb2.EncodeRequest(image=file_of(picture(103, 640, 480)), max_tiles=48)
    leaving, staying = server.encoder.Encode(request), server.encoder.Encode(request)
    rows = next(leaving).image_rows
    leaving.cancel()
    assert sum(response.features.rows for response in staying) == rows
    assert server.encoder_info().tiles_waiting == 0


@pytest.mark.parametrize(
    "fields, code",
    [
        ({"image": b"nonsense"}, "invalid_image"),
        ({"image": file_of(picture(0)), "row_stop": 257}, "invalid_request"),
        ({"image": file_of(picture(0)), "max_tiles": 10**6}, "invalid_request"),
    ],
    ids=["file", "rows", "tiles"],
)
def test_bad_requests(server, fields, code):
    with pytest.raises(grpc.RpcError) as caught:
        list(server.encoder.Encode(encoder_pb2.EncodeRequest(**fields)))
    assert caught.value.code() == grpc.StatusCode.INVALID_ARGUMENT
    assert dict(caught.value.trailing_metadata())["chiasm-error-code"] == code


def test_an_entry_that_can_never_fit_evicts_nothing():
    cache = LruCache(limit_bytes=100_000)
    cache.put("small", np.zeros((8, 8), np.float16))
    cache.put("huge", np.zeros((1000, 1000), np.float16))
    assert cache.get("small") is not None and cache.get("huge") is None


def test_an_expiring_entry_leaves_after_its_lifetime():
    async def run():
        cache = ExpiringCache(limit_bytes=100_000, lifetime_s=0.01)
        cache.put("a", np.zeros((8, 8), np.float16))
        assert cache.get("a") is not None
        await asyncio.sleep(0.02)
        assert cache.get("a") is None and cache.size_bytes == 0

    asyncio.run(run())


def test_the_cache_drops_the_least_recently_used_beyond_its_bytes():
    cache, rows = LruCache(limit_bytes=100_000), np.zeros((128, 128), np.float16)
    for key in "abca":
        cache.get(key)
        cache.put(key, rows)
        assert cache.size_bytes <= 100_000
    assert [key for key in "abc" if cache.get(key) is not None] == ["a", "c"]
