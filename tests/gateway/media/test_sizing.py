"""The settings for a picture's size, against the model's own processor."""

import pytest
import transformers

from chiasm.v1.chat_pb2 import ChatRequest
from tests.support.gateways import chat_stub, refusal
from tests.support.pictures import file_of, image_part, picture, user
from tests.support.scripted_llm import scripted_gateway

PHOTO = picture(0, 900, 610)
FILE = file_of(PHOTO, "JPEG")
SERVER_MOST = 300_000


@pytest.fixture(scope="module")
def qwen(write_checkpoint):
    folder = write_checkpoint("tiny-qwen3.5")
    with scripted_gateway(
        folder, mm_processor_kwargs=f'{{"max_pixels": {SERVER_MOST}}}'
    ) as gateway:
        gateway.processor = transformers.AutoProcessor.from_pretrained(folder).image_processor
        yield gateway


def post(gateway, in_part, at_top, data=FILE):
    body = {"messages": [user(image_part(data, **in_part))], **at_top}
    response = gateway.http.post("/v1/chat/completions", json=body)
    details = response.raise_for_status().json()["usage"]["prompt_tokens_details"]
    return details, response.headers.get("chiasm-ignored-fields")


@pytest.mark.parametrize(
    "in_part, at_top, least, most",
    [
        ({}, {}, 65536, SERVER_MOST),
        ({"max_pixels": 100_000, "detail": "high"}, {"max_pixels": 70_000}, 65536, 100_000),
        ({"min_pixels": 10**6}, {"mm_processor_kwargs": {"max_pixels": 10**7}}, 10**6, 10**7),
        (
            {},
            {"mm_processor_kwargs": {"size": {"longest_edge": 9000, "shortest_edge": 1}}},
            1,
            9000,
        ),
        ({"detail": "low"}, {"max_pixels": 70_000}, 65536, 512 * 512),
        ({"detail": "original"}, {}, 65536, 1 << 24),
    ],
)
def test_pixels(qwen, in_part, at_top, least, most):
    details, ignored = post(qwen, in_part, at_top)
    size = {"shortest_edge": least, "longest_edge": most}
    ((_, rows, columns),) = qwen.processor(PHOTO, size=size)["image_grid_thw"].tolist()
    assert details["image_sizes"] == [{"width": 16 * columns, "height": 16 * rows}]
    assert (details["image_tokens"], ignored) == (rows * columns // 4, None)
    assert qwen.llm.submits[-1].images[0].max_pixels == most % (1 << 24)


def test_pixels_over_grpc(qwen):
    content = [{"image": {"data": FILE, "max_pixels": 100_000, "max_dynamic_patch": 2}}]
    call = chat_stub(qwen).Chat(ChatRequest(messages=[{"role": "user", "content": content}]))
    (size,) = list(call)[-1].usage.image_sizes
    expected = post(qwen, {"max_pixels": 100_000}, {})[0]["image_sizes"]
    assert [{"width": size.width, "height": size.height}] == expected
    ignored = dict(call.trailing_metadata())["chiasm-ignored-fields"]
    assert ignored == "messages[].content[].image.max_dynamic_patch"


def test_limits_that_contradict(qwen):
    message = refusal(qwen, [user(image_part(FILE, min_pixels=SERVER_MOST + 1))])[2]
    assert "image_url.min_pixels" in message and "mm_processor_kwargs.max_pixels" in message


def test_the_servers_least_size_yields_to_a_requests_budget(write_checkpoint):
    with scripted_gateway(write_checkpoint("tiny-qwen3.5"), min_pixels=10**6) as gateway:
        (size,) = post(gateway, {"detail": "low"}, {})[0]["image_sizes"]
        assert 480**2 < size["width"] * size["height"] <= 512**2


def test_settings_of_the_other_kind_of_model_are_reported(qwen, scripted):
    settings = {"mm_processor_kwargs": {"crop_to_patches": True, "max_pixels": SERVER_MOST}}
    assert post(qwen, {}, settings) == (
        post(qwen, {}, {})[0],
        "mm_processor_kwargs.crop_to_patches",
    )
    assert post(scripted, {}, settings)[1] == "mm_processor_kwargs.max_pixels"


@pytest.mark.parametrize(
    "settings, tiles",
    [
        ({"max_patches": 2}, 3),
        ({"max_num": 3, "dynamic_image_size": True}, 4),
        ({"max_patches": 6, "crop_to_patches": False}, 1),
        ({"dynamic_image_size": False}, 1),
    ],
)
def test_the_names_that_internvls_processors_know(scripted, settings, tiles):
    strip = file_of(picture(3, 600, 20))
    details, ignored = post(scripted, {}, {"mm_processor_kwargs": settings}, strip)
    assert (details["image_tokens"], ignored) == (256 * tiles, None)
