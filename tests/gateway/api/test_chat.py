"""`/v1/chat/completions` through the official client."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.support.gateways import END, ask, prompt_ids, refusal, spelled
from tests.support.pictures import file_of, image_part, picture, user, words
from tests.support.reference import tokens_of
from tests.support.scripted_llm import scripted_gateway
from tests.support.servers import eventually

QUESTION = [user(picture(0), "What is this?")]


@pytest.fixture(autouse=True)
def ends_idle(server):
    yield
    server.wait_until_idle()


def test_models_and_health(server, tiny):
    (model,) = server.client.models.list().data
    assert (model.id, model.max_model_len) == (str(tiny), 8192)
    assert [server.http.get(p).status_code for p in ("/health", "/readyz", "/livez")] == [200] * 3


def test_model_names(server):
    assert server.client.chat.completions.create(model="tiny", messages=QUESTION, max_tokens=1)
    with pytest.raises(openai.NotFoundError, match=server.model):
        server.client.chat.completions.create(model="other", messages=QUESTION)
    assert server.client.models.retrieve("tiny").id == server.model
    with pytest.raises(openai.NotFoundError):
        server.client.models.retrieve("other")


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
    options = {"temperature": 1, "seed": 0, "max_tokens": 40, "logit_bias": {END: 7}}
    ids = ask(server, [user("Hi")], **options).choices[0].token_ids
    assert len(ids) == 40
    reply = ask(server, [user("Hi")], ignore_eos=False, **options)
    assert reply.choices[0].token_ids == ids[: ids.index(END) + 1]
    assert reply.choices[0].finish_reason == "stop"
    assert "<|im_end|>" not in reply.choices[0].message.content


def test_a_seed_fixes_the_sampling_whatever_else_is_in_the_batch(server):
    def sample(seed):
        return tokens_of(server.chat(QUESTION, temperature=1, top_p=0.9, seed=seed, max_tokens=16))

    alone = sample(0)
    with ThreadPoolExecutor(6) as pool:
        again, *others = pool.map(sample, [0, 1, 2, None, None, 2**63])
    assert again == alone
    assert len({tuple(tokens) for tokens in [alone, *others]}) == 6


def test_top_k_limits_the_sampling(server):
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
        ({"messages": [user("Hi")], "max_tokens": -1}, "max_tokens"),
        ({"messages": [user("Hi")], "audio": {"voice": "alloy"}}, "audio"),
        ({"messages": [user("Hi")], "seed": 2**64}, "seed"),
        ({"messages": [user("Hi")], "top_k": 0.01}, "top_k"),
        ({"messages": [user("Hi")], "top_p": float("nan")}, "top_p"),
        ({"messages": [user("Hi")], "logit_bias": {"2048": 1}}, "logit_bias"),
        ({"messages": [user("Hi")], "logit_bias": {"five": 1}}, "logit_bias"),
        ({"messages": [user("Hi")], "stop_token_ids": [-1]}, "stop_token_ids"),
        ({"messages": [user("Hi")], "n": 129}, "n"),
        ({"messages": [user("Hi")], "min_tokens": 3, "max_tokens": 2}, "min_tokens"),
        ({"messages": [user("Hi")], "top_logprobs": 2}, "top_logprobs"),
        ({"messages": [user("Hi")], "echo": True}, "echo"),
        ({"messages": [user("Hi")], "functions": [{"name": "f"}]}, "functions"),
        ({"messages": [user("Hi")], "prompt_logprobs": 21}, "prompt_logprobs"),
        ({"messages": [user("Hi")], "stop": "\ud83d"}, "stop[0]"),
        ({"messages": [user("\ud83d")]}, "messages"),
        ({"messages": [user({"type": "image_url"})]}, "messages[0].content[0]"),
        (
            {"messages": [user("Hi")], "chat_template_kwargs": {"messages": 1}},
            "chat_template_kwargs",
        ),
        ([], None),
    ],
)
def test_a_bad_field_is_named(server, body, param):
    response = server.http.post("/v1/chat/completions", content=json.dumps(body))
    error = response.json()["error"]
    assert (response.status_code, error["code"], error["param"]) == (400, "invalid_request", param)


def test_leaving_a_stream_cancels_the_request(server):
    with server.chat(QUESTION, max_tokens=7000, stream=True) as stream:
        next(iter(stream))
        assert server.load().running == 1
    eventually(lambda: not server.load().running, timeout_s=2)


def test_messages_of_every_shape_keep_their_order(server, reference):
    first, second = picture(1), picture(2)
    bare = {"type": "image_url", "image_url": image_part(second)["image_url"]["url"]}
    given = [
        {"role": "developer", "content": "Be brief."},
        user(first),
        {"role": "assistant", "content": None, "tool_calls": None, "refusal": None},
        user("One", " and two", bare) | {"name": "someone"},
    ]
    plain = [
        {"role": "system", "content": "Be brief."},
        user(first),
        {"role": "assistant", "content": ""},
        user("One and two", second),
    ]
    reference.check(plain, server.chat(given))


def test_fields_that_ask_for_nothing_are_tolerated(server):
    idle = {"functions": [], "tools": [], "echo": False, "best_of": 1, "stop": None, "n": None}
    reply = ask(server, QUESTION, max_completion_tokens=3, user="me", never_heard_of=[1], **idle)
    assert reply.choices[0].token_ids == ask(server, QUESTION).choices[0].token_ids[:3]


@pytest.mark.parametrize("mark", ["<IMAGE_TOKEN>", "<img><IMAGE_TOKEN></img>"])
def test_image_token_places_the_images(server, reference, mark):
    first, second = picture(1), picture(2)
    reply = ask(server, [user(f"A {mark}\nB {mark}\n?", first, second)])
    reference.check([user("A ", first, "B ", second, "?")], reply)
    assert spelled(reference, reply.prompt_token_ids).count("<img>") == 2


@pytest.mark.parametrize("images", [0, 1, 3])
def test_image_tokens_must_match_the_images(server, images):
    status, _, message = refusal(
        server, [user("<IMAGE_TOKEN> <IMAGE_TOKEN>", *[picture(1)] * images)]
    )
    assert status == 400 and f"2 <IMAGE_TOKEN> and {images} images" in message


@pytest.mark.parametrize(
    "in_part, at_top, tiles",
    [
        ({"max_dynamic_patch": 1}, {}, 1),
        ({}, {"max_dynamic_patch": 2}, 3),
        ({}, {"mm_processor_kwargs": {"max_dynamic_patch": 3}}, 4),
        ({"max_dynamic_patch": 2, "detail": "high"}, {"max_dynamic_patch": 4}, 3),
        ({"detail": "low"}, {}, 7),
        ({"detail": "medium"}, {"max_dynamic_patch": 2}, 13),
        ({"detail": "high"}, {}, 25),
        ({"detail": "auto"}, {"max_dynamic_patch": 2}, 3),
    ],
)
def test_tile_limits(server, in_part, at_top, tiles):
    strip = [user(image_part(picture(3, 600, 20), **in_part))]
    details = ask(server, strip, max_tokens=1, **at_top).usage.prompt_tokens_details
    assert details.image_tokens == 256 * tiles
    assert details.image_grids == [{"columns": max(1, tiles - 1), "rows": 1}]


@pytest.mark.parametrize("text", ["東京", "👩‍🚀é"])
def test_characters_split_over_tokens_stream_whole(server, text):
    forced = {"response_format": {"type": "regex_schema", "regex_schema": text}, "max_tokens": 30}
    choices = [chunk.choices[0] for chunk in ask(server, [user("Hi")], stream=True, **forced)]
    assert "".join(choice.delta.content for choice in choices) == text
    assert sum(len(choice.token_ids) for choice in choices) == len(text.encode()) + 1
    assert ask(server, [user("Hi")], **forced).choices[0].message.content == text


def test_a_beginning_of_a_stop_string_that_comes_to_nothing_is_flushed(server):
    text = server.chat(QUESTION).choices[0].message.content
    chunks = server.chat(QUESTION, stop=text[-4:] + "never", stream=True)
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == text


def test_grounding_tags_are_kept_on_request(tiny, reference, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "grounding")
    for file in folder.glob("tokenizer*.json"):
        file.write_text(file.read_text().replace("<video>", "<box>"))
    box = reference.processor.tokenizer.convert_tokens_to_ids("<video>")
    with scripted_gateway(folder) as gateway:

        def text(token, **fields):
            gateway.llm.say([token] if token == END else [token, token])
            return ask(gateway, QUESTION, **fields).choices[0].message.content

        assert text(box) == ""
        assert text(box, skip_special_tokens=False) == "<box><box>"
        assert text(END, skip_special_tokens=False, ignore_eos=False) == ""


def test_prompt_ids_are_the_reference_ones(server, reference):
    messages = [user(picture(0), "naïve  text\r\n<image><image> [UNUSED_TOKEN_145] <|im_")]
    assert prompt_ids(server, messages) == reference.inputs(messages)["input_ids"][0].tolist()
