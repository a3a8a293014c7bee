"""Documents and videos through all three services, against pictures and against transformers."""

import asyncio
import itertools
import re
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from transformers.video_utils import load_video

from chiasm_encoder.encoder import Encoder
from chiasm_encoder.files import MissingFileError, StoredFile
from tests.support.gateways import refusal
from tests.support.in_process import serving_in_process
from tests.support.media import file_part, numbered_pdf, rendered, video_of, video_part
from tests.support.pictures import file_of, image_part, picture, user
from tests.support.reference import Reference

TOLERANCE = 0.005
# What transformers must be told to sample as Chiasm does. These processors take every frame.
SAMPLING = {
    "tiny-qwen3.5": {},
    "tiny-qwen3-vl": {},
    "tiny-qwen2.5-vl": {"do_sample_frames": True, "fps": 2},
    "tiny-qwen2-vl": {"do_sample_frames": True, "fps": 2},
    "tiny": {"do_sample_frames": True, "num_frames": 3},
}
OF_TWO_KINDS = pytest.mark.parametrize("served", ["tiny-qwen3.5", "tiny"], indirect=True)


@pytest.fixture(scope="module")
def served(request, write_checkpoint):
    model = write_checkpoint(request.param)
    with serving_in_process(model, kv_cache_tokens=4096) as server:
        server.shape, server.folder = request.param, model
        yield server


def spy(owner, method):
    return mock.patch.object(owner, method, autospec=True, side_effect=getattr(owner, method))


def read_with_pyav(paths, sample_indices_fn):
    """transformers' own reader, in place of its default, which needs torchcodec."""
    videos = [load_video(p, backend="pyav", sample_indices_fn=sample_indices_fn) for p in paths]
    return list(zip(*videos, strict=True))


def logprobs(reply):
    steps = reply.choices[0].logprobs.content
    return torch.tensor([[best.logprob for best in step.top_logprobs] for step in steps])


def assert_same(reply, expected):
    assert reply.usage.prompt_tokens == expected.usage.prompt_tokens
    torch.testing.assert_close(logprobs(reply), logprobs(expected), atol=1e-3, rtol=0)


@pytest.mark.parametrize("served", SAMPLING, indirect=True)
def test_a_video_gives_transformers_answer(served, tmp_path):
    frames = [picture(seed, 150, 90) for seed in range(33)]
    (path := tmp_path / "clip.mp4").write_bytes(data := video_of(frames, rate=9))
    reference, sampling = Reference(served.folder), SAMPLING[served.shape]
    limit = {"max_frames": sampling["num_frames"]} if "num_frames" in sampling else {}
    video, still = video_part(data, **limit), picture(50, 64, 64)
    reply = served.chat([user("See", video, "and", still, "What moves?")], max_tokens=3)

    texts = [{"type": "text", "text": text} for text in ("See", "and", "What moves?")]
    parts = [texts[0], {"type": "video"}, texts[1], {"type": "image"}, texts[2]]
    text = reference.processor.apply_chat_template(
        [{"role": "user", "content": parts}], add_generation_prompt=True
    )
    if served.shape == "tiny":  # the published template has a branch for videos, and this one not
        text = text.replace("<IMG_CONTEXT>", "<video>", 1)
    with mock.patch.object(reference.processor.video_processor, "fetch_videos", read_with_pyav):
        inputs = reference.processor(
            text=text, videos=[str(path)], images=[still], return_tensors="pt", **sampling
        )
    assert reply.usage.prompt_tokens == inputs["input_ids"].shape[1]
    steps = reply.choices[0].logprobs.content
    answer = torch.tensor([[reference.id_of(step) for step in steps[:-1]]])
    inputs["input_ids"] = torch.cat([inputs["input_ids"], answer], 1)
    del inputs["attention_mask"]
    if "mm_token_type_ids" in inputs:
        inputs["mm_token_type_ids"] = F.pad(inputs["mm_token_type_ids"], (0, answer.shape[1]))
    with torch.inference_mode():
        expected = reference.model(**inputs, logits_to_keep=len(steps)).logits[0].log_softmax(1)
    best = torch.tensor([[reference.id_of(entry) for entry in step.top_logprobs] for step in steps])
    torch.testing.assert_close(logprobs(reply), expected.gather(1, best), atol=TOLERANCE, rtol=0)

    calls = served.encoder_info().calls
    again = served.chat([user("See", video, "and", still, "What stays?")], max_tokens=1)
    assert again.usage.prompt_tokens_details.cached_tokens > again.usage.prompt_tokens - 40
    assert served.encoder_info().calls == calls


