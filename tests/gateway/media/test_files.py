"""Documents and videos in every protocol. A scripted LLM service shows what the gateway sends."""

import base64
import io
import json
import re

import anthropic
import openai
import pytest

from chiasm.v1.chat_pb2 import ChatRequest
from tests.support.gateways import ask, chat_stub, prompt_ids, refusal
from tests.support.in_process import serving_in_process
from tests.support.media import (
    file_part,
    numbered_frame,
    numbered_pdf,
    rendered,
    video_of,
    video_part,
)
from tests.support.pictures import image_part, picture, user
from tests.support.scripted_llm import scripted_gateway

PDF = numbered_pdf(4)
VIDEO = video_of(map(numbered_frame, range(40)))
PDF_URL, VIDEO_URL = file_part(PDF)["file"]["file_data"], video_part(VIDEO)["video_url"]["url"]
HEADER = "chiasm-ignored-fields"


@pytest.fixture(scope="module")
def qwen(write_checkpoint):
    return write_checkpoint("tiny-qwen3-vl")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("allowed")


@pytest.fixture(scope="module")
def running(qwen, folder):
    options = {"allowed_image_folders": str(folder), "limit_mm_per_prompt": '{"video": 1}'}
    with scripted_gateway(qwen, max_model_len=2048, **options) as gateway:
        yield gateway


@pytest.fixture
def gateway(running):
    running.llm.say("Hi")
    return running


def sent(gateway):
    submit = gateway.llm.submits[-1]
    return list(submit.prompt_ids), list(submit.spans), list(submit.images)


def test_every_protocol_sends_the_same(gateway):
    pages, frames = {"pages": "4,1-2", "dpi": 100}, {"fps": 3, "max_frames": 6}
    ask(gateway, [user(file_part(PDF, **pages), video_part(VIDEO, **frames), "Hi")])
    expected = sent(gateway)
    excerpts = [image.excerpt for image in expected[2]]
    assert [(e.page, e.dpi) for e in excerpts[:3]] == [(4, 100), (1, 100), (2, 100)]
    assert [len(e.times_s) for e in excerpts[3:]] == [2, 2, 2]
    assert gateway.llm.image_bytes == len(PDF) + len(VIDEO)

    messages = [user(image_part(PDF, **pages), video_part(VIDEO), "Hi")]
    ask(gateway, messages, mm_processor_kwargs=frames)
    assert sent(gateway) == expected
    counted = gateway.http.post(
        "/tokenize", json={"messages": messages, "mm_processor_kwargs": frames}
    )
    assert counted.json()["tokens"] == expected[0]

    parts = [
        {"type": "input_file", "file_data": PDF_URL, "filename": "a.pdf", **pages},
        {"type": "input_video", "video_url": VIDEO_URL, **frames},
        {"type": "input_text", "text": "Hi"},
    ]
    gateway.client.responses.create(input=[user(*parts)])
    assert sent(gateway) == expected

    pdf, video = ({"type": "base64", "data": base64.b64encode(f).decode()} for f in (PDF, VIDEO))
    blocks = [
        {"type": "document", "source": pdf, **pages},
        {"type": "video", "source": video, **frames},
    ]
    claude = anthropic.Anthropic(base_url=gateway.url, api_key="none", max_retries=0)
    claude.messages.create(model="tiny-qwen3-vl", max_tokens=9, messages=[user(*blocks, "Hi")])
    assert sent(gateway) == expected

    content = [
        {"file": {"data": PDF, **pages}},
        {"video": {"data": VIDEO, **frames}},
        {"text": "Hi"},
    ]
    *_, last = chat_stub(gateway).Chat(ChatRequest(messages=[{"role": "user", "content": content}]))
    assert sent(gateway) == expected and len(gateway.llm.submits) == 5
    origins = [(size.file, size.page) for size in last.usage.image_sizes]
    assert origins == [(1, 4), (1, 1), (1, 2), (2, 0), (2, 0), (2, 0)]


@pytest.mark.parametrize("text", ["Hi", "A <image> and B <image>"])
def test_pages_have_the_prompt_of_pictures(gateway, text):
    pages, other = [rendered(PDF, page) for page in (1, 2)], picture(0, 64, 300)
    as_pictures = user(*pages, other, text.replace("A <image>", "A <image><image>"))
    as_file = user(file_part(PDF, pages="1-2"), other, text)
    assert prompt_ids(gateway, [as_file]) == prompt_ids(gateway, [as_pictures])


def test_anthropics_documents_of_text(gateway):
    def prompt(**block):
        messages = [user({"type": "document", "title": "Menu", **block})]
        assert gateway.http.post("/v1/messages", json={"messages": messages}).is_success
        return gateway.llm.prompt

    plain = prompt(source={"type": "text", "media_type": "text/plain", "data": "Soup"})
    assert "Menu\nSoup" in plain
    assert prompt(source={"type": "content", "content": user("Soup")["content"]}) == plain


