"""Scores of prompts, labels and repetition, in vLLM's and OpenAI's shapes, against transformers."""

import pytest
import torch

from chiasm.v1.chat_pb2 import ChatRequest
from tests.support.gateways import ask, chat_stub
from tests.support.in_process import serving_in_process
from tests.support.pictures import file_of, picture, user, words

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
FILE = file_of(picture(0))
HI = [user("Hi")]


@pytest.fixture(scope="module")
def served(tiny):
    with serving_in_process(tiny) as gateway:
        yield gateway


def post(gateway, path, **body):
    response = gateway.http.post(path, json={"temperature": 0, "return_token_ids": True} | body)
    assert response.is_success, response.text
    return response.json()


@torch.inference_mode()
def scores(reference, **inputs):
    """Row n has the log-probabilities of token n + 1."""
    return reference.model(**inputs).logits[0].log_softmax(-1)


def test_a_chats_prompt_with_a_picture(served, reference):
    messages = [user("Look", FILE, words(0, 30))]
    inputs = reference.inputs(messages)
    ids, expected = inputs["input_ids"][0].tolist(), scores(reference, **inputs)
    ask(served, messages)  # what is cached must make no difference
    reply = post(served, CHAT, messages=messages, prompt_logprobs=2, max_tokens=0, n=2)
    assert reply["usage"]["completion_tokens"] == 0
    ends = [(c["message"]["content"], c["finish_reason"]) for c in reply["choices"]]
    assert ends == [("", "length")] * 2
    entries, image_id = reply["prompt_logprobs"], reference.processor.image_token_id
    assert [entry is None for entry in entries] == [True, *(i == image_id for i in ids[1:])]
    for token, entry, row in zip(ids[1:], entries[1:], expected, strict=False):
        if entry:
            assert list(map(int, entry)) == list(dict.fromkeys([token, *row.topk(2)[1].tolist()]))
            for key, found in entry.items():
                assert found["logprob"] == pytest.approx(row[int(key)].item(), abs=0.005)
                near = [1 + (row > row[int(key)] + margin).sum() for margin in (0.01, -0.01)]
                assert near[0] <= found["rank"] <= near[1]
    assert entries[-1][str(ids[-1])]["decoded_token"] == "\n"

    content = [{"text": "Look"}, {"image": {"data": FILE}}, {"text": words(0, 30)}]
    request = ChatRequest(
        messages=[{"role": "user", "content": content}], prompt_logprobs=0, max_tokens=1
    )
    tokens = [t for response in chat_stub(served).Chat(request) for t in response.prompt_logprobs]
    assert [t.token_id for t in tokens] == ids
    by_rest = [entry[str(i)]["logprob"] for i, entry in zip(ids, entries, strict=True) if entry]
    assert [t.logprobs.logprob for t in tokens if t.HasField("logprobs")] == pytest.approx(
        by_rest, abs=1e-4
    )


@pytest.mark.parametrize("max_tokens", [0, 3])
def test_echo_with_logprobs(served, reference, max_tokens):
    prompts = ["好a" + words(1, 300), "a"]
    request = {"prompt": prompts, "echo": True, "logprobs": 1, "max_tokens": max_tokens, "n": 2}
    choices = post(served, TEXT, **request)["choices"]
    for choice in choices:
        found, prompt = choice["logprobs"], prompts[choice["index"] // 2]
        ids = choice["prompt_token_ids"] + choice["token_ids"]
        expected = scores(reference, input_ids=torch.tensor([ids]))[:-1]
        chosen = expected.gather(1, torch.tensor(ids[1:], dtype=torch.long)[:, None])[:, 0]
        assert choice["text"].startswith(prompt) and len(choice["token_ids"]) == max_tokens
        assert found["token_logprobs"][0] is found["top_logprobs"][0] is None
        assert found["token_logprobs"][1:] == pytest.approx(chosen.tolist(), abs=0.005)
        best = [max(top.values()) for top in found["top_logprobs"][1:]]
        assert best == pytest.approx(expected.max(1).values.tolist(), abs=0.005)
        for token, offset in zip(found["tokens"], found["text_offset"], strict=True):
            assert "\ufffd" in token or choice["text"].startswith(token, offset)
    streamed = [[] for _ in choices]
    for chunk in served.client.completions.create(
        model="tiny", temperature=0, stream=True, **request
    ):
        streamed[chunk.choices[0].index] += chunk.choices[0].logprobs.text_offset
    assert streamed == [choice["logprobs"]["text_offset"] for choice in choices]


def test_a_completions_prompt_logprobs_are_in_each_choice(served):
    fields = {"prompt_logprobs": 3, "echo": True, "logprobs": 0, "max_tokens": 1}
    (choice,) = post(served, TEXT, prompt=[300, 301, 302], **fields)["choices"]
    first, *entries = choice["prompt_logprobs"]
    assert first is None and all(len(entry) in (3, 4) for entry in entries)
    assert entries[1]["302"]["logprob"] == choice["logprobs"]["token_logprobs"][2]
    assert [len(top) for top in choice["logprobs"]["top_logprobs"][1:]] == [1, 1, 1]


def test_the_probabilities_of_a_few_labels(served, reference):
    labels, row = [700, 300, 500], scores(reference, **reference.inputs(HI))[-1]
    request = {"messages": HI, "logprobs": True, "logprob_token_ids": labels, "max_tokens": 1}
    for fields, ids in [({"allowed_token_ids": labels}, labels), ({}, [row.argmax(), *labels])]:
        (entry,) = post(served, CHAT, **request, **fields)["choices"][0]["logprobs"]["content"]
        assert entry["id"] == max(ids, key=lambda i: row[i])
        assert [top["id"] for top in entry["top_logprobs"]] == ids
        found = [top["logprob"] for top in entry["top_logprobs"]]
        assert found == pytest.approx([row[i].item() for i in ids], abs=0.005)


def test_a_repeating_answer_is_ended(served):
    fields = {"allowed_token_ids": [300], "max_tokens": 50}
    fields["repetition_detection"] = {"max_pattern_size": 4, "min_pattern_size": 2, "min_count": 3}
    (choice,) = post(served, CHAT, messages=HI, **fields)["choices"]
    assert (choice["finish_reason"], choice["token_ids"]) == ("repetition", [300] * 6)
    assert post(served, "/v1/responses", input="Hi", **fields)["status"] == "incomplete"
    assert post(served, "/v1/messages", messages=HI, **fields)["stop_reason"] == "max_tokens"
    request = ChatRequest(messages=[{"role": "user", "content": [{"text": "Hi"}]}], **fields)
    *_, end, last = chat_stub(served).Chat(request)
    assert (end.finish_reason, last.usage.completion_tokens) == ("repetition", 6)


@pytest.mark.parametrize(
    "fields",
    [
        {"allowed_token_ids": []},
        {"allowed_token_ids": [2048]},
        {"logprob_token_ids": [1]},
        {"logprob_token_ids": [-1], "logprobs": True},
        {"prompt_logprobs": -1},
        {"min_tokens": 1, "max_tokens": 0},
        {"repetition_detection": {"max_pattern_size": 3}},
        {"repetition_detection": {"max_pattern_size": 3, "min_pattern_size": 4, "min_count": 2}},
    ],
    ids=str,
)
def test_a_wrong_field_is_named(served, fields):
    response = served.http.post(CHAT, json={"messages": HI} | fields)
    assert (response.status_code, response.json()["error"]["param"]) == (400, next(iter(fields)))