@OF_TWO_KINDS
def test_pages_are_their_renderings_and_each_is_rendered_once(served):
    data = numbered_pdf(1000, "/MediaBox [0 0 90 90]")
    with spy(StoredFile, "page") as render, spy(Encoder, "store") as store:
        reply = served.chat([user(file_part(data, pages="999,2-3", dpi=100), "Sum?")])
        assert sorted(call.args[1].page for call in render.call_args_list) == [2, 3, 999]
        served.chat([user("Again", image_part(data, pages="3-4", dpi=100))], max_tokens=1)
        assert render.call_count == 4 and store.call_count == 1
    pictures = [rendered(data, page, 100) for page in (999, 2, 3)]
    assert_same(reply, served.chat([user(*pictures, "Sum?")]))


@pytest.mark.parametrize("served", ["tiny"], indirect=True)
def test_a_miss_that_arrives_after_the_file_does_not_send_it_again(served):
    encode, misses = Encoder.encode, itertools.count()

    async def with_late_misses(*arguments):
        try:
            async for item in encode(*arguments):
                yield item
        except MissingFileError:
            await asyncio.sleep(0.3 * next(misses))
            raise

    document = file_part(numbered_pdf(2, "/MediaBox [0 0 70 70]"))
    with spy(Encoder, "store") as store, mock.patch.object(Encoder, "encode", with_late_misses):
        served.chat([user(document)], max_tokens=1)
    assert next(misses) == 2 and store.call_count == 1


@OF_TWO_KINDS
def test_a_tiff_is_all_of_its_pages(served):
    pages = [picture(seed, 60, 60) for seed in (1, 2)]
    data = file_of(pages[0], "TIFF", save_all=True, append_images=pages[1:])
    assert_same(served.chat([user(data, "Why?")]), served.chat([user(*pages, "Why?")]))


@pytest.mark.parametrize("served", ["tiny-qwen3.5"], indirect=True)
def test_what_cannot_fit_is_refused_unrendered_with_settings_that_do(served):
    document = numbered_pdf(3, "/MediaBox [0 0 595 842]")
    video = video_of([Image.new("RGB", (512, 512))] * 40, rate=2)
    with spy(Encoder, "store") as store:
        _, code, about_pages = refusal(served, [user(file_part(document))])
        _, _, about_frames = refusal(served, [user(video_part(video))])
    assert code == "context_length_exceeded" and not store.called
    pages, dpi = re.search(r'pages "(.*?)", or with dpi (\d+)', about_pages).groups()
    frames = int(re.search(r"max_frames (\d+)", about_frames)[1])
    limit = int(re.search(r"length is (\d+)", about_pages)[1])
    advised = [file_part(document, pages=pages), file_part(document, dpi=int(dpi))]
    for part in [*advised, video_part(video, max_frames=frames)]:
        count = served.http.post("/tokenize", json={"messages": [user(part)]}).json()["count"]
        assert limit / 2 < count < limit


@pytest.mark.parametrize("served", ["tiny-qwen3.5"], indirect=True)
def test_a_page_that_fails_in_the_encoder_is_named_with_its_file(served):
    pages = [picture(seed, 60, 60) for seed in (1, 2)]
    whole = file_of(pages[0], "TIFF", save_all=True, append_images=pages[1:])
    messages = [user(file_part(numbered_pdf(3)), file_part(whole[:-3000]))]
    status, code, message = refusal(served, messages)
    assert (status, code) == (400, "invalid_image")
    assert re.search(r"\b2\b.*page 2 is truncated or corrupt", message), message


@pytest.mark.parametrize("served", ["tiny-qwen2.5-vl"], indirect=True)
def test_a_video_that_outlasts_the_models_positions_is_refused(served):
    days = video_of([picture(1, 56, 56)] * 4, "matroska", times_ms=[0, 10**8, 2 * 10**8, 3 * 10**8])
    status, code, message = refusal(served, [user(video_part(days))])
    assert (status, code) == (400, "context_length_exceeded") and "shorter video" in message
