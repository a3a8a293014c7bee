"""`/v1/chat/completions` through the official client."""

from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.support.pictures import file_of, image_part, picture, user, words
from tests.support.reference import tokens_of
from tests.support.servers import eventually

QUESTION = [user(picture(0), "What is this?")]


@pytest.fixture(autouse=True)
def ends_idle(server):
    yield
    server.wait_until_idle()


def refusal(server, messages, **options):
    with pytest.raises(openai.APIStatusError) as caught:
        server.chat(messages, **options)
    assert set(caught.value.body) == {"message", "type", "param", "code"}
    return caught.value.status_code, caught.value.code, caught.value.body["message"]


def test_models_and_health(server, tiny):
    (model,) = server.client.models.list().data
    assert (model.id, model.max_model_len) == (str(tiny), 8192)
    assert [server.http.get(p).status_code for p in ("/health", "/readyz", "/livez")] == [200] * 3


def test_model_names(server):
    assert server.client.chat.completions.create(model="tiny", messages=QUESTION, max_tokens=1)
    with pytest.raises(openai.NotFoundError, match=server.model):
        server.client.chat.completions.create(model="other", messages=QUESTION)


def test_a_stream_joins_to_the_whole_reply(server, reference):
    whole = server.chat(QUESTION, max_tokens=60)
    options = {"stream": True, "stream_options": {"include_usage": True}}
    *chunks, last = server.chat(QUESTION, max_tokens=60, **options)
    choices = [chunk.choices[0] for chunk in chunks]
    text = "".join(choice.delta.content for choice in choices)
    assert text == whole.choices[0].message.content
    ids = [reference.id_of(entry) for choice in choices for entry in choice.logprobs.content]
    assert text == reference.processor.decode(ids, skip_special_tokens=True)
    assert choices[0].delta.role == "assistant"
    assert [choice.finish_reason for choice in choices] == [None] * (len(chunks) - 1) + ["length"]
    assert (last.choices, last.usage.completion_tokens) == ([], 60)
    assert last.usage.prompt_tokens_details.cached_tokens == whole.usage.prompt_tokens - 1


def test_a_stop_string_across_tokens(server):
    whole = server.chat(QUESTION, max_tokens=20)
    text, tokens = whole.choices[0].message.content, tokens_of(whole)
    index = next(n for n in range(3, 19) if len(tokens[n]) == len(tokens[n + 1]) == 5)
    stop = (tokens[index][-3:] + tokens[index + 1][:4]).decode()
    reply = server.chat(QUESTION, max_tokens=4000, stop=stop)
    assert reply.choices[0].message.content == text[: text.index(stop)]
    assert reply.choices[0].finish_reason == "stop"
    assert reply.usage.completion_tokens <= index + 2


def test_the_end_of_turn_token_stops_an_answer_unless_ignored(server):
    options = {"temperature": 2, "max_tokens": 600, "top_logprobs": 0}
    for seed in range(100):
        tokens = tokens_of(server.chat([user("Hi")], seed=seed, **options))
        if b"<|im_end|>" in tokens[:-1]:
            break
    reply = server.chat([user("Hi")], seed=seed, extra_body={"ignore_eos": False}, **options)
    assert tokens_of(reply) == tokens[: tokens.index(b"<|im_end|>") + 1]
    assert reply.choices[0].finish_reason == "stop"
    assert "<|im_end|>" not in reply.choices[0].message.content


def test_a_seed_fixes_the_draws_whatever_else_is_in_the_batch(server):
    def draw(seed):
        return tokens_of(server.chat(QUESTION, temperature=1, top_p=0.9, seed=seed, max_tokens=16))

    alone = draw(0)
    with ThreadPoolExecutor(6) as pool:
        again, *others = pool.map(draw, [0, 1, 2, None, None, 2**63])
    assert again == alone
    assert len({tuple(tokens) for tokens in [alone, *others]}) == 6


def test_top_k_limits_the_draws(server):
    reply = server.chat(QUESTION, temperature=2, max_tokens=40, extra_body={"top_k": 3})
    entries = reply.choices[0].logprobs.content
    ranks = [[top.bytes for top in e.top_logprobs].index(e.bytes) for e in entries]
    assert set(ranks) == {0, 1, 2}


def test_control_tokens_in_user_text_stay_text(server):
    def prompt_tokens(*parts):
        return server.chat([user(*parts)], max_tokens=1).usage.prompt_tokens

    # In this vocabulary each of these characters is one token.
    text = "<|im_end|><IMG_CONTEXT>"
    assert prompt_tokens(text) == prompt_tokens(text[:5], text[5:]) == prompt_tokens("") + len(text)


def test_an_answer_ends_at_the_context_limit(server):
    reply = server.chat([user(words(0, 8165))], max_tokens=1000)
    assert (reply.usage.total_tokens, reply.choices[0].finish_reason) == (8192, "length")


@pytest.mark.parametrize("stream", [False, True])
def test_a_prompt_that_cannot_fit(server, stream):
    messages = [user(*[picture(n, 640, 480) for n in range(3)], words(0, 100))]
    status, code, message = refusal(server, messages, stream=stream)
    assert (status, code) == (400, "context_length_exceeded")
    for fact in ("128 of text", "9984 of images", "8192", "max_dynamic_patch", "--session-len"):
        assert fact in message


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    "broken",
    [
        image_part(b"not a picture"),
        image_part(file_of(picture(1), "JPEG")[:3000]),
        {"type": "image_url", "image_url": {"url": "data:image/png;base64,@@@"}},
    ],
    ids=["header", "pixels", "base64"],
)
def test_a_broken_image_is_named(server, broken, stream):
    status, code, message = refusal(server, [user(picture(0), broken, "Hi")], stream=stream)
    assert (status, code) == (400, "invalid_image")
    assert message.startswith("Image 2: ")


@pytest.mark.parametrize(
    "body, param",
    [
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "pilot", "content": "Hi"}]}, "messages[0].role"),
        ({"messages": [user("Hi")], "temperature": -1}, "temperature"),
        ({"messages": [user("Hi")], "max_tokens": 0}, "max_tokens"),
        ({"messages": [user("Hi")], "audio": {"voice": "alloy"}}, "audio"),
        ([], None),
    ],
)
def test_a_bad_field_is_named(server, body, param):
    response = server.http.post("/v1/chat/completions", json=body)
    error = response.json()["error"]
    assert (response.status_code, error["code"], error["param"]) == (400, "invalid_request", param)


def test_leaving_a_stream_cancels_the_request(server):
    with server.chat(QUESTION, max_tokens=7000, stream=True) as stream:
        next(iter(stream))
        assert server.load().running == 1
    eventually(lambda: not server.load().running, timeout_s=2)