def test_what_would_fit_is_named_and_does(gateway):
    def part(**fields):
        return file_part(numbered_pdf(12, "/MediaBox [0 0 300 300]"), filename="a.pdf", **fields)

    others = [picture(0, 320, 320), "a b " * 50]
    status, code, message = refusal(gateway, [user(part(), *others)])
    assert (status, code) == (400, "context_length_exceeded") and not gateway.llm.submits
    assert message.startswith(
        "This model's maximum context length is 2048 tokens. File 1 ('a.pdf')"
    )
    pages, dpi = re.search(r'pages "(.+)", or with dpi (\d+)', message).groups()
    for fields in ({"pages": pages}, {"dpi": int(dpi)}):
        assert ask(gateway, [user(part(**fields), *others)]).usage.prompt_tokens > 1024
    counted = gateway.http.post("/tokenize", json={"messages": [user(part())]}).json()
    assert counted["count"] > 12 * 400


def test_a_document_that_only_its_markers_keep_from_fitting(gateway):
    def messages(padding):
        return [user(file_part(numbered_pdf(20)), "~" * padding)]

    spare = 2048 - len(prompt_ids(gateway, messages(0)))
    assert len(prompt_ids(gateway, messages(spare - 1))) == 2047
    assert 'would fit with pages "1-' in refusal(gateway, messages(spare))[2]


def test_truncation_keeps_whole_pages_and_drops_a_video_whole(gateway):
    messages = [user(video_part(VIDEO), file_part(PDF), "Hi")]
    ask(gateway, messages)
    ids, spans, _ = sent(gateway)
    for span, pages in [(spans[1], [1, 2, 3, 4]), (spans[-2], [3, 4])]:
        ask(gateway, messages, truncate_prompt_tokens=len(ids) - span.position + 1)
        images = sent(gateway)[2]
        assert [image.excerpt.page for image in images] == pages and images[0].data == PDF


@pytest.mark.parametrize(
    "part, expected",
    [
        (file_part(PDF[:60], filename="a\n.pdf"), r"File 2 \('a\\n.pdf'\): it"),
        (file_part(PDF, pages="5"), "File 2: .*5"),
        (file_part(PDF, dpi=0), r"messages\[0\].content\[1\].file.dpi"),
        (video_part(PDF), "Video 2: it"),
        ({"type": "file", "file": {"file_id": "1"}}, "A file needs its file_data"),
        ({"type": "file", "file": {"file_data": "/a.pdf"}}, "File 2: .*--allowed-image-folders"),
    ],
)
def test_an_error_names_the_file(gateway, part, expected):
    status, _, message = refusal(gateway, [user(file_part(PDF), part)])
    assert status == 400 and re.match(expected, message), message


def test_urls_and_paths_pass_the_guards_of_pictures(gateway, folder):
    part = {"type": "video_url", "video_url": f"{gateway.url}/a.mp4"}
    assert "Video 1: its host 127.0.0.1 has a private" in refusal(gateway, [user(part)])[2]
    with pytest.raises(
        openai.BadRequestError, match=r"File 1: its host 127\.0\.0\.1 has a private"
    ):
        gateway.client.responses.create(
            input=[user({"type": "input_file", "file_url": gateway.url})]
        )
    (folder / "a.mp4").write_bytes(VIDEO)
    by_path = prompt_ids(gateway, [user(part | {"video_url": str(folder / "a.mp4")})])
    assert by_path == prompt_ids(gateway, [user(video_part(VIDEO))])


def test_a_video_counts_as_one_whatever_it_is_sent_as(gateway):
    assert "2 videos; the limit is 1" in refusal(gateway, [user(video_part(VIDEO), VIDEO)])[2]


def test_settings_that_do_not_apply_to_a_file_are_reported(gateway):
    tiff = io.BytesIO()
    picture(0).save(tiff, "TIFF", save_all=True, append_images=[picture(1)])
    parts = [image_part(tiff.getvalue(), dpi=72, pages="1-2"), file_part(PDF, dpi=72, fps=1)]
    response = gateway.http.post("/v1/chat/completions", json={"messages": [user(*parts)]})
    assert (
        response.headers[HEADER]
        == "messages[].content[].image_url.dpi, messages[].content[].file.fps"
    )
    assert len(response.json()["usage"]["prompt_tokens_details"]["image_sizes"]) == 6


def test_a_document_counts_against_the_gateways_memory(qwen):
    many = numbered_pdf(600, "/MediaBox [0 0 1000 1000]")
    with scripted_gateway(qwen, request_memory_mib=64) as gateway:
        body = json.dumps({"messages": [user(file_part(many))]})
        error = gateway.http.post("/tokenize", content=body).json()["error"]
    assert error["code"] == "request_too_large" and "--request-memory-mib" in error["message"]


def test_through_all_services(qwen):
    def answer(*parts, **fields):
        choices = ask(server, [user(*parts, "Hi")], **fields).choices
        return [[entry.logprob for entry in choice.logprobs.content] for choice in choices]

    with serving_in_process(qwen) as server:
        (expected,) = answer(rendered(PDF, 2), rendered(PDF, 3))
        assert answer(file_part(PDF, pages="2-3"), n=2) == [pytest.approx(expected, abs=1e-4)] * 2
        # Its header is sound, so only the encoder finds out, and knows it as the fifth image.
        cut = base64.b64decode(image_part(picture(0))["image_url"]["url"].partition(",")[2])[:999]
        assert refusal(server, [user(file_part(PDF), cut)])[2].startswith("Image 2: ")
